"""Real frameworks, checked against the kernels that CUPTI saw run."""

import json
import re
import sys

import pytest

from harness import KSPY, TESTS, of_type, parse, values
from workload_commands import WORKLOADS, torch_script, workload

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("healthy")]


def without_times(output):
    return re.sub(r"[\d.]+ (ms|ns)", "", output)


@pytest.mark.parametrize("name", [*WORKLOADS, "launch_storm"])
def test_coverage(tracer, program, name):
    command = workload(name) if name in WORKLOADS else [program(name), 20]
    oracle = {"CUDA_INJECTION64_PATH": str(program("liboracle.so")), "ORACLE_OUT": "truth"}
    untraced = tracer.popen(command)
    run = tracer.trace(command, {"check-layouts": True}, oracle)
    assert without_times(run.stdout) == without_times(tracer.finish(untraced).stdout)

    checker = [
        sys.executable,
        TESTS / "gpu/check_coverage.py",
        tracer.log,
        *tracer.folder.glob("truth.*.tsv"),
    ]
    coverage = tracer.untraced(checker, status=None)
    assert coverage.stdout.endswith("0 missed, 0 invented, 0 without arguments\n") and coverage.status == 0

    checks = of_type(run.records, "layout_check")
    assert [check for check in checks if not check["agrees"]] == []
    assert {check["mangled"] for check in checks} >= {launch["mangled"] for launch in run.launches}
    assert all(end["complete"] for end in of_type(run.records, "end"))
    print(f"{name}: {coverage.stdout.strip()}; {len(checks)} layouts agree")


def test_gpt2_into_jq(tracer):
    pipeline = '"$0" run "$@" | jq -c \'select(.type == "launch") | .["label"]\''
    run = tracer.untraced(["bash", "-o", "pipefail", "-c", pipeline, KSPY, *workload("torch_gpt2.py")])
    assert {"fill<float>", "cast<float>", "add<float>", "add<bf16>", "mul<float>"} <= set(parse(run.stdout))
    assert "loss" in run.stderr


def test_triton_under_a_bare_preload(tracer):
    tracer.preload = True
    run = tracer.trace(workload("triton_add.py"))
    (launch,) = (launch for launch in run.launches if launch["name"] == "scaled_add")
    assert values(launch)[3:5] == [5000, 1.5]
    assert [entry["type"] for entry in launch["args"][:3]] == ["float*"] * 3
    assert run.end["complete"]


def test_beside_torch_profiler(tracer):
    source = """
x = torch.ones(100, device="cuda")
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    for _ in range(7):
        x.sin_()
    torch.cuda.synchronize()
print(sum(event.count for event in profile.key_averages() if "sin_kernel" in event.key))
"""
    run = tracer.trace(torch_script(tracer, source))
    assert run.stdout == "7\n"
    assert [launch["label"] for launch in run.launches] == ["fill<float>"] + ["sin<float>"] * 7


@pytest.mark.parametrize("preload", [False, True])
def test_torchrun_with_data_loader_workers(tracer, preload):
    source = """
x = torch.ones(100, device="cuda")
for batch in torch.utils.data.DataLoader(range(8), num_workers=2):
    x.cos_()
torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
    python, path = torch_script(tracer, source)
    tracer.preload = preload
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run = tracer.trace([python, *launcher, path], env={"GLOO_SOCKET_IFNAME": "lo"})
    records = [json.loads(line) for log in tracer.folder.glob("log*.jsonl") for line in log.open()]
    cosines = [launch for launch in of_type(records, "launch") if launch["label"] == "cos<float>"]
    assert sorted((launch["rank"], launch["seq"]) for launch in cosines) == [
        (rank, seq) for rank in (0, 1) for seq in range(1, 9)
    ], run.stderr
