"""What the benchmarks share: running a command, and reporting a median with its spread."""

import os
import statistics
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

Command = Sequence[str | Path]


def output_of(command: Command, env: Mapping[str, str] | None = None) -> str:
    run = subprocess.run(
        command, env={**os.environ, **(env or {})}, capture_output=True, text=True, check=False
    )
    if run.returncode != 0:
        raise SystemExit(f"{command} failed: {run.stderr}")
    return run.stdout


def spread(samples: Sequence[float], digits: int = 0) -> str:
    """The median, with the least and the greatest."""
    low, middle, high = min(samples), statistics.median(samples), max(samples)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def interval(samples: Sequence[float], digits: int = 0) -> str:
    """The median, with its 95% confidence interval. Unlike the spread, that shrinks with more rounds."""
    outside = max(0, round(len(samples) / 2 - 0.98 * len(samples) ** 0.5) - 1)
    return spread(sorted(samples)[outside : len(samples) - outside], digits)


def report(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
