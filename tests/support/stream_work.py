"""Streams, events and the kernels of tests/programs/streams.cu, for the tests of --check."""

import ctypes
import os
import struct
from ctypes import c_size_t, c_void_p

from cuda_driver import allocate, call, image, library, load, make, pointers

COUNT = 1024
BYTES = 4 * COUNT
BLOCK = 128
SYMBOLS = {
    "produce": "_Z7producePfi",
    "consume": "_Z7consumePKfPfi",
    "consume_plainly": "_Z15consume_plainlyPfS_i",
    "produce_slowly": "_Z14produce_slowlyPfi",
    "produce_in_strides": "_Z18produce_in_stridesPfi",
    "add_one": "_Z7add_onePfi",
    "fill_columns": "_Z12fill_columnsPfii",
    "scatter": "_Z7scatterPfPKi",
    "copy_positive": "_Z13copy_positivePKfPf",
    "tally": "_Z5tallyPj",
    "ignore_first": "_Z12ignore_firstPfS_",
    "produce_in_c": "produce_in_c",
    "produce_span": "_Z12produce_span4Span",
    "fill_masked": "_Z11fill_maskedPfjj",
    "read_left_twice": "_Z15read_left_twicePKfPf",
    "consume_on_flag": "_Z15consume_on_flagPVKiPKfPf",
    "await_flag": "_Z10await_flagPi",
    "await_atomic": "_Z12await_atomicPi",
    "await_variable": "_Z14await_variablev",
    "raise_flag": "_Z10raise_flagPVi",
    "update_by_swap": "_Z14update_by_swapPi",
    "fill_own": "_Z8fill_ownPfPKiii",
    "add_up": "_Z6add_upPKfS0_Pf",
    "add": "_Z3addPKfS0_Pfi",
    "fill_backwards": "_Z14fill_backwardsPf",
    "fill_from_last": "_Z14fill_from_lastPfi",
    "add_bias": "_Z8add_biasPfPKfb",
    "blend": "_Z5blendPfPKff",
    "consume_if_flag": "_Z15consume_if_flagPVKiPKfPf",
    "consume_if_atomic": "_Z17consume_if_atomicPiPKfPf",
    "consume_past_cache": "_Z18consume_past_cachePKfPf",
    "shift": "_Z5shiftPKfPfi",
    "subtract_neighbour": "_Z18subtract_neighbourPKfPf",
}
CODE = image(os.environ.get("TEST_STREAMS_IMAGE", "streams.fatbin"))
kernels = {name: load(symbol, CODE) for name, symbol in SYMBOLS.items()}


def stream(blocking=False):
    return make("cuStreamCreate", 0 if blocking else 1)


def event():
    return make("cuEventCreate", 2)


def at(pointer, offset):
    return c_void_p(pointer.value + offset)


def pinned(size=BYTES):
    return make("cuMemAllocHost_v2", c_size_t(size))


def run(name, on, *values, grid=COUNT // BLOCK, block=BLOCK, entry=library.cuLaunchKernel):
    assert entry(kernels[name], grid, 1, 1, block, 1, 1, 0, on, pointers(values), None) == 0


def wait_stream(waiting, awaited):
    done = event()
    call("cuEventRecord", done, awaited)
    call("cuStreamWaitEvent", waiting, done, 0)


def copy(direction, to, source, size=BYTES, on=...):
    """`direction` is such as HtoD. With a stream, the copy is asynchronous."""
    if on is ...:
        call(f"cuMemcpy{direction}_v2", to, source, c_size_t(size))
    else:
        call(f"cuMemcpy{direction}Async_v2", to, source, c_size_t(size), on)


def span(pointer, size=COUNT):
    return struct.pack("iP", size, pointer.value)


def pageable(size=BYTES):
    return ctypes.create_string_buffer(size)


first, second = stream(), stream()
data, result, other = allocate(BYTES), allocate(BYTES), allocate(BYTES)
