"""Reads what kspy export writes."""

import re
from pathlib import Path
from typing import NamedTuple

from harness import PREFIX

RUN_PLAN = PREFIX / "libexec/kspy/run_plan"


class Edge(NamedTuple):
    tail: str
    head: str
    size: str
    is_inferred: bool


def edges_of(picture):
    labels = dict(re.findall(r'^  (\w+) \[label="((?:[^"\\]|\\.)*)"', picture, re.MULTILINE))
    edges = re.findall(r'^  (\w+) -> (\w+) \[label=" (.*)"(.*)\]', picture, re.MULTILINE)
    return [Edge(labels[tail], labels[head], size, "dashed" in style) for tail, head, size, style in edges]


def bytes_of(plan, listed_input):
    memory = Path(plan["folder"], plan["memory_file"]).read_bytes()
    return b"".join(
        memory[piece["at"] :][: piece["size"]] if "at" in piece else bytes(piece["size"])
        for piece in listed_input["pieces"]
    )
