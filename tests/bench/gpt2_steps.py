"""The training step of GPT-2, with tracing switched on and off in turn.

Usage: gpt2_steps.py libtracing_switch.so PAIRS hooks,observer,callbacks. It switches those that are named:
kspy's hooks, its observer in PyTorch and its callbacks from CUPTI. It prints each pair's milliseconds, on and
then off.
"""

import ctypes
import sys
from pathlib import Path

import torch
from steps import warm_timer

switch = ctypes.CDLL(sys.argv[1])
libtorch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
switch_observer = [libtorch["_ZN2at15disableCallbackEm"], libtorch["_ZN2at16reenableCallbackEm"]]
FIRST_OBSERVER = ctypes.c_uint64(1)

step = warm_timer("gpt2")
# On, off, off, on: whatever alternates from step to step then falls on both alike.
for pair in range(int(sys.argv[2])):
    first = step()
    if "hooks" in sys.argv[3]:
        switch.switch_tracing()
    if "callbacks" in sys.argv[3]:
        switch.switch_callbacks(pair % 2)
    if "observer" in sys.argv[3]:
        switch_observer[pair % 2](FIRST_OBSERVER)
    print(*[first, step()][:: -1 if pair % 2 else 1])
