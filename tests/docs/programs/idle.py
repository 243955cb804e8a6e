"""The program of docs/slow-step.md: the GPU has no work while the host sleeps."""

import time

from steps import steps, sync

for tag in range(1, 9):
    time.sleep(0.02)
    steps(tag)
    sync()
