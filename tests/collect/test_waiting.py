"""Nothing waits for ever on a collector that is stopped or stuck, and every long wait is explained."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from harness import (
    KSPY,
    PROGRAMS,
    SCENARIOS,
    await_full,
    await_ready,
    of_type,
    parse,
    proceed,
    read_log,
    script,
    stopped,
    tags,
    wait_until,
)

IMPATIENT = {"KSPY_PATIENCE": "1"}
ALL_THREADS = 0x40000000  # __WALL


def start_waiting(tracer, then, env=None, options=None):
    """Returns the process, which has launched twice, and its collector's pid."""
    process = tracer.start(script(f"function = launch_tags(2); wait_for_test()\n{then}"), options, env)
    await_ready(process)
    wait_until(lambda: tags(tracer.records_so_far()) == [0, 1])
    return process, tracer.records_so_far()[0]["collector_pid"]


def await_message(process, text):
    assert any(text in line for line in process.stderr)


def test_a_program_gives_up_on_a_full_ring_and_its_launches_are_counted(either_way):
    process, collector = start_waiting(either_way, "launch_tags(70_000); sys.exit(6)", IMPATIENT)
    with stopped(collector):
        proceed(process)
        await_message(process, "is waiting for it")
        await_message(process, "goes on without it")
        assert process.wait() == 6
    run = either_way.finish(process, 6, log=either_way.log)
    assert run.tags == [0, 1, *range(run.end["recorded"] - 2)]
    assert (run.end["recorded"] + run.end["lost"], run.end["complete"]) == (70_002, False)
    assert {gap["reason"] for gap in of_type(run.records, "gap")} == {"stalled"}


def test_a_graph_that_is_made_after_giving_up_does_not_inherit_a_size(mock):
    source = """
stream = make("cuStreamCreate", 1)
def graph_of(count):
    return instantiate(capture(stream, lambda: [launch(function, 0, stream=stream) for _ in range(count)]))
large = [graph_of(5) for _ in range(20)]
wait_for_test()
launch(function, 2)
small = capture(stream, lambda: launch(function, 0, stream=stream))
for graph in large:
    call("cuGraphExecDestroy", graph)
for _ in large:
    call("cuGraphLaunch", instantiate(small), stream)
"""
    process, collector = start_waiting(mock, source, IMPATIENT | {"MOCK_MAY_WAIT": "1"}, {"sync": True})
    proceed(process)
    await_ready(process)
    with stopped(collector):
        proceed(process)
        assert process.wait() == 0
    # The captured launch, and the replays.
    assert read_log(mock.log)[-1]["lost"] == 1 + 20


def test_a_short_stop_is_mentioned_and_loses_nothing(mock):
    process, collector = start_waiting(mock, "launch_tags(3)")
    with stopped(collector):
        await_message(process, f"process {collector}, is stopped or stuck")
        proceed(process)
    run = mock.finish(process, log=mock.log)
    assert (run.tags, run.end["complete"]) == ([0, 1, 0, 1, 2], True)


def test_a_full_stderr_and_a_dead_collector_keep_no_signal_from_the_program(mock):
    process, collector = start_waiting(mock, "")
    filler = os.open(f"/proc/{process.pid}/fd/2", os.O_WRONLY | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(filler, b"\n")
    os.close(filler)
    os.kill(collector, signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{collector}").exists())
    process.terminate()
    assert process.wait(10) == -signal.SIGTERM


def test_a_program_gives_up_on_a_request(mock):
    process, collector = start_waiting(
        mock, "launch(function, 2)", IMPATIENT | {"MOCK_MAY_WAIT": "1"}, {"sync": True}
    )
    with stopped(collector):
        proceed(process)
        assert process.wait() == 0
    assert tags(read_log(mock.log)) == [0, 1, 2]


def test_a_process_gives_up_on_the_handshake(either_way):
    child = "if os.fork() == 0: launch_tags(3); os._exit(0)\nos.wait(); wait_for_test()"
    process, collector = start_waiting(either_way, child, IMPATIENT)
    with stopped(collector):
        proceed(process)
        await_ready(process)
    wait_until(lambda: of_type(either_way.records_so_far(), "end"))
    run = either_way.finish(process, stdin="\n", log=either_way.log)
    assert "it does not answer" in run.stderr
    assert [(end["lost"], end["complete"]) for end in of_type(run.records, "end")] == [(3, False), (0, True)]


def test_the_exit_does_not_wait_for_ever_and_the_log_is_finished_later(either_way):
    process, collector = start_waiting(either_way, "launch(function, 2); sys.exit(6)", IMPATIENT)
    with stopped(collector):
        proceed(process)
        assert process.wait() == 6
    run = either_way.finish(process, 6, log=either_way.log)
    assert "has not answered for 1 s" in run.stderr
    assert (run.tags, run.end["complete"]) == ([0, 1, 2], True)


def test_a_collector_that_is_stuck_on_one_process_lets_it_go(mock):
    process, collector = start_waiting(mock, "launch_tags(70_000); sys.exit(6)", IMPATIENT)
    (thread,) = {int(each) for each in os.listdir(f"/proc/{collector}/task")} - {collector}
    seize, interrupt = 0x4206, 0x4207
    if any(ctypes.CDLL(None).ptrace(request, thread, None, None) != 0 for request in (seize, interrupt)):
        process.kill()
        pytest.skip("cannot stop one thread without ptrace")
    os.waitpid(thread, ALL_THREADS)
    run = mock.finish(process, 6, "\n")
    os.waitpid(thread, ALL_THREADS)
    assert "is stuck on the records of process" in run.stderr and "gives up" in run.messages[-1]


def test_ctl_gives_up_and_its_command_is_not_obeyed_later(mock):
    process, collector = start_waiting(mock, "launch(function, 2)")
    with stopped(collector):
        assert "stopped or stuck" in mock.kspy("ctl", process.pid, "pause", status=2).stderr
    mock.kspy("ctl", process.pid, "dump")
    run = mock.finish(process, stdin="\n", log=mock.log)
    assert run.tags == [0, 1, 2] and of_type(run.records, "pause") == []


def test_a_bad_patience_is_refused(mock):
    assert (
        "KSPY_PATIENCE: 'long'" in mock.kspy("run", "true", env={"KSPY_PATIENCE": "long"}, status=None).stderr
    )


def test_a_wait_that_code_has_caused_is_not_blamed_on_the_log(mock):
    ptx = r"b'.version 8.0\n.target sm_75\n.address_size 64\n//' + bytes([65]) * (12 << 20)"
    process, collector = start_waiting(
        mock, f"make('cuModuleLoadData', {ptx}); launch_tags(1); wait_for_test()"
    )
    with stopped(collector):
        proceed(process)
        time.sleep(1)
    await_ready(process)
    time.sleep(0.2)
    assert "slowing" not in mock.finish(process, stdin="\n", log=mock.log).stderr


def test_a_reader_that_pauses_is_waited_for(either_way):
    process = either_way.start([SCENARIOS, "storm", 80_000], {"output": "-"}, {"KSPY_PATIENCE": "2"})
    await_message(process, "slowing the program")
    time.sleep(2.5)
    (end,) = (line for line in process.stdout if line.startswith('{"type":"end"'))
    assert (parse(end)[0]["recorded"], process.wait()) == (80_000, 0)


@pytest.mark.parametrize(
    ("options", "delay_ms", "size"),
    [(["--capture", "cap"], 60, 5 << 20), (["--values", "values"], 300, 8 << 20)],
    ids=["a capture", "values"],
)
def test_a_slow_disk_is_waited_for(mock, options, delay_ms, size):
    if not shutil.which("strace"):
        pytest.skip("needs strace to slow the writes")
    if "UBSAN_OPTIONS" in os.environ:
        pytest.skip(
            "UBSan probes memory with writes of its own, and LeakSanitizer does not work under ptrace"
        )
    source = f"""
        divide, data = load(DIVIDE), upload(os.urandom({size}))
        launch(divide, data, data, 1, floats(1))
        """
    slowly = f"strace -f -o /dev/null --seccomp-bpf -e trace=write -e inject=write:delay_enter={delay_ms}ms"
    mock.log = mock.folder / "cap/log.jsonl" if "cap" in options else mock.log
    output = [] if "cap" in options else ["-o", mock.log]
    command = [*slowly.split(), KSPY, "run", *output, *options, *script(source)]
    env = {"KSPY_PATIENCE": "3", "MOCK_MAY_WAIT": "1"}
    assert "stuck" not in mock.untraced(command, env=env).stderr
    assert read_log(mock.log)[-1]["complete"]


def test_a_signal_ends_kspy_run_while_the_reader_sleeps(mock):
    process = mock.start([SCENARIOS, "storm", 1_000_000], {"output": None})
    await_message(process, "slowing the program")
    process.terminate()
    assert process.wait() == -signal.SIGTERM
    *_, end = process.stdout.read().splitlines()
    assert parse(end + "\n")[0]["complete"] and "stays to write the rest" in process.stderr.read()


def test_replays_cannot_run_far_ahead_of_the_log(mock):
    source = """
        function, stream = load(), make("cuStreamCreate", 0)
        launches = lambda: [launch(function, tag, stream=stream) for tag in range(3000)]
        graph = instantiate(capture(stream, launches))
        for replay in range(1000):
            call("cuGraphLaunch", graph, stream)
            os.pwrite(int(sys.argv[1]), b"%4d" % replay, 0)
        """
    with open(mock.folder / "replays", "w+b") as replays:
        process = mock.start(script(source, replays.fileno()), {"output": None}, pass_fds=[replays.fileno()])
        await_message(process, "slowing the program")
        assert 0 < int(replays.read()) * 3000 < 150_000
    process.stdout.close()
    assert process.wait() == 0


def switches(pid):
    lines = (
        line
        for status in Path(f"/proc/{pid}/task").glob("*/status")
        for line in status.read_text().splitlines()
    )
    return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt_switches"))


def test_idle_processes_let_the_collector_sleep_and_still_wake_it(mock):
    source = """
        function = launch_tags(1)
        for _ in range(20):
            if os.fork() == 0:
                launch(function, 1)
                signal.pause()
        wait_for_test()
        launch(function, 2)
        sys.stdin.readline()
        """
    process = mock.start(script(source), start_new_session=True)
    wait_until(lambda: len(tags(mock.records_so_far())) == 21)
    collector = mock.records_so_far()[0]["collector_pid"]

    def is_asleep():
        before = switches(collector)
        time.sleep(0.2)
        return switches(collector) - before < 20

    wait_until(is_asleep)
    proceed(process)
    wait_until(lambda: 2 in tags(mock.records_so_far()))
    os.killpg(process.pid, signal.SIGKILL)
    ends = of_type(mock.finish(process, -signal.SIGKILL, log=mock.log).records, "end")
    assert [end["complete"] for end in ends] == [True] * 21


def test_a_subreaper_inherits_nothing_and_every_pipe_ends(mock):
    source = """
import ctypes, os, subprocess, sys
ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
reader, writer = os.pipe()
subprocess.run(sys.argv[1:], pass_fds=[writer], check=True)
os.close(writer)
assert os.read(reader, 1) == b""
try:
    print(os.wait())
except ChildProcessError:
    print("no child")
"""
    command = [sys.executable, "-c", source, KSPY, "run", "-o", mock.log, SCENARIOS, "storm", 3]
    assert mock.untraced(command).stdout.endswith("no child\n")


# A sanitizer's runtime in kspy would object to coming second.
THREADED_TOOL = {
    "LD_PRELOAD": str(PROGRAMS / "libthreaded_tool.so"),
    "ASAN_OPTIONS": "verify_asan_link_order=0",
}


def test_a_tool_that_is_preloaded_into_kspy_keeps_its_descriptors_and_its_exit(mock):
    assert mock.trace([SCENARIOS, "storm", 3], env=THREADED_TOOL).tags == [0, 1, 2]


def test_a_tools_thread_takes_no_signal_that_is_meant_for_the_program(mock):
    source = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); wait_for_test()"
    process = mock.start(script(source), env=THREADED_TOOL)
    await_ready(process)
    process.terminate()
    assert process.wait() == 7


@pytest.mark.gpu
def test_kspy_run_returns_under_compute_sanitizer(tracer):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("the toolkit has no compute-sanitizer")
    command = ["compute-sanitizer", "--target-processes", "all", KSPY, "run", "-o", tracer.log]
    tracer.untraced([*command, *script("launch_tags(3)")])
    assert tags(read_log(tracer.log)) == [0, 1, 2]


def test_where_names_a_hung_call_that_a_slow_collector_has_only_just_reached(mock):
    source = """
        function = launch_tags(1)
        wait_for_test()
        for tag in range(1, 1000):
            launch(function, tag)
        during_launch(wait_for_test)
        launch(function, -7)
        """
    os.mkfifo(mock.log)
    process = mock.start(script(source))
    with mock.log.open() as log:
        await_ready(process)
        with stopped(json.loads(log.readline())["collector_pid"]):
            proceed(process)
            await_ready(process)
        # The collector now reads up to the hung call in one round, which the full pipe draws out.
        time.sleep(0.2)
        asking = mock.popen([KSPY, "ctl", process.pid, "where"])
        time.sleep(0.4)
        reader = threading.Thread(target=log.read)
        reader.start()
        answer = mock.finish(asking).stdout
        mock.finish(process, stdin="\n")
        reader.join()
    assert "waits in cuLaunchKernel" in answer, answer


def test_a_trace_that_is_stopped_has_the_launches_behind_a_hung_call(mock):
    source = """
        function = load()
        for tag in range(1000):
            launch(function, tag)
        wait_for_test()
        is_inside = threading.Event()
        during_launch(lambda: is_inside.is_set() or (is_inside.set(), time.sleep(1000)) and None)
        threading.Thread(target=launch, args=(function, -7), daemon=True).start()
        is_inside.wait(), launch(function, 1000), wait_for_test()
        """
    os.mkfifo(mock.log)
    process = mock.start(script(source))
    with mock.log.open() as log:
        await_ready(process)
        await_full(mock.log)
        proceed(process)
        await_ready(process)
        process.kill()
        await_message(process, "kspy run was killed")
        assert tags(parse(log.read())) == list(range(1001))
    mock.finish(process, -signal.SIGKILL, stdin="\n")
