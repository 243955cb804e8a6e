"""Programs from nvcc, on the real runtime: with a GPU, with none, and with the runtime mocked."""

import signal

import pytest

from harness import of_type, script, values
from known_values import LARGE, assert_shows_known_values

SHARED = ["runtime_routes", "runtime_routes_per_thread", "runtime_routes_cuda12"]
RUNTIME_APIS = ["cudaLaunchKernel", "cudaLaunchKernel", "cudaLaunchKernelExC", "cudaLaunchCooperativeKernel"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def assert_known_launches(run, routes):
    typed = [launch for launch in run.launches if launch["name"] == "every_type"]
    assert [launch["grid"][0] for launch in typed] == list(range(1, routes + 1))
    for launch in typed:
        assert_shows_known_values(launch)
    assert (typed[0]["grid"], typed[0]["block"], typed[0]["shared_bytes"]) == ([1, 2, 3], [4, 5, 6], 128)
    assert (typed[2]["priority"], typed[3]["cooperative"]) == (-1, True)

    large, untyped, no_params = run.launches[routes : routes + 3]
    assert (large["args"][0]["hex"], large["args"][1]["value"]) == (LARGE.hex(), 42)
    assert values(untyped) == ["0x0", -7, 2.5, 0.125]
    assert [entry.get("inferred", False) for entry in untyped["args"]] == [False, True, False, False]
    assert no_params["args"] == []
    assert [launch["seq"] for launch in run.launches] == list(range(len(run.launches)))


@pytest.mark.parametrize("preload", [False, True])
@pytest.mark.parametrize("name", SHARED)
def test_without_a_gpu(tracer, program, name, preload):
    tracer.preload = preload
    run = tracer.trace([program(name)], {"args": "full"}, NO_GPU)
    assert run.stdout == tracer.untraced([program(name)], NO_GPU).stdout
    assert_known_launches(run, 4)
    assert [launch["api"] for launch in run.launches[:4]] == RUNTIME_APIS
    assert {launch["status"] for launch in run.launches} <= {
        "cudaErrorInsufficientDriver",
        "cudaErrorNoDevice",
    }
    assert [launch["label"] for launch in run.launches[7:]] == ["tagged", "(unknown kernel)"]
    assert "has no GPU" in run.messages[0]


def test_a_run_says_if_every_launch_failed(mock, program):
    """A real runtime cannot start on the mock driver, and no finding explains that."""
    run = mock.trace([program(SHARED[0])])
    (message,) = run.messages
    assert f"every recorded launch failed, the first with {run.launches[0]['status']}." in message


@pytest.mark.gpu
@pytest.mark.parametrize("old_driver", [False, True])
@pytest.mark.parametrize("name", [*SHARED, "runtime_routes_static", "runtime_routes_cuda12_static"])
def test_on_a_gpu(tracer, program, name, old_driver):
    run = tracer.trace(
        [program(name)], {"args": "full"}, {"KSPY_NO_KERNEL_QUERIES": "1"} if old_driver else {}
    )
    assert run.stdout == tracer.untraced([program(name)]).stdout
    assert_known_launches(run, 5)
    assert [launch["status"] for launch in run.launches[:8]] == ["ok"] * 8
    assert all(launch["status"] != "ok" for launch in run.launches[8:])
    if name in SHARED:
        assert [launch["api"] for launch in run.launches[:5]] == [*RUNTIME_APIS, "cuLaunchKernel"]
        too_large, not_a_kernel = run.launches[8:]
        assert too_large["status"].startswith("cudaErrorInvalid") and values(too_large) == [13]
        assert not_a_kernel["args"] is None


def check_device_launch(run):
    (launch,) = run.launches
    assert (launch["label"], values(launch), launch["may_launch_from_device"]) == ("parent", [7], True)
    assert [spot["kind"] for spot in of_type(run.records, "blind_spot")] == ["device_launch"]


def test_launches_from_the_device_are_named_as_unseen(tracer, program):
    check_device_launch(tracer.trace([program("device_launch")], env=NO_GPU))


@pytest.mark.gpu
def test_launches_from_the_device_on_a_gpu(tracer, program):
    check_device_launch(tracer.trace([program("device_launch")]))


def two_runtimes(program, first_is_global):
    return script(
        f"""
        first = ctypes.CDLL(sys.argv[1], ctypes.{"RTLD_GLOBAL" if first_is_global else "RTLD_LOCAL"})
        second = ctypes.CDLL(sys.argv[2], ctypes.RTLD_LOCAL)
        print(*(plugin.launch_from_plugin(tag) for tag, plugin in enumerate([first, second] * 2)))
        """,
        program("libplugin_cuda13.so"),
        program("libplugin_cuda12.so"),
    )


@pytest.mark.parametrize("first_is_global", [False, True])
def test_two_runtimes_and_both_layers_give_one_record_each(driver, program, first_is_global):
    if not driver.is_real:
        driver.use_libraries("mock_runtime", "mock")
    run = driver.trace(two_runtimes(program, first_is_global))
    assert run.stdout == "0 0 0 0\n"
    assert [(launch["seq"], launch["api"], values(launch)) for launch in run.launches] == [
        (tag, "cudaLaunchKernel", [0.5, tag]) for tag in range(4)
    ]
    assert None not in [launch["stream"] for launch in run.launches]


def test_plugin_can_be_unloaded_and_loaded_again(mock, program):
    source = """
        import _ctypes
        for tag in range(6):
            plugin = ctypes.CDLL(sys.argv[1 + tag % 2])
            plugin.launch_from_plugin(tag)
            _ctypes.dlclose(plugin._handle)
        """
    mock.use_libraries("mock_runtime", "mock")
    run = mock.trace(script(source, program("libplugin_cuda13.so"), program("libplugin_cuda12.so")))
    assert run.tags == list(range(6))


def test_death_in_the_runtime_before_it_reaches_the_driver(mock, program):
    mock.use_libraries("mock_runtime", "mock")
    run = mock.trace(two_runtimes(program, False), env={"MOCK_RUNTIME_ABORTS": "1"}, status=-signal.SIGABRT)
    assert [(launch["label"], launch["status"]) for launch in run.launches] == [("tagged", "unfinished")]
