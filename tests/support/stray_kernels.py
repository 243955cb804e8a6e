"""Kernels that write where they are told, and a pool of tensors for them, on the mock or on a GPU."""

import ctypes
import itertools
from ctypes import c_size_t, c_void_p

from cuda_driver import PROGRAMS, allocate, call, launch, make, start

BODY = """(.param .u64 out, .param .u32 first, .param .u32 count, .param .u32 value, .param .u64 other) {
  .reg .pred done;
  .reg .b32 index, left, word;
  .reg .b64 at;
  ld.param.u64 at, [out];
  FOLLOW
  ld.param.u32 index, [first];
  ld.param.u32 left, [count];
  ld.param.u32 word, [value];
  mad.wide.s32 at, index, 4, at;
NEXT:
  setp.eq.u32 done, left, 0;
  @done ret;
  st.global.u32 [at], word;
  add.u64 at, at, 4;
  sub.u32 left, left, 1;
  bra NEXT;
}
"""
PTX = (
    ".version 7.0\n.target sm_52\n.address_size 64\n"
    f".visible .entry put{BODY.replace('FOLLOW', '')}"
    f".visible .entry put_through{BODY.replace('FOLLOW', 'ld.global.u64 at, [at];')}"
)

start()
module = make("cuModuleLoadData", PTX.encode())
PUT, PUT_THROUGH = (make("cuModuleGetFunction", module, name) for name in (b"put", b"put_through"))
stream, side = (make("cuStreamCreate", 1) for _ in range(2))
words = (0x01010101 * (1 + each % 127) for each in itertools.count())  # No byte stays as it was.
report_tensor = ctypes.CDLL(str(PROGRAMS / "libmock_c10.so")).report_tensor


def arguments(out, first, count, other=None):
    return out, first, count, next(words), other or bytes(8)


def put(out, first, count, other=None, kernel=PUT, on=stream):
    """Sets `count` ints from out[first] on. The kernel does not use `other`."""
    assert launch(kernel, *arguments(out, first, count, other), stream=on) == 0


def sync():
    call("cuCtxSynchronize")


def zeros(size):
    address = allocate(size)
    call("cuMemsetD8_v2", address, 0, c_size_t(size))
    sync()
    return address


def tensors(*sizes):
    """Neighbours in one segment, as PyTorch's allocator makes them. The segment is buffer 1."""
    at, made = zeros(2 << 20).value + 4096, []
    for size in sizes:
        made.append(c_void_p(at))
        report_tensor(made[-1], ctypes.c_int64(size), 1)
        at += size
    return made


def free_tensor(tensor):
    report_tensor(tensor, ctypes.c_int64(-1), 1)
