"""Everyday faults in PyTorch and Triton: torch_faults.py CASE makes one, and `fixed` runs all their twins."""

import sys

import torch
import triton
import triton.language as tl


def bad_index(is_fixed):
    embedding, head = torch.nn.Embedding(1000, 64).cuda(), torch.nn.Linear(64, 64).cuda()
    for step in range(3):
        ids = torch.randint(0, 1000, (4, 32))
        ids[1, 7] = 999 if is_fixed or step < 2 else 1234
        hidden = embedding(ids.cuda())  # bad_index is here
        head(hidden).relu().sum().item()


@triton.jit
def mark_rows(table, stride, value, OFFSET: tl.constexpr):
    tl.store(table + tl.program_id(0).to(OFFSET) * stride + tl.arange(0, 64), value)


def int32_offset(is_fixed):
    """The fourth row's offset wraps in 32 bits."""
    offset = tl.int64 if is_fixed else tl.int32
    small = torch.ones(8, device="cuda")
    table = torch.empty(4, 900_000_000, dtype=torch.int8, device="cuda")
    mark_rows[(3,)](table, table.stride(0), 7, offset)
    small += 1
    mark_rows[(4,)](table, table.stride(0), 9, offset)  # int32_offset is here
    (small + 1).sum().item()


@triton.jit
def gather(out, table, index, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(table + tl.load(index + at)))


def in_graph(is_fixed):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64)).cuda()
    out, table = torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda")
    index = torch.zeros(64, dtype=torch.long, device="cuda")

    @torch.no_grad()
    def work():
        model(table)
        gather[(1,)](out, table, index, 64)  # in_graph is here
        model(out)

    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    graph.replay()
    index[9] = 63 if is_fixed else 1 << 36
    graph.replay()  # The replay is here
    torch.cuda.synchronize()


for case in (bad_index, int32_offset, in_graph):
    if sys.argv[1] in (case.__name__, "fixed"):
        case(sys.argv[1] == "fixed")
