"""Real models, captured and then replayed with no framework."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import of_type, parse
from workload_commands import torch_script, workload

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("healthy")]


def capture(tracer, command, options=None):
    tracer.log = tracer.folder / "cap/log.jsonl"
    start = time.monotonic()
    run = tracer.trace(command, {"output": None, "capture": "cap"} | (options or {}))
    size = sum(path.stat().st_size for path in (tracer.folder / "cap").rglob("*"))
    print(f"{len(run.launches)} launches, {size / 1e6:.0f} MB, {time.monotonic() - start:.0f} s")
    assert run.messages == []
    return run, size


def replay(tracer, *options, status=0):
    run = tracer.kspy("replay", "cap", "--json", *options, status=None)
    assert run.status == status, run.stdout[:3000] + run.stderr
    return parse(run.stdout)


def flip_an_input_bit(tracer, records):
    """In the largest piece that the host copied, or else that memory held."""
    uploads = [each for step in of_type(records, "step") for each in step["operations"] if "pieces" in each]
    pieces = [
        piece for each in uploads + of_type(records, "contents") for piece in each["pieces"] if "at" in piece
    ]
    (memory,) = (tracer.folder / "cap").glob("memory-*.bin")
    piece = max(pieces, key=lambda each: each["size"])
    with memory.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, piece["at"] + 2)
        os.pwrite(file.fileno(), bytes([byte ^ 0x80]), piece["at"] + 2)


@pytest.mark.parametrize(
    "model", ["torch_infer.py resnet", "torch_infer.py gpt2", "jax_mlp.py", "triton_add.py", "tvm_mlp.py"]
)
def test_twenty_replays_in_twenty(tracer, model):
    name, *arguments = model.split()
    # Where only TVM's runtime is installed, this names the library that `tvm_mlp.py --export` made elsewhere.
    if name == "tvm_mlp.py" and "TEST_TVM_LIBRARY" in os.environ:
        arguments = [os.environ["TEST_TVM_LIBRARY"]]
    command = [*workload(name), *arguments]
    untraced = tracer.popen(command)
    run, _ = capture(tracer, command)
    assert run.stdout == tracer.finish(untraced).stdout

    with ThreadPoolExecutor(4) as pool:
        for (summary,) in pool.map(lambda _: replay(tracer), range(20)):
            assert summary["matches"] and summary["launches"] == len(run.launches)
    if "infer" in name or "tvm" in name:
        print(tracer.kspy("replay", "cap", "--repeat", "3").stdout[-700:])
        flip_an_input_bit(tracer, run.records)
        assert replay(tracer, "--edited", status=1)[0]["verdict"] == "differs"


def test_a_pool_that_is_mostly_idle(tracer):
    source = (
        "import jax.numpy as jnp; print(float(jnp.tanh(jnp.arange(4096.0).reshape(64, 64) / 4096).sum()))"
    )
    tracer.env["XLA_PYTHON_CLIENT_MEM_FRACTION"] = ".25"
    run, size = capture(tracer, [workload("jax_mlp.py")[0], "-c", source])
    assert max(region["size"] for region in of_type(run.records, "region")) > 100 * size
    assert replay(tracer)[0]["matches"]


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_streams_and_a_graph_under_each_allocator(tracer, allocator):
    source = """
x = torch.randn(256, 256).pin_memory().cuda(non_blocking=True)
side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
y = torch.empty_like(x)
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    z = (x @ x).tanh()
torch.cuda.current_stream().wait_stream(side)
with torch.cuda.graph(graph):
    y.copy_(z), y.mul_(2), z.add_(y)
graph.replay(), graph.replay()
print(z.sum().item())
"""
    tracer.env["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    run, _ = capture(tracer, torch_script(tracer, source))
    assert replay(tracer)[0]["launches"] == len(run.launches) and any(
        "graph" in each for each in of_type(run.records, "copy")
    )


def test_atomics_are_told_from_a_failure(tracer):
    source = """
values, places = torch.randn(1 << 22).cuda(), torch.randint(0, 64, (1 << 22,)).cuda()
print(torch.zeros(64, device="cuda").index_add_(0, places, values).sin().isfinite().all().item())
"""
    capture(tracer, torch_script(tracer, source))
    culprit, summary = replay(tracer, status=3)
    assert re.search("index", culprit["label"], re.I) and (summary["varies"], summary["differs"]) == (1, 0)
