"""Every recipe of docs/scripting.md, on rank 1 of train.py with 10 steps."""

import pytest

from doc_pages import code_blocks
from harness import Tracer, of_type, script, wait_until
from training_job import line_with, run_rank

RECIPES = {heading: blocks for heading, blocks in code_blocks("scripting.md", "sh").items() if "?" in heading}
ANSWERS = {
    "In which shapes was a kernel launched?": [
        '10 {"grid":[4,1,1],"block":[1,1,1]}',
        '1 {"grid":[8,1,1],"block":[1,1,1]}',
    ],
    "Which GEMMs are there?": ["2 3x4 @ 4x2 float32", "1 5x4 @ 4x2 float32"],
    "What ran after a mark?": ['{"train":30,"evaluate":11}'],
    "Which launches failed?": [
        '{"seq":40,"label":"untyped","grid":[0,1,1],"block":[1,1,1],"status":"CUDA_ERROR_INVALID_VALUE"}'
    ],
    "Is the log complete?": ["true"],
    "Which call never returned?": [],
    "What values did a member take?": ["1 takes_pointers 0.25"],
    "Was a scalar NaN or infinite?": ['{"seq":39,"label":"divide","offset":20}'],
    "Was a kernel given freed memory?": ['{"seq":38,"label":"takes_pointers","offset":8,"buffer":3}'],
    "How much memory was in use at most?": [str(4096 + 1024 + 8192)],
    "Which launches took longest?": [f"9000 {seq} ncclDevKernel_Fake" for seq in (8, 5, 29)],
    "With which shapes was an operator called?": ["[[256,3],[],[],[256,3],[1,2,3,4,5,6]]"],
    "Which kernels use local memory?": ["24 32 untyped"],
}
SPREADSHEET, STACK = "How do I get a spreadsheet?", "What was the stack of a launch?"


def ask(tracer, question):
    (recipe,) = RECIPES[question]
    run = tracer.untraced(["sh", "-c", recipe], {"LC_ALL": "C"})
    assert run.stderr == ""
    return [" ".join(line.split()) for line in run.stdout.splitlines()]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    tracer = Tracer(tmp_path_factory.mktemp("job"))
    tracer.use_libraries("mock")
    run_rank(tracer, 1, 10, {"memory": True})
    return tracer


def test_every_recipe_has_an_answer():
    assert RECIPES.keys() == {*ANSWERS, SPREADSHEET, STACK}


@pytest.mark.parametrize("question", ANSWERS)
def test_recipes(job, question):
    assert ask(job, question) == ANSWERS[question]


def test_spreadsheet(job):
    rows = ask(job, SPREADSHEET)
    assert (len(rows), rows[0], rows[-1]) == (
        41,
        '1,0,"divide",4,1,1,1,1,1,4000',
        '1,40,"untyped",0,1,1,1,1,1,',
    )


def test_stack(job):
    places, functions = zip(*(frame.rsplit(" ", 1) for frame in ask(job, STACK)), strict=True)
    assert [name.split(".")[-1] for name in functions] == ["launch", "mul", "update", "step", "<module>"]
    assert places[1].endswith("/" + line_with("launch(scale"))


def test_a_call_that_hangs(mock):
    process = mock.start(script("f = launch_tags(2); during_launch(sys.stdin.readline); launch(f, 2)"))
    wait_until(lambda: any(each["seq"] == 2 for each in of_type(mock.records_so_far(), "pending")))
    assert ask(mock, "Which call never returned?") == ['{"rank":0,"seq":2,"label":"tagged"}']
    assert ask(mock, "Is the log complete?") == ["false"]
    mock.finish(process, stdin="\n")
    assert ask(mock, "Which call never returned?") == []


def test_a_call_that_the_process_dies_in(mock):
    source = "f = launch_tags(2); during_launch(lambda: os.kill(os.getpid(), 9)); launch(f, 2)"
    mock.trace(script(source), status=-9)
    assert ask(mock, "Which call never returned?") == ['{"rank":0,"seq":2,"label":"tagged"}']
