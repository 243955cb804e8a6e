"""Everyday bugs that make a NaN from inputs with none, or their fixed twins.

Usage: torch_nans.py bugs|fixed
The line that makes a case's first NaN is marked with its name. Prints how many NaNs each result has.
"""

import json
import sys

import torch
import triton
import triton.language as tl
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

HAS_BUGS = sys.argv[1] == "bugs"
torch.manual_seed(0)


def signed(*shape):
    """Half of them are negative, unless that is fixed."""
    values = torch.randn(*shape, device="cuda")
    return values if HAS_BUGS else values.abs() + 1


def large(scale, *shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=dtype) * (scale if HAS_BUGS else 1)


def attention_inputs():
    return [large(scale, 2, 4, 128, 64) for scale in (1e20, 1e20, 1)]


def flash():
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return functional.scaled_dot_product_attention(*attention_inputs(), is_causal=True)  # flash


def cudnn():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return functional.scaled_dot_product_attention(*attention_inputs(), is_causal=True)  # cudnn


def efficient():
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        return functional.scaled_dot_product_attention(*attention_inputs(), is_causal=True)  # efficient


def inductor():
    return torch.compile(lambda x: torch.log(x) * 2 + 1)(signed(64, 256))  # inductor


@triton.jit
def root(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.sqrt(tl.load(x_ptr + at, mask=at < n)), mask=at < n)


def own_triton():
    x = signed(64, 256)
    y = torch.full_like(x, float("nan"))
    root[(16,)](x, y, x.numel(), BLOCK=1024)  # own_triton
    return y


def graph():
    x, captured = torch.ones(64, 256, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        y = torch.log(x) * 2 + 1  # graph
    captured.replay()
    x.copy_(signed(64, 256))
    captured.replay()
    return y.clone()


def convolve(scale, weight_scale, dtype, memory_format=torch.channels_last):
    x, weight = large(scale, 8, 64, 32, 32, dtype=dtype), large(weight_scale, 64, 64, 3, 3, dtype=dtype)
    return x.contiguous(memory_format=memory_format), weight.contiguous(memory_format=memory_format)


def conv_inf():
    return functional.conv2d(*convolve(60000, 1, torch.half), padding=1)  # conv_inf


def conv_workspace():
    inputs = convolve(60000, 1, torch.half, torch.contiguous_format)
    return functional.conv2d(*inputs, padding=1)  # conv_workspace


def conv():
    """Tensor cores overflow to infinities alone, so it is their sum that makes the NaN."""
    y = functional.conv2d(*convolve(1e30, 1e30, torch.bfloat16), padding=1)
    return y.float().sum()  # conv


def eager():
    return torch.log(signed(64, 256))  # eager


def overflow():
    x = large(100, 64, 256, dtype=torch.half)
    scores = x @ x.T
    return scores.softmax(-1)  # overflow


def stale():
    x = signed(64, 256)
    x.cpu().log().cuda()
    return torch.log(x)  # stale


def masked_row():
    keeps = torch.ones(8, 8, device="cuda", dtype=torch.bool).tril(-1 if HAS_BUGS else 0)
    return signed(8, 8).masked_fill(~keeps, float("-inf")).softmax(-1)  # masked_row


def empty_mean():
    return signed(8)[: 0 if HAS_BUGS else 8].mean()  # empty_mean


def backward():
    x = (signed(64) + 9).requires_grad_()
    distance = ((x - x.detach()).square() + (0 if HAS_BUGS else 1e-6)).sqrt().sum()
    distance.backward()  # backward
    return x.grad


CASES = [flash, cudnn, efficient, inductor, own_triton, graph, conv_inf, conv_workspace, conv]
CASES += [eager, overflow, stale, masked_row, empty_mean, backward]
counts = {}
for case in CASES:
    result = case()
    (result.float() * 3).sum()
    counts[case.__name__] = result.cpu().isnan().sum().item()
print(json.dumps(counts))
