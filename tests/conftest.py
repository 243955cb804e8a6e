import functools
import os
import signal
import subprocess
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness", "known_values")

from harness import KSPY, NVCC, PROGRAMS, TESTS, Tracer  # noqa: E402


def pytest_configure():
    # After nohup or `&` these come ignored. Programs would inherit that, but not a handler.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@functools.cache
def has_gpu():
    return b'"check":"gpu","ok":true' in subprocess.check_output([KSPY, "doctor", "--json"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture
def tracer(tmp_path):
    """The machine's own driver, if it has one."""
    return Tracer(tmp_path)


@pytest.fixture
def healthy(tracer):
    """The test fails if a log that it traces has a finding of severity `error`."""
    tracer.is_healthy = True


@pytest.fixture
def mock(tracer):
    tracer.use_libraries("mock")
    return tracer


@pytest.fixture(params=["run", "preload"])
def either_way(request, mock):
    mock.preload = request.param == "preload"
    return mock


@pytest.fixture(params=["mock", pytest.param("real", marks=pytest.mark.gpu)])
def driver(request, tracer):
    tracer.is_real = request.param == "real"
    if not tracer.is_real:
        tracer.use_libraries("mock")
    return tracer


@pytest.fixture(
    params=["mock", "old mock", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("real", "old real"))]
)
def any_driver(request, tracer):
    """Also drivers that cannot be asked for a kernel's name and parameters."""
    tracer.is_real = request.param.endswith("real")
    if not tracer.is_real:
        tracer.use_libraries("mock_old" if request.param == "old mock" else "mock")
    elif request.param == "old real":
        tracer.env["KSPY_NO_KERNEL_QUERIES"] = "1"
    return tracer


@pytest.fixture
def nvrtc(tracer):
    """Lets a script import tests/support/nvrtc.py."""
    toolkits = [*([Path(NVCC).resolve().parents[1]] if NVCC else []), Path("/usr/local/cuda")]
    found = [library for toolkit in toolkits for library in toolkit.glob("lib*/libnvrtc.so.??")]
    if not found:
        pytest.skip("the toolkit has no libnvrtc")
    tracer.env["TEST_NVRTC"] = str(found[0])


def pytorch_folder():
    """TEST_PYTORCH names that of another release."""
    folder = Path(os.environ.get("TEST_PYTORCH", TESTS.parent / ".deps/pytorch"))
    if not (folder / "torch").is_dir():
        pytest.skip("scripts/test.sh has not installed PyTorch")
    return folder


@pytest.fixture
def pytorch(mock):
    """The mock driver, for a torch_on_mock script."""
    mock.env["PYTHONPATH"] += f":{pytorch_folder()}"
    return mock


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    """The same, and its runs share one cache. TEST_TRITON names the folder of another release."""
    folder, tracer = pytorch_folder(), Tracer(tmp_path_factory.mktemp("triton"))
    tracer.use_libraries("mock")
    tracer.env["PYTHONPATH"] += f":{os.environ.get('TEST_TRITON', folder)}:{folder}"
    tracer.env["TRITON_CACHE_DIR"] = tracer.env["TORCHINDUCTOR_CACHE_DIR"] = str(tracer.folder / "cache")
    return tracer


@pytest.fixture
def program():
    def find(name):
        if not (PROGRAMS / name).exists():
            pytest.skip(f"{name} was not built: see tests/programs/CMakeLists.txt for what it needs")
        return PROGRAMS / name

    return find
