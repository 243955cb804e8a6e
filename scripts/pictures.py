#!/usr/bin/env python3
"""Draws launches A to B of any log as SVG: a timeline with a row for each kernel, or their dataflow.

The manual's pictures are made so, after a build:

    log=tests/golden/logs/llama.jsonl.zst
    scripts/pictures.py timeline $log 819:1158 > docs/images/timeline.svg
    scripts/pictures.py dataflow $log 130:137 > docs/images/dataflow.svg
"""

import argparse
import json
import math
import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

WIDTH, LEFT, RIGHT, TOP, ROW = 920, 330, 20, 52, 17
MAX_KERNELS, MAX_LABEL = 14, 46
COLOURS = {"GEMM": "#c4561a", "other": "#2f6fad"}

Launch = dict[str, Any]


def read_launches(kspy: Path, log: str, seqs: range) -> list[Launch]:
    """Those of the first process that has any."""
    records = map(json.loads, subprocess.check_output([kspy, "records", log]).splitlines())
    launches = [each for each in records if each["type"] == "launch" and each["seq"] in seqs]
    return [each for each in launches if each["process"] == launches[0]["process"]]


def span_ms(launch: Launch) -> tuple[float, float]:
    """Its start and length on the GPU, or else the moment of its call."""
    return launch.get("gpu_start_us", launch["time_us"]) / 1e3, launch.get("gpu_duration_ns", 0) / 1e6


def text(x: float, y: float, words: str, anchor: str, colour: str = "#333") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def row_names(launches: list[Launch]) -> list[str]:
    """The most frequent labels in the order of their first launch. The others share a last row."""
    counts = Counter(each["label"] for each in launches)
    frequent = dict(counts.most_common(MAX_KERNELS))
    rest = [f"{len(counts) - len(frequent)} other kernels"] if len(counts) > len(frequent) else []
    return [label for label in counts if label in frequent] + rest


def timeline(launches: list[Launch]) -> Iterator[str]:
    is_timed = any("gpu_start_us" in each for each in launches)
    launches = [each for each in launches if ("gpu_start_us" in each) == is_timed]
    rows, spans = row_names(launches), [span_ms(each) for each in launches]
    origin = min(start for start, _ in spans)
    total = max(max(start + length for start, length in spans) - origin, 1e-3)
    scale, bottom = (WIDTH - LEFT - RIGHT) / total, TOP + ROW * len(rows)

    size = f'width="{WIDTH}" height="{bottom + 10}" viewBox="0 0 {WIDTH} {bottom + 10}"'
    font = 'font-family="Helvetica,Arial,sans-serif" font-size="11"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    yield '<rect width="100%" height="100%" fill="white"/>'
    when = "as they ran on the GPU" if is_timed else "as the host submitted them"
    yield text(LEFT, 18, f"{len(launches)} launches, {when}", "start")
    yield text(WIDTH - RIGHT, 18, "GEMMs", "end", COLOURS["GEMM"])
    for index, name in enumerate(rows):
        y = TOP + ROW * index
        if index % 2 == 0:
            yield f'<rect y="{y}" width="{WIDTH}" height="{ROW}" fill="#f2f4f7"/>'
        yield text(LEFT - 8, y + 12, name if len(name) <= MAX_LABEL else name[: MAX_LABEL - 1] + "…", "end")

    power = 10 ** math.floor(math.log10(total / 10))
    tick = next(power * factor for factor in (1, 2, 5, 10) if total / (power * factor) <= 10)
    for index in range(int(total / tick) + 1):
        x = LEFT + index * tick * scale
        yield f'<path d="M{x:.1f} {TOP - 4}V{bottom}" stroke="#d5d9df"/>'
        yield text(x, TOP - 9, f"{index * tick:g} ms", "middle", "#666")

    for launch, (start, length) in zip(launches, spans, strict=True):
        row = rows.index(launch["label"]) if launch["label"] in rows else len(rows) - 1
        place = f'x="{LEFT + (start - origin) * scale:.1f}" y="{TOP + ROW * row + 2}"'
        colour = COLOURS["GEMM" if "gemm" in launch else "other"]
        yield f'<rect {place} width="{max(length * scale, 1.5):.1f}" height="{ROW - 4}" fill="{colour}"/>'
    yield "</svg>"


def dataflow(kspy: Path, log: str, seqs: range) -> str:
    graph = subprocess.check_output([kspy, "export", "--format=dot", f"--seq={seqs.start}:{seqs.stop}", log])
    return re.sub(
        r"<!--.*?-->\n", "", subprocess.check_output(["dot", "-Tsvg"], input=graph).decode(), flags=re.S
    )


def seq_range(words: str) -> range:
    start, stop = words.split(":")
    return range(int(start), int(stop))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("picture", choices=["timeline", "dataflow"])
    parser.add_argument("log")
    parser.add_argument("seqs", metavar="A:B", type=seq_range, help="the launches with A <= seq < B")
    parser.add_argument("--kspy", type=Path, default=Path(__file__).resolve().parents[1] / "build/bin/kspy")
    options = parser.parse_args()
    launches = read_launches(options.kspy, options.log, options.seqs)
    if not launches:
        parser.error(f"{options.log} has no launch in that range")
    if options.picture == "timeline":
        print(*timeline(launches), sep="\n")
    else:
        print(dataflow(options.kspy, options.log, options.seqs), end="")


if __name__ == "__main__":
    main()
