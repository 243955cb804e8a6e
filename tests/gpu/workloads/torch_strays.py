"""Kernels that write outside their tensors, or their fixed twins. None raises an error.

Usage: torch_strays.py bugs|fixed
The line of each case's launch is marked with its name.
"""

import sys
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

HAS_BUGS = sys.argv[1] == "bugs"
FILL = """
extern "C" __global__ void fill(float* out, int first, int count) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) out[first + at] = 0.3f;
}
"""
kept = [torch.ones(1, device="cuda")]  # A module needs a context.
fill = torch.cuda._compile_kernel(FILL, "fill")


@triton.jit
def scale(x_ptr, out_ptr, n, block: tl.constexpr, has_mask: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(x_ptr + at, mask=at < n, other=7.0) * 0.3
    if has_mask:
        tl.store(out_ptr + at, values, mask=at < n)
    else:
        tl.store(out_ptr + at, values)


def neighbours(count):
    """Three tensors that follow each other in the allocator's pool."""
    step = -(-4 * count // 512) * 512
    while True:
        kept.extend(torch.ones(count, device="cuda") for _ in range(3))
        if [each.data_ptr() - kept[-3].data_ptr() for each in kept[-3:]] == [0, step, 2 * step]:
            return kept[-3:]


def claiming(tensor, *shape):
    """The tensor's memory with a shape that nothing checks, as from_blob gives it."""
    interface = {"shape": shape, "typestr": "<f4", "data": (tensor.data_ptr(), False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def no_mask():
    x, out, _ = neighbours(1280)
    scale[(2,)](x, out, 1280, 1024, not HAS_BUGS)  # no_mask


def into_input():
    out, x, _ = neighbours(896)
    scale[(1,)](x, out, 896, 1024, not HAS_BUGS)  # into_input


def past_view():
    x, flat, _ = neighbours(2048)
    scale[(1,)](x, flat[:1000], 1000, 1024, not HAS_BUGS)  # past_view


def one_too_many():
    _, out, _ = neighbours(100)
    fill((1, 1, 1), (128, 1, 1), [out, 0, 100 + HAS_BUGS])  # one_too_many


def before_start():
    _, out, _ = neighbours(128)
    fill((1, 1, 1), (128, 1, 1), [out, -2 * HAS_BUGS, 128])  # before_start


def wrong_size():
    _, out, _ = neighbours(1024)
    claiming(out, 1024 + 16 * HAS_BUGS).fill_(0.3)  # wrong_size


def wrong_rows():
    rows = 64 + 8 * HAS_BUGS
    a, b = torch.full((rows, 64), 0.3, device="cuda"), torch.full((64, 64), 0.3, device="cuda")
    _, out, _ = neighbours(64 * 64)
    torch.mm(a, b, out=claiming(out, rows, 64))  # wrong_rows


def in_graph():
    x, out, victim = neighbours(1280)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        victim.fill_(1)
        scale[(2,)](x, out, 1280, 1024, not HAS_BUGS)  # in_graph
    for _ in range(3):
        graph.replay()


for case in (no_mask, into_input, past_view, one_too_many, before_start, wrong_size, wrong_rows, in_graph):
    case()
    torch.cuda.synchronize()
