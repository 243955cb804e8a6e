"""--locate on PyTorch, Triton and the runtime. tests/collect/test_locate.py has the driver's cases."""

import re
import signal

import pytest

from harness import of_type
from workload_commands import workload

pytestmark = pytest.mark.gpu
LOCATE = {"locate": True}


def line_with(words):
    path = workload("torch_faults.py")[1]
    (number,) = (at for at, line in enumerate(path.read_text().splitlines(), 1) if words in line)
    return f"{path.name}:{number}"


def the_finding(run):
    findings = {finding["id"]: finding for finding in of_type(run.records, "finding")}
    assert len(findings) == 1, (run.stderr, of_type(run.records, "unended"))
    return next(iter(findings.values()))


@pytest.mark.parametrize(
    ("case", "error", "shown"),
    [
        ("bad_index", "assert", ""),
        ("int32_offset", "illegal", "stride=900000000, value=9"),
        ("in_graph", "illegal", "gather"),
    ],
)
def test_a_fault_is_charged_to_its_line(tracer, case, error, shown):
    finding = the_finding(tracer.trace([*workload("torch_faults.py"), case], LOCATE, status=None))
    assert (finding["kind"], finding.get("caller")) == ("fault", line_with(f"{case} is here")), finding
    assert error in finding["message"] and shown in finding["call"], finding
    sizes = re.findall(r"buf\d+ of ([\d,]+) bytes", " ".join(finding.get("details", [])))
    assert bool(sizes) == (error == "illegal"), finding
    replays = [each["caller"] for each in finding.get("related", []) if "replayed" in each["role"]]
    assert replays == ([line_with("The replay is here")] if case == "in_graph" else []), finding


def test_the_fixed_twins_are_checked_in_full(tracer, program):
    for command in ([*workload("torch_faults.py"), "fixed"], [program("lost_lock"), "fixed"]):
        run = tracer.trace(command, LOCATE | {"force": True})
        (coverage,) = of_type(run.records, "coverage")
        assert of_type(run.records, "finding") == [], run.stderr
        assert (coverage["checked"], coverage.get("unchecked")) == (len(run.launches), None)


def test_a_hang_is_found_after_a_watchdog(tracer, program):
    finding = the_finding(tracer.trace([program("lost_lock")], LOCATE, status=-signal.SIGALRM))
    assert (finding["kind"], finding.get("label"), finding.get("caller")) == (
        "hang",
        "wait_for_lock",
        "lost_lock.cu:17",
    ), finding
    (wait,) = (each for each in finding["related"] if "waited" in each["role"])
    assert wait["call"] == "cuCtxSynchronize" and wait["caller"].startswith("lost_lock.cu:"), finding
