"""--values, --stats and --sync, and the waits that --check-finite shares with them."""

import json
import textwrap

import numpy
import pytest

from harness import of_type, script

START = """
divide, stream = load(DIVIDE), make("cuStreamCreate", 0)
nan = float("nan")
def run(source, target, by, count=4):
    launch_divide(divide, source, target, count, by, stream)
"""


def watch(tracer, source, options, **keywords):
    return tracer.trace(script(START + textwrap.dedent(source)), options, {"MOCK_MAY_WAIT": "1"}, **keywords)


def load(tracer, described):
    return numpy.load(tracer.log.parent / described["file"])


def test_values_before_and_after(driver):
    driver.log = driver.folder / "logs/log.jsonl"
    driver.log.parent.mkdir()
    source = "a, b = upload(floats(2, 4, nan, -12)), upload(floats(0, 0, 0, 0)); run(a, b, 2); run(a, b, 2)"
    first, second = watch(driver, source, {"values": "data"}).launches
    given, written = (entry["data"] for entry in first["args"][:2])
    numpy.testing.assert_array_equal(
        load(driver, given["before"]), numpy.float32([2, 4, "nan", -12]), strict=True
    )
    numpy.testing.assert_array_equal(load(driver, written["before"]), [0] * 4)
    numpy.testing.assert_array_equal(load(driver, written["after"]), [1, 2, numpy.nan, -6])
    assert [written["after"][key] for key in ("min", "max", "mean", "nonfinite")] == [-6, 2, -1, 1]
    assert (given["changed"], written["changed"], second["args"][1]["data"]["changed"]) == (
        False,
        True,
        False,
    )
    assert len(list((driver.folder / "data").iterdir())) == 3


def test_the_values_before_are_those_after_earlier_work_on_the_default_stream(driver):
    # The launch waits for that work, though a query of its idle stream does not.
    source = """
        a, size = upload(floats(1, 1, 1, 1)), 4096 if IS_MOCK else 1 << 30
        ballast = allocate(size)
        run(a, a, 1)
        for _ in range(200):
            call("cuMemsetD32Async", ballast, 0, c_size_t(size // 4), None)
        call("cuMemsetD32Async", a, 0x40000000, c_size_t(4), None)
        run(a, a, 1)
        """
    assert watch(driver, source, {"stats": True}).launches[1]["args"][0]["data"]["before"]["min"] == 2


def test_types_lengths_and_limits(either_way):
    source = """
        function = load(TAKES_POINTERS)
        big, halves = upload(bytes(range(256)) * 80_000), upload(floats(1.5)[2:] + floats(-3e38)[2:])
        launch(function, c_void_p(big.value + 1), halves, bytes(12), bytes(64))
        call("cuMemFree_v2", halves)
        launch(function, allocate(3 << 30), halves, bytes(12), bytes(64))
        """
    first, second = watch(either_way, source, {"values": "data"}).launches
    raw, halves = (entry["data"] for entry in first["args"][:2])
    assert (raw["dtype"], halves["dtype"]) == ("uint8", "bfloat16")
    assert load(either_way, raw["after"]).tobytes() == (bytes(range(256)) * 80_000)[1:]
    assert load(either_way, halves["after"]).view("uint32").tolist() == [0x3FC00000, 0xFF610000]
    assert [entry["data"] for entry in second["args"][:2]] == [
        {"skipped": "it is larger than 2 GiB"},
        {"skipped": "its buffer has been freed"},
    ]


def test_stats_alone_and_sampling(mock):
    source = "a = upload(floats(1, 2, 3, 6)); [run(a, a, 0.5) for _ in range(7)]"
    run = watch(mock, source, {"stats": True, "every": 3})
    assert [launch["args"][1]["data"]["after"] for launch in run.launches] == [
        {"min": scale, "max": 6 * scale, "mean": 3 * scale, "nonfinite": 0} for scale in (2, 16, 128)
    ]


def test_statistics_that_may_take_in_more_than_the_tensor_are_marked(mock):
    layout = {"kernel": "divide", "params": [{"name": "in", "length": "n"}, "out", "n", "by"]}
    (mock.folder / "my.json").write_text(json.dumps({"kernels": [layout]}))
    source = "a, b = upload(floats(2, 4, 90, 90)), upload(floats(0, 0, 9, 9)); run(a, b, 2, 2)"
    (launch,) = watch(mock, source, {"stats": True, "layouts": "my.json"}).launches
    given, written = (entry["data"] for entry in launch["args"][:2])
    assert (given["shape"], given["after"]["mean"], given.get("whole_range")) == ([2], 3, None)
    assert (written["shape"], written["after"]["mean"], written["whole_range"]) == ([4], 5.25, True)


def test_the_budget_ends_the_saving_and_not_the_trace(mock):
    run = watch(
        mock,
        "a = upload(floats(*range(100))); [run(a, a, 2, 100) for _ in range(9)]",
        {"values": "data", "max-values": 2000},
    )
    (message,) = run.messages
    last = run.launches[8]["args"][1]["data"]["after"]
    assert "--max-values" in message and "--max-values" in last["skipped"] and last["max"] == 99 / 512
    assert 1000 < sum(path.stat().st_size for path in (mock.folder / "data").iterdir()) <= 2000


def test_a_fault_amid_a_thousand_good_launches(driver):
    source = """
        good, bad = upload(floats(1, 2, 3, 4)), c_void_p(0xDEAD000)
        for seq in range(1001):
            if IS_MOCK and seq == 500:
                during_launch(lambda: library.mock_set_stream_state(700))
            launch(divide, good, bad if seq == 500 else good, 4, floats(1), stream=stream)
        """
    run = watch(driver, source, {"sync": True})
    (culprit,) = (launch for launch in run.launches if "fault" in launch)
    assert (culprit["seq"], culprit["status"]) == (500, "CUDA_ERROR_ILLEGAL_ADDRESS")
    assert culprit["args"][1]["value"] == "0xdead000"
    assert {launch["status"] for launch in run.launches[:500]} == {"ok"} and len(run.launches) == 1001
    assert "launch 500, divide" in run.messages[-1] and "CUDA_ERROR_ILLEGAL" in run.messages[-1]


@pytest.mark.gpu
def test_a_fault_that_a_blocking_launch_reports(tracer):
    tracer.env["CUDA_LAUNCH_BLOCKING"] = "1"
    run = watch(tracer, "launch(divide, allocate(16), c_void_p(0xDEAD000), 4, floats(1))", {"sync": True})
    assert run.launches[0]["fault"] == "kernel" and "fault in launch 0, divide" in run.messages[-1]


def test_a_folder_that_has_gone(mock):
    (launch,) = watch(mock, "os.rmdir('data'); a = allocate(16); run(a, a, 1)", {"values": "data"}).launches
    assert "No such file or directory" in launch["args"][0]["data"]["before"]["skipped"]


def test_each_stuck_stream_is_waited_for_once(mock):
    source = """
        a, other = allocate(16), make("cuStreamCreate", 0)
        library.mock_set_stream_state(600)
        queries = c_int.in_dll(library, "mock_stream_queries")
        for each in (stream, other, stream, other):
            queries.value = 0
            launch(divide, a, a, 4, floats(1), stream=each)
            print(queries.value == 1)
        """
    assert watch(mock, source, {"sync": True}).stdout.split() == ["False", "False", "True", "True"]


EVERYTHING = {"values": "data", "sync": True, "check-finite": True}


def test_a_capture_survives_and_its_replay_says_what_was_skipped(driver):
    source = """
        a, context, other = upload(floats(1, 2, 3, 4)), make("cuCtxGetCurrent"), make("cuStreamCreate", 1)
        IS_MOCK or call("cuCtxSynchronize")
        def beside():
            call("cuCtxSetCurrent", context)
            launch_divide(divide, a, a, 4, 1, other)
        def launches():
            run(a, a, 1)
            thread = threading.Thread(target=beside)
            thread.start(), thread.join()
        call("cuGraphLaunch", instantiate(capture(stream, launches)), stream)
        """
    run = watch(driver, source, EVERYTHING)
    beside, replayed = run.launches
    assert beside["args"][0]["data"]["after"]["max"] == 4
    assert "graph" in replayed["skipped"] and len(of_type(run.records, "graph_node")) == 1


@pytest.mark.parametrize(
    ("kernel", "reason"), [("ncclDevKernel_Fake", "collective"), ("_Z4spinPVi", "within 10 s")]
)
def test_a_kernel_that_waits_for_its_host_does_not_hang(driver, kernel, reason):
    source = f"""
        flag, waiting = make("cuMemHostAlloc", c_size_t(4), 0), load({kernel!r})
        ctypes.memset(flag, 0, 4)
        if IS_MOCK:
            during_launch(lambda: library.mock_set_stream_state(600))
        assert launch(waiting, flag, stream=stream) == 0
        ctypes.memset(flag, 1, 4)
        if IS_MOCK:
            library.mock_set_stream_state(0)
        else:
            call("cuCtxSynchronize")
        a = upload(floats(1, 2, 3, 4))
        run(a, a, 2)
        """
    waiting, later = watch(driver, source, EVERYTHING).launches
    assert reason in waiting["skipped"] and later["args"][1]["data"]["after"]["max"] == 2


def test_a_death_inside_a_watched_launch(mock):
    source = "a = upload(floats(1)); during_launch(lambda: os._exit(0)); launch(divide, a, a, 1, floats(1))"
    assert [launch["status"] for launch in watch(mock, source, EVERYTHING).launches] == ["unfinished"]
