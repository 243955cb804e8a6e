"""The training step of GPT-2, with tracing switched on and off in turn.

Usage: gpt2_steps.py libtracing_switch.so PAIRS. Prints each pair's milliseconds, on and then off.
"""

import ctypes
import sys

from steps import warm_timer

switch_tracing = ctypes.CDLL(sys.argv[1]).switch_tracing
step = warm_timer("gpt2")
# On, off, off, on: whatever alternates from step to step then falls on both alike.
for pair in range(int(sys.argv[2])):
    first = step()
    switch_tracing()
    print(*[first, step()][:: -1 if pair % 2 else 1])
