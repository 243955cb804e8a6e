"""`kspy kernels` beside `cuobjdump -symbols`, on one library. It needs no GPU, and cuobjdump on the PATH."""

import argparse
import os
import statistics
from pathlib import Path

from host_bench import run_measured

from figures import Command, report, spread


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--library", type=Path, default=Path("/usr/local/cuda/lib64/libcublasLt.so"))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    kspy, library = arguments.build / "bin/kspy", arguments.library
    peer = "cuobjdump -symbols"
    commands: dict[str, Command] = {
        peer: ["cuobjdump", "-symbols", library],
        "kspy kernels": [kspy, "kernels", library],
        "kspy kernels --json": [kspy, "kernels", "--json", library],
    }

    # This first run of each also fills the page cache.
    listed = run_measured(commands["kspy kernels"])[2].splitlines()
    ours = {line.split()[1] for line in listed if line.startswith("  symbol ")}
    theirs = {
        line.split()[-1] for line in run_measured(commands[peer])[2].splitlines() if "STO_ENTRY" in line
    }
    print(f"{library.name}, {len(os.sched_getaffinity(0))} cores: kspy finds {len(ours):,} kernels,", end=" ")
    print(f"and misses {len(theirs - ours):,} of cuobjdump's {len(theirs):,}")

    rounds = [
        {name: run_measured(command)[:2] for name, command in commands.items()}
        for _ in range(arguments.rounds)
    ]
    report("", "Seconds", "Times as fast", "Peak MB")
    for name in commands:
        seconds, peaks = zip(*(each[name] for each in rounds), strict=True)
        ratio = statistics.median(each[peer][0] / each[name][0] for each in rounds)
        report(name, spread(seconds, 2), f"{ratio:.1f}", f"{max(peaks):,.0f}")


if __name__ == "__main__":
    main()
