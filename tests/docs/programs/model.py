"""Stands in for a model: five launches of one kernel, in NVTX ranges. Any argument changes their divisor."""

import ctypes
import sys
import zlib

from cuda_driver import DIVIDE, PROGRAMS, floats, launch_divide, load, make, upload

nvtx = ctypes.CDLL(str(PROGRAMS / "libranges.so"))
divide, stream = load(DIVIDE), make("cuStreamCreate", 0)
divisor = 2 + zlib.crc32(" ".join(sys.argv[1:]).encode()) % 100
x = upload(floats(1, 2, 3, 4))
for step in range(5):
    nvtx.push(f"step {step}".encode())
    x, source = upload(bytes(16)), x
    launch_divide(divide, source, x, 4, divisor, stream)
    nvtx.pop()
