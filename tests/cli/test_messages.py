"""What a new user reads after a slip, and at the end of a run."""

import os
import re

import pytest
from written_logs import Screen

from harness import KSPY, PROGRAMS, SCENARIOS, TESTS, script

LOG = TESTS / "golden/logs/llama.jsonl.zst"
STORM = [SCENARIOS, "storm", 4]


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        ("pritn", "'pritn' is not a command. Did you mean print?"),
        ("--verison", "Did you mean --version?"),
        ("help run", "Did you mean kspy run --help?"),
        ("xyzzy", "'xyzzy' is not a command. See kspy --help"),
        ("true --token secret", "To trace that program: kspy run true ..."),
        ("log.jsonl", "To read that log: kspy print log.jsonl"),
        ("--time run true", "--time comes after the command, as in: kspy run --time ..."),
        ("run --kernal k true", "run has no option --kernal. Did you mean --kernel?"),
        ("run --tensor true", "Did you mean --tensors?"),
        ("run --check-nan true", "Did you mean --check-finite?"),
        ("run --check-hangs true", "Did you mean --locate?"),
        ("run --races true", "Did you mean --check?"),
        ("run --oob true", "Did you mean --check-bounds?"),
        ("where 1234", "Did you mean kspy ctl PID where?"),
        ("check-finite app", "Did you mean kspy run --check-finite ...?"),
        ("check true x", "First make one, as in: kspy run --check --locate -o log.jsonl true ..."),
        ("check /bin/true", "-o log.jsonl /bin/true ..."),
        ("run -stack true", "Did you mean --stack?"),
        ("run --out=log true", "run has no option --out. Did you mean --output?"),
        ("run --xyzzy=secret true", "run has no option --xyzzy. See kspy run --help"),
        ("run --args ful true", "'ful' is not none, short or full. Did you mean full?"),
        ("run --count", "--count needs a value: --count N"),
        ("run --count 1 --count 2 true", "--count takes one value, so give it only once"),
        ("run --max-size 10 true", "such as 500MB or 2GiB. See kspy run --help"),
        ("export --formt dot log", "export has no option --formt. Did you mean --format?"),
        ("export --format perfeto log", "Did you mean perfetto?"),
        ("export --format dot -o x log", "It writes to stdout, so add > FILE"),
        ("summary --by layers log", "Did you mean layer?"),
        ("print --stack log", "print has no option --stack, which is for kspy run. See kspy print --help"),
        ("print", "print needs LOG, as in: kspy print log.jsonl"),
        ("diff a b c", "'c' is one argument too many. Usage: kspy diff [OPTIONS] A B"),
        ("show a k --ptx --sass", "Give one of them"),
        ("ctl pause 12", "it comes first, as in: kspy ctl 1234 pause. See kspy ctl --help"),
        ("ctl 12 puase", "Did you mean pause?"),
    ],
)
def test_a_bad_command_line(tracer, words, ending):
    run = tracer.kspy(*words.split(), status=125 if words.startswith("run") else 2)
    assert run.stdout == "" and run.stderr.count("\n") == 1 and run.stderr.endswith(ending + "\n")
    assert "secret" not in run.stderr


@pytest.mark.parametrize(
    "command",
    [
        "run",
        "ctl",
        "debug",
        "print",
        "summary",
        "check",
        "diff",
        "export",
        "kernels",
        "show",
        "replay",
        "extract",
    ],
)
def test_a_command_alone_gives_an_example(tracer, command):
    message = tracer.kspy(command, status=125 if command == "run" else 2).stderr
    assert re.fullmatch(rf"kspy: {command} needs .*, as in: kspy {command} .*\n", message)


@pytest.mark.parametrize(
    ("name", "status", "ending"),
    [
        ("app", 127, "Did you mean ./app?"),
        ("./train.py", 126, "kspy run python ./train.py"),
        ("API_TOKEN=hunter2", 127, "NAME=VALUE kspy run ./app"),
        ("python train.py", 127, "as separate words, without quotes"),
        ("absent", 127, "It is not on the PATH"),
    ],
)
def test_a_program_that_cannot_be_run(tracer, name, status, ending):
    (tracer.folder / "app").touch(0o755)
    (tracer.folder / "train.py").touch()
    message = tracer.kspy("run", name, status=status).stderr
    assert message.endswith(ending + "\n") and "hunter2" not in message


def test_a_mistyped_variable(either_way):
    run = either_way.trace(STORM, env={"KSPY_STAK": "1", "KSPY_HOME": "/opt", "KSPY_PATIENCE": "99"})
    assert run.messages == [
        "kspy: KSPY_STAK is ignored, since kspy has no such variable. Did you mean KSPY_STACK?"
    ]
    assert len(run.launches) == 4


def test_an_option_that_is_taken_for_a_value(tracer):
    assert "Did you mean --ops?" in tracer.kspy("run", "-ops", "true").stderr
    assert "-o needs a value, so it takes --stack" in tracer.kspy("run", "-o", "--stack", "true").stderr


@pytest.mark.parametrize(
    ("option", "status", "warnings"),
    [
        ("--check-finite", 0, 1),
        ("--check-finite", 2, 1),
        ("--time", 2, 1),
        ("--output", 0, 0),
        ("--lr", 2, 0),
    ],
)
def test_an_option_after_the_programs_name(tracer, option, status, warnings):
    run = tracer.trace(["sh", "-c", f"exit {status}", "sh", option], status=status)
    assert run.stderr.count(f"{option} comes after the program's name") == warnings


def test_a_mistyped_kernel_in_a_run(mock):
    (message,) = mock.trace(STORM, {"kernel": "taged"}).messages
    assert message.endswith(
        "--kernel left out all 4, since none matches 'taged'. The closest kernels were 'tagged'"
    )
    run = mock.kspy("run", "--kernel", "tagged", "--kernel", "tgaged", "--exclude", "othr", *STORM)
    assert run.messages == [
        f"kspy: no launch matched {query}. The closest kernels were 'tagged'"
        for query in ("--kernel 'tgaged'", "--exclude 'othr'")
    ]


def test_an_empty_run_names_its_filters(mock):
    (message,) = mock.trace(STORM, {"kernel": "tagged", "skip": 9}).messages
    assert message.endswith("--kernel and --skip left out all 4")


@pytest.mark.parametrize("command", ["kernels", "show"])
def test_a_mistyped_kernel_in_a_file(tracer, command):
    assert "Closest: 'axpy" in tracer.kspy(command, PROGRAMS / "code/shown.cubin", "apxy", status=2).stderr
    assert re.search(
        r"Closest: '[^']*softmax", tracer.kspy(command, LOG, "sofmax", status=2).stderr, re.IGNORECASE
    )


def test_a_mistyped_kernel_in_a_capture(mock):
    mock.kspy("run", "--capture", "saved", *script("launch_tags(1)"), env={"MOCK_MAY_WAIT": "1"})
    for command in (["replay"], ["extract", "-o", "bug"]):
        assert "Closest: 'tagged'" in mock.kspy(*command, "saved", "--kernel", "taged", status=2).stderr


def test_a_file_that_is_no_log(tracer):
    assert "kspy kernels lists" in tracer.kspy("print", SCENARIOS, status=2).stderr
    assert "A log is JSON Lines" in tracer.kspy("print", "-", stdin="hello\n", status=2).stderr


def closing_line(mock, options, source):
    mock.env |= {"MOCK_MAY_WAIT": "1", "PATH": f"{KSPY.parent}{os.pathsep}{mock.env['PATH']}"}
    screen = Screen()
    process = mock.popen([KSPY, "run", *options, *script(source)], stderr=screen.fd)
    shown = screen.text()
    mock.finish(process)
    return shown.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "source", "command", "status"),
    [
        (["-o", "log"], "", "kspy print log", 0),
        (["--tensors", "-o", "it's a log"], "", r"kspy print 'it'\''s a log'", 0),
        (["-o-log"], "", "kspy print ./-log", 0),
        (["--time", "-o", "a.jsonl"], "", "kspy export --format perfetto a.jsonl > a.pftrace", 0),
        (["--sync", "-o", "log"], "", "kspy check log", 0),
        (["--time", "-o", "log"], "launch(load(), 1, grid=0)", "kspy check log", 1),
        (["--capture", "saved"], "", "kspy replay saved", 3),
    ],
)
def test_the_closing_line_can_be_pasted(mock, options, source, command, status):
    line = closing_line(mock, options, "launch_tags(2)\n" + source)
    assert line.startswith("kspy: the log is ") and line.endswith(": " + command)
    mock.untraced(["sh", "-c", command], status=status)


@pytest.mark.parametrize("has_older_log", [False, True])
def test_many_logs_become_a_pattern_that_finds_no_other(mock, has_older_log):
    source = "for _ in range(5): pid, _ = os.wait() if os.fork() else (launch_tags(1), os._exit(0))"
    if has_older_log:
        source += "\nopen(f'log-{pid}-old.jsonl', 'w')"
    command = closing_line(mock, ["-o", "log-%p.jsonl"], source).rpartition(": ")[2]
    assert ("*" in command) != has_older_log
    assert mock.untraced(["sh", "-c", command]).stdout.count("tagged<<<") == 5


def test_the_help_fits_a_terminal(tracer):
    screen = Screen(columns=72)
    process = tracer.popen([KSPY, "run", "--help"], stdout=screen.fd)
    lines = screen.text().splitlines()
    tracer.finish(process)
    assert "Which launches:" in lines
    assert [line for line in lines if len(line) > 72 and not line.startswith("  kspy ")] == []
