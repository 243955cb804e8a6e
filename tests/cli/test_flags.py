"""The command line, libkspy.so and the Python module read a boolean variable alike."""

import re

import pytest

from harness import python_modules, script

PROGRAM = """
import kspy
print(os.environ.get("CUPY_CACHE_IN_MEMORY"))
function = launch_tags(1)
with kspy.trace():
    launch(function, 1)
launch(function, 2)
"""
YES = ["1", "True", "t", "YES", "y", "On", "enable"]
NO = ["", "0", "False", "F", "No", "n", "OFF", "disable"]


@pytest.mark.parametrize("word", YES + NO)
def test_every_part_reads_a_word_alike(either_way, word):
    path = f"{python_modules()}:{either_way.env['PYTHONPATH']}"
    run = either_way.trace(
        script(PROGRAM), env={"KSPY_PAUSED": word, "KSPY_LINEINFO": word, "PYTHONPATH": path}
    )
    assert (run.tags, run.stdout) == (([1], "1\n") if word in YES else ([0, 1, 2], "None\n"))


def test_every_flag_refuses_what_is_no_boolean(tracer):
    flags = re.findall(r"(?m)^  (?:-f, )?--([\w-]+)  ", tracer.kspy("run", "--help").stdout)
    variables = ["KSPY_" + flag.upper().replace("-", "_") for flag in flags]
    assert len(variables) > 10
    for variable in variables:
        run = tracer.kspy("run", "true", env={variable: "2nd"}, status=125)
        assert f"{variable}: '2nd' is not a boolean" in run.stderr


def test_a_preloaded_program_runs_unchanged_after_a_bad_word(mock):
    mock.preload = True
    run = mock.trace(
        script("launch_tags(1); print(os.environ.get('CUPY_CACHE_IN_MEMORY'))"), {"lineinfo": "maybe"}
    )
    assert "KSPY_LINEINFO: 'maybe' is not a boolean" in run.messages[0] and run.stdout == "None\n"


def test_the_command_line_overrules_a_variable(mock):
    env = {
        "KSPY_PAUSED": "1",
        "KSPY_LINEINFO": "1",
        "PYTHONPATH": f"{python_modules()}:{mock.env['PYTHONPATH']}",
    }
    run = mock.trace(script(PROGRAM), {"paused": "no", "lineinfo": "no"}, env)
    assert (run.tags, run.stdout) == ([0, 1, 2], "None\n")


@pytest.mark.parametrize("variable", ["KSPY_STACK", "KSPY_MAX_SIZE", "KSPY_LAYOUTS"])
def test_a_bad_variable_fails_only_the_command_that_reads_it(tracer, variable):
    env = {variable: "nonsense"}
    assert "is empty" in tracer.kspy("print", "/dev/null", env=env).stderr
    assert "Usage" in tracer.kspy("summary", "--help", env=env).stdout
    assert variable in tracer.kspy("run", "true", env=env, status=125).stderr


def test_the_command_line_overrules_a_bad_variable(mock):
    assert mock.trace(script("launch_tags(1)"), {"count": 1}, {"KSPY_COUNT": "many"}).tags == [0]
