"""Stands in for the program of docs/hang.md: the second of three launches never ends."""

from steps import order, steps, sync

order.value = -2
steps(1, 2, 3)
sync()
