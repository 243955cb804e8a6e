"""Signals, the terminal and job control work as if `kspy run` were not there."""

import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import KSPY, SCENARIOS, TIMEOUT, await_ready, read_log, script, tags, wait_until

# Counts a signal until SIGUSR2 comes. Sent to kspy afterwards, that one is relayed after any duplicate.
COUNTER = """
function = load()
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
for number in (int(sys.argv[1]), signal.SIGUSR2):
    signal.signal(number, lambda *_: None)
print("ready", flush=True)
count = 0
while os.read(reader, 1)[0] != signal.SIGUSR2:
    count += 1
    launch(function, count)
    print("ready", flush=True)
print("count", count)
"""


def descendants(pid):
    children = [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    return [each for child in children for each in (child, *descendants(child))]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
@pytest.mark.parametrize("target", ["kspy", "group", "every process"])
def test_a_signal_reaches_the_program_once(mock, number, target):
    process = mock.start(script(COUNTER, int(number)), start_new_session=True)
    await_ready(process)
    pids = {
        "kspy": [process.pid],
        "group": [-process.pid],
        # kspy comes last, so that a pause of this test's cannot make two signals of one.
        "every process": [*descendants(process.pid), process.pid],
    }
    for pid in pids[target]:
        os.kill(pid, number)
    await_ready(process)
    process.send_signal(signal.SIGUSR2)
    run = mock.finish(process, log=mock.log)
    assert (run.stdout, run.tags, run.end["complete"]) == ("count 1\n", [1], True)


def test_a_job_that_was_stopped_as_a_group_goes_on_when_kspy_is_continued(tracer):
    process = tracer.start(["sh", "-c", "echo ready; read line; exit 6"], start_new_session=True)
    await_ready(process)
    group = [pid for pid in [process.pid, *descendants(process.pid)] if os.getpgid(pid) == process.pid]
    os.killpg(process.pid, signal.SIGSTOP)
    wait_until(lambda: all("T (stopped)" in Path(f"/proc/{pid}/status").read_text() for pid in group))
    process.send_signal(signal.SIGCONT)
    tracer.finish(process, 6, stdin="\n")


def test_a_signal_to_everything_called_kspy_reaches_the_program(tracer):
    process = tracer.start(["sh", "-c", "echo ready; exec sleep 1000"])
    await_ready(process)

    def named_kspy():
        return [
            pid for pid in descendants(process.pid) if b"kspy" in Path(f"/proc/{pid}/cmdline").read_bytes()
        ]

    wait_until(lambda: len(named_kspy()) == 1)
    for pid in [process.pid, *named_kspy()]:
        os.kill(pid, signal.SIGTERM)
    tracer.finish(process, -signal.SIGTERM)


def test_ignored_and_blocked_signals_are_inherited(tracer):
    def prepare():
        for number in (signal.SIGHUP, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    command = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    assert (
        tracer.trace(command, preexec_fn=prepare).stdout
        == tracer.untraced(command, preexec_fn=prepare).stdout
    )


def test_as_a_containers_init(mock):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*unshare, "true"], check=False, capture_output=True).returncode != 0:
        pytest.skip("cannot make a pid namespace here")
    process = mock.popen(
        [*unshare, KSPY, "run", "-o", mock.log, *script("launch_tags(5000); wait_for_test()")]
    )
    await_ready(process)
    os.kill(descendants(process.pid)[0], signal.SIGTERM)
    assert process.wait(TIMEOUT) == 128 + signal.SIGTERM
    assert read_log(mock.log)[-1]["recorded"] == 5000


class Terminal:
    """An interactive bash."""

    def __init__(self, tracer):
        self.master, slave = pty.openpty()
        self.seen = b""
        command = ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"]
        self.shell = tracer.popen(
            command, {"PS1": "shell$ ", "TERM": "dumb"}, stdin=slave, stdout=slave, stderr=slave
        )
        os.close(slave)
        self.expect("shell$ ")

    def expect(self, text):
        while text.encode() not in self.seen:
            assert select.select([self.master], [], [], TIMEOUT)[0], self.seen
            self.seen += os.read(self.master, 4096)
        before, _, self.seen = self.seen.partition(text.encode())
        return before.decode()

    def type(self, keys, then):
        os.write(self.master, keys.encode())
        return self.expect(then)


@pytest.fixture
def terminal(mock):
    opened = Terminal(mock)
    yield opened
    opened.shell.kill()
    os.close(opened.master)


def test_python_is_a_usable_prompt_with_job_control(terminal):
    terminal.type(f"PYTHON_BASIC_REPL=1 {KSPY} run {sys.executable} -q\n", ">>> ")
    terminal.type("6 * 7\n", "42")
    # Short sleeps, because Python misses a signal that comes just before a long one begins.
    terminal.type("import time; print('asleep'[::-1]); [time.sleep(0.01) for _ in iter(int, 1)]\n", "peelsa")
    terminal.type("\x03", "KeyboardInterrupt")
    terminal.expect(">>> ")
    terminal.type("\x1a", "Stopped")
    terminal.type("fg\n", "-q")
    terminal.type("7 * 111\n", "777")
    terminal.type("raise SystemExit(9)\n", "shell$ ")
    terminal.type("echo status$?\n", "status9")


def test_ctrl_c_reaches_the_program_once(terminal, mock):
    (mock.folder / "counter.py").write_text(script(COUNTER)[3])
    terminal.type(f"{KSPY} run -o log.jsonl {sys.executable} counter.py 2\n", "ready")
    terminal.type("\x03", "ready")
    os.kill(descendants(terminal.shell.pid)[0], signal.SIGUSR2)
    terminal.expect("count 1")


def test_at_a_terminal_records_go_to_a_new_file(terminal, mock):
    output = terminal.type(f"{KSPY} run {SCENARIOS} storm 3\n", "shell$ ")
    (log,) = wait_until(lambda: list(mock.folder.glob("kspy-*.jsonl")))
    assert tags(read_log(log)) == [0, 1, 2]
    assert "3 launches of 1 kernel in 1 process" in output and log.name in output.splitlines()[-1]
