"""How fast kspy check reads a log of --check, and in how much memory. It needs no GPU.

The log repeats one training step of a transformer layer, which PyTorch takes on the mock driver.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO

from figures import report

ROOT = Path(__file__).resolve().parents[2]
STEP = """
from mock_gpu import *
from cuda_driver import call, make
layer = model_on_gpu(torch.nn.TransformerEncoderLayer(64, 4, 256))
optimizer, batch = torch.optim.AdamW(layer.parameters()), torch.randn(32, 2, 64)
main, side, event = make("cuStreamCreate", 1), make("cuStreamCreate", 1), make("cuEventCreate", 2)
for _ in range(3):
    for stream, other in ((side, main), (main, side)):
        call("cuEventRecord", event, other)
        call("cuStreamWaitEvent", stream, event, 0)
        with launching(stream=stream):
            if stream is side:
                x = batch * 2
            else:
                optimizer.zero_grad()
                layer(x).sum().backward()
                optimizer.step()
"""
COUNTER = re.compile(rb'"(seq|serial)":\d+')


def record_steps(kspy: Path, programs: Path) -> list[bytes]:
    env = os.environ | {
        "LD_LIBRARY_PATH": str(programs / "mock"),
        "TEST_PROGRAMS": str(programs),
        "PYTHONPATH": f"{ROOT / 'tests/support'}:{ROOT / '.deps/pytorch'}",
    }
    command: list[str | Path] = [kspy, "run", "--check", "-o", "-", sys.executable, "-c", STEP]
    return subprocess.run(command, env=env, capture_output=True, check=True).stdout.splitlines(keepends=True)


def write_log(file: IO[bytes], lines: list[bytes], launches: int) -> None:
    records = [json.loads(line) for line in lines]
    start = [at for at, each in enumerate(records) if each.get("action") == "record_event"][-2]
    kept = [line for line, each in zip(lines[start:], records[start:], strict=True) if "tid" in each]
    step = b"".join(kept)
    counters = [(match[1], int(match[0].split(b":")[1])) for match in COUNTER.finditer(step)]
    lengths = {
        name: len({number for each, number in counters if each == name}) for name in (b"seq", b"serial")
    }
    template = COUNTER.sub(rb'"\1":%d', step.replace(b"%", b"%%"))
    file.writelines(lines[:start])
    for index in range(launches // lengths[b"seq"]):
        file.write(template % tuple([number + index * lengths[name] for name, number in counters]))


def peak_megabytes(process: subprocess.Popen[bytes]) -> str:
    """Linux counts the memory that a child had before its exec too, so `time` is the one that starts kspy."""
    assert process.stderr
    return f"{int(process.stderr.read().split()[-1]) / 1000:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="a build or an installed tree")
    parser.add_argument("--programs", type=Path, default=ROOT / "build/programs")
    arguments = parser.parse_args()
    kspy = arguments.prefix.resolve() / "bin/kspy"
    lines = record_steps(kspy, arguments.programs.resolve())
    check: list[str | Path] = ["/usr/bin/time", "-f", "%M", kspy, "check", "-"]
    report("launches", "GB", "seconds", "peak MB")
    with tempfile.TemporaryFile() as log:
        write_log(log, lines, 1_000_000)
        size = log.tell()
        log.seek(0)
        start = time.perf_counter()
        with subprocess.Popen(check, stdin=log, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            peak = peak_megabytes(process)
        report("1 million, from a file", f"{size / 1e9:.1f}", f"{time.perf_counter() - start:.1f}", peak)
    with subprocess.Popen(
        check, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        assert process.stdin
        with process.stdin:
            write_log(process.stdin, lines, 10_000_000)
        report("10 million, from a pipe", "", "", peak_megabytes(process))


if __name__ == "__main__":
    main()
