import torch
import triton
import triton.language as tl


@triton.jit
def scale(x_ptr, out_ptr, n, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < n, other=1.0) * 0.3)


x, out, bias = (torch.ones(1280, device="cuda") for _ in range(3))
scale[(2,)](x, out, 1280, 1024)
