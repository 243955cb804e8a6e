"""--locate, faults and hangs. tests/support/steps.py has the kernel."""

import json
import os
import re
import signal
import textwrap
import time

import pytest

from harness import (
    await_full,
    await_ready,
    findings_in,
    of_type,
    parse,
    proceed,
    script,
    stopped,
    values,
    wait_until,
)

LOCATE = {"locate": True}
MAY_WAIT = {"MOCK_MAY_WAIT": "1", "MOCK_PROGRAM_SYNCHRONIZES": "1"}
PROGRAM_WAITS = {"MOCK_PROGRAM_SYNCHRONIZES": "1"}
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
ONE_FAULT = "order.value = 3; steps(1, 2, 3, 4, 5); sync()"


def program(tracer, source, *arguments):
    """Its lines are those of job.py, so that `caller` can be checked."""
    (tracer.folder / "job.py").write_text(textwrap.dedent(source).strip() + "\n")
    return script("from steps import *\nexec(compile(open('job.py').read(), 'job.py', 'exec'))", *arguments)


def trace(tracer, source, options=LOCATE, env=PROGRAM_WAITS, status=0):
    return tracer.trace(program(tracer, source), options | {"force": True}, env, status)


def findings(run):
    return findings_in(run.records)


def the_finding(run, kind):
    assert [finding["kind"] for finding in findings(run)] == [kind], run.stderr
    return findings(run)[0]


def related(finding, role):
    return [each for each in finding.get("related", []) if each["role"].startswith(role)]


def candidates(finding):
    assert "seq" not in finding, finding
    return sorted(each.get("seq", -1) for each in related(finding, "candidate"))


def unended(run, state):
    return [record for record in of_type(run.records, "unended") if record["state"] == state]


def coverage(run):
    last = [each for each in of_type(run.records, "coverage") if each["option"] == "--locate"][-1]
    return last["checked"], {each["reason"]: each["count"] for each in last.get("unchecked", [])}


def test_a_fault_is_charged_to_its_launch(driver):
    source = """
        order.value = 300
        steps(*range(1, 300))
        steps(300)
        steps(*range(301, 400))
        sync()
        steps(400, 401)
        """
    run = trace(driver, source)
    finding = the_finding(run, "fault")
    assert (finding["seq"], finding["label"], finding["severity"]) == (299, "step", "error")
    assert "300)" in finding["call"] and "illegal memory access" in finding["message"]
    assert run.stdout == "700\n" and len(of_type(run.records, "fault")) == 1
    assert related(finding, "failed afterwards") and coverage(run)[0] == 299
    again = parse(driver.kspy("check", "--json", driver.log, status=1).stdout)
    assert [(each["kind"], each["seq"]) for each in again] == [("fault", 299)]


def test_a_faults_report_has_the_sizes_of_its_buffers_and_says_what_did_not_end(driver):
    run = trace(driver, ONE_FAULT)
    buffer = unended(run, "running")[0]["args"][0]["buffer"]
    assert the_finding(run, "fault")["details"] == [
        f"it was given buf{buffer['id']} of {buffer['size']:,} bytes"
    ]
    text = driver.kspy("check", driver.log, status=1).stdout
    assert re.search(
        r"Checked: 2 of \d launches, with --locate. \d did not end, because of the fault\n", text
    ), text


def test_the_fixed_twin_is_checked_in_full(driver):
    source = (
        "steps(1, 2); steps(3, on=other); call('cuGraphLaunch', instantiate(chain(4, 5)[0]), stream); sync()"
    )
    run = trace(driver, source)
    assert (findings(run), of_type(run.records, "unended"), coverage(run)) == ([], [], (5, {}))
    driver.kspy("check", driver.log)


@pytest.mark.parametrize(
    "notices",
    [
        "library.cuCtxSynchronize_v2(None)",
        "library.cuStreamSynchronize(stream)",
        "resolve('cuStreamSynchronize', 'v2', per_thread=True)(stream)",
        "library.cuStreamQuery(stream)",
        "library.cuEventQuery(None)",
        "library.cuEventSynchronize(None)",
        "library.cuMemcpyDtoH_v2(control, control, c_size_t(4))",
        "library.cuMemFree_v2(control)",
    ],
)
def test_without_the_option_any_call_reports_a_fault_once_and_blames_no_launch(mock, notices):
    run = trace(mock, f"order.value = 2; steps(1, 2); {notices}; {notices}; os.abort()", {}, MAY_WAIT, -6)
    (fault,), finding = of_type(run.records, "fault"), the_finding(run, "fault")
    assert (fault["status"], fault["api"]) == (
        "CUDA_ERROR_ILLEGAL_ADDRESS",
        re.search("cu[a-zA-Z]+", notices)[0],
    )
    assert candidates(finding) == [] and "--locate" in finding["remedy"] and "--locate" in run.messages[-1]


@pytest.mark.parametrize(
    "options",
    [
        {"last": 1},
        {"paused": True},
        {"kernel": "absent"},
        {"every": 5},
        {"time": True},
        {"sync": True},
        {"hash": True},
        {"capture": "saved", "output": None},
        {"check-finite": True},
        {"tensors": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_it_combines_with_other_options(mock, options):
    if "capture" in options:
        mock.log = mock.folder / "saved/log.jsonl"
    run = trace(mock, ONE_FAULT + "; os.abort()", LOCATE | options, MAY_WAIT, -6)
    (culprit,) = unended(run, "running")
    assert (the_finding(run, "fault")["seq"], values(culprit)[1], "buffer" in culprit["args"][0]) == (
        2,
        3,
        True,
    )


def test_a_full_log_keeps_the_facts(mock):
    run = trace(
        mock, "steps(*[9] * 300);" + ONE_FAULT + "; steps(*[9] * 3000)", LOCATE | {"max-size": "50kB"}
    )
    assert of_type(run.records, "gap") and unended(run, "running")[0]["seq"] == 302
    assert parse(mock.kspy("check", "--json", mock.log, status=1).stdout)[0]["seq"] == 302


def test_times_are_those_of_the_programs_kernels(mock):
    source = """
        graph, nodes = chain(1, 2)
        add_node("cuGraphAddChildGraphNode", graph, nodes[-1:], chain(3)[0])
        call("cuGraphLaunch", instantiate(graph), stream)
        launch(STEP, control, 4, grid=7, stream=stream)
        """
    run = trace(mock, source, LOCATE | {"time": True})
    assert [launch["gpu_duration_ns"] for launch in run.launches] == [1000, 1000, 1000, 7000]


def test_launches_that_block(driver):
    run = trace(driver, ONE_FAULT, env=PROGRAM_WAITS | {"CUDA_LAUNCH_BLOCKING": "1"})
    finding = the_finding(run, "fault")
    (later,) = related(finding, "failed afterwards")
    assert (finding["seq"], later["seq"], later["count"]) == (2, 3, 2)


@pytest.mark.parametrize("options", [{}, {"check-finite": True}], ids=str)
def test_a_launch_that_only_returns_the_error_is_not_blamed(mock, options):
    run = trace(mock, "order.value = 1; steps(1, on=other); await_fault()", LOCATE | options, MAY_WAIT)
    finding = the_finding(run, "fault")
    assert related(finding, "failed afterwards") == []
    assert (finding["seq"], related(finding, "returned the error")[0]["seq"]) == (0, 1)


@pytest.mark.parametrize("is_old_log", [False, True])
def test_sync_alone_gives_the_same_finding(mock, is_old_log):
    def findings_of(source):
        run = trace(mock, source, {"sync": True}, MAY_WAIT)
        assert ("--locate" in run.messages[-1]) == ("cuGraphLaunch" in source)
        kept = [
            each for each in run.records if each["type"] not in ("finding", "unended", "fault", "coverage")
        ]
        (mock.folder / "old.jsonl").write_text("".join(json.dumps(record) + "\n" for record in kept))
        (finding,) = parse(
            mock.kspy("check", "--json", "old.jsonl" if is_old_log else mock.log, status=1).stdout
        )
        return finding

    assert findings_of(ONE_FAULT)["seq"] == 2
    in_graph = findings_of(
        "order.value = 2; call('cuGraphLaunch', instantiate(chain(1, 2)[0]), stream); sync()"
    )
    assert candidates(in_graph) == [0, 1] and "--locate" in in_graph["remedy"]
    assert in_graph["details"] == ["a candidate is listed because it is in the graph that failed"]


def test_two_streams_give_candidates(driver):
    source = """
        second = c_void_p(control.value + 64)
        order.value, c_int.from_address(second.value).value = -1, 2
        steps(1, on=other)
        steps(2, 3, pointer=second)
        print(library.cuStreamSynchronize(stream))
        """
    assert candidates(the_finding(trace(driver, source), "fault")) == [0, 1]


def test_a_stream_that_is_held_up_is_not_blamed_on_its_next_launch(driver):
    source = """
        c_int.from_address(control.value + 64).value = 0
        steps(1, on=other), sync()
        call("cuStreamWaitValue32_v2", other, c_void_p(control.value + 64), 1, 0)
        launch(STEP, control, 7, grid=0, stream=other)
        steps(2, on=other)
        order.value = 3
        steps(3)
        library.cuStreamSynchronize(stream)
        """
    run = trace(driver, source)
    assert [each["seq"] for each in findings(run) if each["kind"] == "fault"] == [3]
    assert [record["seq"] for record in unended(run, "queued")] == [2]


@pytest.mark.parametrize(
    ("pointer", "error", "note"),
    [
        ("c_void_p()", "illegal", "argument 1 is null"),
        ("c_void_p(0xDEAD000)", "illegal", "0xdead000, which is in no buffer"),
        ("c_void_p(control.value + 2)", "misaligned", "aligned to only 2 bytes"),
        ("freed", "illegal", "had been freed"),
    ],
)
def test_what_is_odd_about_a_pointer_is_said(driver, pointer, error, note):
    source = f"""
        steps(1)
        freed = upload(struct.pack("i", 2), allocate(1 << 26))
        call("cuMemFree_v2", freed)
        steps(2, pointer={pointer}), sync()
        """
    finding = the_finding(trace(driver, source), "fault")
    assert finding["seq"] == 1 and error in finding["message"] and note in finding["details"][0], finding
    cures = {"freed": "Keep that memory", "c_void_p(0xDEAD000)": "If that is the host's memory"}
    assert finding["remedy"].startswith(cures.get(pointer, "Check")), finding


@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 0), ("call('cuDevicePrimaryCtxReset_v2', 0)", 0), (f"time.sleep(3); {KILL}", -9)],
    ids=["exit", "reset", "kill"],
)
def test_a_fault_that_the_program_never_notices(driver, ending, status):
    run = trace(driver, f"order.value = 2; steps(1, 2, 3); {ending}", status=status)
    assert the_finding(run, "fault")["seq"] == 1


def test_a_fault_in_a_kernel_of_pytorchs_says_how_to_see_its_tensors(mock):
    run = trace(mock, ONE_FAULT)
    assert "--tensors" not in the_finding(run, "fault")["remedy"]
    facts = [
        each | {"name": "at::native::step"} for each in run.records if each["type"] in ("unended", "fault")
    ]
    (mock.folder / "torch.jsonl").write_text("".join(json.dumps(record) + "\n" for record in facts))
    assert "With --tensors" in mock.kspy("check", "torch.jsonl", status=1).stdout


def test_a_context_takes_its_launches_and_its_fault_with_it(mock):
    source = """
        for tag in (1, 2):
            order.value = tag
            steps(1, 2, 3), sync()
            call("cuDevicePrimaryCtxReset_v2", 0)
        order.value = 0
        steps(4), sync()
        """
    run = trace(mock, source)
    assert [record["seq"] for record in unended(run, "running")] == [0, 4]
    assert (the_finding(run, "fault")["count"], coverage(run)[0]) == (2, 2)


def test_a_graphs_kernel_has_the_line_that_captured_it_and_the_arguments_of_its_replay(driver):
    source = """
        def work():
            library.cuLaunchKernel(STEP, 1, 1, 1, 1, 1, 1, 0, stream, pointers([control, 1]), None)
            library.cuLaunchKernel(STEP, 1, 1, 1, 1, 1, 1, 0, stream, pointers([control, 2]), None)
            library.cuLaunchKernel(STEP, 1, 1, 1, 1, 1, 1, 0, stream, pointers([control, 3]), None)
        executable = instantiate(capture(stream, work))
        call("cuGraphLaunch", executable, stream), sync()
        order.value = 2
        library.cuGraphLaunch(executable, stream)
        library.cuGraphExecUpdate_v2(executable, chain(7, 8, 9)[0], ctypes.create_string_buffer(64))
        library.cuGraphLaunch(executable, stream)
        library.cuGraphExecDestroy(executable), sync()
        """
    finding = the_finding(trace(driver, source), "fault")
    assert (finding["seq"], finding["graph"]) == (4, {"id": 1, "replay": 1, "node": 1}) and ", 2)" in finding[
        "call"
    ]
    assert (finding["caller"], related(finding, "replayed")[0]["caller"]) == ("job.py:3", "job.py:8")


RANDOM_GRAPH = """
    import random
    chance, tags = random.Random(int(sys.argv[1])), iter(range(1, 100))
    def build(depth):
        graph, nodes = make("cuGraphCreate", 0), []
        for _ in range(chance.randint(2, 4) if depth else 7):
            after = chance.sample(nodes[-3:], chance.randint(0, len(nodes[-2:])))
            kind = chance.random()
            if kind < 0.25 and depth < 2:
                nodes.append(add_node("cuGraphAddChildGraphNode", graph, after, build(depth + 1)))
            elif kind < 0.4:
                nodes.append(add_node("cuGraphAddEmptyNode", graph, after))
            else:
                nodes.append(step_node(graph, next(tags), *after))
        return graph
    def listed(name, handle):
        room, count = (c_void_p * 99)(), c_size_t(99)
        call(name, handle, room, byref(count))
        return [c_void_p(each) for each in room[: count.value]]
    def contents(graph):
        for node in listed("cuGraphGetNodes", graph):
            kind, child = c_int(), c_void_p()
            call("cuGraphNodeGetType", node, byref(kind))
            yield node.value, kind.value, [each.value for each in listed("cuGraphNodeGetDependencies", node)]
            if kind.value == 4:
                call("cuGraphChildGraphNodeGetGraph", node, byref(child))
                yield from contents(child)
    graph = build(0)
    before = list(contents(graph))
    executable = instantiate(graph)
    assert list(contents(graph)) == before
    for tag in range(1, next(tags)):
        order.value = -tag
        call("cuGraphLaunch", executable, stream)
        wait_for_test()
        order.value = 0
        call("cuCtxSynchronize")
    """


@pytest.mark.parametrize("seed", range(6))
def test_each_kernel_of_a_random_graph_is_named_when_it_is_the_one_that_stops(driver, seed):
    process = driver.start(program(driver, RANDOM_GRAPH, seed), LOCATE, PROGRAM_WAITS)
    tag = 0

    def is_named():
        return re.findall(r"is in launch .*step<<<1, 1>>>\(\w+, (\d+)\)", where(driver, process)) == [
            str(tag)
        ]

    while process.stdout.readline() == "ready\n":
        tag += 1
        # A real GPU takes a moment to get there.
        assert wait_until(is_named) if driver.is_real else is_named(), where(driver, process)
        proceed(process)
    run = driver.finish(process, log=driver.log)
    assert tag > 2 and (findings(run), coverage(run)) == ([], (tag * tag, {}))


def test_a_fault_in_a_child_graph(driver):
    source = """
        graph, nodes = chain(1)
        step_node(graph, 4, add_node("cuGraphAddChildGraphNode", graph, nodes, chain(2, 3)[0]))
        order.value = 3
        call("cuGraphLaunch", instantiate(graph), stream), sync()
        """
    assert the_finding(trace(driver, source), "fault")["graph"]["node"] == 2


@pytest.mark.parametrize(
    ("node_type", "seqs", "reason"), [(10, [0, 1, 2], "allocates memory"), (13, [-1, 1], "conditional")]
)
def test_a_graph_with_kernels_that_have_no_marks_gives_candidates(mock, node_type, seqs, reason):
    source = f"""
        graph, order.value = chain(1, 2, 3)[0], 2
        library.mock_add_node(graph, {node_type})
        call("cuGraphLaunch", instantiate(graph), stream), sync()
        """
    finding = the_finding(trace(mock, source), "fault")
    assert candidates(finding) == seqs and reason in finding["details"][0]


def test_launches_without_marks_are_candidates_since_the_last_wait(mock):
    source = """
        os.environ.update(MOCK_REFUSES="cuModuleLoadData", MOCK_REFUSES_WITH="2")
        steps(1, 2), sync()
        order.value = 4
        steps(3, 4, 5), sync()
        """
    run = trace(mock, source)
    assert candidates(the_finding(run, "fault")) == [2, 3, 4] and coverage(run) == (0, {"it has no mark": 5})


@pytest.mark.parametrize("byte", [0, 0x44, 0xFF])
def test_marks_that_the_program_has_overwritten_blame_nothing(mock, byte):
    source = f"""
        order.value = 2
        steps(1, 2, 3)
        maps = [line.split() for line in open("/proc/self/maps") if "kspy-ring" in line]
        pinned = max(maps, key=lambda words: int(words[2], 16))[0]
        ctypes.memset(int(pinned.split("-")[0], 16), {byte}, 5 << 20)
        sync()
        """
    assert 1 in candidates(the_finding(trace(mock, source), "fault"))


def where(tracer, process, pid=None):
    return tracer.kspy("ctl", pid or process.pid, "where").stdout


def pid_in(text):
    return int(re.search(r"pid (\d+)", text)[1])


HANG = """
    steps(1), sync()
    order.value = -2
    launch(STEP, control, 2, stream=stream)
    steps(3, 4)
    library.cuStreamSynchronize(stream)
    """


@pytest.mark.parametrize("options", [{}, {"last": 1}, {"sync": True}], ids=str)
def test_a_hang_is_shown_while_it_lasts_and_found_after_sigkill(driver, options):
    process = driver.start(program(driver, HANG), LOCATE | options, MAY_WAIT)
    assert process.stdout.readline() == "0\n"
    time.sleep(1.2)
    text = wait_until(lambda: re.search(r"(?s).*is in launch 1 for [1-9][\d.]+s.*", where(driver, process)))[
        0
    ]
    assert re.search(r"step<<<1, 1>>>\(buf\d+, 2\)  // at ", text), text
    waits = "cuLaunchKernel" if "sync" in options else "cuStreamSynchronize at job.py:5"
    assert f"waits in {waits}" in text, text
    os.kill(pid_in(text), signal.SIGKILL)
    run = driver.finish(process, -9, log=driver.log)
    finding = the_finding(run, "hang")
    assert finding["seq"] == 1 and related(finding, "waited for") and "step" in run.stderr
    assert parse(driver.kspy("check", "--json", driver.log, status=1).stdout)[0]["seq"] == 1


@pytest.mark.parametrize("options", [{}, {"last": 1}, {"skip": 1}], ids=str)
def test_sync_alone_names_a_hang_if_it_has_waited_for_all_other_launches(driver, options):
    source = "steps(1), signal.alarm(3); order.value = -2; steps(2, 3)"
    run = trace(driver, source, {"sync": True} | options, MAY_WAIT, -signal.SIGALRM)
    finding = the_finding(run, "hang")
    assert candidates(finding) == [1] if "skip" in options else finding["seq"] == 1, finding
    assert "error: hang" in run.messages[-1]
    text = driver.kspy("check", driver.log, status=1).stdout
    assert text.count("error: hang") == 1 and "Not checked: hangs" not in text, text


def test_sync_takes_a_long_load_of_code_for_no_hang(mock):
    source = f"steps(1), during_launch(lambda: (time.sleep(1.2), {KILL})), steps(2)"
    run = trace(mock, "from cuda_driver import during_launch; " + source, {"sync": True}, MAY_WAIT, -9)
    assert (run.launches[1]["status"], run.launches[1].get("awaited"), findings(run)) == (
        "unfinished",
        None,
        [],
    )
    text = mock.kspy("check", mock.log).stdout
    assert "error: hang" not in text and "the process ended inside it" in text, text


def test_sync_times_a_hang_from_the_end_of_the_load(mock):
    source = """
        from cuda_driver import during_launch
        during_launch(lambda: (time.sleep(1.2), signal.alarm(3)))
        order.value = -1
        steps(1)
        """
    run = trace(mock, source, {"sync": True}, MAY_WAIT, -signal.SIGALRM)
    (launch,), (end,) = run.launches, of_type(run.records, "end")
    assert launch["awaited"] == "kernel"
    assert launch["awaited_ns"] / 1000 < end["time_us"] - launch["time_us"] - 1.1e6
    seconds = float(re.search(r"this launch for ([\d.]+)s", the_finding(run, "hang")["message"])[1])
    assert seconds == pytest.approx(launch["awaited_ns"] / 1e9, abs=0.1)


def test_sync_does_not_count_the_time_after_the_death(mock):
    process = mock.start(program(mock, "order.value = -1; steps(1)"), {"sync": True}, MAY_WAIT)
    collector = wait_until(mock.records_so_far)[0]["collector_pid"]
    text = wait_until(
        lambda: re.search(r"(?s).*waits in .* for ([5-9]\d\dms|[\d.]+s)", where(mock, process))
    )[0]
    with stopped(collector):
        os.kill(pid_in(text), signal.SIGKILL)
        killed_us = time.time() * 1e6
        time.sleep(1.2)
    (launch,) = mock.finish(process, -9, log=mock.log).launches
    assert 0 < launch["awaited_ns"] / 1000 < killed_us - launch["time_us"]


def killed_while_unread(mock, source, options, by=signal.SIGKILL):
    """The program waits for the test once, and then fills the pipe. Any signal but SIGKILL is its own."""
    os.mkfifo(mock.log)
    process = mock.start(program(mock, source), options, MAY_WAIT)
    with mock.log.open() as log:
        await_ready(process)
        pid = pid_in(where(mock, process))
        proceed(process)
        await_full(mock.log)
        if by == signal.SIGKILL:
            time.sleep(3)
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not os.path.exists(f"/proc/{pid}"))
        text = log.read()
    mock.finish(process, -by)
    return [(each["kind"], each.get("seq")) for each in findings_in(parse(text))]


@pytest.mark.parametrize("options", [{}, {"check-finite": True}], ids=str)
def test_a_hang_goes_on_while_the_log_is_not_read(mock, options):
    source = "order.value = -1; steps(1), wait_for_test(), steps(*[2] * 500, on=other), sync()"
    assert killed_while_unread(mock, source, LOCATE | options) == [("hang", 0)]


# The pause is for the collector, which has the pipe to fill before it could see the last launch.
UNREAD = "steps(1), wait_for_test(), steps(*[2] * 500, on=other), time.sleep(0.3); order.value = -3; "


@pytest.mark.parametrize("then", ["sync()", "steps(4), time.sleep(1000)"])
def test_a_hang_that_begins_and_is_killed_while_the_log_is_not_read(mock, then):
    assert killed_while_unread(mock, f"{UNREAD}steps(3), {then}", LOCATE) == [("hang", 501)]


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("order.value = 3; steps(3, 4)", [("fault", 501)]),
        ("steps(3, 4), call('cuDevicePrimaryCtxRelease_v2', 0)", []),
        ("steps(3, 4), steps(*[2] * 70_000, on=other); order.value = 0", []),
    ],
    ids=["fault", "context's end", "full ring"],
)
def test_what_else_stops_the_marks_is_no_hang_while_the_log_is_not_read(mock, source, found):
    assert killed_while_unread(mock, f"{UNREAD}{source}; time.sleep(1000)", LOCATE) == found


@pytest.mark.parametrize("then", ["sync()", "time.sleep(1000)"])
def test_a_long_load_of_code_is_no_hang_while_the_log_is_not_read(mock, then):
    load = "from cuda_driver import during_launch; during_launch(lambda: time.sleep(1.5)), steps(3)"
    source = f"{UNREAD}{load}, signal.setitimer(signal.ITIMER_REAL, 0.05), {then}"
    assert killed_while_unread(mock, source, LOCATE, by=signal.SIGALRM) == []


@pytest.mark.parametrize("option", ["locate", "sync"])
def test_a_hang_after_the_main_thread_has_ended(mock, option):
    source = """
        order.value = -1
        threading.Thread(target=lambda: (time.sleep(0.2), signal.alarm(3), steps(1), sync())).start()
        ctypes.CDLL(None).syscall(60, 0)  # exit, of this thread alone
        """
    run = trace(mock, source, {option: True}, MAY_WAIT, -signal.SIGALRM)
    assert the_finding(run, "hang")["seq"] == 0


def test_a_wait_for_the_reader_of_the_log_is_no_hang(mock):
    source = """
        call("cuStreamWaitValue32_v2", stream, control, 7, 0)
        threading.Thread(target=steps, args=(1,)).start()
        time.sleep(0.2), wait_for_test()
        [allocate(64) for _ in range(2000)], time.sleep(0.2)
        order.value = 7
        time.sleep(1000)
        """
    assert killed_while_unread(mock, source, LOCATE | {"sync": True, "memory": True}) == []


def test_sync_does_not_blame_a_launch_behind_the_one_that_hangs(mock):
    source = "order.value = -1; steps(1), signal.alarm(3), steps(2)"
    run = trace(mock, source, {"sync": True, "skip": 1}, MAY_WAIT, -signal.SIGALRM)
    finding = the_finding(run, "hang")
    assert candidates(finding) == [] and related(finding, "had not begun")[0]["seq"] == 1
    assert run.launches[0]["awaited"] == "earlier_work"
    mock.log.write_text("".join(json.dumps(each) + "\n" for each in run.records if each["type"] != "finding"))
    assert "for the work before a launch" in mock.kspy("check", mock.log, status=1).stdout


def test_sync_takes_a_short_wait_for_earlier_work_for_no_hang(mock):
    source = "order.value = -1; steps(1), signal.setitimer(signal.ITIMER_REAL, 0.1), steps(2)"
    run = trace(mock, source, {"sync": True, "skip": 1}, MAY_WAIT, -signal.SIGALRM)
    assert findings(run) == []


def test_sync_finds_a_hang_inside_a_launch_that_blocks(driver):
    source = "steps(1), signal.alarm(3); order.value = -2; steps(2, 3)"
    run = trace(driver, source, {"sync": True}, MAY_WAIT | {"CUDA_LAUNCH_BLOCKING": "1"}, -signal.SIGALRM)
    assert the_finding(run, "hang")["seq"] == 1


@pytest.mark.parametrize(
    ("ending", "status"),
    [("os.abort()", -6), ("pass", 0), ("sys.exit(1)", 1), ("call('cuDevicePrimaryCtxReset_v2', 0)", 0)],
)
@pytest.mark.parametrize("seconds", [0, 3])
def test_only_a_launch_that_has_run_for_long_is_a_hang(mock, ending, status, seconds):
    run = trace(mock, f"order.value = -2; steps(1, 2, 3); time.sleep({seconds}); {ending}", status=status)
    assert [(each["kind"], each["seq"]) for each in findings(run)] == ([("hang", 1)] if seconds else [])
    assert [each["severity"] for each in findings(run)] in ([], ["advice" if ending == "pass" else "error"])
    assert (coverage(run)[0], sum(coverage(run)[1].values())) == (1, 2)


def test_a_stream_that_waits_for_long_is_no_hang_and_two_that_run_are_candidates(mock):
    source = f"""
        third, order.value = make("cuStreamCreate", 1), -1
        steps(2, on=third)
        call("cuStreamWaitValue32_v2", third, c_void_p(control.value + 64), 1, 0)
        steps(3, on=third), steps(1), steps(1, on=other)
        time.sleep(3), {KILL}
        """
    finding = the_finding(trace(mock, source, status=-9), "hang")
    assert candidates(finding) == [2, 3] and related(finding, "had not begun")[0]["seq"] == 1


def test_a_persistent_kernel_is_an_error_only_if_a_thread_waits_for_it(mock):
    start = "order.value = -2; steps(1, 2)"
    trace(mock, f"{start}; time.sleep(3)")
    assert "No errors, and 1 piece of advice" in mock.kspy("check", mock.log).stdout
    run = trace(mock, f"{start}; threading.Thread(target=sync, daemon=True).start(); time.sleep(3)")
    assert the_finding(run, "hang")["severity"] == "error"


def test_a_wait_for_streams_that_cannot_go_on_is_a_hang_in_no_launch(mock):
    source = """
        steps(1)
        call("cuStreamWaitValue32_v2", stream, c_void_p(control.value + 64), 1, 0)
        steps(2), signal.alarm(3)
        library.cuStreamSynchronize(stream)
        """
    finding = the_finding(trace(mock, source, status=-signal.SIGALRM), "hang")
    assert candidates(finding) == [] and related(finding, "had not begun")[0]["seq"] == 1
    assert related(finding, "waited for")[0]["caller"] == "job.py:4"
    mock.kspy("check", mock.log, status=1)


@pytest.mark.parametrize("afterwards", ["pass", "sync()", "steps(2, on=other)"])
@pytest.mark.parametrize("is_freed", [False, True])
def test_a_memset_of_freed_memory_is_a_candidate_until_it_has_ended(mock, is_freed, afterwards):
    source = f"""
        memory = allocate(64)
        {is_freed} and call("cuMemFree_v2", memory)
        steps(1, on=other)
        call("cuMemsetD32Async", memory, 0, c_size_t(1), other)
        {afterwards}
        order.value = 3
        steps(3), sync()
        """
    finding = the_finding(trace(mock, source), "fault")
    if is_freed and afterwards == "pass":
        assert sorted(each["label"] for each in related(finding, "candidate")) == ["copy", "step"]
        assert candidates(finding) == [-1, 1] and "had been freed" in finding["details"][0]
    else:
        assert ", 3)" in finding["call"]


@pytest.mark.parametrize(
    ("between", "marks"),
    [
        ("memset(other)", 1),
        ("memset(stream)", 2),
        ("make('cuMemAllocAsync', c_size_t(64), stream), steps(1, on=other), memset(other)", 2),
    ],
)
def test_a_memset_gets_a_mark_only_if_it_can_wait_or_fault(mock, between, marks):
    source = f"""
        memory = allocate(64)
        def memset(on): call("cuMemsetD8Async", memory, 0, c_size_t(1), on)
        steps(1, on=other), {between}
        before = library.mock_written_values()
        steps(2, on=other), sync()
        print(library.mock_written_values() - before)
        """
    assert int(trace(mock, source).stdout.split()[-1]) == marks


def test_a_graphs_memset_of_freed_memory_is_a_candidate(mock):
    source = """
        memory = allocate(64)
        fill = lambda: call("cuMemsetD32Async", memory, 0, c_size_t(1), stream)
        executable = instantiate(capture(stream, lambda: (fill(), steps(1))))
        call("cuMemFree_v2", memory)
        order.value = 1
        call("cuGraphLaunch", executable, stream), sync()
        """
    assert candidates(the_finding(trace(mock, source), "fault")) == [-1, 0]


def test_launches_that_a_fault_has_refused_do_not_delay_the_next_context(mock):
    source = """
        order.value = 1
        steps(1), sync(), steps(2, 3)
        call("cuDevicePrimaryCtxReset_v2", 0)
        order.value = 0
        steps(4), sync(), wait_for_test()
        began = time.monotonic()
        call("cuDevicePrimaryCtxReset_v2", 0)
        assert time.monotonic() - began < 0.9
        """
    process = mock.start(program(mock, source), LOCATE, PROGRAM_WAITS)
    assert [process.stdout.readline() for _ in range(3)] == ["700\n", "0\n", "ready\n"]
    where(mock, process)  # The collector has read it all.
    proceed(process)
    mock.finish(process, log=mock.log)


def test_a_child_that_has_run_no_fork_handler_exits_as_untraced(mock):
    source = """
        steps(1)
        libc = ctypes.PyDLL(None)
        child = libc.syscall(57)  # fork
        child or libc.exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        """
    assert trace(mock, source).stdout == "7\n"


def test_dump_records_what_where_says_and_the_job_goes_on(mock):
    source = """
        order.value = -2
        steps(1, 2, 3)
        threading.Thread(target=lambda: library.cuMemFree_v2(allocate(8))).start()
        wait_for_test()
        order.value = 0
        """
    process = mock.start(program(mock, source), LOCATE | {"last": 1})
    await_ready(process)
    wait_until(lambda: "waits in cuMemFree at job.py:3" in where(mock, process))
    mock.kspy("ctl", process.pid, "dump")
    (launch,), (wait,) = (of_type(mock.records_so_far(), kind) for kind in ("unended", "waiting"))
    assert (launch["occasion"], launch["seq"], launch["queued"], wait["api"]) == ("dump", 1, 1, "cuMemFree")
    proceed(process)
    run = mock.finish(process, log=mock.log)
    assert (findings(run), coverage(run)) == ([], (3, {})) and "is in launch 1" in mock.kspy(
        "print", mock.log
    ).stdout


@pytest.mark.parametrize("options", [{}, {"last": 1}], ids=str)
def test_a_dump_of_a_hanging_job_gives_its_hang_until_the_job_goes_on(driver, options):
    source = """
        order.value = -2
        steps(1, 2, 3)
        wait_for_test()
        waiter = threading.Thread(target=lambda: library.cuStreamSynchronize(stream))
        waiter.start(), wait_for_test()
        order.value = 0
        waiter.join(), wait_for_test()
        """
    process = driver.start(program(driver, source), LOCATE | options, PROGRAM_WAITS)

    def verdict_once(pattern, status):
        await_ready(process)
        wait_until(lambda: re.search(pattern, where(driver, process)))
        driver.kspy("ctl", process.pid, "dump")
        text = driver.kspy("check", driver.log, status=status).stdout
        assert "what came after the last dump of rank 0" in text and "ctl PID" not in text, text
        proceed(process)
        return text

    hang = r"hang: the GPU had been in this launch for .* when the log was last dumped\n.*\n  launch 1, step"
    assert re.match(f"advice: {hang}", verdict_once(r"in launch 1 for [1-9][\d.]+s", 3))
    assert re.match(f"error: {hang}", verdict_once("waits in cuStreamSynchronize", 1))
    assert "hang" not in verdict_once("no stream has a launch", 3)
    assert findings(driver.finish(process, log=driver.log)) == []
    driver.kspy("check", driver.log)


def test_where_without_the_option_and_for_one_of_two_processes(mock):
    source = """
        child = os.fork()
        steps(1)
        during_launch(lambda: (print(os.getpid(), flush=True), os.read(0, 1)))
        steps(2)
        child and os.wait()
        """
    process = mock.start(program(mock, source))
    pids = [int(process.stdout.readline()) for _ in range(2)]
    wait_until(lambda: where(mock, process).count("waits in") == 2)
    text = where(mock, process)
    assert [text.count(part) for part in ("pid ", "waits in cuLaunchKernel", "--locate would show")] == [
        2
    ] * 3, text
    assert re.findall(r"pid (\d+)", where(mock, process, pids[0])) == [str(pids[0])]
    assert {record["type"] for record in mock.finish(process, stdin="..", log=mock.log).records}.isdisjoint(
        {"unended", "waiting"}
    )


def test_a_chain_with_its_marks_is_still_a_chain(mock):
    """Three kernels and four marks. Any further edge would make the real driver slower."""
    source = """
        instantiate(capture(stream, lambda: steps(1, 2, 3)))
        print(c_int.in_dll(library, "mock_instantiated_edges").value)
        """
    assert trace(mock, source).stdout.split()[0] == "6"


def test_updates_of_a_graph_give_the_same_results_nodes_and_errors_as_untraced(driver):
    source = """
        function, ran = load("append"), Tags()
        def params(tag):
            return node_params(function, ran.address, tag)
        def appends(*tags, child=None):
            graph, nodes = make("cuGraphCreate", 0), []
            for tag in tags:
                nodes.append(add_node("cuGraphAddKernelNode_v2", graph, nodes[-1:], params(tag)))
            if child:
                nodes.append(add_node("cuGraphAddChildGraphNode", graph, nodes[-1:], appends(*child)[0]))
            return graph, nodes
        def show(status):
            count = c_size_t()
            call("cuGraphGetNodes", graph, None, byref(count))
            print(status, count.value, library.cuGraphLaunch(executable, stream))
            for later, earlier in zip(nodes[1:], nodes):
                listed, count = (c_void_p * 4)(), c_size_t(4)
                call("cuGraphNodeGetDependencies", later, listed, byref(count))
                assert listed[: count.value] == [earlier.value]
        def update(new, nodes):
            info = (c_void_p * 3)()
            show(library.cuGraphExecUpdate_v2(executable, new, info))
            known = [None, *(node.value for node in nodes)]
            print((info[0] or 0) & 0xFFFFFFFF, [known.index(each) for each in info[1:] if each in known])
        graph, nodes = appends(1, 2, child=(3, 4))
        executable = instantiate(graph)
        show(library.cuGraphExecKernelNodeSetParams_v2(executable, nodes[1], params(20)))
        show(library.cuGraphNodeSetEnabled(executable, nodes[0], 0))
        show(library.cuGraphExecChildGraphNodeSetParams(executable, nodes[2], appends(30, 40)[0]))
        show(library.cuGraphExecChildGraphNodeSetParams(executable, nodes[2], appends(31)[0]))
        update(*appends(5, 6, child=(7, 8)))
        update(*appends(5, 6))
        update(*appends(5, 6, 7, 8, 9))
        update(graph, nodes)
        show(library.cuGraphNodeSetEnabled(executable, nodes[0], 1))
        fifty = params(50)
        generic = ctypes.create_string_buffer(bytes(16) + bytes(fifty._obj), 256)
        show(library.cuGraphExecNodeSetParams(executable, nodes[0], generic))
        executable = instantiate(graph)
        show(0)
        executable = instantiate(appends(60)[0])
        update(*appends(61, 62, 63))  # As many nodes as the one kernel has with its marks.
        sync(), ran.print()
        """
    untraced = driver.untraced(program(driver, source))
    run = trace(driver, source)
    assert (run.stdout, findings(run)) == (untraced.stdout, [])
