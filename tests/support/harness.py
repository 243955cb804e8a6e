"""Runs programs under kspy, and reads what it wrote as strictly as any user's parser would."""

import contextlib
import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

from record_schema import validate

TESTS = Path(__file__).resolve().parents[1]
PREFIX = Path(os.environ.get("KSPY_TEST_PREFIX", TESTS.parent / "build"))
PROGRAMS = Path(os.environ.get("KSPY_TEST_PROGRAMS", TESTS.parent / "build/programs"))
KSPY = PREFIX / "bin/kspy"
LIBRARY = PREFIX / "lib/libkspy.so"
TOOLS = TESTS.parent / ".deps/tools/nvidia/cu13/bin"  # For a toolkit that lacks nvdisasm and cuobjdump.
# A GPU machine may have no zstd.
UNZSTD = ["zstd", "-dcq"] if shutil.which("zstd") else [KSPY, "records", "-"]
NVCC = shutil.which("nvcc")
SCENARIOS = PROGRAMS / "scenarios"
TIMEOUT = int(os.environ.get("KSPY_TEST_TIMEOUT", "240"))  # Only a hang gets near it.
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def script(source, *arguments):
    """A command that runs Python source, with tests/support/cuda_driver.py in scope."""
    prelude = "import ctypes, os, signal, struct, sys, threading, time\nfrom cuda_driver import *\n"
    return [sys.executable, "-S", "-c", prelude + textwrap.dedent(source), *map(str, arguments)]


def torch_on_mock(source, *arguments):
    """As script, with tests/support/mock_gpu.py in scope too. TEST_PYTHON names another interpreter."""
    _, _, *rest = script("from mock_gpu import *\n" + textwrap.dedent(source), *arguments)
    return [os.environ.get("TEST_PYTHON", sys.executable), "-W", "ignore", *rest]


def python_modules():
    """The folder that holds the module `kspy`, in a build or in a wheel's environment."""
    folders = [PREFIX / "lib/python", *PREFIX.glob("lib/python3*/*-packages")]
    return next(folder for folder in folders if (folder / "kspy").is_dir())


def refuse_constant(name):
    raise ValueError(f"{name} is not JSON")


def parse_lines(text):
    assert text == "" or text.endswith("\n"), "the last line is not whole"
    return list(map(json.JSONDecoder(parse_constant=refuse_constant).decode, text.split("\n")[:-1]))


def parse(text):
    """A log, or the output of --json. Lines that are records must fit the schema."""
    lines = parse_lines(text)
    validate(line for line in lines if isinstance(line, dict) and "type" in line and "process" in line)
    return lines


def read_log(path):
    """Waits for the collector to let go of the file, as the docs tell users to."""
    with open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        data = subprocess.check_output(UNZSTD, stdin=file) if path.suffix == ".zst" else file.read()
    records = parse_lines(data.decode())
    validate(records)
    return records


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def await_full(fifo):
    with fifo.open("w") as pipe:
        wait_until(lambda: not select.select([], [pipe], [], 0)[1])


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: "T (stopped)" in Path(f"/proc/{pid}/status").read_text())
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def of_type(records, kind):
    return [record for record in records if record["type"] == kind]


def findings_in(records):
    """The last record of each."""
    return list({(each["process"], each["id"]): each for each in of_type(records, "finding")}.values())


def errors_in(records):
    return [finding for finding in findings_in(records) if finding["severity"] == "error"]


def why_judged(run):
    """For the message of a failure under --check-finite."""
    facts = [json.dumps(each)[:1500] for each in of_type(run.records, "nonfinite")]
    return "\n".join([run.stderr[-12_000:], *facts[:40]])


def marked_line(path, name):
    """The `caller` of the line that ends with this name as a comment."""
    lines = Path(path).read_text().splitlines()
    return f"{Path(path).name}:{1 + [line.endswith(f'  # {name}') for line in lines].index(True)}"


def values(launch):
    return [entry.get("value") for entry in launch["args"]]


def entries(launch):
    """Every entry of a launch's arguments, however deep."""

    def walk(listed):
        for entry in listed:
            yield entry
            yield from walk(entry.get("fields", []))

    return list(walk(launch["args"]))


def tags(records):
    return [values(launch)[-1] for launch in of_type(records, "launch")]


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    records: list

    @property
    def launches(self):
        return of_type(self.records, "launch")

    @property
    def tags(self):
        return tags(self.records)

    @property
    def end(self):
        (end,) = of_type(self.records, "end")
        return end

    @property
    def messages(self):
        """What kspy said, besides where the records go."""
        lines = self.stderr.splitlines()
        return [line for line in lines if line.startswith("kspy: ") and "writing records to" not in line]


class Tracer:
    """One test's folder and environment. Under `preload`, options become variables."""

    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "log.jsonl"
        self.preload = False
        self.is_healthy = False
        hidden = ("KSPY_", "RANK", "SLURM_", "PMI", "OMPI_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
        self.env |= {
            "TEST_PROGRAMS": str(PROGRAMS),
        }
        self.env["PYTHONPATH"] = ":".join(filter(None, [str(TESTS / "support"), self.env.get("PYTHONPATH")]))
        self.env["PATH"] += f":{TOOLS}"

    def use_libraries(self, *folders):
        self.env["LD_LIBRARY_PATH"] = ":".join(str(PROGRAMS / folder) for folder in folders)

    def popen(self, command, env=None, **keywords):
        keywords = {"cwd": self.folder, "text": True, **PIPES, **keywords}
        return subprocess.Popen(list(map(str, command)), env=self.env | (env or {}), **keywords)

    def start(self, command, options=None, env=None, **keywords):
        options = {"output": self.log} | (options or {})
        options = {name: value for name, value in options.items() if value is not None}
        if self.preload:
            variables = {"KSPY_" + name.upper().replace("-", "_"): value for name, value in options.items()}
            variables = {name: "1" if value is True else str(value) for name, value in variables.items()}
            return self.popen(command, {"LD_PRELOAD": str(LIBRARY)} | variables | (env or {}), **keywords)
        words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
        return self.popen([KSPY, "run", *words, *command], env, **keywords)

    def finish(self, process, status=0, stdin=None, log=None):
        try:
            stdout, stderr = process.communicate(stdin, TIMEOUT)
        finally:
            process.kill()
        assert status is None or process.returncode == status, f"status {process.returncode}: {stderr}"
        records = read_log(log) if log and log.is_file() else []
        assert not (self.is_healthy and errors_in(records)), f"a healthy program has findings: {stderr}"
        return Run(process.returncode, stdout, stderr, records)

    def trace(self, command, options=None, env=None, status=0, **keywords):
        return self.finish(self.start(command, options, env, **keywords), status, log=self.log)

    def untraced(self, command, env=None, status=0, stdin=None, **keywords):
        return self.finish(self.popen(command, env, **keywords), status, stdin)

    def kspy(self, *arguments, **keywords):
        return self.untraced([KSPY, *arguments], **keywords)

    def records_so_far(self):
        text = self.log.read_text() if self.log.exists() else ""
        return parse(text[: text.rfind("\n") + 1])


def await_ready(process):
    assert process.stdout.readline() == "ready\n", process.stderr.read()


def proceed(process):
    process.stdin.write("\n")
    process.stdin.flush()
