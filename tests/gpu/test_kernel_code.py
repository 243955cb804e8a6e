"""The code of real frameworks' kernels, and the real debugger."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import of_type
from workload_commands import torch_script, workload

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("healthy")]
INSTRUCTION = r"/\*[0-9a-f]{4}\*/"
needs_debugger = pytest.mark.skipif(not shutil.which("cuda-gdb"), reason="needs cuda-gdb")


def show(tracer, *arguments, **keywords):
    return tracer.kspy("show", tracer.log, *arguments, **keywords)


def test_a_string_that_nvrtc_compiles(tracer):
    (launch,) = tracer.trace(workload("cuda_python_nvrtc.py")).launches
    assert launch["args"][2] == {"type": "float", "offset": 16, "size": 4, "value": 100.5}
    tracer.trace(workload("cuda_python_nvrtc.py"), {"lineinfo": True, "code": "code", "force": True})
    sass = show(tracer, "clamp_rows", "--sass").stdout
    assert re.search(r"clamp.cu:4 +float value = input\[at\];\n +" + INSTRUCTION, sass)
    print(sass, show(tracer, "clamp_rows", "--flags").stdout)


def debug(tracer, kernel, commands, program):
    options = [word for command in commands for word in ("--ex", command)]
    run = tracer.kspy("debug", "--kernel", kernel, "--batch", *options, *program, status=None)
    print(run.stdout, run.stderr)
    assert "CUDA_ERROR" not in run.stdout + run.stderr
    return run.stdout


@needs_debugger
def test_its_variables_in_the_debugger(tracer):
    commands = ["break 5 if blockIdx.x == 3 && threadIdx.x == 7", "continue", "print value", "print limit"]
    output = debug(tracer, "clamp", commands, workload("cuda_python_nvrtc.py"))
    assert re.search(r"\n3\s+int at = blockIdx.x", output) and "$1 = 103\n$2 = 100.5\n" in output


@needs_debugger
def test_the_debugger_stops_in_a_kernel_and_not_in_its_stub(tracer, program):
    output = debug(tracer, "axpy", ["cuda kernel block thread"], [program("launch_storm"), 1])
    assert re.search(r"kernel \d+, block \(0,0,0\), thread \(0,0,0\)", output)


def failures_of_show(tracer, records):
    def failure(symbol):
        run = show(tracer, symbol, "--sass", status=None)
        if "--image" in run.stderr:
            run = show(tracer, symbol, "--sass", "--image", "1", status=None)
        return None if run.status == 0 and re.search(INSTRUCTION, run.stdout) else run.stderr[-400:]

    symbols = {launch["mangled"] for launch in of_type(records, "launch")}
    print(len(symbols), "kernels")
    with ThreadPoolExecutor(8) as pool:
        return list(filter(None, pool.map(failure, symbols)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("torch_resnet.py", {}),
        *((name, {"code": "code"}) for name in ("torch_resnet.py", "cupy_numba.py", "jax_mlp.py")),
    ],
)
def test_sass_of_every_kernel(tracer, name, options):
    assert failures_of_show(tracer, tracer.trace(workload(name), options).records) == []


def test_ptx_and_python_lines_of_triton(tracer):
    tracer.trace(workload("triton_add.py"), {"code": "code"})
    assert ".entry scaled_add" in show(tracer, "scaled_add", "--ptx").stdout
    assert re.search(
        r"triton_add.py:\d+ +live = at < count\n +" + INSTRUCTION, show(tracer, "scaled_add", "--sass").stdout
    )
    assert "--sass" in show(tracer, "arange", "--ptx", status=2).stderr


@pytest.mark.parametrize("framework", ["cupy", "torch"])
def test_a_warm_cache_is_neither_used_nor_changed(tracer, framework):
    cache = tracer.folder / "cache"
    cache.mkdir()
    tracer.env |= {"CUPY_CACHE_DIR": str(cache), "PYTORCH_KERNEL_CACHE_PATH": str(cache)}
    if framework == "cupy":
        command, kernel = workload("cupy_numba.py"), "scale"
    else:
        command, kernel = (
            torch_script(tracer, "torch.special.zeta(*torch.full((2, 9), 2.0, device='cuda'))"),
            "zeta",
        )
    tracer.untraced(command)
    before = {path: path.read_bytes() for path in cache.iterdir()}
    tracer.trace(command, {"lineinfo": True, "code": "code"})
    assert re.search(r":\d+  .*[;{]", show(tracer, kernel, "--sass").stdout)
    assert before and before == {path: path.read_bytes() for path in cache.iterdir()}
