"""--check-finite and --check-inf name the right launch, and say how much they checked."""

import json
import os
import signal
import textwrap
import time

import pytest

from harness import (
    await_ready,
    errors_in,
    of_type,
    proceed,
    script,
    torch_on_mock,
    wait_until,
    why_judged,
)

START = """
divide, stream = load(DIVIDE), make("cuStreamCreate", 0)
nan = float("nan")
def run(source, target, by, count=4):
    launch_divide(divide, source, target, count, by, stream)
def pretend(function, *values, writes=()):
    during_launch(lambda: [upload_unseen(data, address) for address, data in writes])
    assert launch(function, *values, stream=stream) == 0
    library.mock_during_launch(None)
def upload_unseen(data, address): ctypes.memmove(address, data, len(data))
def read(address, size=16): call("cuMemcpyDtoH_v2", bytes(size + 1)[1:], address, c_size_t(size))
def untyped(address, writes=()): pretend(load("untyped"), address, 0, floats(1), bytes(8), writes=writes)
def tensor(data):
    address = allocate(len(data))
    upload(data, address)
    ctypes.CDLL(str(PROGRAMS / "libmock_c10.so")).report_tensor(address, ctypes.c_int64(len(data)), 1)
    return address
"""


def check(tracer, source, options=None, layouts=None):
    options = options or {"check-finite": True}
    if layouts:
        (tracer.folder / "my.json").write_text(json.dumps(layouts))
        options |= {"layouts": "my.json"}
    return tracer.trace(script(START + textwrap.dedent(source)), options, {"MOCK_MAY_WAIT": "1"})


def verdict(launch):
    return launch.get("wrote_nonfinite"), launch.get("clean_inputs"), launch.get("input_writer")


def message(run):
    (finding,) = errors_in(run.records)
    return finding["message"]


def coverage(run):
    (line,) = (message for message in run.messages if " checked " in message and " of " in message[:45])
    return line.removeprefix("kspy: ")


NANS = """
good, zeros = upload(floats(1, 2, 3, 4)), upload(floats(0, 0, 1, 1))
for seq in range(1001):
    # Like torch.empty: garbage where the launch writes, and behind that.
    out = tensor(floats(nan, 5, 5, 5, nan, nan))
    if seq == 100:
        run(upload(floats(nan, nan, 1, 1)), out, 2)
    else:
        run(zeros if seq in (500, 700) else good, out, 0 if seq in (300, 500, 700) else 2)
"""


@pytest.mark.parametrize(("option", "first", "count"), [("check-finite", 500, 1), ("check-inf", 300, 4)])
def test_a_nan_amid_a_thousand_good_launches(driver, option, first, count):
    run = check(driver, NANS, {option: True})
    flagged = [
        (each["seq"], each["wrote_nonfinite"], each["clean_inputs"])
        for each in run.launches
        if "clean_inputs" in each
    ]
    assert flagged[:2] == [(100, 1, False), (first, count, True)]
    given, made, *_ = sorted(errors_in(run.records), key=lambda each: each.get("seq", -1))
    assert made["seq"] == first and "from inputs with none" in made["message"]
    assert "a copy from the host" in given["message"] and given["related"][0]["seq"] == 100


PAIR = {
    "type": "Aligned",
    "align": 64,
    "fields": [{"name": name, "type": "float*"} for name in ("in", "out")],
}
COPY = """
during_launch(lambda: upload(floats(nan, 1, 1, 1), c_void_p(a.value + 16)))
launch(load(TAKES_POINTERS), bytes(8), bytes(8), bytes(12), struct.pack("2Q48x", a.value, a.value + 16))
"""


@pytest.mark.parametrize(
    ("source", "is_clean"),
    [
        ("a = upload(floats(0, 1, 1, 1, 5, nan, 5, 5)); run(a, c_void_p(a.value + 16), 0)", True),
        ("a = upload(floats(nan, 1, 1, 1, 5, 5, 5, 5))" + COPY, False),
        ("a = upload(floats(0, 1, 1, 1)); call('cuMemFree_v2', a); run(a, allocate(16), 0)", None),
        ("a = ctypes.create_string_buffer(16); run(c_void_p(ctypes.addressof(a)), allocate(16), 0, 1)", None),
    ],
)
def test_inputs_that_share_a_buffer_or_cannot_be_read(mock, source, is_clean):
    (launch,) = check(mock, source, layouts={"types": [PAIR]}).launches
    assert (launch["wrote_nonfinite"], launch.get("clean_inputs")) == (1, is_clean)
    assert ("skipped" in launch) == (is_clean is None)


def test_what_cannot_be_checked_says_so(mock):
    source = "launch(load(TAKES_POINTERS), allocate(8), bytes(8), bytes(12), bytes(64)); launch(load('x'), 1)"
    untyped, unknown = check(mock, source).launches
    assert "no type" in untyped["skipped"] and "arguments" in unknown["skipped"]


def test_a_healthy_run_says_how_much_was_checked(either_way):
    source = """
        a = upload(floats(1, 2, 3, 4))
        run(a, a, 1); untyped(a); untyped(a); run(a, a, 1)
        call("cuGraphLaunch", instantiate(capture(stream, lambda: run(a, a, 1))), stream)
        """
    assert check(either_way, source).messages == [
        "kspy: --check-finite checked 3 of 5 launches. Unchecked, wholly or in part: "
        "2 because a pointer has no type (such as launch 1, untyped)"
    ]


def test_a_run_that_records_nothing_says_so_too(either_way):
    run = check(either_way, "a = allocate(16); run(a, a, 1)", {"check-inf": True, "kernel": "other"})
    assert coverage(run).startswith("--check-inf checked 0 of 1 launch.") and "filters" in coverage(run)


def test_a_program_without_cuda(tracer):
    assert "checked 0 of 0 launches" in tracer.kspy("run", "--check-finite", "-o", "x", "true").stderr


@pytest.mark.parametrize(
    ("write", "writer", "name"),
    [
        ("upload(bad, a)", {"kind": "copy", "seq": 1}, "came from a copy from the host before launch 1"),
        ("call('cuMemsetD8_v2', a, 255, c_size_t(4))", {"kind": "memset", "seq": 1}, "came from a memset"),
        (
            "untyped(a, [(a, bad)])",
            {"kind": "launch", "seq": 1},
            "launch 1, untyped, which is unchecked because",
        ),
        (
            "b = allocate(16); untyped(b, [(b, bad)]); call('cuMemcpyDtoD_v2', a, b, c_size_t(16))",
            {"kind": "launch", "seq": 1},
            "came from launch 1, untyped",
        ),
    ],
)
def test_whatever_wrote_a_bad_input_is_named(mock, write, writer, name):
    source = f"""
        a, out, bad = upload(floats(1, 2, 3, 4)), allocate(16), floats(nan, 1, 1, 1)
        run(a, a, 2); {write}
        untyped(a)  # It only reads.
        run(a, out, 2)
        """
    run = check(mock, source)
    assert verdict(run.launches[-1]) == (1, False, writer)
    assert name in message(run) and "seq" not in errors_in(run.records)[0] and "with none" not in run.stderr


EXACT = [{"name": "in", "length": "n"}, {"name": "out", "length": "n", "reads": ":0"}, "n", "by"]
DIVIDE = {"kernels": [{"kernel": "divide", "params": EXACT}]}


SCALE = "scale_and_count"
SCALING = {"kernels": [{"kernel": SCALE, "params": [{"name": "data", "type": "float*", "length": "n"}, "n"]}]}


def test_a_nan_that_is_made_in_a_graph(mock):
    """This kernel multiplies by a variable that is 0."""
    source = f"""
        scale = load("{SCALE}", b".version 8.0 .entry {SCALE}(.param .u64 data, .param .u32 n) {{}}")
        a, b = upload(floats(1, 2, 3, 4)), upload(floats(1, 2, 3, 4))
        graph, nodes = make("cuGraphCreate", 0), []
        for data in (a, a, b):
            nodes.append(add_node("cuGraphAddKernelNode_v2", graph, nodes[-1:], node_params(scale, data, 4)))
        executable = instantiate(graph)
        call("cuGraphNodeSetEnabled", executable, nodes[0], 0)
        call("cuGraphLaunch", executable, stream)
        upload(floats(1, 2, float("inf"), 4), b)
        call("cuGraphLaunch", executable, stream)
        run(b, allocate(16), 2)
        """
    run = check(mock, source, layouts=SCALING)
    (finding,) = errors_in(run.records)
    assert (finding["seq"], finding["graph"]) == (3, {"id": 1, "replay": 1, "node": 2})
    assert "1 NaN, the first at [2]" in finding["details"][0] and "infinities but no" in finding["message"]
    assert finding["details"][1].startswith("input data") and "1 infinity" in finding["details"][1]
    assert "a copy from the host" in finding["related"][0]["role"] and finding["related"][1]["seq"] == 4
    assert coverage(run) == "--check-finite checked 5 of 5 launches"


@pytest.mark.parametrize("write", ["run(out, a, 2)", "call('cuMemsetD8_v2', a, 0, c_size_t(16))"])
def test_a_writer_of_good_values_is_not_named_for_an_unseen_write(mock, write):
    source = f"""
        a, out = allocate(16), upload(floats(1, 2, 3, 4))
        {write}; upload_unseen(floats(nan, 4), a); run(a, out, 2)
        """
    run = check(mock, source, layouts=DIVIDE)
    assert verdict(run.launches[-1]) == (1, False, None) and "did not see what wrote" in message(run)


def test_a_writer_is_only_a_guess_after_a_launch_that_was_left_out(mock):
    source = "a = upload(floats(1, 1, 1, 1)); untyped(a, [(a, floats(nan))]); run(a, allocate(16), 2)"
    run = check(mock, source, {"check-finite": True, "kernel": "divide"})
    assert run.launches[0]["input_writer"]["inferred"] and "may have come" in message(run)


@pytest.mark.parametrize(
    ("first", "struct", "reason"),
    [
        ("a", "bytes(64)", "no type"),
        ("bytes(8)", "bytes(a) + bytes(56)", "no type"),
        ("bytes(8)", "struct.pack('Q56x', 0x7E0000000000)", "undecoded"),
    ],
)
def test_no_launch_is_blamed_while_an_input_is_unknown(mock, first, struct, reason):
    source = f"""
        bad = b"\\xff\\x7f" * 4
        a, out = upload(bad), upload(bytes(8))
        pretend(load(TAKES_POINTERS), {first}, out, bytes(12), {struct}, writes=[(out, bad)])
        """
    run = check(mock, source)
    suspect = {"kind": "copy", "seq": 0, "inferred": True} if reason == "no type" else None
    assert verdict(run.launches[0]) == (4, None, suspect) and reason in run.launches[0]["skipped"]
    assert "may only have passed them on" in message(run) and "with none" not in run.stderr
    assert ("a copy from the host" in message(run)) == bool(suspect)


def test_no_launch_is_blamed_whose_inputs_are_behind_a_table_of_pointers(mock):
    table = PAIR | {"fields": [{"name": "in", "type": "float**"}, {"name": "out", "type": "float*"}]}
    source = """
        table, out = upload(bytes(upload(floats(nan)))), upload(floats(1))
        pair = bytes(table) + bytes(out) + bytes(48)
        pretend(load(TAKES_POINTERS), bytes(8), bytes(8), bytes(12), pair, writes=[(out, floats(nan))])
        """
    (launch,) = check(mock, source, layouts={"types": [table]}).launches
    assert verdict(launch) == (1, None, None) and "skipped" in launch


@pytest.mark.parametrize("result", ["nan, nan, nan, nan", "1, 2, 3, nan"])
def test_a_kernel_that_spreads_or_moves_a_nan_in_place_is_not_blamed(mock, result):
    source = f"""
        a = upload(floats(nan, 1, 2, 3))
        pretend(divide, bytes(8), a, 4, floats(1), writes=[(a, floats({result}))])
        """
    run = check(mock, source)
    assert verdict(run.launches[0])[1:] == (None, {"kind": "copy", "seq": 0, "inferred": True})
    assert "may work in place" in message(run)


def test_a_launch_is_not_blamed_for_what_another_thread_writes_behind_its_tensor(mock):
    source = """
        good, both = upload(floats(1)), upload(floats(1, 1))
        behind, context = c_void_p(both.value + 4), make("cuCtxGetCurrent")
        def other():
            call("cuCtxSetCurrent", context); launch(divide, good, behind, 1, floats(0), stream=stream)
        thread = threading.Thread(target=other)
        def work():
            if threading.current_thread() is thread: upload_unseen(floats(nan), behind)
            else: thread.start(), thread.join()
        during_launch(work); launch(divide, good, both, 1, floats(1), stream=stream)
        """
    run = check(mock, "import threading\n" + textwrap.dedent(source))
    assert [verdict(launch)[:2] for launch in run.launches] == [(1, None)] * 2
    assert "another thread" in coverage(run)


STALE = """
good, out = upload(floats(0, 0, 1, 1)), tensor(floats(nan, nan, 5, 5))
pretend(divide, good, out, 4, floats(0), writes=[(out, floats({0}, {0}, 5, 5))])
"""


@pytest.mark.parametrize(("written", "layouts"), [("nan", DIVIDE), ("-nan", None)])
def test_an_output_that_held_nans_already(mock, written, layouts):
    run = check(mock, STALE.format(written), layouts=layouts)
    assert verdict(run.launches[0]) == (2, True, None)
    assert errors_in(run.records)[0]["seq"] == 0 and "2 NaNs from inputs with none" in message(run)


def test_a_computed_nan_shows_in_an_output_that_was_filled_with_others(mock):
    source = """
        x, y = upload(floats(1, 2, 3, 4)), upload(floats(nan, nan, nan, nan))
        pretend(divide, x, y, 4, floats(1), writes=[(y, floats(1, 2, 3) + struct.pack("I", 0x7FFFFFFF))])
        """
    assert verdict(check(mock, source).launches[0]) == (1, True, None)


def test_an_output_of_unknown_length_that_held_the_very_same_nans(mock):
    run = check(mock, STALE.format("nan") + "sink = allocate(16); run(out, sink, 2); read(sink)")
    assert "held the same NaNs" in run.launches[0]["skipped"] and "(launch 0, divide)" in coverage(run)
    assert "may have come from launch 0, divide" in message(run)


def test_garbage_behind_an_input_is_not_called_a_bad_input(mock):
    source = """
        a = tensor(floats(5, 5, nan, nan)); upload(floats(0, 1), a)
        out = upload(bytes(16)); run(a, out, 0, 2); read(out)
        """
    run = check(mock, source)
    assert verdict(run.launches[0]) == (1, None, None) and "behind the tensor" in message(run)


@pytest.mark.parametrize(
    ("behind", "fill", "is_clean", "writer"),
    [
        ("1", "upload_unseen", True, None),
        ("nan", "upload_unseen", None, None),
        ("1", "upload", None, {"kind": "copy", "seq": 1, "inferred": True}),
    ],
)
def test_a_kernel_that_overwrote_nans_is_excused_only_for_garbage(mock, behind, fill, is_clean, writer):
    source = f"""
        x, y, z = upload(floats(1, 1)), tensor(floats(nan, {behind})), allocate(8)
        pretend(divide, x, y, 2, floats(1), writes=[(y, floats(1))])
        {fill}(floats(nan, 1), z)
        pretend(divide, x, z, 2, floats(1), writes=[(z, floats(nan, nan))])
        """
    assert verdict(check(mock, source).launches[1]) == (1, is_clean, writer)


@pytest.mark.parametrize("kind", ["unsigned int", "unsigned long", "int"])
def test_no_launch_is_blamed_for_nans_that_came_packed_in_integers(mock, kind):
    packed = PAIR | {"fields": [{"name": "in", "type": f"{kind} const*"}, {"name": "out", "type": "float*"}]}
    source = """
        a, out = upload(floats(nan, nan)), upload(floats(1, 1))
        pair = bytes(a) + bytes(out) + bytes(48)
        pretend(load(TAKES_POINTERS), bytes(8), bytes(8), bytes(12), pair, writes=[(out, floats(nan, nan))])
        """
    (launch,) = check(mock, source, layouts={"types": [packed]}).launches
    assert verdict(launch) == (2, None, {"kind": "copy", "seq": 0, "inferred": True})


@pytest.mark.parametrize(
    ("last", "writer"),
    [("5", {"kind": "copy", "seq": 0}), ("nan", {"kind": "launch", "seq": 0, "inferred": True})],
)
def test_a_nan_that_lies_between_a_launchs_writes_is_not_surely_its_own(mock, last, writer):
    source = f"""
        a = upload(floats(1, nan, 1, 1))
        untyped(a, [(a, floats(5, nan, 5, {last}))]); run(a, allocate(16), 1)
        """
    assert verdict(check(mock, source).launches[1])[2] == writer


NAN_AMONG_MANY = """
    good, bad, other = upload(floats(0, 0, 0, 0)), upload(floats(1, 1, 1, 1)), upload(floats(1, 1, 1, 1))
    for index in range(151):
        run(good, bad, 0) if index == 50 else run(good, other, 1)
    """


def test_last_keeps_the_launch_that_the_message_names(mock):
    run = check(mock, NAN_AMONG_MANY, {"check-finite": True, "last": "2"})
    assert [(each["seq"], each["label"]) for each in errors_in(run.records)] == [(50, "divide")]
    assert [launch["seq"] for launch in run.launches] == [50, 149, 150]
    assert (run.end["recorded"], run.end["filtered"], run.end["complete"]) == (3, 148, True)


@pytest.mark.parametrize("more", [{}, {"last": "120"}])
def test_a_full_log_keeps_the_launch_that_the_message_names(mock, more):
    run = check(mock, NAN_AMONG_MANY, {"check-finite": True, "max-size": "30kB", "stack": True} | more)
    assert [(each["seq"], each["label"]) for each in errors_in(run.records)] == [(50, "divide")]
    (culprit,) = (launch for launch in run.launches if "wrote_nonfinite" in launch)
    earlier = {(record["type"], record.get("id")) for record in run.records[: run.records.index(culprit)]}
    assert {("kernel", culprit["kernel_id"]), ("stack", culprit["stack_id"])} <= earlier
    assert (culprit["seq"], run.launches[-1]["seq"], run.end["complete"]) == (50, 150, False)
    assert coverage(run) == "--check-finite checked 151 of 151 launches"


OVERFLOW = """
x, big, bad, out = upload(floats(1, 2, -3, 4)), allocate(16), allocate(16), allocate(16)
for _ in range(3):
    run(x, big, 0)
    pretend(divide, big, bad, 4, floats(1), writes=[(bad, floats(1, nan, 1, nan))])
    for _ in range(5): run(bad, out, 2)
"""


def test_a_report_has_the_output_the_inputs_the_infinity_and_the_spread(mock):
    run = check(mock, OVERFLOW, layouts=DIVIDE)
    (finding,) = errors_in(run.records)
    assert (finding["seq"], finding["count"]) == (1, 3)
    assert finding["details"] == [
        "output out (buf3) float32: 2 NaNs, the first at [1], the others from 1 to 1",
        "input in (buf2) float32: 4 infinities, the first at [0]",
        "They spread to 15 more launches",
    ]
    assert [(each["role"], each["seq"]) for each in finding["related"]] == [
        ("an infinity that went in was made by", 0),
        ("last passed on by", 20),
    ]
    assert [launch["seq"] for launch in run.launches[:3] if "scans" in launch] == [1, 2]
    (again,) = map(json.loads, mock.kspy("check", "--json", mock.log, status=1).stdout.splitlines())
    assert (again["details"], again["count"]) == (finding["details"], 3)


def test_check_inf_folds_the_nan_under_its_infinity(mock):
    run = check(mock, OVERFLOW, {"check-inf": True}, DIVIDE)
    assert message(run) == "divide made 4 infinities from inputs with none"


def test_a_log_that_has_only_the_fields_of_launches(mock):
    run = check(mock, OVERFLOW, layouts=DIVIDE)
    mock.log.write_text("".join(json.dumps(launch) + "\n" for launch in run.launches))
    (finding,) = map(json.loads, mock.kspy("check", "--json", mock.log, status=1).stdout.splitlines())
    assert (finding["seq"], finding["count"], finding["related"][0]["count"]) == (1, 3, 15)


@pytest.mark.parametrize("other", ["values", "stats", "sync", "hash", "locate", "time"])
def test_it_goes_with_the_other_options(mock, other):
    run = check(mock, OVERFLOW, {"check-finite": True, other: "data" if other == "values" else True}, DIVIDE)
    assert [each["seq"] for each in errors_in(run.records)] == [1] and verdict(run.launches[1]) == (
        2,
        True,
        None,
    )


def test_nans_that_come_back_from_pinned_memory_keep_their_source(mock):
    source = """
        a, pinned, size = allocate(16), make("cuMemAllocHost_v2", c_size_t(16)), c_size_t(16)
        run(upload(floats(0, 1, 1, 1)), a, 0)
        call("cuMemcpyDtoH_v2", pinned, a, size); call("cuMemcpyHtoD_v2", a, pinned, size)
        run(a, allocate(16), 2)
        """
    (finding,) = errors_in(check(mock, source, layouts=DIVIDE).records)
    assert (finding["seq"], finding["related"][0]["seq"]) == (0, 1)


def test_a_huge_input_is_pointed_out(mock):
    source = """
        out = allocate(4)
        pretend(divide, upload(floats(1e21)), out, 1, floats(1), writes=[(out, floats(nan))])
        """
    (finding,) = errors_in(check(mock, source, layouts=DIVIDE).records)
    assert "its products overflow" in finding["remedy"]


def test_a_multicast_object_is_not_read(mock):
    source = """
        size, zero, handle = c_size_t(4096), c_size_t(0), c_uint64(7)
        call("cuMulticastAddDevice", handle, 0)
        for memory in (c_uint64(8), handle):
            address = make("cuMemAddressReserve", size, zero, None, zero)
            call("cuMemMap", address, size, zero, memory, zero)
            run(address, address, 1)
        """
    plain, multicast = check(mock, source).launches
    assert "skipped" not in plain and "in no buffer" in multicast["skipped"]


STUCK = """
from steps import order, other, steps
a, out = upload(floats(0, 1, 1, 1)), allocate(16)
order.value = -1
steps(1, on=other)
launch(divide, a, out, 4, floats(1), stream=other)
run(a, allocate(16), 0)
wait_for_test()
"""


def test_a_hang_and_a_kill_leave_the_records_and_the_other_streams_findings(mock):
    process = mock.start(script(START + STUCK), {"check-finite": True}, {"MOCK_MAY_WAIT": "1"})
    await_ready(process)
    (traced,) = wait_until(lambda: of_type(mock.records_so_far(), "process"))
    mock.kspy("ctl", traced["pid"], "dump")
    assert ["skipped" in launch for launch in of_type(mock.records_so_far(), "launch")] == [False, True, True]
    os.kill(traced["pid"], signal.SIGKILL)
    run = mock.finish(process, None, log=mock.log)
    assert [each["seq"] for each in errors_in(run.records)] == [
        2
    ] and "had not finished it when the trace ended" in coverage(run)


def test_a_finding_is_printed_while_the_program_waits(mock):
    source = "run(upload(floats(0, 1, 1, 1)), tensor(bytes(16)), 0); wait_for_test()"
    process = mock.start(script(START + source), {"check-finite": True}, {"MOCK_MAY_WAIT": "1"})
    await_ready(process)
    (finding,) = wait_until(lambda: of_type(mock.records_so_far(), "finding"))
    proceed(process)
    assert finding["seq"] == 0 and mock.finish(process).stderr.count("error: nan: ") == 1


def test_a_stuck_stream_holds_a_launch_up_once_and_leaves_room_for_others(mock):
    source = """
        from steps import order, other, steps
        a, out, order.value = upload(floats(0, 1, 1, 1)), allocate(1 << 20), -1
        steps(1, on=other)
        for _ in range(500): launch(divide, a, out, 4, floats(1), stream=other)
        run(a, allocate(1 << 20), 0)
        """
    run = check(mock, source)
    assert [each["seq"] for each in errors_in(run.records)] == [501]
    assert "no room" in run.launches[500]["skipped"] and "after 10 s" in run.launches[1]["skipped"]


def on_pytorch(tracer, source, option="check-finite"):
    prelude = "from nonfinite_cases import *\n"
    return tracer.trace(torch_on_mock(prelude + textwrap.dedent(source)), {option: True})


@pytest.mark.parametrize("option", ["check-finite", "check-inf"])
def test_masks_removals_garbage_and_a_handled_overflow_are_quiet(pytorch, option):
    run = on_pytorch(pytorch, "with launching(is_faithful=True): healthy()", option)
    assert errors_in(run.records) == [], why_judged(run)
    assert {each["fate"] for each in of_type(run.records, "nonfinite")} == {"removed", "skipped_step"}


def test_what_a_where_or_a_scaler_does_not_mend(pytorch):
    run = on_pytorch(pytorch, "with launching(is_faithful=True): harmful()")
    operators = {launch["seq"]: launch["op"] for launch in run.launches}
    facts = {(operators[each["seq"]], each["fate"]) for each in of_type(run.records, "nonfinite")}
    assert {op for op, fate in facts if fate not in ("removed", "skipped_step")} == {
        "aten::sqrt",
        "aten::_softmax",
        "aten::mul",
        "aten::log",
    }, why_judged(run)
    assert ("aten::mul", "scale_exhausted") in facts and "a mask of -inf" in json.dumps(
        of_type(run.records, "nonfinite")
    )


OPERATORS = """
ours = torch.library.Library("ours", "DEF")
def define(schema, function, key="CompositeExplicitAutograd"):
    ours.impl(ours.define(schema), function, key)
def store(values, y, *inputs):
    wanted = torch.tensor(values)
    during_launch(lambda: ctypes.memmove(y.data_ptr(), wanted.data_ptr(), y.nbytes))
    launch_on(*inputs, y)
    library.mock_during_launch(None)
    return y
def block(count, left):
    return on_gpu(torch.full((128,), left))[:count]
def staged(x):
    workspace = on_gpu(torch.empty(1024, dtype=torch.uint8))
    launch_on(x, workspace)
    return store([NAN, NAN], block(2, NAN), workspace)
define("give(Tensor x, float[] y, float left) -> Tensor", lambda x, y, left: store(y, block(len(y), left), x))
define("staged(Tensor x) -> Tensor", staged)
give, x = torch.ops.ours.give, on_gpu(torch.ones(4))
"""


def fates(run):
    return {each["seq"]: (each["cause"], each["fate"]) for each in of_type(run.records, "nonfinite")}


def test_blocks_that_held_the_same_nans_break_no_trail(pytorch):
    source = """
made = give(x, [1, NAN], 0)
give(give(give(made, [NAN, NAN, 1], NAN), [NAN], NAN), [0], NAN)
loss = give(x, [NAN], NAN)
give(torch.ops.ours.staged(loss), [NAN], 0)
"""
    run = on_pytorch(pytorch, OPERATORS + source)
    assert [verdict(launch)[:2] for launch in run.launches] == [
        *[(1, True), (2, False), (1, False), (None, None)],
        *[(1, True), (None, None), (None, None), (1, False)],
    ]
    assert run.launches[1]["scans"][0]["nans"] == 2
    assert fates(run) == {0: ("made", "removed"), 4: ("made", "stayed")}, why_judged(run)


@pytest.mark.parametrize(("pause", "slowness"), [(3.5, 0), (0, 0.02)], ids=["pause", "crawl"])
def test_nans_do_not_age_while_the_program_waits_for_the_reader(pytorch, pause, slowness):
    source = """
made = give(x, [1, NAN], 0)
kept = [give(x, [1], 0) for _ in range(300)]
give(made, [0], 0)
"""
    os.mkfifo(pytorch.log)
    command = torch_on_mock("from nonfinite_cases import *\n" + OPERATORS + source)
    process, records = pytorch.start(command, {"check-finite": True}), []
    with pytorch.log.open() as log:
        for record in map(json.loads, log):
            records.append(record)
            if record["type"] == "launch":
                time.sleep(slowness if record["seq"] else pause)
    pytorch.finish(process)
    assert [each["fate"] for each in of_type(records, "nonfinite")] == ["removed"]


def test_what_an_operator_fills_in_or_leaves_alone(pytorch):
    source = """
define("mean(Tensor x) -> Tensor", lambda x: torch.empty(()).fill_(NAN), "CompositeImplicitAutograd")
define("norm(Tensor x, Tensor running_mean) -> Tensor", lambda x, _: store([1.0], block(1, 0.0), x))
torch.ops.ours.norm(x, on_gpu(torch.zeros(4)))
with launching(is_faithful=True):
    torch.ops.ours.mean(x)
    torch.empty(4).fill_(INF).mul(0)
"""
    run = on_pytorch(pytorch, OPERATORS + source)
    assert coverage(run) == "--check-finite checked 4 of 4 launches"
    assert fates(run) == {1: ("made", "stayed"), 3: ("made", "stayed")}, why_judged(run)
    assert (
        of_type(run.records, "nonfinite")[-1]["related"][0]["role"] == "an infinity that went in was made by"
    )


def test_an_operators_nans_are_charged_through_its_workspace(pytorch):
    source = """
        ours = torch.library.Library("ours", "DEF")
        ours.define("convolve(Tensor x, float value) -> Tensor")
        def convolve(x, value):
            workspace = on_gpu(torch.empty(1024, dtype=torch.uint8))
            ctypes.memset(workspace.data_ptr(), 255, 1024)
            wanted, y = torch.full_like(x, value), on_gpu(torch.zeros_like(x))
            launch_on(x, workspace)
            launch_on(workspace, workspace[512:])
            during_launch(lambda: ctypes.memmove(y.data_ptr(), wanted.data_ptr(), y.nbytes))
            launch_on(workspace[512:], y)
            library.mock_during_launch(None)
            return y
        ours.impl("convolve", convolve, "CompositeExplicitAutograd")
        x = on_gpu(torch.arange(15, dtype=torch.bfloat16).reshape(3, 5))
        torch.ops.ours.convolve(torch.ops.ours.convolve(torch.ops.ours.convolve(x, 1), NAN), NAN)
        """
    run = on_pytorch(pytorch, source)
    assert {launch["seq"]: verdict(launch)[:2] for launch in run.launches if "wrote_nonfinite" in launch} == {
        4: (15, True),
        7: (15, False),
    }
    (finding,) = errors_in(run.records)
    assert "bfloat16[3, 5]: 15 NaNs, the first at [0, 0]" in finding["details"][0]
    assert "bfloat16[3, 5]: from 1 to 1" in finding["details"][1]
    assert coverage(run) == "--check-finite checked 9 of 9 launches"


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize(("element", "dtype", "nans"), [("float", "float32", 1), ("float16", "float16", 2)])
def test_an_extern_c_kernel_has_the_types_of_nvrtcs_source(mock, element, dtype, nans):
    source = f"""
        from nvrtc import build
        assert os.environ["CUPY_CACHE_IN_MEMORY"] == "1"
        code = build("root", source='''
            struct float16 {{ short bits; }};
            template <class T, int N, bool, bool>
            struct CArray {{ T* data; long size, shape[N], strides[N]; }};
            extern "C" __global__ void NAME(
                const float* x, CArray<{element}, 1, 1, 1> y, const CArray<{element}, 1, 0, 1> z) {{}}''')
        x, y, z = upload(floats(-1, 4)), upload(floats(0, 0, 0, 0)), upload(floats(0, 0, 0, 0))
        arrays = [bytes(each) + struct.pack("3q", 2, 2, 4) for each in (y, z)]
        pretend(load("root", code), x, *arrays, writes=[(y, bytes([255, 127] * 2))])
        """
    run = check(mock, source)
    (finding,) = errors_in(run.records)
    assert f"root made {nans} NaN" in finding["message"], finding
    assert [argument["name"] for argument in run.launches[0]["args"]] == ["x", "y", "z"]
    (kernel,) = of_type(run.records, "kernel")
    assert [each["offset"] for each in kernel["read_only"]] == [0, 40]
    assert dtype in finding["details"][0] and "from -1 to 4" in finding["details"][1], finding
