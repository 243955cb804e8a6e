"""Reads kspy's logs, and steers a traced run from inside it."""

from ._checking import Verdict, check
from ._reading import IncompleteLogWarning, LogError, Record, read
from ._steering import mark, trace
from ._tree import prefix

__all__ = [
    "IncompleteLogWarning",
    "LogError",
    "Record",
    "Verdict",
    "check",
    "mark",
    "prefix",
    "read",
    "trace",
]
