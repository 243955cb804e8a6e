"""What PyTorch's launches show, checked against the tensors themselves."""

import json
import re

import numpy
import pytest

from harness import entries, of_type
from workload_commands import torch_script, workload

pytestmark = pytest.mark.gpu

ALLOCATORS = ["", "expandable_segments:True", "backend:cudaMallocAsync"]


def pointers(launch):
    return [entry for entry in entries(launch) if "buffer" in entry]


def named(launch, name):
    return next(entry for entry in entries(launch) if entry.get("name") == name)


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_decoded_pointers_are_the_tensors(tracer, allocator):
    source = """
x = torch.full((1000,), 3.5, device="cuda")
y = torch.full((4096,), 1.0, device="cuda")
x.add_(y[128:1128], alpha=0.25)
total = y.sum()
joined = torch.cat([x, y])
torch._foreach_mul_([x, y], 3.0)
halves = x.view(10, 100).t().contiguous()
dropped, mask = torch.native_dropout(y, 0.25, True)
print([tensor.data_ptr() for tensor in (x, y, total, joined, halves, dropped, mask)])
"""
    run = tracer.trace(torch_script(tracer, source), env={"PYTORCH_CUDA_ALLOC_CONF": allocator})
    x, y, total, joined, halves, dropped, mask = json.loads(run.stdout)
    full, _, add, _, _, scale, _, _ = run.launches
    assert [[int(entry["value"], 16) for entry in pointers(launch)] for launch in run.launches] == [
        [x], [y], [x, x, y + 512], [y, total], [joined, x, y], [x, y], [halves, x], [y, dropped, mask],
    ]  # fmt: skip
    assert [named(full, "N")["value"], named(full, "value")["value"]] == [1000, 3.5]
    assert [named(add, "alpha_")["value"], named(scale, "scalar")["value"]] == [0.25, 3]
    assert named(scale, "numel_for_tensor")["values"] == [1000, 4096]
    assert not [entry for launch in run.launches for entry in entries(launch) if "hex" in entry]

    first, _, offset = (entry["buffer"] for entry in pointers(add))
    assert first == pointers(full)[0]["buffer"] and (offset["offset"], offset["size"]) == (512, 16384)
    assert offset["kind"] == ("allocation" if "Async" in allocator else "tensor")


@pytest.mark.parametrize("name", ["torch_gpt2.py", "torch_resnet.py", "torch_graphs.py", "jax_mlp.py"])
def test_every_launch_shows_a_buffer(tracer, name):
    launches = tracer.trace(workload(name)).launches
    assert [launch["label"] for launch in launches if not pointers(launch)] == []
    assert [
        launch["label"] for launch in launches for entry in pointers(launch) if "freed" in entry["buffer"]
    ] == []
    whole = sum(
        not any("hex" in entry or "inferred" in entry for entry in entries(launch)) for launch in launches
    )
    print(f"{name}: {whole} of {len(launches)} launches are decoded in full")
    assert name != "torch_gpt2.py" or whole >= 0.7 * len(launches)


def test_buffer_ids_repeat(tracer):
    first, second = (tracer.trace(workload("torch_resnet.py"), {"force": True}).launches for _ in range(2))
    ids = [
        [entry["buffer"]["id"] for launch in run for entry in pointers(launch) if "inferred" not in entry]
        for run in (first, second)
    ]
    assert ids[0] == ids[1]


def saved_products(tracer, run):
    for gemm in {launch["gemm"]["id"]: launch["gemm"] for launch in run.launches}.values():
        operands = {name: each for name, each in gemm.items() if isinstance(each, dict)}
        yield gemm, {name: numpy.load(tracer.folder / each["file"]) for name, each in operands.items()}


def test_every_product_of_a_gpt2_step_adds_up(tracer):
    run = tracer.trace([*workload("torch_gpt2.py"), 1], {"gemm": True, "values": "data"})
    products = list(saved_products(tracer, run))
    # Four in each of four layers and one in the head, and two more for each on the way back.
    assert len(products) == 51 and sum("bias" in saved for _, saved in products) == 16
    for gemm, saved in products:
        expected = (
            gemm["alpha"] * saved["a"] @ saved["b"] + gemm["beta"] * saved.get("c", 0) + saved.get("bias", 0)
        )
        # bfloat16 keeps 8 bits, and a split product rounds each of its parts.
        assert numpy.abs(saved["result"] - expected).max() <= 2**-6 * numpy.abs(expected).max(), gemm
        assert numpy.abs(expected).max() > 0


def test_saved_operands_equal_the_tensors(tracer):
    source = """
import numpy
cases = []
def keep(x, w, y):
    cases.extend(each.cpu() if each.element_size() > 2 else each.cpu().float() for each in (x, w, y))
for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.complex64):
    def random(*shape):
        return torch.randn(*shape, device="cuda", dtype=dtype)
    for x, w in [
        (random(24, 40), random(40, 16)),
        (random(40, 24).t(), random(16, 40).t().conj()),
        (random(24, 64)[:, 8:48], random(80, 32)[::2, :16]),
        (random(3, 24, 40), random(3, 16, 40).transpose(1, 2)),
        (random(6, 24, 40)[::2], random(3, 40, 16)),
    ]:
        keep(x, w, x @ w)
    x, w = random(24, 40), random(16, 40)
    keep(x, w.t(), torch.nn.functional.linear(x, w, random(16)))
x, w = (torch.randn(32, 64, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
one = torch.ones((), device="cuda")
keep(x, w.t(), torch._scaled_mm(x, w.t(), one, one * 2, out_dtype=torch.bfloat16))
numpy.savez("tensors.npz", *(each.resolve_conj().numpy() for each in cases))
"""
    run = tracer.trace(torch_script(tracer, source), {"gemm": True, "values": "data"})
    products = list(saved_products(tracer, run))
    shown = [saved[name] for _, saved in products for name in ("a", "b", "result")]
    for matrix, tensor in zip(shown, numpy.load(tracer.folder / "tensors.npz").values(), strict=True):
        numpy.testing.assert_array_equal(matrix, tensor)
    assert [products[6 * at][0]["a"]["dtype"] for at in range(6)] == [
        "float32", "float16", "bfloat16", "float64", "complex64", "float8_e4m3fn",
    ]  # fmt: skip
    assert (products[-1][1]["a_scale"], products[-1][1]["b_scale"]) == (1, 2)


def test_a_planted_nan_in_pytorch(tracer):
    source = """
x = torch.full((1000,), -2.0, device="cuda", dtype=torch.bfloat16)
for step in range(1, 1001):
    x = x.sqrt() if step == 600 else x * 1
"""
    run = tracer.trace(torch_script(tracer, source), {"check-finite": True})
    (culprit,) = (launch for launch in run.launches if launch.get("clean_inputs"))
    assert (culprit["seq"], culprit["label"], culprit["wrote_nonfinite"]) == (600, "sqrt<bf16>", 1000)
    assert "launch 600" in run.stderr


def test_a_planted_bad_index_in_pytorch(tracer):
    source = """
x, far = torch.ones(10, device="cuda"), torch.tensor([1 << 40], device="cuda")
for step in range(1000):
    x = x[far] if step == 300 else x * 1
"""
    run = tracer.trace(torch_script(tracer, source), {"sync": True}, status=None)
    (culprit,) = (launch for launch in run.launches if "fault" in launch)
    assert culprit["seq"] == 301 and "launch 301" in run.messages[-1]


def test_a_healthy_run_raises_no_alarm_under_sync(tracer, healthy):
    run = tracer.trace([*workload("torch_graphs.py"), 1], {"check-finite": True, "sync": True})
    assert re.search(r"--check-finite checked [1-9]\d* of", run.stderr)
    assert [
        launch["label"] for launch in run.launches if "wrote_nonfinite" in launch or "fault" in launch
    ] == []
    assert of_type(run.records, "end")[0]["complete"]
