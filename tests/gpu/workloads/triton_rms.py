"""A Triton kernel in a loop. Given a folder, it writes variants of the kernel there instead."""

import sys
from pathlib import Path

import torch
import triton
import triton.language as tl

ROWS, COLUMNS = 512, 1008


@triton.jit
def rmsnorm(x_ptr, w_ptr, y_ptr, stride, columns, eps, BLOCK: tl.constexpr, FLAW: tl.constexpr):
    at = tl.arange(0, BLOCK)
    inside = at < columns
    start = tl.program_id(0) * stride
    x = tl.load(x_ptr + start + at, inside, other=0)
    squares = tl.sum(x * x)
    if FLAW == "wrong":
        scale = tl.rsqrt(squares / BLOCK + eps)
    elif FLAW == "close":
        scale = 1 / tl.sqrt_rn(squares / columns + eps * 1.01)
    else:
        scale = tl.rsqrt(squares / columns + eps)
    tl.store(y_ptr + start + at, x * scale * tl.load(w_ptr + at, inside), inside)


def normalize(x, weights, flaw="", **options):
    y = torch.zeros_like(x)
    return y, rmsnorm[(len(x),)](x, weights, y, COLUMNS, COLUMNS, 1e-5, BLOCK=1024, FLAW=flaw, **options)


def write_variants(folder, x, weights):
    for name, warps in (("wrong", 4), ("close", 4), ("warps8", 8)):
        _, kernel = normalize(x, weights, name, num_warps=warps)
        Path(folder, f"{name}.cubin").write_bytes(kernel.asm["cubin"])


if __name__ == "__main__":
    torch.manual_seed(0)
    x, weights = torch.randn(ROWS, COLUMNS, device="cuda"), torch.rand(COLUMNS, device="cuda")
    if len(sys.argv) > 1:
        write_variants(sys.argv[1], x, weights)
    else:
        for _ in range(3):
            x = normalize(x, weights)[0] + 1
        print(x.sum().item())
