"""When a run says its findings, and how its log keeps them. Refused launches stand for all kinds."""

import time

import pytest

from harness import await_ready, findings_in, of_type, parse, proceed, script, wait_until

EMPTY = "the grid (0, 1, 1) is empty; each dimension must be at least 1"


def test_a_finding_is_said_as_it_comes_and_written_again_only_if_it_has_recurred(mock):
    source = """
        function, other = load(), load("no_params")
        for tag in range(3):
            launch(function, tag, grid=0)
        launch(other, grid=0)
        wait_for_test()
        launch(function, 3, grid=0)
        """
    process = mock.start(script(source))
    await_ready(process)
    began = time.monotonic()
    assert "writing records" in process.stderr.readline()
    assert process.stderr.readline() == f"kspy: error: refused_launch: {EMPTY}\n"
    wait_until(lambda: len(of_type(mock.records_so_far(), "finding")) == 2)
    assert time.monotonic() - began < 5
    proceed(process)
    run = mock.finish(process, log=mock.log)
    written = [(each["id"], each["label"], each.get("count")) for each in of_type(run.records, "finding")]
    assert written == [(1, "tagged", 3), (2, "no_params", None), (1, "tagged", 4)]
    assert run.records[-1]["findings"] == 2


def test_the_report_has_the_launch_and_its_line_and_the_end_reminds_of_it(mock):
    mock.log = mock.folder / "a log.jsonl"
    run = mock.trace(script("def step():\n  launch(load(), 41, grid=0)\nstep()"), {"stack": True})
    report = [line.removeprefix("kspy: ") for line in run.messages[:-2]]
    assert report[0] == f"error: refused_launch: {EMPTY}" and report[2] == "  launch 0, tagged, on stream 7"
    assert report[3].startswith("    tagged<<<0, 1>>>(41) = CUDA_ERROR_INVALID_VALUE")
    assert report[4].startswith("    #0 launch at /") and report[5].startswith("    #1 step at <string>:")
    assert report[-1].startswith("  What to try: Skip")
    assert run.messages[-2] == f"kspy: 1 error. To read more: kspy check '{mock.log}'"
    assert run.messages[-1].startswith(
        "kspy:   error: refused_launch in launch 0, tagged, at cuda_driver.py:"
    )
    assert mock.kspy("check", mock.log, status=1).stdout.startswith("\n".join(report) + "\n\n")
    assert "\n// error: refused_launch in launch 0" in mock.kspy("print", mock.log).stdout
    assert "Findings: 1 error. kspy check" in mock.kspy("summary", mock.log).stdout


@pytest.mark.parametrize(
    "options", [{"last": 2}, {"max-size": "30kB"}, {"paused": True}, {"kernel": "no_params"}], ids=str
)
def test_a_finding_outlives_its_launch(mock, options):
    source = """
        function = launch_tags(500)
        launch(function, -1, grid=0)
        for tag in range(2000):
            launch(function, tag)
        """
    run = mock.trace(script(source), options | {"stack": True})
    assert 500 not in [launch["seq"] for launch in run.launches]
    (finding,) = parse(mock.kspy("check", "--json", mock.log, status=1).stdout)
    assert (finding["seq"], finding.get("count"), finding["frames"][0]["function"]) == (500, None, "launch")
    assert finding["call"].startswith(
        "tagged<<<0, 1>>>(..." if "kernel" in options else "tagged<<<0, 1>>>(-1"
    )


def test_a_dump_writes_the_findings_that_wait(mock):
    process = mock.start(script("launch(load(), 1, grid=0); wait_for_test()"), {"last": 5})
    await_ready(process)
    mock.kspy("ctl", process.pid, "dump")
    assert len(of_type(mock.records_so_far(), "finding")) == 1
    proceed(process)
    assert len(of_type(mock.finish(process, log=mock.log).records, "finding")) == 1


@pytest.mark.parametrize("option", ["sync", "locate", "check-finite"])
def test_a_dump_says_how_much_has_been_checked(mock, option):
    options = {option: True, "last": 1}
    process = mock.start(script("launch_tags(3); wait_for_test()"), options, {"MOCK_MAY_WAIT": "1"})
    await_ready(process)
    mock.kspy("ctl", process.pid, "dump")
    assert f"3 of 3 launches, with --{option}" in mock.kspy("check", mock.log, status=3).stdout
    proceed(process)
    mock.finish(process, log=mock.log)


def test_a_flood_is_capped_and_says_so(mock):
    source = """
        for index in range(70):
            code = f".version 8.0\\n.target sm_75\\n.address_size 64\\n.entry k{index}() {{ ret; }}"
            launch(load(f"k{index}", code.encode()), grid=0)
        """
    run = mock.trace(script(source))
    (notice,) = of_type(run.records, "notice")
    assert len(findings_in(run.records)) == 50 and "more than 50 different findings" in notice["message"]
    assert run.stderr.count("What to try") == 10 and "only in the log" in run.stderr
    assert notice["message"] in run.stderr and "50 errors, of which the first 10 follow" in run.stderr
    assert mock.kspy("check", mock.log, status=1).stdout.count(notice["message"]) == 1


def test_the_same_finding_on_many_ranks_is_said_once(mock):
    ranks = 'for rank in 0 1 2; do RANK=$rank "$@"; done'
    run = mock.trace(["sh", "-c", ranks, "sh", *script("launch(load(), 1, grid=0)")])
    assert len(findings_in(run.records)) == 3 and run.stderr.count("What to try") == 1
    assert "3 times (3 processes of ranks 0-2, first rank 0, " in run.messages[-1]


def test_a_run_says_what_it_checked(driver):
    options = {"sync": True, "skip": 1}
    run = driver.trace(script("launch_tags(3)"), options, {"MOCK_MAY_WAIT": "1"})
    (coverage,) = of_type(run.records, "coverage")
    assert run.records[0]["check_options"] == ["--sync"] and (coverage["option"], coverage["checked"]) == (
        "--sync",
        2,
    )
    assert driver.kspy("check", driver.log).stdout.splitlines() == [
        "Checked: 3 launches of 1 process, for refused launches",
        "Checked: 2 of 3 launches, with --sync. Unchecked, wholly or in part: "
        "1 because the filters or a pause left it out",
        "Not checked: hangs. Use kspy run --locate",
        "Not checked: NaNs. Use kspy run --check-finite",
        "Not checked: races, stale pointers and idle time. Use kspy run --check",
        "Not checked: stray writes. Use kspy run --check-bounds",
        "No findings",
    ]
