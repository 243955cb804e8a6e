"""The manual's commands on a GPU, with the programs that its pages name. `-rP` shows what each printed.

tests/docs/test_commands.py runs many of them on the mock too, and fails if neither file has a command.
"""

import importlib.util
import shutil

import pytest

from doc_reader import Reader, by_page
from harness import LIBRARY, PREFIX, TESTS, python_modules
from workload_commands import workload

WORKLOADS = TESTS / "gpu/workloads"
INSTRUCTION = r"/\*[0-9a-f]{4}\*/"
TIMED_ROW = r"^ +\d+ +[\d.]+[num]s .* "
MATCHES = r"all \d+ results match"
ADD = r"<<<1, 128>>>\(1000, \{0.25\}, \{(buf\d+), \1, buf\d+\+512\}\)"


def provide(page, name, source, *arguments):
    """The arguments go on the first line, so that the program keeps its line numbers."""
    text = (WORKLOADS / source).read_text()
    page.write(name, f"import sys; sys.argv[1:] = {list(arguments)}; {text}" if arguments else text)


def readme(page):
    page.write("add.py", page.block("python"))
    provide(page, "train.py", "docs/train.py")
    provide(page, "infer.py", "torch_mlp.py")
    page.run("add.py", ADD)
    page.run("| jq", '"label": "nll_loss_forward', '"value": -0.01')
    page.run("--time")
    page.shell("kspy print log.jsonl", r"^0: aten::addmm\(.*0\.weight float32\[128, 64\]")
    page.run("summary", TIMED_ROW + r"train.py:14$")
    page.run("--locate")
    page.shell("kspy check crash.jsonl", "launches, with --locate")
    page.run("--check-finite")
    page.query("nan.jsonl", "length > 100 and all(.fault or .wrote_nonfinite > 0 | not)", "true")
    page.run("--check-bounds", "--check-bounds checked")
    page.run("kspy check", "^No findings$")
    page.shell("kspy run -o before.jsonl python train.py && kspy run -o after.jsonl python train.py")
    page.run("diff", "No difference")
    page.run("--sass", INSTRUCTION)
    page.run("--capture", MATCHES)
    page.shell("kspy run --sync --check-finite -o both.jsonl python train.py && kspy check both.jsonl")
    page.shell(f"LD_PRELOAD={LIBRARY} python train.py && flock -s kspy-*.jsonl true")
    page.shell("kspy diff before.jsonl kspy-*.jsonl", "No difference")


def tutorial(page):
    page.write("add.py", page.block("python", 0))
    page.run("-o add.jsonl")
    page.run("print add.jsonl", ADD)
    page.run("jq 'select", '"value": 0.25')
    page.run("| jq", "^add<float>$")
    provide(page, "train.py", "torch_gpt2.py")
    page.run("--time")
    page.run("--by caller")
    page.run("print log")
    page.run("--tensors")
    page.run("--layer", r"^transformer\.h\.0\.mlp\.c_fc: aten::addmm", r"h\.0\.mlp\S* backward: ")
    page.run("--tensor ", r"transformer\.h\.0\.mlp\.c_fc\.weight float32\[768, 3072\]")
    page.write("bug.py", page.block("python", 1))
    page.run("--check-finite", "^nan$")
    page.run("kspy check", "sqrt.* made 3 NaNs", "bug.py:3", "from -3 to", status=1)
    page.run("--kill", status=None)
    page.query("one.jsonl", "length", "1")
    page.run("--last")
    page.query("last.jsonl", "length > 100", "true")


def crash(page):
    provide(page, "train.py", "docs/use_after_free.py")
    page.run("--locate", r"^kspy: .*fault in launch.*fill<float>.*train.py:13", status=1)
    page.run("kspy check fault", "illegal memory access", "had been freed", status=1)


def nan(page):
    page.write("train.py", "import torch\nprint((torch.arange(1024.0).cuda() - 3).sqrt().exp().sum())")
    page.run("--check-finite", r"^kspy: .*sqrt.*NaN")
    page.run("kspy check", "sqrt.* made 3 NaNs", status=1)
    page.run(".clean_inputs", '"label": "sqrt', '"wrote_nonfinite": 3\\b')


def race(page):
    provide(page, "train.py", "docs/race.py")
    page.run("both.jsonl", "error: race")
    page.run("log.jsonl")
    page.run("kspy check", status=1)
    provide(page, "train.py", "docs/stray.py")
    page.run("bounds.jsonl")
    page.run("kspy check", status=1)


def slow_step(page):
    provide(page, "train.py", "torch_gpt2.py")
    page.run("--stack")
    page.run("summary")
    page.run("--by op")
    page.run("perfetto")
    page.shell("grep -ac aten::addmm run.pftrace")
    provide(page, "train.py", "docs/idle.py")
    page.run("--check")
    page.run("kspy check")


def diff(page):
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


def code(page):
    torch = importlib.util.find_spec("torch")
    page.link("libtorch_cuda.so", torch and torch.submodule_search_locations[0] + "/lib/libtorch_cuda.so")
    named = {'"$K"': page.take("K=")[0].removeprefix("K=")}
    page.run("kernels", fill=named)
    page.run("--flags", fill=named)
    page.run("--sass", fill=named)

    provide(page, "cuda_python_nvrtc.py", "cuda_python_nvrtc.py")
    page.run("--lineinfo", "last 100.5")
    page.run("--sass")
    page.run("clamp_rows --flags")
    page.shell("kspy show log.jsonl clamp_rows --source", "__global__ void clamp_rows")
    page.shell("kspy show log.jsonl clamp_rows --ptx", r"\.entry clamp_rows")
    page.run("debug", r"^\$1 = 103$")
    prompt = "kspy debug --kernel clamp_rows python cuda_python_nvrtc.py"
    page.shell(prompt, "int at = blockIdx.x", r"\$1 = 100.5", stdin="print limit\nquit\n")

    provide(page, "scale.cu", "docs/scale.cu")
    load = "e.load('ops', ['scale.cu'], build_directory='ext', is_python_module=False)"
    page.shell(f'mkdir ext && python -c "import torch.utils.cpp_extension as e; {load}"')
    page.shell("kspy show ext scale.cu --flags", "nvcc .*-DTORCH_EXTENSION_NAME=ops .*/scale.cu")
    page.shell("kspy show ext scale.cu --ptx", r"\.entry _Z5scaleIf")

    provide(page, "train.py", "triton_rms.py")
    provide(page, "norm.py", "triton_rms.py")
    page.run("--capture", status=None)
    page.run("--with", "match")
    page.run("extract", "match")
    page.run("compute-sanitizer", "0 errors")


def replay(page):
    """With PyTorch's model, which the page says works the same way. test_replay.py has TVM's."""
    provide(page, "tvm_mlp.py", "torch_mlp.py")
    page.link("build", PREFIX)
    page.run("--capture", "writing records to mlp/log.jsonl", as_shown=False)
    page.run("print", "gemm 32x96 @ 96x256|aten::addmm", as_shown=False)
    page.run("replay", "SEQ +MEDIAN us +MIN us +MAX us +KERNEL", MATCHES, as_shown=False)
    page.run("dot", fill={} if shutil.which("dot") else {"dot -Tsvg": "cat"})
    page.shell("cat flow.svg", "32x128 @ 128x10", "from host", "to host")
    page.run("plan mlp")
    page.run("run_plan", rf"^\d+ launches ran, and {MATCHES}$")
    page.write("names.py", "from tvm_mlp import model\n" + page.block("python"))
    page.shell(
        "python names.py", *(rf"\d+: '{layer}.{part}'" for layer in "024" for part in ("weight", "bias"))
    )
    provide(page, "train.py", "docs/train.py")
    page.run("--kernel", fill={"rmsnorm": "softmax"})
    page.shell(
        "kspy replay norm", r"\Areplayed 1 launch and 0 copies or memsets on .+: its results match\n\Z"
    )


def command_line(page):
    page.shell(f"kspy run --tensors -o log.jsonl.zst python {WORKLOADS}/torch_models.py llama eager")
    page.run("--tensor ", r"^model\.layers\.1\.mlp\.up_proj: ", fill={"layers.3": "layers.1"})
    page.run("--layer", "aten::mm", fill={"step 3": "step"})


def tensors(page):
    provide(page, "train.py", "docs/train.py")
    page.run("step.jsonl")
    page.query("step.jsonl", "map(.ranges[0]) | unique", r'\["step 3"\]')
    page.run("tenths.jsonl")
    page.query("tenths.jsonl", "map(.ranges[0]) | unique", r'\["step 0","step 10"\]')
    page.run("--tensors")
    page.run("print", r"^0: aten::addmm\(.*0\.weight float32\[128, 64\]")

    provide(page, "train.py", "torch_gpt2.py")
    page.run("--values")
    page.run("du ")
    page.run("jq ", '"m":256,"n":2304,"k":768')
    page.write("check.py", page.block("python"))
    page.shell("python check.py", r"^\(256, 768\) \(768, 2304\) 0\.0[012]")


def scripting(page):
    page.link("kspy", python_modules() / "kspy")
    provide(page, "model.py", "docs/train.py")
    page.write("train.py", "from model import batches, train\n" + page.block("python", 0))
    page.run("--paused")
    page.shell(
        "kspy print log.jsonl", r"\A(// step [012]\n){3}// step 3\n(.*<<<.*\n){10,}(// step \d+\n){7}\Z"
    )
    page.shell("python train.py && kspy run --gemm --values matrices -o log.jsonl.zst python train.py")
    page.write("read.py", page.block("python", 1))
    page.shell("python read.py", r" \(32, 64\) \(64, 128\)$")

    if (PREFIX / "samples").is_dir():
        page.link("build", PREFIX)
    else:  # An installed tree has no samples, so link this one as the page says.
        project = "cmake_minimum_required(VERSION 3.22)\nproject(app CXX CUDA)\n"
        target = f"add_executable(app {TESTS.parent}/samples/remote_launch.cu)\n"
        page.write("CMakeLists.txt", project + target + page.block("cmake"))
        page.shell("cmake -B build/samples -DCMAKE_CUDA_STANDARD=17 && cmake --build build/samples")
        page.shell("mv build/samples/app build/samples/remote_launch")
    page.run("remote_launch", "e8 03 00 00", "00 00 20 40")


def layouts(page):
    page.write("my.json", page.block("jsonc"))
    provide(page, "app.cu", "docs/app.cu")
    page.shell("nvcc -arch=sm_90 -o app app.cu")
    command = page.block("jsonc").splitlines()[0].removeprefix("// ")
    page.shell(command + " > log.jsonl")
    answer = r'\[\["input","output","factor"\],\[4,8\],2.5\]'
    page.query("log.jsonl", ".[0].args | [map(.name), .[0].fields[2].values, .[2].value]", answer)


PAGES = by_page(
    readme,
    tutorial,
    crash,
    nan,
    race,
    slow_step,
    diff,
    code,
    replay,
    command_line,
    tensors,
    scripting,
    layouts,
)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PAGES)
def test_a_page_works_as_written(tracer, name):
    workload("torch_gpt2.py")
    page = Reader(name, tracer)
    PAGES[name](page)
    page.finish()
