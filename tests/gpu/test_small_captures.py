"""Small captures of real kernels, and `kspy diff --rtol` on two builds of one model."""

import json

import pytest

from harness import TESTS, marked_line, of_type, parse
from workload_commands import torch_script, workload

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("healthy")]

MB = 1 << 20
OTHER = 'torch.manual_seed(0)\nother = torch.randn(64 << 20, device="cuda")\n'
RMS = """
import triton, triton.language as tl
@triton.jit
def rmsnorm(x_ptr, w_ptr, y_ptr, stride, width, eps, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * stride + column, mask=column < width, other=0)
    scaled = x * tl.rsqrt(tl.sum(x * x) / width + eps) * tl.load(w_ptr + column, mask=column < width)
    tl.store(y_ptr + row * width + column, scaled, mask=column < width)
x, w = torch.randn(512, 1008, device="cuda"), torch.ones(1008, device="cuda")
y, linear = torch.empty_like(x), torch.nn.Linear(1008, 1008).cuda().requires_grad_(False)
def step(x):
    rmsnorm[(512,)](x, w, y, x.stride(0), 1008, 1e-5, BLOCK=1024)
    return linear(y).softmax(-1) * 1000
"""
RMS_BYTES = 4 * 1008 * (2 * 512 + 1)


def check(tracer, command, options, tensor_bytes):
    """The capture keeps the bound and replays, and the program prints what it does untraced."""
    tracer.log = tracer.folder / "cap/log.jsonl"
    run = tracer.trace(command, {"output": None, "capture": "cap"} | options)
    steps = of_type(run.records, "step")
    size = sum(path.stat().st_size for path in tracer.log.parent.iterdir() if path.is_file())
    print(run.stderr, f"{size} bytes for {tensor_bytes}", sep="\n")
    for launch, step in zip(run.launches[:3], steps, strict=False):
        print(json.dumps(launch)[:3000], step["buffers"][:20], step.get("not_held"), sep="\n")
    assert run.messages == [] and run.stdout == tracer.untraced(command).stdout
    assert [len(step["operations"]) for step in steps] == [1] * len(run.launches) != []
    replayed = tracer.kspy("replay", "cap", status=None)
    assert replayed.status == 0, replayed.stdout + replayed.stderr
    assert size <= 2 * tensor_bytes + MB
    return run


@pytest.mark.parametrize(("options", "launches"), [({}, 10), ({"skip": 3, "count": 1}, 1)])
def test_a_triton_kernel(tracer, options, launches):
    source = OTHER + RMS + "for _ in range(10):\n    x = step(x)\nprint(x.sum().item())"
    run = check(tracer, torch_script(tracer, source), {"kernel": "rmsnorm"} | options, launches * RMS_BYTES)
    assert [each["args"][0]["tensor"]["shape"] for each in run.launches] == [[512, 1008]] * launches


def test_columns_of_a_large_tensor(tracer):
    source = OTHER + RMS + "print(step(other.view(512, -1)[:, 4096 : 4096 + 1008]).sum().item())"
    check(tracer, torch_script(tracer, source), {"kernel": "rmsnorm"}, RMS_BYTES)


def test_one_kernel_of_a_graph(tracer):
    source = """
step(x)
graph, pinned = torch.cuda.CUDAGraph(), torch.zeros(512, 1008).pin_memory()
with torch.cuda.graph(graph):
    out = step(step(x + other[:1008]).clone())
    x.copy_(out), pinned.copy_(out, non_blocking=True)
for _ in range(3):
    graph.replay()
print(x.sum().item(), pinned.sum().item())
"""
    options = {"kernel": "rmsnorm", "skip": 4, "count": 1}
    (launch,) = check(tracer, torch_script(tracer, OTHER + RMS + source), options, RMS_BYTES).launches
    assert launch["graph"]["replay"] == 1


def test_a_gemm_leaves_out_its_workspace(tracer):
    source = """
a, b = torch.randn(2, 512, 512, device="cuda", dtype=torch.bfloat16)
del other  # Its bytes become the workspace's.
print((a @ b).sum().item())
"""
    check(tracer, torch_script(tracer, OTHER + source), {"gemm": True}, 3 * 2 * 512 * 512)


def test_a_split_k_reduction_takes_only_its_partial_sums(tracer):
    source = """
a, b = torch.randn(2, 64, 1 << 15, device="cuda")
del other  # Its bytes become the workspace's.
print((a @ b.T).sum().item())
"""
    check(tracer, torch_script(tracer, OTHER + source), {"kernel": "splitKreduce"}, 2 * MB)


def test_flash_attention(tracer):
    source = """
q, k, v = torch.randn(3, 2, 8, 256, 64, device="cuda", dtype=torch.bfloat16)
with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
    print(torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).sum().item())
"""
    check(tracer, torch_script(tracer, OTHER + source), {"kernel": "flash_fwd"}, 4 * 2 * 2 * 8 * 256 * 64)


@pytest.mark.parametrize("name", ["tanh", "sort"])
def test_a_kernel_in_the_pool_of_jax(tracer, name):
    source = f"""
import jax, jax.numpy as jnp, numpy
other = jnp.arange(64 << 20, dtype="float32")
result = jax.jit(jnp.{name})(-other[: 1 << 18].reshape(512, 512) / 1e5)
print(numpy.asarray(result).sum())  # On the GPU, XLA's autotuning would choose the order of the sum.
"""
    tracer.env["XLA_PYTHON_CLIENT_MEM_FRACTION"] = ".25"
    check(tracer, [workload("jax_mlp.py")[0], "-c", source], {"kernel": name}, 2 * MB)


def test_a_convolution_in_the_pool_of_jax(tracer):
    source = """
import jax, jax.numpy as jnp
other = jnp.arange(64 << 20, dtype="float32")
x, w = other[: 1 << 17].reshape(4, 32, 32, 32) / 1e5, other[: 9 << 10].reshape(3, 3, 32, 32) / 1e5
layout = "NHWC", "HWIO", "NHWC"
print(jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout).max())
"""
    tracer.env |= {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".25", "XLA_FLAGS": "--xla_gpu_autotune_level=0"}
    check(tracer, [workload("jax_mlp.py")[0], "-c", source], {"kernel": "regex:conv2d|fprop|convolve"}, MB)


@pytest.mark.parametrize("way", ["values", "capture"])
def test_two_builds_of_one_model(tracer, way):
    source = """
import sys, two_builds
model = two_builds.Model(sys.argv[1]).cuda()
with torch.no_grad():
    model(model.input.cuda())
"""
    for build in ("plain", "flipped", "halves", "eps"):
        values = {"output": build, "values": "data", "tensors": True, "stack": True}
        options = values if way == "values" else {"output": None, "capture": build}
        tracer.trace([*torch_script(tracer, source), build], options)
    tolerance = ["--rtol", "1e-4", "--atol", "1e-5"]
    for build, status in [("flipped", 0), ("halves", 0), ("eps", 1)]:
        run = tracer.kspy("diff", *tolerance, "plain", build, status=None)
        print(run.stdout, run.stderr)
        assert run.status == status
    site = parse(tracer.kspy("diff", "--json", *tolerance, "plain", "eps", status=1).stdout)[0]["first"]["b"]
    assert (site["layer"], site["caller"]) == (
        "layers.1.norm",
        marked_line(TESTS / "support/two_builds.py", "eps"),
    )
