"""What tracing costs on a GPU: untraced, kspy and CUPTI in turn. Run it alone on the machine.

kspy records arguments and writes JSON to a file. CUPTI records none, and throws its records away.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE, Popen
from time import sleep

from figures import Command, output_of, report, spread

HERE = Path(__file__).resolve().parent
FIRST_LAUNCH = """
import time
start = time.perf_counter()
import torch
torch.ones(1, device="cuda")
print((time.perf_counter() - start) * 1e3)
"""
FREE_MEMORY = "import torch; torch.ones(1, device='cuda').log().item(); print(torch.cuda.mem_get_info()[0])"
BLOCKING = "CUDA_LAUNCH_BLOCKING=1"
SANITIZER = "compute-sanitizer"


def ask(process: Popen[str], steps: int) -> float:
    """Has a process of steps.py take so many steps."""
    assert process.stdin and process.stdout
    print(steps, file=process.stdin, flush=True)
    milliseconds = float(process.stdout.readline())
    sleep(0.03)  # Its collector catches up before the next one's turn.
    return milliseconds


class Bench:
    def __init__(self, prefix: Path, programs: Path, scratch: Path, rounds: int) -> None:
        self.programs = programs
        self.rounds = rounds
        self.library = prefix / "lib/libkspy.so"
        self.log = scratch / "log.jsonl"
        self.kspy: Command = [prefix / "bin/kspy", "run", "-f", "-o", self.log]
        self.switch = programs / "libtracing_switch.so"
        self.oracle = {"CUDA_INJECTION64_PATH": str(programs / "liboracle.so")}

    def in_turn(self, name: str, command: Command, with_peer: bool = True) -> None:
        ways: list[Callable[[], str]] = [
            lambda: output_of(command),
            lambda: output_of([*self.kspy, *command]),
        ]
        if with_peer:
            ways.append(lambda: output_of(command, self.oracle))
        rounds = [[float(way().split()[0]) for way in ways] for _ in range(self.rounds)]
        untraced, *traced = zip(*rounds, strict=True)
        base = statistics.median(untraced)
        report(name, spread(untraced), *(spread([time - base for time in times]) for times in traced))

    def switched(self, command: Command, *options: str) -> list[list[float]]:
        symbols = [line.split(" ", 2) for line in output_of(["nm", "-C", self.library]).splitlines()]
        address = {symbol[-1]: symbol[0] for symbol in symbols}
        names = ("kspy::shim::detail::hot", "kspy::shim::(anonymous namespace)::phase")
        offsets = " ".join(str(int(address[name], 16)) for name in names)
        lines = output_of([*self.kspy, *options, *command], {"TRACING_SWITCH": offsets}).splitlines()
        return [[float(word) for word in line.split()] for line in lines]

    def storms(self) -> None:
        report("ns", "untraced", "added by kspy", "added by CUPTI")
        self.in_turn("launch_storm", [self.programs / "launch_storm", "100"])
        for kind in ("threads", "large", "changing", "graph"):
            self.in_turn(kind, [self.programs / "storms", kind])

    def switched_storms(self) -> None:
        report("ns, within one process", "tracing off", "added by kspy")
        for kind in ("small", "threads", "large", "changing", "graph"):
            pairs = [self.switched([self.programs / "storms", kind, self.switch])[0] for _ in range(3)]
            report(kind, spread([off for _, off in pairs]), spread([on - off for on, off in pairs]))

    def gpt2(self, *options: str) -> None:
        pairs = self.switched([sys.executable, HERE / "gpt2_steps.py", self.switch, "1000"], *options)
        blocks = [pairs[first : first + 200] for first in range(0, len(pairs), 200)]
        report("GPT-2 step", "ms with tracing off", "% added by kspy", "bytes a launch line")
        with self.log.open("rb") as log:
            sizes = [len(line) for line in log if line.startswith(b'{"type":"launch"')]
        added = [statistics.median(100 * (on / off - 1) for on, off in block) for block in blocks]
        base = [statistics.median(off for _, off in block) for block in blocks]
        report(" ".join(options), spread(base, 2), spread(added, 2), f"{statistics.mean(sizes):,.0f}")

    def stack(self) -> None:
        self.gpt2("--stack")

    def times(self) -> None:
        """In separate runs, since CUPTI serves one client."""
        report("µs on the GPU", "by the oracle", "by --time", "% apart")
        for name in ("torch_gpt2.py", "torch_resnet.py", "jax_mlp.py"):
            command: Command = [sys.executable, HERE.parent / "gpu/workloads" / name]
            output_of(command, self.oracle | {"ORACLE_OUT": str(self.log.parent / name)})
            lines = [line for file in self.log.parent.glob(f"{name}.*") for line in file.open()]
            expected = sum(int(line.split("\t")[-1]) for line in lines) / 1e3
            output_of([*self.kspy, "--time", *command])
            total = sum(json.loads(line).get("gpu_duration_ns", 0) for line in self.log.open()) / 1e3
            report(name, f"{expected:,.0f}", f"{total:,.0f}", f"{100 * (total / expected - 1):+.1f}")

    def way(self, name: str, copy: int = 0) -> Command:
        """What goes before a command: kspy with an option, the sanitizer, a variable, or nothing."""
        if name == SANITIZER:
            return [SANITIZER, "--tool=memcheck", "--log-file", self.log.with_name("memcheck.txt")]
        if not name.startswith("--"):
            return ["env", name] if "=" in name else []
        if name.startswith("--capture "):
            return [*self.kspy[:-2], "--capture", self.log.with_name(f"capture{copy}"), *name.split()[1:]]
        return [*self.kspy[:-1], self.log.with_name(f"{name}{copy}.jsonl"), name]

    def steps(self, model: str, ways: list[str], copies: int) -> None:
        """PyTorch's observer and CUPTI cannot be switched off, so processes that stay alive take turns."""
        names = ["untraced", *ways] * copies
        step: Command = [sys.executable, HERE / "steps.py", model]
        with contextlib.ExitStack() as stack:
            processes = [
                stack.enter_context(
                    Popen([*self.way(name, index), *step], stdin=PIPE, stdout=PIPE, text=True)
                )
                for index, name in enumerate(names)
            ]
            for process in processes:
                ask(process, 1)
            rounds = [[ask(process, 8) for process in processes] for _ in range(self.rounds)]
        report(model, "ms", "% added")
        times = {
            name: [
                statistics.median(t for n, t in zip(names, each, strict=True) if n == name) for each in rounds
            ]
            for name in names
        }
        for name, own in times.items():
            added = [100 * (time / base - 1) for time, base in zip(own, times["untraced"], strict=True)]
            report(name, spread(own, 2), spread(added, 1))

    def options(self) -> None:
        self.steps("gpt2", ["--ops", "--tensors", "--time", "--locate", BLOCKING], copies=3)

    def checks(self) -> None:
        ways = ["--locate", "--check-finite", BLOCKING]
        self.steps("llama", [*ways, "DETECT_ANOMALY=1"], copies=1)
        self.steps("llama-graph", ways, copies=1)

    def races(self) -> None:
        self.steps("gpt2", ["--check", "TORCH_CUDA_SANITIZER=1"], copies=2)

    def bounds(self) -> None:
        self.steps("llama", ["--check-bounds", *([SANITIZER] if shutil.which(SANITIZER) else [])], copies=1)
        self.steps("llama-graph", ["--check-bounds"], copies=1)

    def unselected(self) -> None:
        """What a small capture costs the launches that it leaves out. --tensors is for comparison."""
        ways = [f"--capture {each}" for each in ("--kernel=none", "--seq=999999999:", "--layer=none")]
        self.steps("gpt2", ["--tensors", *ways], copies=1)
        report("launch_storm", "ns")
        for name in ("untraced", "--args=short", *ways):
            command: Command = [*self.way(name), self.programs / "launch_storm", "100"]
            report(name, spread([float(output_of(command).split()[0]) for _ in range(self.rounds)]))

    def gpu_memory(self) -> None:
        report("MB of the GPU", "taken")
        free = {
            name: int(output_of([*self.way(name), sys.executable, "-c", FREE_MEMORY]))
            for name in ("untraced", "--locate", "--check-finite")
        }
        for name in list(free)[1:]:
            report(name, f"{(free['untraced'] - free[name]) / 1e6:.1f}")

    def startup(self) -> None:
        report("ms", "untraced", "added by kspy")
        self.in_turn("import torch and a launch", [sys.executable, "-c", FIRST_LAUNCH], with_peer=False)


def main() -> None:
    parts = [
        "storms",
        "switched_storms",
        "gpt2",
        "stack",
        "times",
        "options",
        "checks",
        "races",
        "bounds",
        "unselected",
        "gpu_memory",
        "startup",
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="a build or an installed tree, not stripped")
    parser.add_argument("--programs", type=Path, default=HERE.parents[1] / "build-gpu/programs")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            arguments.prefix.resolve(), arguments.programs.resolve(), Path(scratch), arguments.rounds
        )
        for part in arguments.only:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
