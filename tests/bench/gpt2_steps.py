"""The training step of GPT-2, with tracing switched on and off in turn.

Usage: gpt2_steps.py libtracing_switch.so PAIRS [observer]. Prints each pair's milliseconds, on and then off.
With `observer` it also switches the one that kspy has added to PyTorch.
"""

import ctypes
import sys
from pathlib import Path

import torch
from steps import warm_timer

switch_tracing = ctypes.CDLL(sys.argv[1]).switch_tracing
libtorch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
switch_observer = [libtorch["_ZN2at15disableCallbackEm"], libtorch["_ZN2at16reenableCallbackEm"]]
FIRST_OBSERVER = ctypes.c_uint64(1)

step = warm_timer("gpt2")
# On, off, off, on: whatever alternates from step to step then falls on both alike.
for pair in range(int(sys.argv[2])):
    first = step()
    switch_tracing()
    if "observer" in sys.argv:
        switch_observer[pair % 2](FIRST_OBSERVER)
    print(*[first, step()][:: -1 if pair % 2 else 1])
