"""What kspy, compute-sanitizer and PyTorch's anomaly mode say of the planted bugs in tests/gpu/workloads.

Prints each tool's lines that name a kernel, an operator or a line of the program. It needs a GPU.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from figures import Command

WORKLOADS = Path(__file__).resolve().parents[1] / "gpu/workloads"
# Any error ends a case, and the next one goes on.
WITH_ANOMALY_MODE = """
import sys, torch
path = sys.argv.pop(1)
source = open(path).read()
scope = {"__name__": "cases"}
exec(compile(source[: source.index("counts = {}")], path, "exec"), scope)
for case in scope["CASES"]:
    try:
        with torch.autograd.set_detect_anomaly(True):
            case()
        print("error: none in", case.__name__)
    except RuntimeError as error:
        print("error:", error, "in", case.__name__)
"""
TELLING = re.compile(
    r"error:|Error:|ERROR SUMMARY|Invalid __|=+ +(at|by thread|Address) |torch_\w+\.py|_lock"
)


def show(title: str, command: Command) -> None:
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    lines = dict.fromkeys(line.strip()[:200] for line in run.stdout.splitlines() if TELLING.search(line))
    print(f"## {title}", *list(lines)[:30], sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="a build or an installed tree")
    parser.add_argument("--programs", type=Path, default=WORKLOADS.parents[2] / "build-gpu/programs")
    arguments = parser.parse_args()
    sanitizer: Command = ["compute-sanitizer", "--print-limit=1"]
    with tempfile.TemporaryDirectory() as scratch:
        kspy: Command = [arguments.prefix / "bin/kspy", "run", "-f", "-o", Path(scratch) / "log.jsonl"]
        programs: dict[str, Command] = {
            case: [sys.executable, WORKLOADS / "torch_faults.py", case]
            for case in ("bad_index", "int32_offset", "in_graph")
        }
        programs["lost_lock"] = [arguments.programs / "lost_lock"]
        for case, program in programs.items():
            show(f"{case}, untraced", program)
            show(f"{case}, CUDA_LAUNCH_BLOCKING=1", ["env", "CUDA_LAUNCH_BLOCKING=1", *program])
            show(f"{case}, compute-sanitizer", [*sanitizer, *program])
            show(f"{case}, kspy", [*kspy, "--locate", *program])
        nans: Command = [WORKLOADS / "torch_nans.py", "bugs"]
        show("NaNs, anomaly mode", [sys.executable, "-c", WITH_ANOMALY_MODE, *nans])
        show("NaNs, kspy", [*kspy, "--check-finite", sys.executable, *nans])
        strays: Command = [sys.executable, WORKLOADS / "torch_strays.py", "bugs"]
        show("stray writes, compute-sanitizer", [*sanitizer, *strays])
        show("stray writes, kspy", [*kspy, "--check-bounds", *strays])


if __name__ == "__main__":
    main()
