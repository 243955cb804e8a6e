"""Stands in for the program of docs/crash.md: the second of three launches writes to a bad address."""

from steps import order, steps, sync

order.value = 2
steps(1, 2, 3)
sync()
