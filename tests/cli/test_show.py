"""`kspy show`, on binaries and on logs."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from harness import PROGRAMS, TESTS, parse, script

CODE = PROGRAMS / "code"
SOURCE = TESTS / "programs/code/shown.cu"
COMMAND = ["python", "my train.py"]


def show(tracer, *arguments, **keywords):
    return tracer.kspy("show", *arguments, **keywords)


def refusal(tracer, *arguments, **keywords):
    run = show(tracer, *arguments, status=2, **keywords)
    assert run.stdout == ""
    return run.stderr


def cubin_of(tracer, *arguments):
    with open(tracer.folder / "shown.cubin", "wb") as file:
        show(tracer, *arguments, "--cubin", stdout=file)
    return tracer.folder / "shown.cubin"


def write_log(tracer, *kernels):
    """Each kernel is launched once."""
    records = [{"type": "process", "command": COMMAND}]
    for number, kernel in enumerate(kernels):
        records.append({"type": "kernel", "id": number, "symbol": "powers", "architecture": "sm_90"} | kernel)
        shape = {"label": "powers", "grid": [1, 1, 1], "block": [1, 1, 1]}
        records.append({"type": "launch", "kernel_id": number, "seq": number} | shape)
    records.append({"type": "end"})
    tracer.log.write_text("".join(json.dumps(record | {"process": "a"}) + "\n" for record in records))
    return tracer.log


def in_library(path):
    status = path.stat()
    offset = path.read_bytes().index(b"\x50\xed\x55\xba")
    place = {"path": str(path), "offset": offset, "size": status.st_size}
    return {"library": place | {"modified_us": status.st_mtime_ns // 1000}}


def renamed_source(tracer):
    """A cubin whose line table names a copy of its source in the test's folder."""
    copy = Path(shutil.copy2(SOURCE, tracer.folder))
    folder = str(SOURCE.parent).encode()
    (tracer.folder / "moved.cubin").write_bytes(
        (CODE / "shown.cubin").read_bytes().replace(folder, b".".ljust(len(folder), b"/"))
    )
    return copy


def instructions(listing, note):
    """Each instruction, with the line that the last note before it names."""
    found, place = [], None
    for line in listing.splitlines():
        place = note(line) or place
        if re.match(r"\s+/\*[0-9a-f]+\*/", line):
            found.append((re.sub(r"\.L_x_\d+", "", line), place))
    return found


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("shown.fatbin", each) for each in ("sm_80", "sm_90a", "sm_100f")]
    + [("shown_debug.fatbin", each) for each in ("sm_80", "sm_100")],
)
def test_instructions_and_their_lines_are_nvdisasms(tracer, name, architecture):
    def note(pattern):
        return lambda line: (match := re.match(pattern, line)) and match.groups()

    cubin = cubin_of(tracer, CODE / name, "powers", "--arch", architecture)
    whole = tracer.untraced(["nvdisasm", "--print-code", "--print-line-info", cubin]).stdout
    for symbol in ("powers", "_ZN2ns4tileILj32ELb1EjEEvPT1_"):
        (section,) = (part for part in whole.split("\n//-----") if f"\t.text.{symbol}," in part)
        listing = show(tracer, cubin, symbol, "--sass").stdout
        assert listing.startswith(f"// {architecture}\n") and "axpy" not in listing
        ours = instructions(listing, note(r"// +([\w.]+):(\d+)"))
        assert ours and ours == instructions(section, note(r'\s+//## File ".*?([\w.]+)", line (\d+)'))


def test_inlined_code_shows_its_callers(tracer):
    listing = show(tracer, CODE / "shown.cubin", "powers").stdout
    calls = r"// shown.cu:\d+  data\[threadIdx.x\] = cubed\(value\);\n//   helpers.cuh:5  .*cubed.*\n"
    assert re.search(calls + r"//     helpers.cuh:3  .*value \* value; }\n.*FMUL", listing)


@pytest.mark.parametrize("change", ["size", "time"])
def test_a_changed_source_is_never_shown(tracer, change):
    copy = renamed_source(tracer)
    assert show(tracer, "moved.cubin", "powers", "--source").stdout == SOURCE.read_text()
    if change == "size":
        copy.write_text("\n" + SOURCE.read_text())
    os.utime(copy, (0, SOURCE.stat().st_mtime + (change == "time")))
    assert "has changed since" in refusal(tracer, "moved.cubin", "powers", "--source")
    listing = show(tracer, "moved.cubin", "powers").stdout
    assert "has changed since" in listing and "// shown.cu:31\n" in listing and "threadIdx" not in listing


def test_a_saved_source_stands_in_and_stays_text(tracer):
    (tracer.folder / "saved.cu").write_text(
        SOURCE.read_text().replace("cubed(", "\x1b[2J(").replace("\n", "\r\n")
    )
    nvrtc = {"version": "13.0", "name": "shown.cu", "options": ["-DA=b c"], "added_options": ["-lineinfo"]}
    kernel = {"cubin": str(CODE / "shown.cubin"), "nvrtc": nvrtc}
    log = write_log(tracer, kernel | {"sources": [{"name": "shown.cu", "file": "saved.cu"}]})
    for view in ("--sass", "--source"):
        assert "= \\x1b[2J(value);\n" in show(tracer, log, "powers", view, cwd="/").stdout
    flags = show(tracer, log, "powers", "--flags").stdout
    assert (
        re.search(r"NVRTC options +'-DA=b c'\nadded by kspy +-lineinfo\n", flags) and "unknown" not in flags
    )
    # The file on disk only has the same name as the program's string.
    assert "kspy run --code" in refusal(tracer, write_log(tracer, kernel), "powers", "--source")


@pytest.mark.parametrize(
    ("name", "target"),
    [("shown.ptx", "sm_80"), ("shown.fatbin", "sm_80"), ("shown.fatbin", "sm_90a"), ("shown.cubin", "sm_90")],
)
def test_ptx_is_a_module_of_that_kernel(tracer, name, target):
    ptx = show(tracer, CODE / name, "powers", "--ptx", "--arch", target).stdout
    assert f".target {target}\n" in ptx and ptx.count(".entry") == 1 and "_Z6halvedf" in ptx
    (tracer.folder / "one.ptx").write_text(ptx)
    tracer.untraced(["ptxas", f"-arch={target}", "one.ptx", "-o", "one.cubin"])


def test_what_an_image_lacks(tracer):
    assert "no PTX here, only sm_80, sm_90. Try --sass" in refusal(
        tracer, CODE / "libshown.so", "powers", "--ptx"
    )
    assert "try --ptx" in refusal(tracer, CODE / "shown.ptx", "powers", "--sass")
    for spelling in ("sm_75", "75", "7.5"):
        assert "no code for sm_75" in refusal(tracer, CODE / "libshown.so", "powers", "--arch", spelling)
    assert "-lineinfo" in refusal(tracer, CODE / "libshown.so", "powers", "--source")


def test_the_architecture_that_ran_or_was_asked_for(tracer):
    def shown(*arguments):
        return show(tracer, *arguments, "powers", "--flags").stdout.split()[1]

    fatbin = CODE / "shown.fatbin"
    assert shown(fatbin) == "sm_100f"
    for device, code in {
        "sm_86": "sm_80",
        "sm_90": "sm_90a",
        "sm_103": "sm_100f",
        "sm_120": "compute_80",
    }.items():
        assert shown(fatbin, "--arch", device) == code
        assert shown(write_log(tracer, in_library(fatbin) | {"architecture": device})) == code
    assert shown(tracer.log, "--arch", "sm_80") == "sm_80"
    assert "--arch" in refusal(tracer, fatbin, "powers", "--arch", "hopper")


def test_flags(tracer):
    flags = show(tracer, CODE / "libshown.so", "powers", "--flags").stdout
    assert re.search(r"ptxas +Cuda compilation tools, release \d+", flags) and "maxrregcount 40" in flags
    assert re.search("unknown .*nvcc", flags) and "BUILD_DIR" in flags
    assert "Cuda compilation tools" in show(tracer, CODE / "shown.ptx", "powers", "--flags").stdout
    assert "types and lines" in show(tracer, CODE / "shown_debug.fatbin", "powers", "--flags").stdout


def test_several_kernels_are_listed(tracer):
    lines = refusal(tracer, CODE / "shown.cubin", "axpy").splitlines()
    assert [line.split()[1] for line in lines] == ["2", "axpy<double>", "axpy<float>"]


def test_images_need_a_choice_only_if_they_differ(tracer):
    shutil.copy(CODE / "shown.cubin", tracer.folder / "same.cubin")
    kernels = [{"cubin": str(CODE / "shown.cubin")}, {"cubin": "same.cubin"}]
    assert "FMUL" in show(tracer, write_log(tracer, *kernels), "powers").stdout
    log = write_log(tracer, *kernels, in_library(CODE / "libshown.so"))
    assert re.findall(r"--image (\d)  1 launch on sm_90 from seq (\d)", refusal(tracer, log, "powers")) == [
        ("1", "0"),
        ("3", "2"),
    ]
    assert cubin_of(tracer, log, "powers", "--image", "2").read_bytes() == (CODE / "shown.cubin").read_bytes()
    assert "with no line table" in show(tracer, log, "powers", "--image", "3").stdout
    assert "no image 4" in refusal(tracer, log, "powers", "--image", "4")


def test_linked_code_is_preferred(tracer):
    assert re.match(
        r"nvlink +Cuda", show(tracer, PROGRAMS / "device_launch", "child", "--flags").stdout.splitlines()[2]
    )


def test_a_bare_cubin_in_a_library_ends_where_it_does(tracer):
    cubin = (CODE / "shown.cubin").read_bytes()
    library = tracer.folder / "library"
    library.write_bytes(bytes(64) + cubin + b"the rest of the library")
    status = library.stat()
    place = {
        "path": "library",
        "offset": 64,
        "size": status.st_size,
        "modified_us": status.st_mtime_ns // 1000,
    }
    assert cubin_of(tracer, write_log(tracer, {"library": place}), "powers").read_bytes() == cubin


def test_code_that_is_gone(tracer):
    library = Path(shutil.copy(CODE / "libshown.so", tracer.folder))
    log = write_log(tracer, in_library(library))
    assert "FMUL" in show(tracer, log, "powers").stdout
    rerun = "kspy run --code kspy-code -- python 'my train.py'\n"
    os.utime(library, (0, 0))
    assert re.search(f"has changed since the run.*{rerun}", refusal(tracer, log, "powers"))
    library.unlink()
    assert re.search(f"No such file.*{rerun}", refusal(tracer, log, "powers"))
    assert "No such file" in parse(tracer.kspy("kernels", "--json", log).stdout)[0]["images"][0]["code_error"]
    assert refusal(tracer, write_log(tracer, {}), "powers").endswith(rerun)


def test_from_a_traced_run(mock):
    source = """
        start()
        module = make("cuModuleLoad", sys.argv[1].encode())
        launch(make("cuModuleGetFunction", module, b"powers"), 0)
        launch(load("tagged"), 7)
    """
    mock.trace(script(source, CODE / "shown.fatbin"))
    assert "cubed(value)" in show(mock, mock.log, "powers").stdout
    assert ".entry powers" in show(mock, mock.log, "powers", "--ptx").stdout
    assert "is gone" in refusal(mock, mock.folder, "powers"), "a capture leads to no file outside itself"
    assert "kspy run --code" in refusal(mock, mock.log, "tagged"), "its image was on the heap"


def test_where_nvdisasm_is_looked_for(tracer):
    home = Path(shutil.which("nvdisasm", path=tracer.env["PATH"])).parents[1]
    assert (
        "FMUL"
        in show(tracer, CODE / "shown.cubin", "powers", env={"PATH": "/none", "CUDA_HOME": str(home)}).stdout
    )


def test_without_nvdisasm(tracer):
    if Path("/usr/local/cuda/bin/nvdisasm").exists():
        pytest.skip("nvdisasm is where kspy always finds it")
    assert "pip install" in refusal(
        tracer, CODE / "shown.cubin", "powers", env={"PATH": "/none", "CUDA_HOME": "/none"}
    )
