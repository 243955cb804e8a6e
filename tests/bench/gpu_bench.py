"""What tracing costs on a GPU: untraced, kspy and CUPTI in turn. Run it alone on the machine.

kspy records arguments and writes JSON to a file. CUPTI records none, and throws its records away.
"""

import argparse
import contextlib
import functools
import json
import operator
import os
import random
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from subprocess import PIPE, Popen
from time import sleep

from figures import Command, interval, output_of, report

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
PLAIN = "kspy"
CUPTI = "CUPTI"
UNSELECTED = "--capture --kernel=none"
CHECKS = ["--locate", "--check-finite", "--check-bounds", BLOCKING]
STORMS = ("launch_storm", "threads", "large", "changing", "graph")
CORES = sorted(os.sched_getaffinity(0))
Times = list[list[float]]  # Of each process of one way, in each round.


def compared(times: Times, base: Times, difference: Callable[[float, float], float]) -> list[float]:
    """A process keeps its own speed through all rounds, so where there are several, each is one sample."""
    pairs = [list(map(difference, own, other)) for own, other in zip(times, base, strict=True)]
    return pairs[0] if len(pairs) == 1 else list(map(statistics.median, pairs))


def alone(times: Times) -> list[float]:
    return compared(times, times, lambda time, _: time)


def percent_added(time: float, base: float) -> float:
    return 100 * (time / base - 1)


class Server:
    """A process of steps.py or storms, which stays alive and measures on demand."""

    def __init__(self, name: str, process: Popen[str]) -> None:
        assert process.stdin and process.stdout
        self.name, self.requests, self.answers = name, process.stdin, process.stdout

    @functools.cached_property
    def pid(self) -> int:
        return int(self.answers.readline())

    def pin(self, cores: Sequence[int]) -> None:
        """The cores of a shared machine differ by more than kspy costs, so all launch from the same ones."""
        os.sched_setaffinity(self.pid, cores)
        for task in Path(f"/proc/{self.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "autograd" in (task / "comm").read_text():
                    os.sched_setaffinity(int(task.name), CORES[-2:-1])

    def ask(self, request: str) -> list[float]:
        print(request, file=self.requests, flush=True)
        numbers = [float(word) for word in self.answers.readline().split()]
        sleep(0.01)  # Its collector catches up before the next one's turn.
        return numbers


class Bench:
    def __init__(self, prefix: Path, programs: Path, scratch: Path, rounds: int) -> None:
        self.programs = programs
        self.rounds = rounds
        self.library = prefix / "lib/libkspy.so"
        self.log = scratch / "log.jsonl"
        self.kspy: Command = [prefix / "bin/kspy", "run", "-f", "-o", self.log]
        self.switch = programs / "libtracing_switch.so"
        self.oracle = {"CUDA_INJECTION64_PATH": str(programs / "liboracle.so")}

    def way(self, name: str, copy: int = 0) -> Command:
        """What goes before a command: kspy with an option, a peer, a variable, or nothing."""
        if name == SANITIZER:
            return [SANITIZER, "--tool=memcheck", "--log-file", self.log.with_name("memcheck.txt")]
        if name == CUPTI:
            return ["env", *map("=".join, self.oracle.items())]
        if name.startswith("--capture "):
            return [*self.kspy[:-2], "--capture", self.log.with_name(f"capture{copy}"), *name.split()[1:]]
        if name == PLAIN or name.startswith("--"):
            return [*self.kspy[:-1], self.log.with_name(f"{copy}.jsonl"), *([] if name == PLAIN else [name])]
        return ["env", name] if "=" in name else []

    @contextlib.contextmanager
    def servers(self, names: list[str], command: Command) -> Iterator[list[Server]]:
        with contextlib.ExitStack() as stack:
            commands = [[*self.way(name, index), *command] for index, name in enumerate(names)]
            processes = [
                stack.enter_context(Popen(each, stdin=PIPE, stdout=PIPE, text=True)) for each in commands
            ]
            servers = list(map(Server, names, processes))
            yield servers
            # Each takes seconds to exit, so they do that together.
            for server in servers:
                server.requests.close()

    def take_turns(self, servers: list[Server], request: str) -> dict[str, Times]:
        for server in servers:
            server.pin(CORES if request == "threads" else CORES[-1:])
        own: dict[Server, list[float]] = {server: [] for server in servers}
        for _ in range(self.rounds):
            for server in random.sample(servers, len(servers)):
                own[server].append(server.ask(request)[0])
        return {
            name: [own[each] for each in servers if each.name == name] for name in (s.name for s in servers)
        }

    def switch_offsets(self) -> str:
        symbols = [line.split(" ", 2) for line in output_of(["nm", "-C", self.library]).splitlines()]
        address = {symbol[-1]: symbol[0] for symbol in symbols}
        private = ("phase", "subscriber", "cupti_library")
        names = (
            "kspy::shim::detail::hot",
            *(f"kspy::shim::(anonymous namespace)::{name}" for name in private),
        )
        return "TRACING_SWITCH=" + " ".join(str(int(address[name], 16)) for name in names)

    def storms(self) -> None:
        ways = [PLAIN, CUPTI]
        report("ns", "untraced", *(f"added by {name}" for name in ways))
        with self.servers(["untraced", *ways] * 15, [self.programs / "storms"]) as servers:
            for kind in STORMS:
                untraced, *traced = self.take_turns(servers, kind).values()
                added = (compared(each, untraced, operator.sub) for each in traced)
                report(kind, interval(alone(untraced)), *map(interval, added))

    def switched_storms(self) -> None:
        report("ns, within one process", "tracing off", "added by kspy")
        command: Command = ["env", self.switch_offsets(), self.programs / "storms", self.switch]
        with self.servers([PLAIN], command) as (server,):
            for kind in STORMS:
                server.pin(CORES if kind == "threads" else CORES[-1:])
                pairs = [server.ask(kind) for _ in range(2 * self.rounds)]
                report(kind, interval([off for _, off in pairs]), interval([on - off for on, off in pairs]))

    def gpt2(self, way: str = PLAIN, switched: str = "hooks") -> None:
        steps: Command = [sys.executable, HERE / "gpt2_steps.py", self.switch, str(25 * self.rounds)]
        command = [*self.way(way), "env", self.switch_offsets(), *steps, switched]
        pairs = [[float(word) for word in line.split()] for line in output_of(command).splitlines()]
        report("GPT-2 step, within one process", "ms with tracing off", "% added by kspy")
        added = [percent_added(on, off) for on, off in pairs]
        report(way, interval([off for _, off in pairs], 2), interval(added, 2))

    def locate(self) -> None:
        self.gpt2("--locate")

    def stack(self) -> None:
        self.gpt2("--stack")

    def ops(self) -> None:
        self.gpt2("--ops", "hooks,observer")

    def tensors(self) -> None:
        self.gpt2("--tensors", "hooks,observer")

    def unselected(self) -> None:
        self.gpt2(UNSELECTED, "hooks,observer")

    def time_callbacks(self) -> None:
        """What --time adds to a plain trace and to CUPTI's activity tracing, which both stay on."""
        self.gpt2("--time", "callbacks")

    def time_beside_cupti(self) -> None:
        self.steps("gpt2", ["--time", CUPTI], copies=9)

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

    def steps(self, model: str, ways: list[str], copies: int) -> None:
        """CUPTI and the checks cannot be switched off, so processes that stay alive take turns."""
        with self.servers(
            ["untraced", *ways] * copies, [sys.executable, HERE / "steps.py", model]
        ) as servers:
            times = self.take_turns(servers, "3")
        report(model, "ms", "% added")
        for name, own in times.items():
            added = compared(own, times["untraced"], percent_added)
            report(name, interval(alone(own), 2), interval(added, 1))

    def options(self) -> None:
        self.steps("gpt2", ["--locate", "--check", "--capture --layer=none"], copies=6)

    def peers(self) -> None:
        self.steps("gpt2", ["--locate", BLOCKING, "--check", "TORCH_CUDA_SANITIZER=1"], copies=1)

    def checks(self) -> None:
        peers = ["DETECT_ANOMALY=1", *([SANITIZER] if shutil.which(SANITIZER) else [])]
        self.steps("llama", [*CHECKS, *peers], copies=1)

    def graph_checks(self) -> None:
        self.steps("llama-graph", CHECKS, copies=1)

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
        command = [sys.executable, "-c", FIRST_LAUNCH]
        pairs = [[float(output_of([*way, *command])) for way in ([], self.kspy)] for _ in range(self.rounds)]
        added = [traced - untraced for untraced, traced in pairs]
        report("import torch and a launch", interval([untraced for untraced, _ in pairs]), interval(added))


def main() -> None:
    parts = [
        "storms",
        "switched_storms",
        "gpt2",
        "ops",
        "tensors",
        "unselected",
        "time_callbacks",
        "time_beside_cupti",
        "stack",
        "locate",
        "times",
        "options",
        "checks",
        "peers",
        "graph_checks",
        "gpu_memory",
        "startup",
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="a build or an installed tree, not stripped")
    parser.add_argument("--programs", type=Path, default=HERE.parents[1] / "build-gpu/programs")
    parser.add_argument("--rounds", type=int, default=25)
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
