"""NVTX ranges, made by NVIDIA's own header."""

import ctypes
import textwrap

import pytest

from harness import LIBRARY, PROGRAMS, script

PRELUDE = """
nvtx = ctypes.CDLL(str(PROGRAMS / "libranges.so"))
def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start(), thread.join()
"""


def ranged(source):
    return script(PRELUDE + textwrap.dedent(source))


def ranges_of(run):
    return [launch.get("ranges") for launch in run.launches]


STEPS = """
    nvtx.push(b"before CUDA")
    function = load()
    launch(function, 0)
    nvtx.pop()
    for step in (1, 10):
        print(nvtx.push(b"step %d" % step))
        launch(function, step)
        nvtx.push_in(b"NCCL", b"AllReduce")
        launch(function, step + 1)
        print(nvtx.pop())
        launch(function, step + 2)
        nvtx.pop_in(b"NCCL")
    launch(function, 99)
    """


def test_launches_have_the_ranges_that_they_are_in(either_way):
    run = either_way.trace(ranged(STEPS))
    steps = [[[step], [step, "NCCL:AllReduce"], ["NCCL:AllReduce"]] for step in ("step 1", "step 10")]
    assert ranges_of(run) == [["before CUDA"], *steps[0], *steps[1], None]
    assert run.stdout == either_way.untraced(ranged(STEPS)).stdout


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("step 1", [1, 2]),
        ("AllReduce", [2, 3, 11, 12]),
        ("NCCL:AllReduce", [2, 3, 11, 12]),
        ("regex:^step", [1, 2, 10, 11]),
    ],
)
def test_range_selects_launches(driver, name, tags):
    run = driver.trace(ranged(STEPS), {"range": name})
    assert run.tags == tags
    assert run.end["filtered"] == 8 - len(tags)


def test_a_range_that_matches_nothing_is_explained(mock):
    (message,) = mock.trace(ranged(STEPS), {"range": "step"}).messages
    assert message.endswith("The closest ranges were 'step 1', 'step 10', 'before CUDA'")
    (message,) = mock.trace(script("launch_tags(1)"), {"range": "step", "force": True}).messages
    assert message.endswith("No launch was inside an NVTX range")
    assert "bad regular expression" in mock.kspy("run", "--range", "regex:(", "true", status=125).stderr


def test_pushed_ranges_belong_to_a_thread_and_started_ones_to_the_process(mock):
    source = """
        function = load()
        nvtx.push(b"main")
        epoch = nvtx.start(b"epoch")
        launch(function, 0)
        in_thread(lambda: (launch(function, 1), nvtx.push(b"open"), nvtx.end(epoch), launch(function, 2)))
        launch(function, 3)
        in_thread(lambda: launch(function, 4))
        """
    assert ranges_of(mock.trace(ranged(source))) == [
        ["epoch", "main"],
        ["epoch"],
        ["open"],
        ["main"],
        None,
    ]


def test_any_name_stays_text(mock):
    source = r"""
        function = load()
        nvtx.pop()
        nvtx.push(b'"\\\n\xff'), nvtx.push_wide("é幅😀"), nvtx.push(None), nvtx.push(b"x" * 100_000)
        launch(function, 0)
        """
    assert ranges_of(mock.trace(ranged(source))) == [['"\\\n\ufffd', "é幅😀", "", "x" * 200]]


def test_ranges_past_the_limit_keep_the_rest_in_step(mock):
    source = """
        function = load()
        for depth in range(1000): nvtx.push(b"%d" % depth)
        launch(function, 0)
        for _ in range(998): nvtx.pop()
        launch(function, 1)
        """
    assert ranges_of(mock.trace(ranged(source))) == [[str(depth) for depth in range(64)], ["0", "1"]]


def test_the_latest_started_ranges_are_kept(mock):
    source = 'function = load()\nfor number in range(100): nvtx.start(b"%d" % number)\nlaunch(function, 0)'
    assert ranges_of(mock.trace(ranged(source))) == [[str(number) for number in range(36, 100)]]


def test_a_graphs_kernels_are_in_the_ranges_of_the_replay(driver):
    source = """
        function, stream = load(), make("cuStreamCreate", 1)
        nvtx.push(b"capture")
        graph = instantiate(capture(stream, lambda: launch(function, 0, stream=stream)))
        nvtx.pop()
        call("cuGraphLaunch", graph, stream)
        nvtx.push(b"step")
        call("cuGraphLaunch", graph, stream)
        """
    assert ranges_of(driver.trace(ranged(source))) == [None, ["step"]]


def test_payloads_keep_the_ranges_in_step(mock):
    if not hasattr(ctypes.CDLL(str(PROGRAMS / "libranges.so")), "pop_payload"):
        pytest.skip("the toolkit's NVTX has no payload extension")
    source = """
        function = load()
        nvtx.push(b"outer"), nvtx.push(b"init"), nvtx.pop_payload(), nvtx.push_payload()
        launch(function, 0)
        nvtx.pop()
        launch(function, 1)
        """
    assert ranges_of(mock.trace(ranged(source))) == [["outer"]] * 2


def test_xla_sees_a_tool_only_under_ops(mock):
    command = ranged('start()\nprint(nvtx.has_domain(b"TSL") & 1, nvtx.has_domain(b"mine") & 1)')
    assert mock.trace(command).stdout == "0 1\n"
    assert mock.trace(command, {"ops": True, "force": True}).stdout == "1 1\n"


def test_another_tool_keeps_nvtx(mock):
    run = mock.trace(ranged(STEPS), env={"NVTX_INJECTION64_PATH": "/no/such/tool.so"})
    assert ranges_of(run) == [None] * 8


def test_other_libraries_in_bash_still_see_the_environment(mock):
    env = {"LD_PRELOAD": f"{PROGRAMS}/libranges.so:{LIBRARY}", "TEST_ECHO": "seen", "KSPY_LINEINFO": "1"}
    assert mock.untraced(["bash", "-c", "echo $NVTX_INJECTION64_PATH"], env).stdout == f"seen\n{LIBRARY}\n"


def test_ranges_alone_are_no_use_of_cuda(mock):
    mock.preload = True
    assert mock.trace(ranged('nvtx.push(b"a"), nvtx.pop(), nvtx.end(nvtx.start(b"b"))')).stderr == ""
    assert not mock.log.exists()
