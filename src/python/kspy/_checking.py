"""`kspy check`, for a test suite or a job's supervisor."""

from __future__ import annotations

import json
import os
import subprocess
from dataclasses import dataclass
from typing import Any

from ._reading import LogError, _own_messages
from ._tree import prefix


@dataclass(frozen=True)
class Verdict:
    """`status` is 0 if the runs were checked and are fine, 1 for an error, and 3 if kspy cannot tell."""

    status: int
    findings: list[dict[str, Any]]
    notes: list[str]


def check(log: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Verdict:
    """The findings of those logs, the likeliest cause first, and notes on what was and was not checked.

    Raises LogError if a log cannot be read.
    """
    paths = [os.fspath(each) for each in (log, *more)]
    command = [str(prefix() / "bin/kspy"), "check", "--json", "--", *paths]
    result = subprocess.run(command, capture_output=True, close_fds=False, check=False)
    notes = _own_messages(result.stderr)
    if result.returncode not in (0, 1, 3):
        raise LogError(notes[-1] if notes else f"kspy check ended with status {result.returncode}")
    return Verdict(result.returncode, [json.loads(line) for line in result.stdout.splitlines()], notes)
