"""--check-finite on real frameworks: each finding names the right launch, and healthy programs have none."""

import json
import re
import sys

import pytest

from harness import TESTS, entries, errors_in, marked_line, of_type, why_judged
from workload_commands import WORKLOADS, torch_script, workload

pytestmark = pytest.mark.gpu

CASES = TESTS / "support/nonfinite_cases.py"


def check(tracer, command, option="check-finite"):
    run = tracer.trace(torch_script(tracer, command) if isinstance(command, str) else command, {option: True})
    assert re.search(rf"--{option} checked [1-9]\d* of \d+ launch", run.stderr), run.stderr
    return run


def blamed(run):
    return [launch["label"] for launch in run.launches if launch.get("clean_inputs")]


def related(finding, words):
    return next((each for each in finding.get("related", []) if words in each["role"]), {})


def test_each_planted_bug_is_charged_to_its_line(tracer):
    command = workload("torch_nans.py")
    run = check(tracer, [*command, "bugs"])
    counts = json.loads(run.stdout)
    assert all(counts.values()), counts
    lines = {marked_line(command[1], name): name for name in counts}
    found = {lines.get(each.get("caller"), each.get("caller")): each for each in errors_in(run.records)}
    assert len(errors_in(run.records)) == len(found) and set(found) == set(counts), why_judged(run)
    for name, finding in found.items():
        assert f"made {counts[name]} NaN" in finding["message"] or name in ("flash", "efficient"), (
            name,
            finding,
        )
        # A scalar has no index.
        assert re.match(r"output .*(the first|\[\]: 1 NaN)", finding["details"][0]), finding
    assert "gemm" in run.launches[related(found["overflow"], "infinity")["seq"]], found["overflow"]
    assert "mul" in related(found["conv_inf"], "infinity")["label"], found["conv_inf"]
    assert "fill" in related(found["masked_row"], "mask")["label"], found["masked_row"]
    assert "Nchw" not in found["conv_workspace"]["label"], found["conv_workspace"]
    assert found["graph"]["graph"]["replay"] == 1, found["graph"]
    assert tracer.kspy("check", tracer.log, status=1).stdout.count("error: nan:") == len(found)


def test_check_inf_names_the_overflows(tracer):
    run = check(tracer, [*workload("torch_nans.py"), "bugs"], "check-inf")
    operators = {
        run.launches[each["seq"]].get("op") for each in errors_in(run.records) if "infinit" in each["message"]
    }
    assert {"aten::mm", "aten::cudnn_convolution", "aten::mul"} <= operators, why_judged(run)


def test_the_fixed_twins_are_quiet_and_checked(tracer):
    run = check(tracer, [*workload("torch_nans.py"), "fixed"], "check-inf")
    assert errors_in(run.records) == [] and not any(json.loads(run.stdout).values()), why_judged(run)
    assert {launch["label"]: launch["skipped"] for launch in run.launches if "skipped" in launch} == {}


CUPY = """
import sys, cupy, numpy
fixed = sys.argv[1] == "fixed"
x = cupy.asarray(numpy.array([0.5, 1.0000002, -0.3], "f"))
cupy.arccos(x.clip(-1, 1) if fixed else x).get()
heat = cupy.RawKernel(
    'extern "C" __global__ void heat(const float* u, float* v, float r) {'
    "  int i = threadIdx.x + 1; v[i] = u[i] + r * (u[i - 1] - 2 * u[i] + u[i + 1]); }", "heat")
u = cupy.asarray(numpy.eye(258, dtype="f")[100])
v = u.copy()
for _ in range(80):
    heat((1,), (256,), (u, v, numpy.float32(0.4 if fixed else 4)))
    u, v = v, u
cupy.nanmean(cupy.asarray([[1, numpy.nan], [2, 3]], "f2").T, axis=0).get()
"""


@pytest.mark.parametrize(
    ("twin", "labels"), [("bugs", ["cupy_arccos__float32_float32", "heat"]), ("fixed", [])]
)
def test_cupys_kernels_have_types(tracer, twin, labels):
    pytest.importorskip("cupy")
    run = check(tracer, [sys.executable, "-c", CUPY, twin])
    assert [finding.get("label") for finding in errors_in(run.records)] == labels, why_judged(run)
    assert [launch["label"] for launch in run.launches if "skipped" in launch] == []


POISONED_LLAMA = """
from transformers import LlamaConfig, LlamaForCausalLM
torch.manual_seed(0)
sizes = dict(vocab_size=1024, hidden_size=256, intermediate_size=704)
sizes |= dict(num_attention_heads=2, num_key_value_heads=1)
with torch.device("cuda"):
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2)).bfloat16()
    tokens = torch.randint(0, 1024, (4, 128))
run = torch.compile(model, mode=MODE) if MODE else model
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for step in range(5):
    if step == 3:
        with torch.no_grad():
            model.model.layers[1].self_attn.q_proj.weight.mul_(1e21)
            model.model.layers[1].self_attn.k_proj.weight.mul_(1e21)
    with torch.cuda.nvtx.range(f"step {step}"):
        loss = run(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad(), loss.item()
"""


@pytest.mark.parametrize("mode", [None, "default", "reduce-overhead"])
def test_a_poisoned_llama_is_charged_to_its_second_attention(tracer, mode):
    workload("torch_llama.py")
    run = check(tracer, f"MODE = {mode!r}" + POISONED_LLAMA)
    attentions = [
        launch
        for launch in run.launches
        if "step 3" in launch.get("ranges", []) and "attention_forward" in launch.get("op", "")
    ]
    assert [each.get("seq") for each in errors_in(run.records)] == [attentions[1]["seq"]], why_judged(run)
    (finding,) = errors_in(run.records)
    assert ("graph" in finding) == (mode == "reduce-overhead") and related(finding, "mask") == {}, finding
    assert mode or finding["layer"] == "model.layers.1.self_attn"


def test_a_nan_in_jax(tracer):
    workload("jax_mlp.py")
    source = """import os
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import jax, jax.numpy as jnp
@jax.jit
def step(x, w):
    y = jnp.log(x @ w)
    return jnp.tanh(y @ w).sum()
x, w = jnp.ones((32, 64)), jnp.ones((64, 64))
print([float(step(x * sign, w)) for sign in (1, 1, -1, -1)])
"""
    (tracer.folder / "train.py").write_text(source)
    run = check(tracer, [sys.executable, "train.py"])
    found = [
        (each.get("caller"), each.get("count"), "made 2048 NaNs" in each["message"])
        for each in errors_in(run.records)
    ]
    assert found == [("train.py:6", 2, True)], why_judged(run)


@pytest.mark.parametrize("option", ["check-finite", "check-inf"])
def test_masks_removals_garbage_and_a_handled_overflow_are_quiet(tracer, option):
    run = check(tracer, "from nonfinite_cases import *\ntorch.set_default_device('cuda'); healthy()", option)
    assert errors_in(run.records) == [], why_judged(run)
    assert {each["fate"] for each in of_type(run.records, "nonfinite")} >= {"removed"}, why_judged(run)


def test_what_a_where_or_a_scaler_does_not_mend(tracer):
    run = check(tracer, "from nonfinite_cases import *\ntorch.set_default_device('cuda'); harmful()")
    lines = [marked_line(CASES, name) for name in ("hidden_in_forward", "masked_row", "forward_under_scaler")]
    callers = [each.get("caller") for each in errors_in(run.records)]
    assert len(callers) == 4 and set(lines) < set(callers) and "down to 1" in run.stderr, why_judged(run)


HEALTHY = [[name] for name in [*WORKLOADS, "torch_llama.py"]]
HEALTHY += [["torch_models.py", "vit", "eager"], ["torch_models.py", "resnet", "compiled"]]


@pytest.mark.parametrize("words", HEALTHY, ids=" ".join)
def test_a_healthy_workload_is_quiet(tracer, words):
    """A launch that --check-finite would report wrote a NaN, which --check-inf sees too."""
    run = tracer.trace([*workload(words[0]), *words[1:]], {"check-finite": True, "check-inf": True})
    assert errors_in(run.records) == [], why_judged(run)
    assert all(end["complete"] for end in of_type(run.records, "end"))
    if words[0].startswith("torch"):
        coverage = max(of_type(run.records, "coverage"), key=lambda each: each["checked"])
        assert coverage["checked"] > 0.9 * len(run.launches), coverage


def test_nans_from_the_host_and_a_block_that_held_the_same_ones(tracer):
    source = """
g = torch.full((1000,), float('nan')).cuda(); torch._foreach_norm([g, g.clone()])
x = torch.randn(64, 256, device="cuda")
y = x.cpu().log().cuda(); del y
for _ in range(2):
    x.log()
print((x.cpu() < 0).sum().item())
"""
    run = check(tracer, source)
    assert blamed(run) == ["log<float>"] * 2, why_judged(run)
    assert [launch["wrote_nonfinite"] for launch in run.launches[-2:]] == [int(run.stdout)] * 2
    assert (
        next(launch["input_writer"] for launch in run.launches if "input_writer" in launch)["kind"] == "copy"
    )
    given, made = sorted(errors_in(run.records), key=lambda each: "seq" in each)
    assert "seq" not in given and "a copy from the host" in given["message"] and made["count"] == 2


def test_a_host_that_runs_far_ahead_loses_no_check(tracer):
    source = """
x, graph = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    for _ in range(200):
        x.view(1024, 1024).T.mul(1).sum()
torch.cuda._sleep(1_000_000_000)
for _ in range(30):
    graph.replay()
torch.cuda.synchronize()
"""
    run = check(tracer, source)
    (coverage,) = of_type(run.records, "coverage")
    assert "unchecked" not in coverage and coverage["checked"] > 12_000, coverage


def test_statistics_are_the_tensors_or_are_marked(tracer):
    source = "big = torch.arange(10000.0).reshape(100, 100).cuda(); big[2:5, 10:15] * 2; big[0, :15] * 2"
    strided, dense = (
        [entry["data"] for entry in entries(launch) if "data" in entry]
        for launch in tracer.trace(torch_script(tracer, source), {"stats": True}).launches
    )
    assert [each["whole_range"] for each in strided] == [True, True]
    assert [(each["after"]["mean"], "whole_range" in each) for each in dense] == [(14, False), (7, False)]
