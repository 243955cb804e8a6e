"""The output that the guides show is what kspy makes today of the GPU's logs behind them.

Those logs have no `finding` records, so the checks word each report again.
"""

import re

import pytest

from doc_pages import DOCS, commands
from doc_reader import pattern_of
from harness import TESTS

LOGS = TESTS / "data/manual"
# In the order of each page's reports.
REPORTS = {
    "../README.md": ["refused"],
    "tutorial.md": ["bug"],
    "crash.md": ["lookup", "graph_freed", "refused"],
    "hang.md": ["hang"],
    "nan.md": ["scores"],
    "race.md": ["race", "stray"],
    "slow-step.md": ["idle"],
}


def assert_shown(shown, text):
    """Lines follow each other, except where `...` stands between them."""
    rest, may_skip = text.splitlines(), True
    for line in shown:
        if line == "...":
            may_skip = True
            continue
        candidates = enumerate(rest if may_skip else rest[:1])
        found = next((at for at, each in candidates if re.fullmatch(pattern_of(line), each.strip())), None)
        assert found is not None, f"{line!r} is not in its place in:\n{text}"
        rest, may_skip = rest[found + 1 :], False


@pytest.mark.parametrize("page", REPORTS)
def test_a_pages_reports(tracer, page):
    reports = re.findall(r"^((?:error|advice): .*?)^```", (DOCS / page).read_text(), re.M | re.S)
    for shown, log in zip(reports, REPORTS[page], strict=True):
        assert_shown(shown.splitlines(), tracer.kspy("check", LOGS / f"{log}.jsonl.zst", status=None).stdout)


@pytest.mark.parametrize(
    ("command", "log"),
    [
        ("print add.jsonl", "add"),
        ("summary --by caller log.jsonl.zst", "gpt2"),
        ("print log.jsonl.zst", "gpt2"),
    ],
)
def test_the_tutorials_listings(tracer, command, log):
    shown = dict(commands("tutorial.md"))[f"kspy {command}"]
    assert_shown(shown, tracer.kspy(*command.split()[:-1], LOGS / f"{log}.jsonl.zst").stdout)
