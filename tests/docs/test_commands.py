"""The manual's commands on the mock driver, with small programs in the place of its PyTorch ones.

So they print other text than the pages show. test_shown_output.py compares that.
"""

import re
import runpy
import sys

import pytest
from edited_kernels import START, source

from doc_pages import DOCS, commands
from doc_reader import Reader, Rehearsal, by_page
from harness import LIBRARY, NVCC, PREFIX, TESTS, python_modules

MODEL = (TESTS / "docs/programs/model.py").read_text()
# The mock runs this kernel by itself, as a replay needs.
REPLAYABLE = """
from cuda_driver import floats, image, launch, load, upload
scale, x = load("scale_and_count", image("captured.fatbin")), upload(floats(1, 2, 3, 4))
for _ in range(5):
    launch(scale, x, 4)
"""
DIVIDE = r"divide<<<1, 1>>>\(buf\d+"
MATCHES = r"all \d+ results match"
RUN_ELSEWHERE = {
    "../README.md": "pip install|scripts/",  # By .ci/run.
    "install.md": "",  # By .ci/run and tests/help.
    "performance.md": "",  # These are the benchmarks.
    "command-line.md": ".*(srun|mpirun|torchrun) ",  # By test_launchers.py and tests/gpu/test_many_ranks.py.
    "scripting.md": "jq ",  # By test_jq.py.
}


def provide(page, name, program):
    page.write(name, (TESTS / "docs" / program).read_text())


def readme(page):
    page.write("train.py", MODEL)
    page.write("infer.py", REPLAYABLE)
    page.run("| jq", '"label": "divide"')
    page.run("--time")
    page.run("summary", r"^ +5 .* train\.py:\d+$")
    page.run("--locate")
    page.shell("kspy check crash.jsonl", "5 of 5 launches, with --locate")
    page.run("--check-finite", "--check-finite checked 5 of 5")
    page.run("--check-bounds", "--check checked 5 of 5", "--check-bounds checked")
    page.run("kspy check", "^No findings$")
    page.shell("kspy run -o before.jsonl python train.py && kspy run -o after.jsonl python train.py")
    page.run("diff", "No difference in 5 launches")
    page.run("--capture", MATCHES)
    page.shell("kspy run --sync --check-finite -o both.jsonl python train.py", "checked 5 of 5")


def tutorial(page):
    page.write("add.py", MODEL)
    page.write("train.py", MODEL)
    provide(page, "bug.py", "programs/nan.py")
    page.run("doctor", "driver")
    page.run("-o add.jsonl")
    page.run("print add.jsonl", DIVIDE, as_shown=False)
    page.run("jq 'select", '"seq": 4', fill={"add<float>": "divide"})
    page.run("| jq", "^divide$")
    page.run("--time")
    page.run("--by caller", r"^ +5 +[\d.]+us .* train\.py:\d+$", as_shown=False)
    page.run("print log", DIVIDE + r".* in step 4 at train\.py", as_shown=False)
    page.run("--check-finite")
    page.run("kspy check", "error: nan", "^Not checked: ", status=1)
    page.run("--kill", fill={"softmax": "divide"}, status=None)
    page.query("one.jsonl", "length", "1")
    page.run("--last")
    page.query("last.jsonl", "length", "5")


def crash(page):
    provide(page, "train.py", "programs/fault.py")
    page.run("--locate")
    blamed = r"^  launch 1, step, .*\n +step<<<1, 1>>>\(buf\d+, 2\)  // at train\.py:6$"
    returned = r"^  returned the error\n +cuCtxSynchronize\n.*train\.py:7$"
    page.run("kspy check", "^error: fault: .*ILLEGAL_ADDRESS", blamed, returned, status=1)
    page.write("train.py", "import os\nfrom steps import *\nsteps(1, 2, 3)\nos.kill(os.getpid(), 9)")
    page.run("--last", status=-9)
    page.run("print", r"step<<<1, 1>>>\(.*, 3\)  // at train\.py:3$")


def hang(page):
    provide(page, "app", "programs/hang.py")
    start = page.take("--locate")[0].replace("./app", "python app")
    where, dump = page.take("where")[0], page.take("dump")[0]
    stands_still = f"until {where} | grep -E 'in launch 1 for [1-9][0-9.]*s,'; do sleep 0.1; done"
    session = f"{start} & {stands_still}; {where}; {dump}; kspy check hang.jsonl; kill PID; wait"
    running = r"is in launch 1 for .*, with 1 behind it: step<<<1, 1>>>\(buf\d+, 2\)  // at app:6$"
    page.shell(
        session.replace("PID", "$!"),
        running,
        "waits in cuCtxSynchronize at app:7",
        "^error: hang: .*last dumped$",
    )
    page.run("check hang", "error: hang", "launch 1, step", status=1)
    page.shell("mkdir logs && mv hang.jsonl logs")
    page.run("check logs", "error: hang", status=1)


def nan(page):
    provide(page, "train.py", "programs/nan.py")
    page.run("--check-finite")
    made = "^error: nan: divide made 2 NaNs from inputs with none$"
    details = [r"// at train\.py:7$", "input buf1 .*: from 0 to 1$", "spread to 1 more launch"]
    page.run("kspy check", made, *details, status=1)
    page.run(".clean_inputs", '"wrote_nonfinite": 2')


def race(page):
    provide(page, "train.py", "programs/race.py")
    page.run("both.jsonl", "error: race")
    page.run("log.jsonl")
    page.run("kspy check", "error: race: consume reads", as_shown=False, status=1)
    page.run("bounds.jsonl", "--check-bounds checked")
    page.run("kspy check", "^No findings$", as_shown=False)


def slow_step(page):
    provide(page, "train.py", "train.py")
    page.run("--stack")
    page.run("summary", r"^ +10 +[\d.]+us .* divide$", as_shown=False)
    page.run("--by op", r"^ +10 +[\d.]+us .* aten::addmm$", as_shown=False)
    page.run("perfetto")
    page.shell("grep -ac aten::addmm run.pftrace")
    provide(page, "train.py", "programs/idle.py")
    page.run("--check")
    page.run("kspy check", "advice: host_busy", as_shown=False)


def diff(page):
    page.write("train.py", MODEL)
    page.write("model.py", MODEL)
    page.run("a.jsonl")
    page.run("b.jsonl")
    page.run("diff", "First difference: another argument", "seq 0: divide", status=1)
    page.run("--capture good")
    page.run("--capture new")
    page.run("--rtol", "5 of 5 tensors differ", status=1)


def code(page):
    page.write("scale.cu", (TESTS / "gpu/workloads/docs/scale.cu").read_text())
    page.write(
        "CMakeLists.txt", "cmake_minimum_required(VERSION 3.22)\nproject(app CUDA)\nadd_library(ops scale.cu)"
    )
    options = "-DCMAKE_BUILD_TYPE=Release '-DCMAKE_CUDA_ARCHITECTURES=80-real;90-real'"
    page.shell(f"cmake -B build -GNinja -DCMAKE_CUDA_COMPILER={NVCC} {options}")
    # These show the paths of the machine that the page was made on.
    page.run("build scale.cu --flags", "nvcc .*-O3 .*sm_90.*/scale.cu", as_shown=False)
    lines = ["for sm_80, sm_90", r"\.entry _Z5scaleIf", r"scale.cu:3 +data\[threadIdx.x\] \*= factor"]
    page.run("build scale.cu --ptx", *lines, as_shown=False)
    page.run("ptxas")

    page.write("original.cu", source())
    page.write("norm.cu", source("close"))
    page.shell(f"{NVCC} -cubin -arch=sm_90 original.cu")
    page.write("train.py", f"from cuda_driver import *\n{START}\nscale(data, out)")
    page.run("--capture", fill={"rmsnorm": "scaled"}, status=None)
    page.run("--with", "match", fill={"norm.py": "norm.cu"})
    page.run("extract", "match")


def replay(page):
    page.write("tvm_mlp.py", REPLAYABLE)
    page.write("train.py", REPLAYABLE)
    page.link("build", PREFIX)
    page.run("--capture", "writing records to mlp/log.jsonl", as_shown=False)
    page.run("print", "^scale_and_count<<<", as_shown=False)
    page.run("replay", "SEQ +MEDIAN us +MIN us +MAX us +KERNEL", MATCHES, as_shown=False)
    page.run("dot")
    page.shell("cat flow.svg", "from host", "4: scale_and_count")
    page.run("plan mlp")
    page.run("run_plan", "results match")
    page.run("--kernel", fill={"rmsnorm": "scale"})
    page.shell("kspy replay norm", "replayed 1 launch and", "match")


def command_line(page):
    page.write("app", f"#!{sys.executable}\n{MODEL}")
    page.shell("chmod +x app")
    page.run("LD_PRELOAD", fill={"/path/to/lib/libkspy.so": str(LIBRARY), "axpy": "divide"})
    page.shell("flock log.jsonl true")
    page.query("log.jsonl", "length", "5")


def tensors(page):
    page.write("train.py", MODEL)
    page.run("step.jsonl")
    page.query("step.jsonl", "map(.ranges[0])", r'\["step 3"\]')
    page.run("tenths.jsonl")
    page.query("tenths.jsonl", "map(.ranges[0])", r'\["step 0"\]')
    page.run("--tensors")
    page.run("print", DIVIDE + " float32")


def scripting(page):
    page.link("kspy", python_modules() / "kspy")
    page.write("train.py", "from steps import steps as train\nbatches = range(1, 6)\n" + page.block("python"))
    page.run("--paused")
    page.shell("kspy print log.jsonl", r"\A(// step [012]\n){3}// step 3\nstep<<<.*, 4\)\n// step 4\n\Z")


PAGES = by_page(
    readme, tutorial, crash, hang, nan, race, slow_step, diff, code, replay, command_line, tensors, scripting
)


@pytest.mark.parametrize("name", PAGES)
def test_a_page_works_as_written(mock, name):
    if name == "code.md" and not NVCC:
        pytest.skip("needs nvcc")
    # As a package, tests/support is not the caller of every launch.
    packages = mock.folder / "site-packages"
    packages.symlink_to(TESTS / "support")
    mock.env |= dict.fromkeys(["MOCK_MAY_WAIT", "MOCK_PROGRAM_SYNCHRONIZES", "MOCK_PROGRAM_COPIES"], "1")
    mock.env["PYTHONPATH"] = str(packages)
    page = Reader(name, mock)
    PAGES[name](page)
    page.finish()


@pytest.mark.parametrize("name", ["../README.md", *sorted(page.name for page in DOCS.glob("*.md"))])
def test_every_command_has_a_test(name):
    untested = {command for command, _ in commands(name)}
    for pages in (PAGES, runpy.run_path(TESTS / "gpu/test_doc_commands.py")["PAGES"]):
        if name in pages:
            page = Rehearsal(name)
            pages[name](page)
            untested &= {command for command, _ in page.left}
    assert [each for each in untested if not re.match(RUN_ELSEWHERE.get(name, "$^"), each)] == []
