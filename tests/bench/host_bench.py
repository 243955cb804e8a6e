"""What needs no GPU: the collector's speed and memory, `kspy summary`, and the cost to other processes.

Launches go to the mock driver. It writes 4 GB to the temporary folder. Times are CPU times, which
other load disturbs less.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from figures import Command, output_of, report, spread


def children_cpu_time() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_measured(
    command: Command, clock: Callable[[], float] = time.perf_counter
) -> tuple[float, float, str]:
    """Seconds, the peak resident MB of the largest process, and the output."""
    start = clock()
    output = subprocess.run(
        ["/usr/bin/time", "-f", "%M", *command], capture_output=True, text=True, check=True
    )
    return clock() - start, int(output.stderr.split()[-1]) / 1000, output.stdout


def watch_collector(log: Path, process: subprocess.Popen[str]) -> tuple[float, float]:
    """Its CPU seconds and its peak MB, at the last look."""
    seconds = peak = 0.0
    while process.poll() is None:
        time.sleep(0.01)
        try:
            with log.open() as lines:
                folder = Path(f"/proc/{json.loads(lines.readline())['collector_pid']}")
            user, system = (folder / "stat").read_text().rsplit(")", 1)[1].split()[11:13]
            seconds = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
            peak = int((folder / "status").read_text().split("VmHWM:")[1].split()[0]) / 1000
        except (OSError, ValueError, IndexError):
            continue  # It has not started, or has ended.
    return seconds, peak


def program_peak(output: str) -> float:
    return int(re.findall(r"(\d+) kB", output)[0]) / 1000


def storms(build: Path, log: Path, rounds: int) -> None:
    report(
        "launches",
        "records a second",
        "MB added to the program",
        "collector MB",
        "summary MB/s",
        "summary MB",
    )
    for count in (1_000_000, 10_000_000):
        storm: Command = [build / "programs/scenarios", "storm", str(count)]
        untraced = program_peak(output_of(storm))
        rows = []
        for _ in range(rounds):
            log.unlink(missing_ok=True)
            command: Command = [build / "bin/kspy", "run", "-o", log, *storm]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
            collecting, collector = watch_collector(log, process)
            rate = count / collecting
            program = program_peak(process.communicate()[0]) - untraced
            seconds, memory, table = run_measured(
                [build / "bin/kspy", "summary", "--json", log], children_cpu_time
            )
            assert json.loads(table)["count"] == count
            rows.append((rate, program, collector, log.stat().st_size / seconds / 1e6, memory))
        report(f"{count:,}", *(spread(column) for column in zip(*rows, strict=True)))


def idle_process(build: Path, rounds: int) -> None:
    def milliseconds(env: dict[str, str]) -> float:
        start = children_cpu_time()
        for _ in range(500):
            os.waitpid(os.posix_spawn("/bin/true", ["true"], env), 0)
        return (children_cpu_time() - start) * 1000 / 500

    pairs = [
        (milliseconds({}), milliseconds({"LD_PRELOAD": str(build / "lib/libkspy.so")})) for _ in range(rounds)
    ]
    report("/bin/true, ms", "untraced", "added by the preload")
    report(
        "", spread([plain for plain, _ in pairs], 2), spread([loaded - plain for plain, loaded in pairs], 2)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build with tests")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        storms(build, Path(scratch) / "log.jsonl", arguments.rounds)
    idle_process(build, arguments.rounds)


if __name__ == "__main__":
    main()
