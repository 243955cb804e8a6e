"""`kspy show BUILD_DIR FILE`, on folders that CMake and Ninja really built."""

import json
import random
import re
import shlex
import signal
import subprocess
import sys

import pytest

from harness import KSPY, NVCC, wait_until

pytestmark = pytest.mark.skipif(NVCC is None, reason="nvcc is not in the PATH")

SOURCE = """\
#include "factor.h"
template <typename T> __global__ void scale(T* data) { *data *= FACTOR * OFFSET; }  // a → b
template __global__ void scale(int*);
template __global__ void scale(float*);
extern "C" __global__ void architectures(int* out) { int all[] = {__CUDA_ARCH_LIST__}; *out = all[0]; }
"""
SIMPLE = 'extern "C" __global__ void fill(int* out) { *out = VALUE; }\n'
PROJECT = """\
cmake_minimum_required(VERSION 3.22)
project(example LANGUAGES CUDA)
add_library(fast OBJECT ops/scale.cu)
add_library(slow OBJECT ops/scale.cu)
set_target_properties(fast PROPERTIES CUDA_ARCHITECTURES "80-real;90" CUDA_SEPARABLE_COMPILATION ON)
set_target_properties(slow PROPERTIES CUDA_ARCHITECTURES "75;80")
target_compile_definitions(fast PRIVATE OFFSET=1000 [[NOTE="two words"]])
target_compile_definitions(slow PRIVATE OFFSET=2000)
target_compile_options(fast PRIVATE -keep --Werror=all-warnings "SHELL:-Xfatbin -compress-all")
target_include_directories(fast PRIVATE "my headers")
target_include_directories(slow PRIVATE "my headers")
"""
# In the shape that torch.utils.cpp_extension writes.
EXTENSION = """\
nvcc = {nvcc}
cuda_cflags = -DTORCH_EXTENSION_NAME=example -DABI=\\"_cxxabi1011\\" --expt-relaxed-constexpr $
  -gencode=arch=compute_80,code=sm_86 -gencode=arch=compute_90a,code=sm_90a --compiler-options '-fPIC'
rule cuda_compile
  depfile = $out.d
  deps = gcc
  command = $nvcc -MD -MF $out.d $cuda_cflags -c $in -o $out -DVALUE=77
rule link
  command = ld -r $in -o $out
build fill.cuda.o: cuda_compile {source}
build example.so: link fill.cuda.o
default example.so
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [folder, *folder.rglob("*")]
    }


def entries(ptx):
    return re.findall(r"\.entry (\w+)", ptx)


def target(ptx):
    return re.search(r"^\.target (.*)", ptx, re.MULTILINE)[1]


def assemble(ptx, folder):
    """nvcc hands it to ptxas, which need not be in the PATH."""
    write(folder / "shown.ptx", ptx)
    subprocess.run([NVCC, "-arch", target(ptx).split(",")[0], "-cubin", "shown.ptx"], cwd=folder, check=True)


@pytest.fixture
def scratch(tracer):
    folder = tracer.folder / "temporary files"
    folder.mkdir()
    tracer.env["TMPDIR"] = str(folder)
    return folder


@pytest.fixture
def show(tracer, scratch):
    """Every call also checks that the build is as it was, and that nothing is left behind."""

    def run(build, *arguments, **keywords):
        before = snapshot(build)
        result = tracer.kspy("show", build, *arguments, **keywords)
        assert snapshot(build) == before
        assert list(scratch.iterdir()) == []
        return result

    return run


@pytest.fixture
def listed(tracer):
    """Makes a build folder whose compile_commands.json has these commands for fill.cu."""

    def make(*commands):
        build = tracer.folder / "build"
        write(build / "fill.cu", SIMPLE)
        forms = [{"command" if isinstance(command, str) else "arguments": command} for command in commands]
        database = [{"directory": str(build), "file": "fill.cu"} | form for form in forms]
        write(build / "compile_commands.json", json.dumps(database))
        return build

    return make


@pytest.fixture(scope="module", params=["Ninja", "Unix Makefiles", "Ninja without a list"])
def cmake_build(request, tmp_path_factory):
    project = tmp_path_factory.mktemp("cmake") / "my project"
    write(project / "CMakeLists.txt", PROJECT)
    write(project / "ops/scale.cu", SOURCE)
    write(project / "my headers/factor.h", "#define FACTOR 3\n")
    generator = request.param.removesuffix(" without a list")
    options = [
        f"-DCMAKE_EXPORT_COMPILE_COMMANDS={generator == request.param}",
        "-DCMAKE_CUDA_COMPILER_LAUNCHER=env",
    ]
    subprocess.run(["cmake", "-G", generator, "-B", "build", *options], cwd=project, check=True)
    subprocess.run(["cmake", "--build", "build", "--target", "fast"], cwd=project, check=True)
    # A plain run of Ninja or make would now regenerate the folder.
    (project / "CMakeLists.txt").touch()
    return project / "build"


def test_cmake_flags_for_each_target(show, cmake_build):
    fast, slow = show(cmake_build, "scale.cu", "--flags").stdout.split("\n\n")
    words = shlex.split(fast.splitlines()[0])
    assert words[:3] == ["cd", str(cmake_build), "&&"]
    assert {"-DOFFSET=1000", '-DNOTE="two words"', "-keep", str(cmake_build.parent / "ops/scale.cu")} < set(
        words
    )
    assert "-DOFFSET=2000" in slow
    assert "my headers" in fast, "Makefiles keep the include folders in an options file"


def test_cmake_ptx_is_the_builds_own(show, cmake_build, tmp_path):
    def instructions(ptx):
        return [line for line in ptx.splitlines() if re.match(r"\t[a-z@]|\.visible|\.target", line)]

    run = show(cmake_build, "fast.dir/ops/scale.cu.o", "--ptx", "--arch", "sm_90")
    assert instructions(run.stdout) == instructions((cmake_build / "scale.compute_90.ptx").read_text())
    assert "*data *= FACTOR * OFFSET" in run.stdout
    assert [message.split(":")[1] for message in run.messages] == [" the build runs", " running"]
    assert run.stderr.splitlines() == run.messages
    assemble(run.stdout, tmp_path)


def test_cmake_targets_are_told_apart(show, cmake_build, tmp_path):
    refused = show(cmake_build, "scale.cu", "--ptx", status=2)
    assert "in 2 ways" in refused.stderr and "CMakeFiles/slow.dir/ops/scale.cu.o" in refused.stderr
    ptx = show(cmake_build, "scale.cu", "--ptx", "--arch", "sm_75", "--kernel", "scale<int>").stdout
    assert (entries(ptx), target(ptx)) == (["_Z5scaleIiEvPT_"], "sm_75")
    assert ", 6000;" in ptx
    assemble(ptx, tmp_path)


def test_an_extensions_ninja_file(show, tmp_path):
    source = write(tmp_path / "my sources/fill.cu", SIMPLE)
    build = tmp_path / "extension"
    write(build / "build.ninja", EXTENSION.format(nvcc=NVCC, source=str(source).replace(" ", "$ ")))
    built = subprocess.check_output(["ninja", "-v"], cwd=build, text=True).splitlines()[0]
    assert {".ninja_log", ".ninja_deps"} < {path.name for path in build.iterdir()}
    for name in ["fill.cu", "my sources/fill.cu", source, "extension/../my sources/fill.cu", "fill.cuda.o"]:
        assert show(build, name, "--flags").stdout == f"cd {build} && {built.removeprefix('[1/2] ')}\n"

    newest = show(build, "fill.cu", "--ptx")
    assert target(newest.stdout) == "sm_90a" and ", 77;" in newest.stdout
    assert "it compiles for sm_86, sm_90a" in newest.stderr
    assert target(show(build, "fill.cu", "--ptx", "--arch", "sm_90").stdout) == "sm_90a"
    assert target(show(build, "fill.cu", "--ptx", "--arch", "sm_86").stdout) == "sm_80"
    assert "and not for sm_75" in show(build, "fill.cu", "--ptx", "--arch", "sm_75", status=2).stderr


def test_a_generated_source_and_a_response_file_that_ninja_has_deleted(show, tmp_path):
    build = tmp_path / "build"
    write(build / "fill.in", SIMPLE)
    write(build / "compile_commands.json", "[]")
    rules = "rule copy\n command = cp $in $out\nrule cuda\n command = nvcc @flags -c $in -o $out\n"
    response = " rspfile = flags\n rspfile_content = -DVALUE=5\n"
    write(
        build / "build.ninja", rules + response + "build fill.cu: copy fill.in\nbuild fill.o: cuda fill.cu\n"
    )
    assert "fill.cu does not exist" in show(build, "fill.cu", "--ptx", status=2).stderr
    subprocess.run(["ninja", "fill.cu"], cwd=build, check=True)
    assert ", 5;" in show(build, "fill.cu", "--ptx").stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("sccache nvcc -DVALUE=5 -arch sm_80 -dc fill.cu --output-file=fill.o --threads 2", "sm_80"),
        (
            "ccache nvcc -DVALUE=5 -arch=compute_80 -code=sm_80,sm_89 -G -Werror all-warnings -c fill.cu",
            "sm_80, debug",
        ),
        ("nvcc -DVALUE=5 -arch=sm_90 -dlto -c fill.cu --keep --keep-dir . -time times.csv -objtemp", "sm_90"),
        ("nvcc -DVALUE=5 -gencode arch=compute_90,code=lto_90 -rdc=true -c fill.cu -MMD -MP -MT x", "sm_90"),
        ("nvcc -DVALUE=5 -arch=sm_90 -Xcompiler -MD,-MF,fill.d -Xptxas -v -lineinfo -cubin fill.cu", "sm_90"),
        ("nvcc -DVALUE=5 -arch=sm_90 fill.cu main.cpp other.o -o app 2>&1 > log && touch done", "sm_90"),
        ("cd deep && NVCC_APPEND_FLAGS=-DVALUE=5 nvcc -arch=sm_90 -c ../fill.cu 2> log; touch done", "sm_90"),
        ("export NVCC_APPEND_FLAGS=-DVALUE=5; nvcc -arch=sm_90 -c fill.cu", "sm_90"),
        ("nvcc --version && nvcc -M fill.cu > fill.d && nvcc -DVALUE=5 -arch=sm_90 -c fill.cu", "sm_90"),
        ("nvcc -isystem /src/llama.cpp -DVALUE=5 -I /src/stb.c -arch=sm_90 -c fill.cu", "sm_90"),
        (["nvcc", "--options-file", "deep/outer.rsp", "fill.cu"], "sm_89"),
    ],
)
def test_forms_of_command(show, listed, tmp_path, command, expected):
    build = listed(command)
    write(build / "deep/outer.rsp", '-arch=sm_89\r\n-optf "deep/in ner.rsp"\r\n')
    write(build / "deep/in ner.rsp", "-DVALUE=5 -keep -c -o fill.o -MD -MF fill.d")
    run = show(build, "fill.cu", "--ptx", "--kernel", "fill")
    assert target(run.stdout) == expected and ", 5;" in run.stdout
    assert "*out = VALUE" in run.stdout
    assert run.stderr.splitlines() == run.messages
    assemble(run.stdout, tmp_path)


def test_options_files_are_read_as_nvcc_reads_them(show, listed):
    def strings(ptx):
        return [bytes(json.loads(f"[{codes}]")).rstrip(b"\0") for codes in re.findall(r"\] = \{(.*)\}", ptx)]

    spellings = ["'5'", '"x y"', r"x\ y", r"\"x\"", r"\\\"x\\\"", r'"\\\"x y\\\""', r'"a\b"']
    build = listed("nvcc -optf outer.rsp -c fill.cu")
    write(build / "outer.rsp", "-optf inner.rsp")
    write(build / "inner.rsp", "\n".join(f"-DV{n}={text}" for n, text in enumerate(spellings)))
    texts = "".join(f"__device__ char v{n}[] = TEXT(V{n});\n" for n in range(len(spellings)))
    write(build / "fill.cu", "#define QUOTED(x) #x\n#define TEXT(x) QUOTED(x)\n" + texts)
    subprocess.run([NVCC, "-optf", "outer.rsp", "-ptx", "fill.cu"], cwd=build, check=True)
    expected = [b"'5'", b"x y", b"x y", b"x", b'"x"', b'"x y"', b"ab"]
    assert strings((build / "fill.ptx").read_text()) == expected
    assert strings(show(build, "fill.cu", "--ptx").stdout) == expected


def test_flags_follow_an_options_file_to_the_next(show, listed):
    build = listed("nvcc -optf outer.rsp -c fill.cu")
    write(build / "outer.rsp", "-O3 -optf inner.rsp,gone.rsp")
    write(build / "inner.rsp", "-DVALUE=5 -optf outer.rsp")
    assert show(build, "fill.cu", "--flags").stdout.splitlines()[1:] == [
        "# outer.rsp holds: -O3 -optf inner.rsp,gone.rsp",
        "# inner.rsp holds: -DVALUE=5 -optf outer.rsp",
        "# gone.rsp does not exist now, so its options are unknown",
    ]


def test_native_is_not_taken_for_this_machines(show, listed):
    build = listed("nvcc -DVALUE=5 -arch=native -c fill.cu")
    run = show(build, "fill.cu", "--ptx")
    assert f"machine that builds. Here nvcc takes {target(run.stdout)}," in run.stderr
    assert target(show(build, "fill.cu", "--ptx", "--arch", "sm_89").stdout) == "sm_89"


def test_a_source_that_is_also_compiled_as_cpp(show, listed):
    commands = ["g++ -x c++ -c fill.cu -o cpu.o", "nvcc -DVALUE=5 -c fill.cu -o gpu.o"]
    build = listed(*commands, "hipify fill.cu -o fill.hip")
    assert re.findall("&& (.*)", show(build, "fill.cu", "--flags").stdout) == commands
    assert entries(show(build, "fill.cu", "--ptx").stdout) == ["fill"]


def test_targets_that_no_object_file_tells_apart(show, listed):
    build = listed("nvcc -DVALUE=5 -c fill.cu", "nvcc -DVALUE=6 -c fill.cu")
    assert "no object file tells apart" in show(build, "fill.cu", "--ptx", status=2).stderr


def test_a_file_outside_the_build_is_not_taken_for_its_namesake(show, listed, tmp_path):
    build = listed("nvcc -c fill.cu")
    write(tmp_path / "fill.cu", SIMPLE)
    assert "compiles no file named ./fill.cu" in show(build, "./fill.cu", "--flags", status=2).stderr
    assert show(build, "./build/fill.cu", "--flags").stdout == f"cd {build} && nvcc -c fill.cu\n"


def test_a_namesake_for_another_compiler_is_listed(show, tmp_path):
    commands = {"cpu/add.cpp": "g++ -c cpu/add.cpp -o a.o", "gpu/add.cpp": "nvcc -x cu -c gpu/add.cpp -o b.o"}
    database = [{"directory": "/src", "file": file, "command": line} for file, line in commands.items()]
    build = write(tmp_path / "build/compile_commands.json", json.dumps(database)).parent
    assert re.findall(r"/src/(\S+)", show(build, "add.cpp", "--flags", status=2).stderr) == list(commands)


def test_all_major_is_what_nvcc_says_it_is(show, listed):
    build = listed("nvcc -DVALUE=5 -arch=all-major -c fill.cu")
    assert target(show(build, "fill.cu", "--ptx", "--arch", "sm_80").stdout) == "sm_80"
    assert "and not for sm_86" in show(build, "fill.cu", "--ptx", "--arch", "sm_86", status=2).stderr


def test_targets_that_differ_only_in_their_output_are_one(show, listed):
    build = listed("nvcc -DVALUE=5 -c fill.cu -o a.o", "nvcc -DVALUE=5 -c fill.cu -o b.o")
    assert entries(show(build, "fill.cu", "--ptx").stdout) == ["fill"]


def test_sources_of_one_name_are_listed(show, tmp_path):
    files = ["cpu/add.cu", "gpu/add.cu", "gpu/fused_add.cu"]
    database = [{"directory": "/src", "file": file, "command": f"nvcc -c {file} \x1b[2J"} for file in files]
    text = "\ufeff" + json.dumps(database, indent=2).replace("\n", "\r\n")
    build = write(tmp_path / "build/compile_commands.json", text).parent
    refused = show(build, "add.cu", "--flags", status=2).stderr
    assert re.findall(r"/src/(\S+)", refused) == files[:2]
    assert show(build, "gpu/add.cu", "--flags").stdout == "cd /src && nvcc -c gpu/add.cu \\x1b[2J\n"
    assert "compiles no file named dd.cu" in show(build, "dd.cu", "--flags", status=2).stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("nvcc -c fill.cu", 'identifier "VALUE" is undefined'),
        ("nvcc --no-such-option -c fill.cu", "Unknown option '--no-such-option'"),
        ("nvcc -x c++ -c fill.cu", "as host code"),
        ("/moved/nvcc -c fill.cu", "cannot run /moved/nvcc: no such file"),
        ("clang++ -x cuda -c fill.cu", "is not compiled by nvcc"),
        ("nvcc $(touch made) -c fill.cu", "needs a shell"),
        ("nvcc -c 'fill.cu", "needs a shell"),
        (". ./cuda.sh && nvcc -c fill.cu", "needs a shell"),
        ("nvcc -optf /dev/stdin -c fill.cu", "stdin does not exist"),
        ("nvcc -optf gone.rsp -c fill.cu", "gone.rsp does not exist"),
        ("nvcc -optf loop.rsp -c fill.cu", "more than 64 options files"),
    ],
)
def test_a_command_that_cannot_be_rerun(show, listed, command, message):
    build = listed(command)
    write(build / "loop.rsp", "-optf loop.rsp")
    run = show(build, "fill.cu", "--ptx", status=2)
    assert message in run.stderr and run.stdout == ""
    assert command in show(build, "fill.cu", "--flags").stdout


@pytest.mark.parametrize("text", ["", "[{", "{}", '[{"file": 1}]', "[" * 100_000])
def test_a_damaged_list(show, tmp_path, text):
    build = write(tmp_path / "build/compile_commands.json", text).parent
    assert "compile_commands.json is not a list" in show(build, "fill.cu", "--flags", status=2).stderr


def test_makefiles_without_a_list_get_the_command_that_adds_one(show, tmp_path):
    write(tmp_path / "CMakeLists.txt", "project(example C)\nadd_library(example fill.c)\n")
    write(tmp_path / "fill.c", "")
    build = tmp_path / "my build"
    subprocess.run(["cmake", "-Wno-dev", "-G", "Unix Makefiles", "-S", tmp_path, "-B", build], check=True)
    advice = show(build, "fill.c", "--flags", status=2).stderr.rpartition(": ")[2]
    subprocess.run(["sh", "-c", advice], check=True)
    assert f"-c {tmp_path}/fill.c" in show(build, "fill.c", "--flags").stdout


def stand_in_for_nvcc(folder, body):
    """It answers a dry run as nvcc does, and runs the Python for anything else."""
    prelude = (
        'import json, sys, time\nif "--dryrun" in sys.argv: print("cicc -arch compute_90"); sys.exit()\n'
    )
    path = write(folder / "nvcc", f"#!{sys.executable} -S\n{prelude}{body}\n")
    path.chmod(0o755)
    return str(path)


def test_words_arrive_as_a_shell_would_pass_them(show, listed, tmp_path):
    nvcc = stand_in_for_nvcc(tmp_path, 'json.dump(sys.argv[1:], open(sys.argv[-1], "w"))')
    chance = random.Random(1)
    words = [
        "-DX=" + "".join(chance.choices("a \t'\"\\$`;&|<>*{}()#", k=chance.randrange(8))) for _ in range(300)
    ]
    quotings = [
        shlex.quote,
        lambda word: '"' + re.sub(r'(["\\$`])', r"\\\1", word) + '"',
        lambda word: re.sub(r"(\W)", r"\\\1", word),
    ]
    line = " ".join([nvcc, *(chance.choice(quotings)(word) for word in words)])
    for command in [line, [nvcc, *words]]:
        assert json.loads(show(listed(command), "fill.cu", "--ptx").stdout)[: len(words)] == words
    words = [word.replace("\t", " ") for word in words]
    printed = show(listed(["printf", "%s\\n", *words]), "fill.cu", "--flags").stdout
    assert subprocess.check_output(["sh", "-c", printed], text=True).splitlines() == words


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_compilation_leaves_nothing(tracer, scratch, listed, tmp_path, ending):
    nvcc = stand_in_for_nvcc(tmp_path, 'open(sys.argv[-1], "w").close(); time.sleep(600)')
    process = tracer.popen([KSPY, "show", listed(f"{nvcc} -c fill.cu"), "fill.cu", "--ptx"])
    wait_until(lambda: list(scratch.glob("*/*.ptx")))
    process.send_signal(ending)
    assert "was ended by a signal" in tracer.finish(process, status=2).stderr
    assert list(scratch.iterdir()) == []


def test_the_list_of_commands_stands_for_its_folder(tracer, listed):
    build = listed("nvcc -DVALUE=41 -c fill.cu")
    expected = tracer.kspy("show", build, "fill.cu", "--flags").stdout
    assert "-DVALUE=41" in expected
    assert tracer.kspy("show", build / "compile_commands.json", "fill.cu", "--flags").stdout == expected
    tracer.folder = build
    assert tracer.kspy("show", "compile_commands.json", "fill.cu", "--flags").stdout == expected
