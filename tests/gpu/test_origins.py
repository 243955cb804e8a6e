"""Stacks, ranges and operators of the real PyTorch."""

import json

import pytest

from harness import of_type
from workload_commands import torch_script, workload

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("healthy")]
EVERYTHING = {"stack": True, "ops": True}

STEP = """\
layer, x = torch.nn.Linear(64, 32).cuda(), torch.randn(8, 64, device="cuda")
print(torch.cuda.nvtx.range_push("step"))
y = layer(x)
with torch.cuda.nvtx.range("loss"):
    loss = torch.cat([y, y[:2]]).sum()
loss.backward()
torch.cuda.nvtx.range_pop()
print(layer.weight.grad.shape)
"""


def test_a_training_step(tracer):
    command = torch_script(tracer, STEP)
    untraced = tracer.popen(command)
    run = tracer.trace(command, EVERYTHING | {"range": "step"})
    assert run.stdout == tracer.finish(untraced).stdout and run.messages == []
    by_op = {launch["op"]: launch for launch in run.launches}
    forward, joining, backward = by_op["aten::addmm"], by_op["aten::cat"], by_op["aten::mm"]
    assert forward["op_shapes"][:3] == [[32], [8, 64], [64, 32]]
    assert (forward["caller"], forward["ranges"][0], forward["op_parents"]) == (
        "train.py:4",
        "step",
        ["aten::linear"],
    )
    assert joining["op_shapes"] == [[8, 32], [2, 32], []]
    assert (joining["caller"], joining["ranges"]) == ("train.py:6", ["step", "loss"])
    assert backward["op_shapes"] == [[32, 8], [8, 64]] and "AddmmBackward0" in backward["op_parents"]
    assert (backward["caller"], backward["ranges"][0]) == ("train.py:7", "step")
    assert backward["tid"] != forward["tid"]


def test_operators_agree_with_the_profiler_beside_them(tracer):
    source = """
import json, torchvision
model, x = torchvision.models.resnet18().cuda(), torch.randn(2, 3, 64, 64, device="cuda")
model(x).sum().backward()
with torch.profiler.profile(record_shapes=True) as profile, torch.cuda.nvtx.range("profiled"):
    model(x).sum().backward()
    torch.cuda.synchronize()
print(json.dumps([
    [event.name, event.input_shapes]
    for event in profile.events() if "::" in event.name
    for kernel in event.kernels if not kernel.name.startswith(("Memset", "Memcpy"))
]))
"""
    workload("torch_resnet.py")
    run = tracer.trace(torch_script(tracer, source), {"ops": True, "range": "profiled"})
    assert len(run.launches) > 200
    # The profiler merges an operator with an inner one of the same name, which can have more scalars.
    assert sorted(
        (launch["op"], list(filter(None, launch["op_shapes"]))) for launch in run.launches
    ) == sorted((name, list(filter(None, shapes))) for name, shapes in json.loads(run.stdout))


def test_cuda_is_not_initialised_early(tracer):
    source = """
(torch.ones(3, requires_grad=True) * 2).sum().backward()
torch.cuda.is_available()
print(torch.cuda.is_initialized(), torch._C._cuda_hasPrimaryContext(0), torch.autograd._profiler_enabled())
"""
    assert (
        tracer.trace(torch_script(tracer, source), EVERYTHING | {"time": True}).stdout
        == "False False False\n"
    )


def test_unusual_tensors_and_failing_passes_go_as_untraced(tracer):
    source = """
import torch.utils.checkpoint
x = torch.ones(1, 2, 1, 2, 1, 2, 3, device="cuda", requires_grad=True)
x.sin()
for layout in (torch.strided, torch.jagged):
    rows = [torch.ones(2, 4), torch.ones(3, 4)]
    print(torch.nested.nested_tensor(rows, device="cuda", layout=layout).relu().dim())
print((torch.eye(4, device="cuda").to_sparse() * 2).to_dense().sum().item())
print(torch.compile(lambda t: t.cos().sum(), dynamic=True)(x.flatten()).item())
y = x * 2
y.register_hook(lambda _: 1 / 0)
try:
    y.sum().backward()
except ZeroDivisionError:
    print("caught")
torch.utils.checkpoint.checkpoint(torch.tanh, x, use_reentrant=True).sum().backward()
"""
    command = torch_script(tracer, source)
    untraced = tracer.popen(command)
    run, expected = tracer.trace(command, EVERYTHING), tracer.finish(untraced)
    assert run.stdout == expected.stdout
    assert len(run.stderr.splitlines()) == len(expected.stderr.splitlines()) + 1
    by_op = {launch.get("op"): launch for launch in run.launches}
    assert by_op["aten::sin"]["op_shapes"] == [[1, 2, 1, 2, 1, 2, 3]]
    assert by_op["aten::tanh_backward"]["caller"] == "train.py:17"


def test_graphs_and_compiled_kernels_have_callers(tracer):
    command = workload("torch_graphs.py")
    lines = command[1].read_text().splitlines()
    run = tracer.trace(command, EVERYTHING)
    source = [
        lines[int(launch["caller"].removeprefix("torch_graphs.py:")) - 1].strip() for launch in run.launches
    ]
    replayed = [
        (text, launch["op"]) for text, launch in zip(source, run.launches, strict=True) if "graph" in launch
    ]
    assert set(replayed) == {("y = model(x)", "aten::addmm"), ("y = model(x)", "aten::gelu")}
    assert any("torch.compile" in text for text in source)


def test_no_range_of_a_library_stays_open(tracer):
    launches = tracer.trace(workload("torch_libraries.py")).launches
    assert ["NCCL:ncclAllReduce"] in [launch.get("ranges") for launch in launches]


@pytest.mark.parametrize("name", ["torch_gpt2.py", "jax_mlp.py", "triton_add.py", "cupy_numba.py"])
def test_every_launch_has_a_caller(tracer, name):
    run = tracer.trace(workload(name), {"stack": True})
    callers = [launch["caller"] for launch in run.launches]
    assert any(caller.startswith(name + ":") for caller in callers)
    if name != "jax_mlp.py":  # XLA also launches from threads of its own.
        assert all(caller.startswith(name + ":") for caller in callers)
    assert all(kernel["registers"] > 0 for kernel in of_type(run.records, "kernel"))
