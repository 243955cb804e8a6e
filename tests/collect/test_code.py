"""Kernel records, --code, --lineinfo and kspy debug, with the real NVRTC."""

import re
import shutil
import subprocess
import textwrap

import pytest

from harness import PROGRAMS, of_type, script, values

RUN = """
from nvrtc import *
def run(code, kernel="clamp_rows"):
    assert launch(load(kernel, code), bytes(8), floats(100.5), 32) == 0
"""


def compiling(source):
    return script(RUN + textwrap.dedent(source))


def show(tracer, *arguments, status=0):
    return tracer.kspy("show", tracer.log, *arguments, status=status)


def test_each_recorded_kernel_is_introduced_once(mock):
    source = f"""
        launch_tags(3), launch(load("other_tagged"), 0), launch(load("no_params"))
        module = make("cuModuleLoad", {bytes(PROGRAMS / "kernels.cubin")!r})
        launch(make("cuModuleGetFunction", module, b"tagged"), 9)
        """
    run = mock.trace(script(source), {"exclude": "other", "last": 3})
    order = [(each["type"], each.get("id", each.get("kernel_id"))) for each in run.records[2:-1]]
    assert order == [(kind, number) for number in (1, 2, 3) for kind in ("kernel", "launch")]
    heap, _, loaded = of_type(run.records, "kernel")
    assert (heap["symbol"], heap["architecture"], heap["params"]) == (
        "tagged",
        "sm_90",
        [{"offset": 0, "size": 4}],
    )
    assert "library" not in heap and loaded["library"]["path"] == str(PROGRAMS / "kernels.cubin")


@pytest.mark.parametrize("is_altered", [False, True])
def test_an_image_that_a_library_unpacks_before_loading(mock, is_altered):
    library = mock.folder / "libunpacks.so"
    cubin = subprocess.check_output(["zstd", "-qc", PROGRAMS / "kernels.cubin"])
    shutil.copy(PROGRAMS / "liblinked_driver.so", library)
    with library.open("ab") as file:
        file.write(bytes(-library.stat().st_size % 8) + cubin)
    source = f"""
        start(); module = c_void_p()
        code = image("kernels.cubin").replace(b"other_tagged", b"other_wagged", {-is_altered})
        assert ctypes.CDLL("./libunpacks.so").load_module(byref(module), code) == 0
        launch(make("cuModuleGetFunction", module, b"tagged"), 1)
        """
    (kernel,) = of_type(mock.trace(script(source)).records, "kernel")
    assert kernel["loaded_by"] == str(library)
    shown = show(mock, "tagged", "--sass", status=2 if is_altered else 0)
    assert "--code" in shown.stderr if is_altered else "EXIT" in shown.stdout
    assert "sm_90" in mock.kspy("kernels", library, "other_tagged").stdout


def test_only_the_code_that_ran_is_saved_and_the_folder_can_move(driver):
    driver.log = driver.folder / "run/logs/log.jsonl"
    driver.log.parent.mkdir(parents=True)
    source = """
        launch_tags(2), launch(load("other_tagged"), 0), launch(load("no_params"))
        make("cuModuleLoadData", image("other_kernels.fatbin"))
        """
    run = driver.trace(script(source), {"code": "run/code"})
    assert len({(each["cubin"], each["ptx"]) for each in of_type(run.records, "kernel")}) == 1
    assert sorted(path.suffix for path in (driver.folder / "run/code").iterdir()) == [".cubin", ".ptx"]
    driver.log = (driver.folder / "run").rename(driver.folder / "moved") / "logs/log.jsonl"
    assert ".entry other_tagged" in show(driver, "other_tagged", "--ptx").stdout


@pytest.mark.parametrize("fatbin", ["generic_first.fatbin", "specific_first.fatbin"])
def test_the_cubin_for_the_very_device_is_saved_and_not_its_stub(driver, fatbin):
    source = f"""
        start()
        module = c_void_p()
        if library.cuModuleLoadData(byref(module), image({fatbin!r})) != 0:
            sys.exit()
        assert launch(make("cuModuleGetFunction", module, b"specific"), allocate(4)) == 0
        IS_MOCK or call("cuCtxSynchronize")
        """
    kernels = of_type(driver.trace(script(source), {"code": "code"}).records, "kernel")
    if driver.is_real and not kernels:
        pytest.skip("needs an sm_90 GPU")
    (kernel,) = kernels
    assert "sm_90a" in driver.kspy("kernels", kernel["cubin"]).stdout


@pytest.mark.usefixtures("nvrtc")
class TestNvrtc:
    @pytest.mark.parametrize("output", ["CUBIN", "PTX"])
    def test_its_ptx_types_the_arguments(self, any_driver, output):
        run = any_driver.trace(
            compiling(f"build('unused'); run(build(output={output!r}, options=['-DA=b c']))")
        )
        (launch,), (kernel,) = run.launches, of_type(run.records, "kernel")
        assert values(launch)[1:] == [100.5, 32] and launch["args"][1]["type"] == "float"
        assert not any("inferred" in entry for entry in launch["args"])
        assert (kernel["nvrtc"]["options"], kernel["nvrtc"]["added_options"]) == (
            ["-arch=sm_90", "-DA=b c"],
            [],
        )
        assert "b c" in show(any_driver, "clamp_rows", "--flags", status=None).stdout
        assert "--code" in show(any_driver, "clamp_rows", "--sass", status=2).stderr

    def test_lines_of_the_string_among_the_instructions(self, either_way):
        (either_way.folder / "clamp.cu").write_text("a stranger\n" * 9)
        source = (
            "run(build()); print(os.environ['CUPY_CACHE_IN_MEMORY'], os.environ['USE_PYTORCH_KERNEL_CACHE'])"
        )
        run = either_way.trace(compiling(source), {"lineinfo": True, "code": "code"})
        sass = show(either_way, "clamp_rows", "--sass").stdout
        assert re.search(r"clamp.cu:4 +int at = blockIdx.x \* width.*\n +/\*[0-9a-f]{4}\*/", sass)
        assert "return value > limit" in sass and "stranger" not in sass and run.stdout == "1 0\n"
        assert '// a "quoted" remark' in show(either_way, "clamp_rows", "--source").stdout
        assert "-lineinfo" in show(either_way, "clamp_rows", "--flags").stdout

    def test_programs_that_share_a_name_keep_their_own_sources(self, mock):
        source = """
            name = b"../x/" + b"y" * 300
            codes = [build(name=name, source=CLAMP.replace("at = ", f"at = {n} + ")) for n in (1, 2)]
            run(codes[1]), run(codes[0]), run(build(name=None))
            """
        kernels = of_type(mock.trace(compiling(source), {"code": "code"}).records, "kernel")
        files = [mock.folder / kernel["sources"][0]["file"] for kernel in kernels]
        assert [re.findall(r"at = (\d)", file.read_text()) for file in files] == [["2"], ["1"], []]
        assert {file.parent.name for file in files} == {"code"} and kernels[2]["nvrtc"][
            "name"
        ] == "default_program"

    def test_the_program_gets_what_it_gets_untraced(self, mock):
        command = compiling(
            "print(build().hex(), build(source='error'), nvrtc.nvrtcCompileProgram(None, -1, None))"
        )
        assert mock.trace(command, {"code": "code"}).stdout == mock.untraced(command).stdout
        command = compiling("print(build(source='error'), build(options=['-lineinfo']).hex())")
        assert mock.trace(command, {"lineinfo": True, "force": True}).stdout == mock.untraced(command).stdout


@pytest.fixture
def debugger(mock, nvrtc):
    """Plain gdb, for what happens on the host. tests/gpu runs the real one."""
    if not shutil.which("gdb"):
        pytest.skip("needs gdb")
    (mock.folder / "cuda-gdb").symlink_to(shutil.which("gdb"))
    mock.env |= {"PATH": f"{mock.folder}:{mock.env['PATH']}", "MOCK_MAY_WAIT": "1", "DEBUGINFOD_URLS": ""}
    return mock


@pytest.mark.parametrize("through_script", [False, True])
def test_the_debugger_stops_at_the_chosen_launch(debugger, through_script):
    # The mock runs no kernel, so it calls the function of libc that has the kernel's name.
    command = compiling(
        """
        code = build("getppid")
        library.mock_during_launch(ctypes.CDLL(None).getppid)
        for step in range(4):
            print("step", step, b".debug_info" in code, flush=True), run(code, "getppid")
        """
    )
    if through_script:
        (debugger.folder / "my script").write_text('#!/bin/sh\nexec "$@"\n')
        (debugger.folder / "my script").chmod(0o700)
        command = ["./my script", *command]
    sources = 'pipe show directories | cat "$(cut -d: -f2 | cut -c2-)/clamp.cu"'
    options = ["--kernel", "PPID", "--skip", "2", "--batch", "--ex", "info symbol $pc", "--ex", sources]
    output = debugger.kspy("debug", *options, *command).stdout
    assert re.findall(r"step (\d) True", output) == ["0", "1", "2"]
    assert re.search(r"getppid .*in section .text", output) and "void getppid(float* data" in output


def test_the_debugger_says_why_it_did_not_stop(debugger):
    run = debugger.kspy("debug", "--kernel", "absent", "--batch", *script("launch_tags(2)"))
    assert "there was no stop: --kernel left out all 2, since none matches" in run.stderr
    assert "--kernel" in debugger.kspy("debug", "true", status=2).stderr
