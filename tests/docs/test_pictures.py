"""scripts/pictures.py, on the manual's log and on one with GPU times."""

import sys
from xml.etree import ElementTree

import pytest

from doc_pages import DOCS
from harness import KSPY, TESTS, of_type, read_log

LLAMA, TIMED = TESTS / "golden/logs/llama.jsonl.zst", TESTS / "data/format1-origins.jsonl"


def draw(tracer, *arguments, status=0):
    return tracer.untraced(
        [sys.executable, DOCS.parent / "scripts/pictures.py", "--kspy", KSPY, *arguments], status=status
    )


def texts(svg):
    return sorted(each.text for each in ElementTree.fromstring(svg).iterfind(".//{*}text"))


@pytest.mark.parametrize(("picture", "seqs"), [("timeline", "819:1158"), ("dataflow", "130:137")])
def test_the_manuals_pictures_are_up_to_date(tracer, picture, seqs):
    assert texts(draw(tracer, picture, LLAMA, seqs).stdout) == texts(
        (DOCS / f"images/{picture}.svg").read_text()
    )


def test_a_bar_is_as_long_as_its_kernel_ran(tracer):
    durations = [
        each["gpu_duration_ns"] for each in of_type(read_log(TIMED), "launch") if "gpu_duration_ns" in each
    ]
    picture = ElementTree.fromstring(draw(tracer, "timeline", TIMED, "0:1000").stdout)
    widths = [float(bar.get("width")) for bar in picture.iterfind("{*}rect[@x]")]
    scale = max(widths) / max(durations)
    assert len(set(durations)) > 1
    assert widths == pytest.approx([max(duration * scale, 1.5) for duration in durations], abs=0.1)


def test_a_range_without_launches_is_an_error(tracer):
    assert "no launch in that range" in draw(tracer, "timeline", TIMED, "5000:6000", status=2).stderr
