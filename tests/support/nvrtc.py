"""The toolkit's NVRTC through ctypes, for the scripts that the tests trace. It needs no GPU."""

import ctypes
import os
from ctypes import byref, c_char_p, c_size_t, c_void_p

nvrtc = ctypes.CDLL(os.environ["TEST_NVRTC"])

CLAMP = """
#include "parts/limit.h"
extern "C" __global__ void NAME(float* data, float limit, int width) {
  int at = blockIdx.x * width + threadIdx.x;
  if (data) data[at] = clamp(data[at], limit);  // a "quoted" remark
}
"""
LIMIT = "__device__ float clamp(float value, float limit) { return value > limit ? limit : value; }\n"


def strings(texts):
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


def build(kernel="clamp_rows", output="CUBIN", options=(), name=b"clamp.cu", source=CLAMP):
    """The compiled code, or the log if it does not compile."""
    program, size = c_void_p(), c_size_t()
    text = source.replace("NAME", kernel).encode()
    assert (
        nvrtc.nvrtcCreateProgram(byref(program), text, name, 1, strings([LIMIT]), strings(["parts/limit.h"]))
        == 0
    )
    options = ["-arch=sm_90", *options]
    if nvrtc.nvrtcCompileProgram(program, len(options), strings(options)) != 0:
        output = "ProgramLog"
    nvrtc[f"nvrtcGet{output}Size"](program, byref(size))
    code = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{output}"](program, code)
    nvrtc.nvrtcDestroyProgram(byref(program))
    return code.raw
