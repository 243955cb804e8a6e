"""Planted races, stale pointers and idle time. Usage: torch_streams.py CASE [fixed].

A comment names each line that a finding must have.
"""

import sys
import threading
import time

import torch
import triton
import triton.language as tl

FIXED = "fixed" in sys.argv
main, side = torch.cuda.current_stream(), torch.cuda.Stream()


def on_side():
    side.wait_stream(main)
    return torch.cuda.stream(side)


def join_if_fixed():
    if FIXED:
        torch.cuda.current_stream().wait_stream(side)


def no_wait():
    a, out = torch.ones(1024, 1024, device="cuda"), torch.zeros(1024, 1024, device="cuda")
    for _ in range(4):
        with on_side():
            torch.mm(a, a, out=out)  # no_wait earlier
        join_if_fixed()
        out.sum().item()  # no_wait
        torch.cuda.synchronize()


def early_copy():
    batch, host = torch.zeros(1 << 20, device="cuda"), torch.ones(1 << 20).pin_memory()
    with on_side():
        batch.copy_(host, non_blocking=True)  # early_copy earlier
    join_if_fixed()
    batch.sum()  # early_copy


def early_read():
    losses = torch.ones(1 << 20, device="cuda").to("cpu", non_blocking=True)  # early_read earlier
    if FIXED:
        main.synchronize()
    losses.sum()  # early_read


def early_refill():
    batch, staging = torch.zeros(1 << 20, device="cuda"), torch.ones(1 << 20).pin_memory()
    for step in range(4):
        staging.fill_(step)  # early_refill
        batch.copy_(staging, non_blocking=True)  # early_refill earlier
        if FIXED:
            main.synchronize()


def no_record_stream():
    out = torch.zeros(1 << 20, device="cuda")
    x = torch.ones(1 << 20, device="cuda")
    with on_side():
        out.add_(x)  # no_record_stream earlier
    if FIXED:
        x.record_stream(side)
    del x
    torch.zeros(1 << 20, device="cuda")  # no_record_stream


def other_thread():
    x = torch.zeros(4096, device="cuda")

    def fill():
        with on_side():
            x.fill_(1)  # other_thread earlier

    thread = threading.Thread(target=fill)
    thread.start()
    thread.join()
    join_if_fixed()
    x.mul_(2)  # other_thread


@triton.jit
def double_rows(x, first_row, columns: tl.constexpr):
    at = x + (first_row + tl.program_id(0)) * columns + tl.arange(0, columns)
    tl.store(at, 2 * tl.load(at))


def triton_rows():
    x = torch.ones(64, 512, device="cuda")
    with on_side():
        double_rows[(32,)](x, 0, 512)  # triton_rows earlier
    double_rows[(32,)](x, 32 if FIXED else 16, 512)  # triton_rows


def graph_branches():
    x, y, graph = torch.ones(4096, device="cuda"), torch.ones(4096, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        capturing = torch.cuda.current_stream()
        side.wait_stream(capturing)
        with torch.cuda.stream(side):
            x.add_(1)  # graph_branches earlier
        join_if_fixed()
        y.add_(x)  # graph_branches
        capturing.wait_stream(side)
    for _ in range(3):
        graph.replay()


def freed_weight():
    x, graph = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
    weight = torch.full((1 << 20,), 2.0, device="cuda")  # allocates
    with torch.cuda.graph(graph):
        out = x * weight  # freed_weight
    graph.replay()
    if not FIXED:
        del weight  # frees
    other = torch.full((1 << 20,), 50.0, device="cuda")  # reuses
    graph.replay()  # replays
    return out, other


def idle():
    model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048) for _ in range(4)]).cuda()
    host = torch.randn(4096, 2048)
    for _ in range(8):
        time.sleep(0.02)
        x = host.cuda()  # uploads
        y = model(x)
        (y[0] > 0).nonzero()  # counts
        y.sum().item()  # reads


def recompile():
    compiled = torch.compile(lambda x: x.sin() * 2, dynamic=False)  # recompile
    for size in [1000] * 10 + [1000 if FIXED else 3000] * 10:
        compiled(torch.ones(size, device="cuda"))


globals()[sys.argv[1]]()
torch.cuda.synchronize()
