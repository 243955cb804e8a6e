"""Kernels for the tests of Triton's names. Triton reads a kernel's source from its file."""

from typing import NamedTuple

import triton
import triton.language as tl


class Pair(NamedTuple):
    data: object
    step: int


@triton.jit
def scale(x_ptr, bias_ptr, out_ptr, count, stride, factor, is_negated, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at * stride, at < count) * factor
    if bias_ptr is not None:
        x += tl.load(bias_ptr + at, at < count)
    tl.store(out_ptr + at, tl.where(is_negated, -x, x).to(out_ptr.dtype.element_ty), at < count)


@triton.jit
def double(x):
    return 2 * x


@triton.jit
def nested(pair, sizes, mask: tl.const, far, KIND: tl.constexpr, APPLY: tl.constexpr, MORE: tl.constexpr):
    places = pair.data + pair.step * sizes[0] + sizes[1] * sizes[2] + far
    tl.store(places, APPLY(tl.load(places)).to(KIND), tl.load(mask) != 0)


@triton.jit
def copy_tile(source, target, row):
    target.store([row, 0], source.load([row, 0]))


@triton.jit
def fetch(places):
    return tl.load(places)


@triton.jit
def attend(q, k, out, kept, table, unused, count):
    """As FlexAttention, it moves its pointers on and hands them to helpers."""
    at = tl.arange(0, 32)
    tile = at[:, None] * 32 + at[None, :]
    q, total = fetch(q + tile), tl.zeros((32, 32), tl.float32)
    keys = k + tile
    for _ in range(count):
        total += tl.dot(q, fetch(keys))
        keys += 1024
    results = out + tile
    tl.store(results, total)
    tl.store(table, kept.to(tl.int64) + tl.load(kept).to(tl.int64))


def generated():
    """In the style of Inductor's, which takes the function over."""

    @triton.jit
    def triton_poi_fused_0(
        in_out_ptr0, in_ptr0, in_ptr1, out_ptr0, out_ptr1, out_ptr2, out_ptr3, xnumel, XBLOCK: tl.constexpr
    ):
        x0 = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
        xmask = x0 < xnumel
        tmp0 = tl.load(in_out_ptr0 + (x0), xmask) + tl.load(in_ptr0 + (x0), xmask).to(tl.float32)
        tl.atomic_add(in_ptr1 + (x0), tmp0, xmask)
        tl.store(out_ptr0 + (x0), tmp0 > 0, xmask)
        tl.store(out_ptr1 + (x0), tmp0, xmask)
        tl.store(out_ptr2 + (x0), tmp0, xmask)
        tl.atomic_add(out_ptr3 + (x0), tmp0, xmask)
        tl.store(in_out_ptr0 + (x0), tl.load(out_ptr2 + (x0), xmask), xmask)

    return triton_poi_fused_0
