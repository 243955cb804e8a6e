"""The docs' commands that need a GPU or PyTorch, taken from their pages. `-rP` shows what each printed."""

import importlib.util
import shutil

import pytest

from doc_reader import Reader, Rehearsal
from harness import PREFIX, TESTS, python_modules
from workload_commands import workload

WORKLOADS = TESTS / "gpu/workloads"
INSTRUCTION = r"/\*[0-9a-f]{4}\*/"
TIMED_ROW = r"^ +\d+ +[\d.]+[num]s .* "
MATCHES = r"all \d+ results match"
CMAKE_PROJECT = "cmake_minimum_required(VERSION 3.22)\nproject(app CXX CUDA)\n"


def provide(page, name, source):
    page.write(name, (WORKLOADS / source).read_text())


def link(page, name, target):
    page.shell(f"ln -s '{target}' {name}")


def query(page, log, question, answer):
    """Asks jq about the list of a log's launches."""
    page.shell(f"""jq -sc 'map(select(.type == "launch")) | {question}' {log}""", f"^{answer}$")


def readme(page):
    for installs in ("scripts/demo.sh", "pip install", "scripts/test.sh"):
        page.take(installs)  # .ci/run has these.
    page.write("add.py", page.block("python"))
    provide(page, "train.py", "docs/train.py")
    provide(page, "clamp.py", "cuda_python_nvrtc.py")
    provide(page, "infer.py", "torch_mlp.py")
    link(page, "build", PREFIX)
    page.run("add.py", r"<<<1, 128>>>\(1000, \{0.25\}, \{(buf\d+), \1, buf\d+\+512\}\)")
    page.run("| jq", '"label": "nll_loss_forward', '"value": -0.01')
    page.run("--time")
    page.run("--tensors", r"^0: aten::addmm\(.*0\.weight float32\[128, 64\]")
    page.run("summary", TIMED_ROW + r"train.py:14$")
    page.run("perfetto")
    page.run("--sass", INSTRUCTION)
    page.run("--gemm")
    query(page, "gemm.jsonl", ".[0].gemm.a | [.shape, .file]", r'\[\[32,64\],"matrices/\w+.npy"\]')
    page.run("--check-finite")
    query(page, "nan.jsonl", "length > 100 and all(.fault or .wrote_nonfinite > 0 | not)", "true")
    page.run("kspy check", "^No findings$")
    page.run("--last")
    query(page, "crash.jsonl", "length > 100", "true")
    page.run("debug", "int at = blockIdx.x", r"\$1 = 100.5", stdin="print limit\nquit\n")
    page.run("--capture", MATCHES)
    page.run("LD_PRELOAD")
    page.shell("flock -s kspy-*.jsonl cp kspy-*.jsonl after.jsonl && cp crash.jsonl before.jsonl")
    page.run("diff", "No difference")


def origins(page):
    provide(page, "train.py", "docs/train.py")
    page.run("--stack")
    query(page, "log.jsonl", "all(.caller and .op and .gpu_duration_ns > 0)", "true")
    page.run("--by caller", TIMED_ROW + "train.py:14$", TIMED_ROW + "train.py:16$")
    page.run("--by op", TIMED_ROW + "aten::addmm$")
    page.run("step.jsonl")
    query(page, "step.jsonl", "map(.ranges[0]) | unique", r'\["step 3"\]')
    page.run("tenths.jsonl")
    query(page, "tenths.jsonl", "map(.ranges[0]) | unique", r'\["step 0","step 10"\]')


def matrices(page):
    provide(page, "train.py", "torch_gpt2.py")
    page.run("--values")
    page.run("du ")
    page.run("jq ", '"m":256,"n":2304,"k":768')
    page.write("check.py", page.block("python"))
    page.shell("python check.py", r"^\(256, 768\) \(768, 2304\) 0\.0[012]")


def faults(page):
    provide(page, "train.py", "docs/use_after_free.py")
    page.run("--locate", r"^kspy: .*fault in launch.*fill<float>.*train.py:13", status=1)
    page.run("kspy check fault", "illegal memory access", "had been freed", status=1)


def nans(page):
    page.write("train.py", "import torch\nprint((torch.arange(1024.0).cuda() - 3).sqrt().exp().sum())")
    page.run("--check-finite", r"^kspy: .*sqrt.*NaN")
    page.run(".clean_inputs", '"label": "sqrt', '"wrote_nonfinite": 3\\b')


def ptx(page):
    torch = importlib.util.find_spec("torch")
    link(page, "libtorch_cuda.so", torch and torch.submodule_search_locations[0] + "/lib/libtorch_cuda.so")
    named = {'"$K"': page.take("K=")[0].removeprefix("K=")}
    page.run("kernels", fill=named)
    page.run("--flags", fill=named)
    page.run("--ptx", fill=named, status=2)
    page.run("--sass", fill=named)

    # These show the paths of the machine that the page was made on.
    provide(page, "scale.cu", "docs/scale.cu")
    page.write("CMakeLists.txt", CMAKE_PROJECT + "add_library(ops scale.cu)")
    page.shell(
        "cmake -B build -GNinja -DCMAKE_BUILD_TYPE=Release '-DCMAKE_CUDA_ARCHITECTURES=80-real;90-real'"
    )
    page.run("build scale.cu --flags", "nvcc .*-O3 .*sm_90.*/scale.cu", as_shown=False)
    lines = ["for sm_80, sm_90", r"\.entry _Z5scaleIf", r"scale.cu:3 +data\[threadIdx.x\] \*= factor"]
    page.run("build scale.cu --ptx", *lines, as_shown=False)
    page.run("ptxas")
    load = "e.load('ops', ['scale.cu'], build_directory='ext', is_python_module=False)"
    page.shell(f'mkdir ext && python -c "import torch.utils.cpp_extension as e; {load}"')
    page.run("ext scale.cu", "nvcc .*-DTORCH_EXTENSION_NAME=ops .*/scale.cu", as_shown=False)
    page.shell("kspy show ext scale.cu --ptx", r"\.entry _Z5scaleIf")


def api(page):
    if (PREFIX / "samples").is_dir():
        link(page, "build", PREFIX)
    else:  # An installed tree has no samples, so link this one as the page says.
        target = f"add_executable(app {TESTS.parent}/samples/remote_launch.cu)\n"
        page.write("CMakeLists.txt", CMAKE_PROJECT + target + page.block("cmake"))
        page.shell("cmake -B build/samples -DCMAKE_CUDA_STANDARD=17 && cmake --build build/samples")
        page.shell("mv build/samples/app build/samples/remote_launch")
    page.run("remote_launch", "e8 03 00 00", "00 00 20 40")


def nvrtc(page):
    provide(page, "cuda_python_nvrtc.py", "cuda_python_nvrtc.py")
    page.run("--lineinfo", "last 100.5")
    page.run("--sass")
    page.run("--flags")
    page.shell("kspy show log.jsonl clamp_rows --source", "__global__ void clamp_rows")
    page.shell("kspy show log.jsonl clamp_rows --ptx", r"\.entry clamp_rows")
    page.run("debug", r"^\$1 = 103$")


def replay(page):
    """With PyTorch's model, which the page says works the same way. test_replay.py has TVM's."""
    provide(page, "tvm_mlp.py", "torch_mlp.py")
    page.run("--capture", "writing records to mlp/log.jsonl", as_shown=False)
    page.run("print", "gemm 32x96 @ 96x256", as_shown=False)
    page.run("replay", "SEQ +MEDIAN us +MIN us +MAX us +KERNEL", MATCHES, as_shown=False)
    page.run("dot", "from host", r'-> n\d+ \[label=" 96 KiB"', as_shown=False)
    page.run("plan")
    page.shell(f"{PREFIX}/libexec/kspy/run_plan plan.json", "results match")


def captures(page):
    provide(page, "infer.py", "torch_mlp.py")
    page.run(
        "--capture",
        fill={"DIR": "cap", "[--max-capture SIZE]": "--max-capture 1GB", "CMD...": "python infer.py"},
    )
    options = {"DIR": "cap", "[": "", "]": "", " N": " 3", "ID": "$(head -n 1 cap/log.jsonl | jq .pid)"}
    page.run("replay", '"matches":true', '"median_ns":', fill=options)
    page.shell("ls cap", "^code$", "^log.jsonl$", r"^memory-\w+.bin$")
    provide(page, "train.py", "docs/train.py")
    page.run("--kernel", fill={"rmsnorm": "softmax"})
    page.shell("kspy replay norm", "replayed 1 launch and", MATCHES)


def dataflow(page):
    link(page, "tests", TESTS)
    link(page, "build", PREFIX)
    page.run("--capture")
    page.run("plan mlp")
    page.run("run_plan", "results match")
    drawn = {} if shutil.which("dot") else {"dot -Tsvg": "cat"}
    page.run("dot", fill={"[FILTERS] LOG...": "--seq 4: mlp"} | drawn)
    page.shell("cat flow.svg", "32x128 @ 128x10", "to host")
    page.run("plan", fill={"[--rank N] [--process ID] LOG...": "mlp"})
    model = "import runpy\nmodel = runpy.run_path('tests/gpu/workloads/torch_mlp.py')['model']\n"
    page.write("names.py", model + page.block("python"))
    page.shell(
        "python names.py", *(rf"\d+: '{layer}.{part}'" for layer in "024" for part in ("weight", "bias"))
    )


def diff(page):
    page.take("diff_bench.py")  # A benchmark.
    provide(page, "gpt2.py", "torch_gpt2.py")
    options = "os.environ['GPT2_LR'], sys.argv[1:] = sys.argv[2], ['1']"
    page.write("train.py", f"import os, sys\n{options}\nimport gpt2")
    page.run("a.jsonl")
    page.run("b.jsonl")
    page.run(
        "diff", r"seq \d+: foreach_multiplies<float>\n  scalar\n    A  0.999999\n    B  0.999997", status=1
    )
    model = "two_builds.Model('eps' if sys.argv[1:] else 'plain').cuda().requires_grad_(False)"
    page.write("model.py", f"import sys, two_builds\nmodel = {model}\nmodel(model.input.cuda())")
    page.run("--capture good")
    page.run("--capture new")
    page.run("--rtol", r"in layer layers\.1\.norm$", r"layers\.1\.norm  <- first$", status=1)


def looking(page):
    provide(page, "train.py", "torch_gpt2.py")
    page.run("kspy run")
    page.run("summary")
    page.run("--by caller")
    page.run("--by op")
    page.run("print")
    page.run("perfetto")
    page.shell("grep -ac aten::addmm run.pftrace")
    page.shell(f"kspy run --tensors -f -o log.jsonl.zst python {WORKLOADS}/torch_models.py llama eager")
    page.run("--tensor ", r"^model\.layers\.1\.mlp\.up_proj: ", fill={"layers.3": "layers.1"})
    page.run("--layer", "aten::mm", fill={"step 3": "step"})


def python(page):
    link(page, "kspy", python_modules() / "kspy")
    provide(page, "model.py", "docs/train.py")
    page.write("train.py", "from model import batches, train\n" + page.block("python", 0))
    page.run("--paused")
    page.shell(
        "kspy print log.jsonl", r"\A(// step [012]\n){3}// step 3\n(.*<<<.*\n){10,}(// step \d+\n){7}\Z"
    )
    page.shell("python train.py && kspy run --gemm --values matrices -o log.jsonl.zst python train.py")
    page.write("read.py", page.block("python", 1))
    page.shell("python read.py", r" \(32, 64\) \(64, 128\)$")


def layouts(page):
    page.write("my.json", page.block("jsonc"))
    provide(page, "app.cu", "docs/app.cu")
    page.shell("nvcc -arch=sm_90 -o app app.cu")
    command = page.block("jsonc").splitlines()[0].removeprefix("// ")
    page.shell(command + " > log.jsonl")
    answer = r'\[\["input","output","factor"\],\[4,8\],2.5\]'
    query(page, "log.jsonl", ".[0].args | [map(.name), .[0].fields[2].values, .[2].value]", answer)


PAGES = {"../README.md": readme} | {
    f"{follow.__name__}.md": follow
    for follow in (
        origins,
        matrices,
        faults,
        nans,
        ptx,
        api,
        nvrtc,
        replay,
        captures,
        dataflow,
        diff,
        looking,
        python,
        layouts,
    )
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", PAGES)
def test_a_page_works_as_written(tracer, name):
    workload("torch_gpt2.py")
    page = Reader(name, tracer)
    PAGES[name](page)
    page.finish()


@pytest.mark.parametrize("name", PAGES)
def test_no_command_of_a_page_is_left_out(name):
    page = Rehearsal(name)
    PAGES[name](page)
    page.finish()
