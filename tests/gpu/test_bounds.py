"""--check-bounds on real frameworks: each planted bug is charged to its line, and nothing else is."""

import json

import pytest

from harness import errors_in, findings_in, marked_line, of_type
from workload_commands import WORKLOADS, torch_script, workload

pytestmark = pytest.mark.gpu

BOUNDS = {"check-bounds": True}
ALLOCATORS = ["expandable_segments:False", "expandable_segments:True"]
# What each message says: how far, and then the victim.
BUGS = {
    "no_mask": ("3072 bytes past the end of out_ptr", "float32[1280]"),
    "into_input": ("512 bytes past the end of out_ptr", "float32[896]"),
    "past_view": ("96 bytes past the end of out_ptr", "float32["),
    "one_too_many": ("4 bytes past the end of", "the padding of"),
    "before_start": ("8 bytes before the start of", "float32[128]"),
    "wrong_size": ("64 bytes past the end of", "float32[1024]"),
    "wrong_rows": ("2048 bytes past the end of", "float32[4096]"),
    "in_graph": ("3072 bytes past the end of out_ptr", "float32[1280]"),
}


def evidence(run):
    facts = [json.dumps(each)[:1500] for each in of_type(run.records, "overrun")]
    return "\n".join([run.stderr[-12_000:], *facts[:20]])


def stray_writes(run):
    return [each for each in findings_in(run.records) if each["kind"] == "stray_write"]


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_each_planted_bug_is_charged_to_its_line(tracer, allocator):
    command = workload("torch_strays.py")
    run = tracer.trace([*command, "bugs"], BOUNDS, {"PYTORCH_CUDA_ALLOC_CONF": allocator})
    lines = {marked_line(command[1], name): name for name in BUGS}
    found = {lines.get(each.get("caller"), each.get("caller")): each for each in errors_in(run.records)}
    assert set(found) == set(BUGS) and len(errors_in(run.records)) == len(BUGS), evidence(run)
    for name, (distance, victim) in BUGS.items():
        writer, _, into = found[name]["message"].partition(", into ")
        assert f"up to {distance}" in writer and victim in into, evidence(run)
    assert (found["in_graph"]["count"], found["in_graph"]["graph"]["node"]) == (3, 1), evidence(run)


def test_the_fixed_twins_are_quiet_and_checked(tracer):
    run = tracer.trace([*workload("torch_strays.py"), "fixed"], BOUNDS)
    assert findings_in(run.records) == [], evidence(run)
    assert of_type(run.records, "coverage")[-1]["checked"] >= len(run.launches) - 2, evidence(run)


HEALTHY = [[name] for name in [*WORKLOADS, "torch_llama.py"]]
HEALTHY += [["torch_models.py", "vit", "eager"], ["torch_models.py", "resnet", "compiled"]]


@pytest.mark.parametrize("words", HEALTHY, ids=" ".join)
def test_a_healthy_workload_is_quiet(tracer, words):
    run = tracer.trace([*workload(words[0]), *words[1:]], BOUNDS | {"check-finite": True})
    assert stray_writes(run) == [], evidence(run)
    if words[0].startswith("torch"):
        coverage = [each for each in of_type(run.records, "coverage") if each["option"] == "--check-bounds"]
        assert max(each["checked"] for each in coverage) > 0.8 * len(run.launches), evidence(run)


# Pointer tables, workspaces, neighbours on other streams, and memory that goes while scans are queued.
HARD = """
torch.set_default_device("cuda")
side, pinned = torch.cuda.Stream(), torch.randn(64, 256, device="cpu").pin_memory()
for step in range(30):
    small = torch.randn(40, 8, 8) + 8 * torch.eye(8)
    torch.linalg.inv(small), torch.linalg.solve(small, small), torch.linalg.svd(small[0])
    torch.linalg.qr(small)
    torch.linalg.cholesky(small @ small.mT), torch.linalg.eigh(small[0] + small[0].T), torch.fft.rfft(small)
    many = [torch.randn(1 + 37 * index) for index in range(200)]
    torch._foreach_mul_(many, 2.0), torch._foreach_norm(many)
    torch.cat(many).sort(), torch.cat(many).flip(0).cumsum(0)
    rows, batch = torch.zeros(2, 4096), torch.empty(64, 256)
    side.wait_stream(torch.cuda.current_stream())
    for _ in range(10):
        with torch.cuda.stream(side):
            rows[1].add_(1), batch.copy_(pinned, non_blocking=True)
        rows[0].add_(1), many[-1].add_(1)
    torch.cuda.current_stream().wait_stream(side)
    large = torch.ones(step + 1, 1 << 20)
    del many, large
    torch.cuda.empty_cache()
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("allocator", [*ALLOCATORS, "backend:cudaMallocAsync"])
def test_libraries_and_streams_that_write_their_neighbours_by_right(tracer, allocator):
    run = tracer.trace(torch_script(tracer, HARD), BOUNDS, {"PYTORCH_CUDA_ALLOC_CONF": allocator})
    assert findings_in(run.records) == [] and run.end["complete"], evidence(run)
