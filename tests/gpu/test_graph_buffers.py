"""A graph's pointers are shown as freed when they are, and only then."""

import pytest

from harness import entries
from workload_commands import torch_script

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("healthy")]

ALLOCATORS = ["", "expandable_segments:True", "backend:cudaMallocAsync"]


def with_freed_buffers(tracer, source, allocator=""):
    run = tracer.trace(torch_script(tracer, source), env={"PYTORCH_CUDA_ALLOC_CONF": allocator})
    assert any("graph" in launch for launch in run.launches)
    return [
        launch
        for launch in run.launches
        for entry in [*entries(launch), *launch.get("gemm", {}).values()]
        if isinstance(entry, dict) and entry.get("buffer", {}).get("freed")
    ]


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_replay_on_a_tensor_whose_memory_has_a_new_owner(tracer, allocator):
    source = """
x, weight = (torch.ones(8 << 20, device="cuda") for _ in range(2))
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = ((x + 1) * weight).relu()
graph.replay(); out.sum().item()
del weight
other = torch.full((8 << 20,), 50.0, device="cuda")
graph.replay(); out.sum().item()
"""
    (launch,) = with_freed_buffers(tracer, source, allocator)
    assert (launch["label"], launch["graph"]["replay"]) == ("mul<float>", 1)


def test_a_replay_on_the_output_of_a_graph_that_is_gone(tracer):
    source = """
x, writer, reader = torch.ones(4096, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
with torch.cuda.graph(writer):
    out = x + 1
with torch.cuda.graph(reader):
    (out * 2).relu()
writer.replay(); reader.replay(); torch.cuda.synchronize()
writer.reset(); del out
reader.replay(); torch.cuda.synchronize()
"""
    (launch,) = with_freed_buffers(tracer, source)
    assert "mul" in launch["label"] and launch["graph"]["replay"] == 1


def test_reduce_overhead_uses_nothing_that_is_freed(tracer):
    source = """
layer = torch.nn.Linear(1024, 8, device="cuda")
compiled = torch.compile(lambda x: layer(x).sin(), mode="reduce-overhead")
x = torch.ones(4096, 1024, device="cuda")  # Large enough to get a segment of its own in the pool.
for step in range(8):
    y = compiled(x + step)
    (y + 1).sum().item()
    if step >= 4:
        layer.zero_grad(); y.sum().backward()
"""
    assert with_freed_buffers(tracer, source) == []


def test_graphed_callables_use_nothing_that_is_freed(tracer):
    source = """
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout(), torch.nn.Linear(64, 8)).cuda()
model = torch.cuda.make_graphed_callables(model, (torch.ones(32, 64, device="cuda"),))
for _ in range(3):
    model(torch.randn(32, 64, device="cuda")).sum().backward()
    torch.cuda.empty_cache()
"""
    assert with_freed_buffers(tracer, source) == []
