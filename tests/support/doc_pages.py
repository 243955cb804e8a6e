"""Takes code from the docs' own pages, so that what is tested is what users copy."""

import ast
import re
import sys
from collections import defaultdict
from pathlib import Path

from harness import KSPY, TESTS

DOCS = TESTS.parent / "docs"


def code_blocks(page, language):
    """The blocks in one language, by the heading that they are under."""
    blocks, heading = defaultdict(list), None
    for found in re.finditer(r"^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S):
        heading = found[1] or heading
        if found[2] == language:
            blocks[heading].append(found[3])
    return dict(blocks)


def commands(page):
    """Each shell command of a page, with the lines of output that the page shows for it."""
    found = []
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S):
        for line in block.replace("\\\n", "").splitlines():
            if language == "sh" and line.startswith(" "):
                found[-1] = (f"{found[-1][0]}\n{line}", [])
            elif language == "sh" or (language == "console" and line.startswith("$ ")):
                found.append((re.sub(r"^\$ | +# .*", "", line), []))
            elif language == "console":
                found[-1][1].append(line)
    return found


def evaluate(source, names):
    """Runs Python as a notebook's cell does, and returns its last expression."""
    *statements, last = ast.parse(source).body
    exec(compile(ast.Module(statements, []), "page", "exec"), names)
    return eval(compile(ast.Expression(last.value), "page", "eval"), names)


def shell_environment(tracer):
    """Has `kspy` and `python` mean those of the tests. An installed kspy may have a Python beside it."""
    return {"PATH": f"{Path(sys.executable).parent}:{KSPY.parent}:{tracer.env['PATH']}"}
