"""`kspy diff` beside GNU diff and jq, on a log repeated to a million launches. It needs no GPU.

The log should be a real one of a single process, such as that of tests/gpu/workloads/torch_gpt2.py.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from host_bench import children_cpu_time, run_measured

from figures import Command, report, spread

# From a launch's number and its line to the lines that stand for it.
Edit = Callable[[int, str], list[str]]

SEQ = re.compile(r'"seq":\d+,')
GRID_X = re.compile(r'"grid":\[\d+')
# What one would script without kspy diff: drop the noise with jq, and compare the rest as text.
PEER = """strip() { zstd -dc "$1" | jq -c '[.demangled, .grid, .block,
  (.args[] | .. | objects | select(.inferred | not) | .value // .values | select(type != "string"))]'; }
strip "$1" >"$1.txt"; strip "$2" | diff "$1.txt" - | grep -c '^[<>]'"""


def edits(count: int) -> dict[str, Edit]:
    return {
        "Equal": lambda _, line: [line],
        "One inserted": lambda number, line: [line] * (2 if number == count // 2 else 1),
        "One in 100 dropped": lambda number, line: [] if number % 100 == 50 else [line],
        "Every grid changed": lambda _, line: [line.replace('"grid":[', '"grid":[9', 1)],
        "No launch like another": lambda number, line: [
            GRID_X.sub(f'"grid":[{10**9 + number}', line, count=1)
        ],
    }


def edited(launches: list[str], count: int, edit: Edit) -> Iterator[str]:
    for number in range(count):
        yield from edit(number, launches[number % len(launches)])


def write_log(path: Path, lines: Iterator[str]) -> Path:
    with subprocess.Popen(["zstd", "-qf1", "-o", path], stdin=subprocess.PIPE, text=True) as zstd:
        assert zstd.stdin is not None
        zstd.stdin.writelines(f'{{"seq":{seq},{line[1:]}' for seq, line in enumerate(lines))
    return path


def measure(name: str, command: Command, rounds: int, differences: Callable[[str], int]) -> None:
    # Finding a difference is no failure.
    runs = [
        run_measured(["bash", "-c", '"$@"; (($? < 2))', "-", *command], children_cpu_time)
        for _ in range(rounds)
    ]
    seconds, peaks, outputs = zip(*runs, strict=True)
    report(name, f"{differences(outputs[0]):,}", spread(seconds, 1), f"{max(peaks):,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("log", type=Path)
    parser.add_argument("--launches", type=int, default=1_000_000)
    parser.add_argument("--peer-launches", type=int, default=20_000, help="jq would take minutes over all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with arguments.log.open() as log:
        launches = [SEQ.sub("", line, count=1) for line in log if line.startswith('{"type":"launch"')]
    mean = sum(map(len, launches)) / len(launches)
    print(f"{mean:,.0f} bytes a launch, as .zst, {len(os.sched_getaffinity(0))} cores")

    report("", "Differences", "CPU seconds", "Peak MB")
    with tempfile.TemporaryDirectory() as folder:
        for count, cases in (arguments.peer_launches, ["One inserted"]), (arguments.launches, edits(0)):
            a = write_log(Path(folder, "a.zst"), edited(launches, count, edits(count)["Equal"]))
            for case in cases:
                b = write_log(Path(folder, "b.zst"), edited(launches, count, edits(count)[case]))
                name = f"{count:,} launches. {case}"
                if count == arguments.peer_launches:
                    measure(f"{name}: jq and diff", ["bash", "-c", PEER, "-", a, b], arguments.rounds, int)
                ours = [arguments.build / "bin/kspy", "diff", "--json", a, b]
                measure(name, ours, arguments.rounds, lambda output: json.loads(output)["differences"])


if __name__ == "__main__":
    main()
