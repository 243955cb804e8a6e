"""However the program or the collector ends, the log holds what happened and says if it is incomplete."""

import os
import shlex
import signal
import struct
import subprocess
import time
from collections import Counter

import pytest

from harness import (
    KSPY,
    SCENARIOS,
    await_ready,
    of_type,
    parse,
    proceed,
    read_log,
    script,
    tags,
    wait_until,
)

READER_GONE = "kspy: the reader of stdout has gone. Tracing ends here, and the program runs on"
DEATHS = {
    "sys.exit(3)": 3,
    "os._exit(4)": 4,
    "os.abort()": -signal.SIGABRT,
    "ctypes.string_at(8)": -signal.SIGSEGV,
    "os.kill(os.getpid(), signal.SIGKILL)": -signal.SIGKILL,
    "os.execv('/bin/sh', ['sh', '-c', 'exit 5'])": 5,
}


@pytest.mark.parametrize("death", DEATHS)
def test_every_launch_survives(either_way, death):
    run = either_way.trace(script(f"launch_tags(3000); {death}"), status=DEATHS[death])
    assert run.tags == list(range(3000))
    assert (run.end["recorded"], run.end["lost"], run.end["complete"]) == (3000, 0, True)
    assert run.end["reason"] == ("exit" if death.startswith("sys") else "gone")


def test_the_launch_that_the_process_died_in(either_way):
    run = either_way.trace(
        script("f = launch_tags(2); during_launch(os.abort); launch(f, 2)"), status=-signal.SIGABRT
    )
    assert (run.tags, [launch["status"] for launch in run.launches]) == (
        [0, 1, 2],
        ["ok", "ok", "unfinished"],
    )


def test_a_launch_whose_argument_is_a_bad_pointer(mock):
    source = "library.cuLaunchKernel(load(), 1, 1, 1, 1, 1, 1, 0, None, byref(c_void_p(8)), None)"
    (launch,) = mock.trace(script(source), status=-signal.SIGSEGV).launches
    assert (launch["label"], launch["status"], launch["args"]) == ("tagged", "unfinished", None)


def test_a_thread_that_dies_in_its_slot_blocks_nothing(mock):
    run = mock.trace([SCENARIOS, "dying_thread", 100_000])
    assert Counter(launch["status"] for launch in run.launches) == {"ok": 100_001, "unfinished": 1}


def test_exec_starts_a_new_process_in_the_same_log(either_way):
    run = either_way.trace(
        script("launch_tags(2); os.execv(sys.argv[1], sys.argv[1:])", SCENARIOS, "storm", 3)
    )
    first, second = of_type(run.records, "process")
    assert first["pid"] == second["pid"] and first["process"] != second["process"]
    assert Counter(launch["process"] for launch in run.launches) == {
        first["process"]: 2,
        second["process"]: 3,
    }


def test_the_log_is_whole_when_a_preloaded_program_has_exited(mock):
    mock.preload = True
    assert (
        mock.start([SCENARIOS, "storm", 50_000], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).wait()
        == 0
    )
    assert mock.records_so_far()[-1]["recorded"] == 50_000


def test_launches_during_exit(either_way):
    made = either_way.folder / "made"
    made.write_bytes(bytes(4))
    run = either_way.trace([SCENARIOS, "exiting"], status=3)
    assert {-1, -2} <= set(run.tags)
    statuses = Counter(launch["status"] for launch in run.launches)
    assert statuses["ok"] <= struct.unpack("i", made.read_bytes())[0] <= statuses.total()


def test_a_hung_call_is_announced_and_records_are_live(either_way):
    process = either_way.start(script("f = launch_tags(2); during_launch(wait_for_test); launch(f, 2)"))
    await_ready(process)
    (pending,) = wait_until(lambda: of_type(either_way.records_so_far(), "pending"))
    assert (tags(either_way.records_so_far()), pending["seq"], pending["args"][0]["value"]) == ([0, 1], 2, 2)
    run = either_way.finish(process, stdin="\n", log=either_way.log)
    assert [(launch["seq"], launch["status"]) for launch in run.launches] == [(seq, "ok") for seq in range(3)]


def test_a_slow_call_that_a_stream_captures_is_not_announced(mock):
    source = """
        function, stream = load(), make("cuStreamCreate", 1)
        during_launch(lambda: time.sleep(0.5))
        capture(stream, lambda: launch(function, 0, stream=stream))
        """
    records = mock.trace(script(source)).records
    assert (len(of_type(records, "graph_node")), of_type(records, "pending")) == (1, [])


def start_waiting(tracer, options=None, then="launch_tags(100_000); sys.exit(6)"):
    process = tracer.start(script(f"launch_tags(2); wait_for_test(); {then}"), options)
    await_ready(process)
    wait_until(lambda: tags(tracer.records_so_far()) == [0, 1])
    return process, tracer.records_so_far()[0]


def test_a_killed_collector_ends_only_the_tracing(either_way):
    process, opening = start_waiting(either_way)
    os.kill(opening["collector_pid"], signal.SIGKILL)
    read_log(either_way.log)
    run = either_way.finish(process, 6, "\n", either_way.log)
    (message,) = run.messages
    assert "collector has died" in message
    assert of_type(run.records, "end") == []
    assert "is incomplete" in either_way.kspy("summary", either_way.log).stderr


def test_a_killed_kspy_run_ends_only_the_tracing(mock):
    process, _ = start_waiting(mock, then="launch_tags(100_000); print('done')")
    process.kill()
    assert of_type(read_log(mock.log), "end") == []
    proceed(process)
    assert process.stdout.read() == "done\n"
    assert process.stderr.read().count("runs on untraced") == 1


def test_sigkill_to_the_whole_group_loses_nothing(mock):
    process = mock.start(script("launch_tags(5000); wait_for_test()"), start_new_session=True)
    await_ready(process)
    os.killpg(process.pid, signal.SIGKILL)
    run = mock.finish(process, -signal.SIGKILL, log=mock.log)
    assert (len(run.launches), run.end["complete"]) == (5000, True)


def test_a_closed_pipe_ends_only_the_tracing(mock):
    pipeline = '"$0" run "$@" | head -n 1; exit "${PIPESTATUS[0]}"'
    run = mock.untraced(
        ["bash", "-c", pipeline, KSPY, *script("launch_tags(100_000); sys.exit(6)")], status=6
    )
    # On a busy machine, `head` can be late enough to count as a slow reader first.
    assert [message for message in run.messages if "slowing" not in message] == [READER_GONE]
    assert len(parse(run.stdout)) == 1


def await_message(process, text):
    assert any(text in line for line in process.stderr)


def test_no_other_reason_is_given_when_the_reader_left_before_a_launch(either_way):
    reader, writer = os.pipe()
    os.close(reader)
    # Launches that kspy is still there to see would count as lost, which is another case.
    source = "start(); sys.stdin.readline(); time.sleep(1); launch_tags(3)"
    process = either_way.start(script(source), {"output": "-"}, stdout=writer)
    os.close(writer)
    await_message(process, READER_GONE)
    proceed(process)
    assert (process.stderr.read(), process.wait()) == ("", 0)


def test_no_other_reason_is_given_when_a_process_came_after_the_reader_left(mock):
    idle, busy = shlex.join(script("start(); sys.stdin.readline()")), shlex.join(script("launch_tags(3)"))
    process = mock.start(["sh", "-c", f"{idle}; read _; {busy}"], {"output": None})
    opening = parse(process.stdout.readline() + process.stdout.readline())
    assert [record["type"] for record in opening] == ["process", "driver"]
    process.stdout.close()
    proceed(process)
    await_message(process, READER_GONE)
    proceed(process)
    assert (process.stderr.read(), process.wait()) == ("", 0)


def test_no_other_reason_is_given_when_the_ring_was_spoilt_before_a_launch(mock):
    source = """
        start()
        ring = next(line for line in open("/proc/self/maps") if "kspy-ring" in line)
        ctypes.memset(int(ring.split("-")[0], 16), 0x7F, 8)
        sys.stdin.readline()
        launch_tags(3)
        """
    process = mock.start(script(source))
    await_message(process, "has overwritten kspy's memory")
    proceed(process)
    assert (process.stderr.read(), process.wait()) == ("", 0)


def test_a_slow_reader_slows_the_program_and_loses_nothing(mock):
    process = mock.start([SCENARIOS, "storm", 100_000], {"output": None})
    # Not reading at all would leave kspy unable to speak, so this trickles until it has.
    os.set_blocking(process.stderr.fileno(), False)
    text, said = [], [b""]

    def trickle():
        text.append(process.stdout.read(20_000))
        said.append(process.stderr.buffer.raw.read() or b"")
        return b"slowing" in b"".join(said)

    wait_until(trickle)
    records = parse("".join(text) + process.stdout.read())
    assert process.wait() == 0 and tags(records) == list(range(100_000))
    said = b"".join(said) + (process.stderr.buffer.raw.read() or b"")
    assert said.count(b"slowing the program") == 1 and b"-o" in said


def test_a_thread_that_stalls_in_its_slot_spoils_nothing(mock):
    run = mock.trace([SCENARIOS, "stalling_thread", 20_000, 8])
    assert Counter(run.tags) == {-1: 2} | dict.fromkeys(range(20_000), 8)
    assert run.end["complete"]


@pytest.mark.parametrize("region", ["0, 1 << 23", "0, 8", "256, 8"])
def test_a_scribbled_ring_spoils_only_its_own_process(mock, region):
    source = f"""
        import random
        function = launch_tags(10)
        if os.fork() == 0:
            launch_tags(10)
            ring = next(line for line in open("/proc/self/maps") if "kspy-ring" in line)
            offset, size = {region}
            address = int(ring.split("-")[0], 16) + offset
            during_launch(lambda: ctypes.memmove(address, random.randbytes(size), size))
            launch(function, 10)
            library.mock_during_launch(None)
            launch_tags(100_000)
            os._exit(0)
        assert os.wait()[1] == 0
        launch(function, 10)
        """
    run = mock.trace(script(source))
    parent, child = (record["process"] for record in of_type(run.records, "process"))
    assert tags(record for record in run.records if record["process"] == parent) == list(range(11))
    assert {end["process"]: end["complete"] for end in of_type(run.records, "end")} == {
        parent: True,
        child: False,
    }
    gaps = of_type(run.records, "gap")
    assert sum(gap["lost"] for gap in gaps) == sum(end["lost"] for end in of_type(run.records, "end"))


def test_trailing_frees_leave_room_for_the_last_launches(mock):
    source = """
        buffers = [allocate(64) for _ in range(1000)]
        launch_tags(500)
        for buffer in buffers:
            call("cuMemFree_v2", buffer)
        """
    run = mock.trace(script(source), {"memory": True, "max-size": "200kB"})
    assert run.tags[-20:] == list(range(480, 500))
    assert [record["type"] for record in run.records[-2:]] == ["free", "end"]
    assert sum(gap["lost"] for gap in of_type(run.records, "gap")) == run.end["lost"] == 500 - len(run.tags)


def test_the_programs_lines_land_between_records_after_2_to_1(mock):
    source = (
        "f = load()\nfor tag in range(3000): launch(f, tag); os.write(1, b'progress\\n'); time.sleep(1e-4)"
    )
    command = shlex.join([str(KSPY), "run", "-o", "-", *map(str, script(source))])
    process = mock.popen(["sh", "-c", f"{command} 2>&1 | (sleep 0.5; cat > mixed)"])
    process.communicate(timeout=60)
    lines = (mock.folder / "mixed").read_text().splitlines(keepends=True)
    assert tags(parse("".join(line for line in lines if line.startswith("{")))) == list(range(3000))


def test_nothing_lands_in_a_long_line_after_2_to_1(mock):
    source = """
        function, mark = load(), ctypes.CDLL(None).kspy_mark
        for tag in range(100):
            mark(bytes([1]) * 4000)  # Its escapes make a line of 24 kB.
            os.write(1, b"progress\\n")
            time.sleep(0.004)
        launch(function, 7)
        """
    process = mock.start(script(source), {"output": "-"}, stderr=subprocess.STDOUT)
    pieces = []
    while piece := os.read(process.stdout.fileno(), 4096):
        pieces.append(piece)
        time.sleep(0.001)
    lines = b"".join(pieces).decode().splitlines(keepends=True)
    records = parse("".join(line for line in lines if not line.startswith(("progress", "kspy: "))))
    assert (len(of_type(records, "mark")), tags(records), process.wait()) == (100, [7], 0)
