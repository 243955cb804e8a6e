"""`kspy replay --with`, and the other changes to a captured launch."""

import json
import math
import shutil

import pytest
from edited_kernels import (
    capture,
    compiled,
    cubin,
    fingerprint,
    keep_only_hashes,
    rewrite,
    source,
    with_tensors,
)

from harness import PROGRAMS, TESTS, parse

UNTYPED = 'extern "C" __global__ void scaled(float* in, float* out, int count, float factor)'


def replay(tracer, *options, status=0):
    return tracer.kspy("replay", "cap", *options, status=status)


def trials(tracer, *options, status=0):
    *found, totals = parse(replay(tracer, "--json", *options, status=status).stdout)
    assert (totals["type"], totals["matches"]) == ("replay", status == 0)
    return found


def refusal(tracer, *options):
    run = replay(tracer, *options, status=2)
    assert run.stdout == ""
    return run.stderr


def edit(tracer, text, name="edited.cu"):
    (tracer.folder / name).write_text(text)
    return name


@pytest.mark.parametrize("has_only_hashes", [False, True])
def test_results_are_compared_as_numbers(driver, has_only_hashes):
    capture(driver)
    if has_only_hashes:
        rewrite(driver, keep_only_hashes)
    before = fingerprint(driver.folder / "cap")
    (trial,) = trials(driver, "--with", cubin(driver, source("wrong")), "--rtol", "1e-4", status=1)
    (tensor,) = trial["tensors"]
    assert trial["verdict"] == "differs"
    expected = {
        "name": "arg1",
        "dtype": "float32",
        "count": 8,
        "differing": 2,
        "max_error": 0.5,
        "index": [2],
    }
    assert tensor == tensor | expected | {"actual": 9.5, "expected": 9}
    assert (
        trials(driver, "--with", "edited.cubin", "--atol", "0.3", status=1)[0]["tensors"][0]["differing"] == 1
    )
    assert "2 of 8 differ. Greatest error 0.5" in replay(driver, "--with", "edited.cubin", status=1).stdout

    close = cubin(driver, source("close"))
    assert replay(driver, "--with", close, status=1).stdout.endswith("1 does not match to the bit\n")
    assert trials(driver, "--with", close, "--rtol", "1e-5")[0]["verdict"] == "matches"
    assert fingerprint(driver.folder / "cap") == before


def test_the_same_code_is_pointed_out(driver):
    capture(driver)
    assert "the same as the captured" in replay(driver, "--with", "original.cubin").stdout


def test_a_nan_is_within_no_tolerance_unless_it_was_captured(driver):
    capture(driver)
    (trial,) = trials(driver, "--with", cubin(driver, source("nan")), "--atol", "1e30", status=1)
    assert [trial["tensors"][0][key] for key in ("differing", "index", "actual")] == [1, [3], "NaN"]
    shutil.rmtree(driver.folder / "cap")
    capture(driver, "scale(upload(floats(1, float('inf'), 3, float('nan'), 5, 6, 7, 8)), out)")
    trials(driver, "--with", "edited.cubin", "--rtol", "0")


def test_a_write_to_an_input_counts(driver):
    capture(driver)
    run = replay(driver, "--with", cubin(driver, source("writes_input")), "--rtol", "1e-4", status=1)
    assert "arg0 float32[8], which the captured launch left alone: 1 of 8 differ" in run.stdout


@pytest.mark.parametrize("options", [{}, {"count": 1}])
@pytest.mark.parametrize(
    ("flaw", "place"), [("overruns", "8 bytes past the end"), ("underruns", "4 bytes before the start")]
)
def test_a_write_beside_a_buffer_counts(driver, flaw, place, options):
    capture(driver, options=options)
    (trial,) = trials(driver, "--with", cubin(driver, source(flaw)), "--rtol", "1e-4", status=1)
    assert f"it writes {place} of the buffer of arg1" in trial["notes"][-1]


def test_a_write_beside_a_buffer_that_the_captured_kernel_makes_too(driver):
    capture(driver, text=source("overruns"))
    trials(driver, "--with", "original.cubin")
    trials(driver, "--with", cubin(driver, source()))


def test_the_index_is_the_tensors(mock):
    capture(mock)
    rewrite(mock, with_tensors(["float32"], ["float32", [4, 2], [1, 4]]))
    (tensor,) = trials(mock, "--with", cubin(mock, source("wrong")), status=1)[0]["tensors"]
    assert (tensor["shape"], tensor["index"]) == ([4, 2], [2, 0])
    # What lies between a tensor's elements is compared too, and once.
    rewrite(mock, with_tensors(["float32"], ["float32", [4], [2]]))
    found = trials(mock, "--with", "edited.cubin", status=1)[0]["tensors"]
    assert [(each["name"], each["differing"], each["index"]) for each in found] == [
        ("arg1.rest", 1, [1]),
        ("arg1", 1, [1]),
    ]


def test_an_edited_source_gives_the_names_and_types_that_the_code_lacks(driver):
    heading = 'extern "C" __global__ void scaled(float* in, float* out, int count, float factor)'
    capture(driver, "scale(data, out, name='scaled')", source(heading=heading))
    options = ["--with", edit(driver, source("close", heading)), "--rtol", "1e-5"]
    (tensor,) = trials(driver, *options)[0]["tensors"]
    assert (tensor["name"], tensor["dtype"]) == ("out", "float32")
    trials(driver, *options, "--arg", "factor=4", "--dtype", "arg1=float32", status=1)


def test_an_edited_source_gives_a_structs_members(driver):
    text = """
        struct Rows { float** rows; int count; };
        extern "C" __global__ void add_rows(Rows table) {
          for (int row = 1; row < table.count; ++row) table.rows[0][0] += table.rows[row][0];
        }"""
    work = (
        'launch(load("add_rows", code), bytes(upload(bytes(out) + bytes(data) * 2)) + struct.pack("i4x", 3))'
    )
    capture(driver, work, text)
    trials(driver, "--with", edit(driver, text), "--arg", "table.count=3")
    trials(driver, "--with", "edited.cu", "--arg", "count=2", status=1)


def test_an_option_gives_the_type_that_the_code_lacks(driver):
    capture(driver, "scale(data, out, name='scaled')", source(heading=UNTYPED))
    options = ["--with", cubin(driver, source("close", UNTYPED)), "--rtol", "1e-5"]
    assert "--dtype arg1=float32" in replay(driver, *options, status=3).stdout
    for dtype in ("float32", "arg1=float32", "1=float32"):
        assert trials(driver, *options, "--dtype", dtype)[0]["tensors"][0]["dtype"] == "float32"
    # An integer gets no tolerance.
    trials(driver, *options, "--dtype", "int32", status=1)


@pytest.mark.parametrize(
    ("dtype", "one", "size", "step"),
    [("bfloat16", 0x3F80, 2, 2**-7), ("float16", 0x3C00, 2, 2**-10), ("float8_e4m3fn", 0x38, 1, 2**-3)],
)
def test_narrow_floats(mock, dtype, one, size, step):
    text = "__global__ void nudge(void* data, int count, int size) {}"
    capture(
        mock,
        f"launch(load('_Z5nudgePvii', code), upload(({one}).to_bytes({size}, 'little') * 4), 4, {size})",
        text,
    )
    options = ["--with", cubin(mock, text + "__global__ void flaw_close() {}"), "--dtype", dtype]
    (tensor,) = trials(mock, *options, "--rtol", step)[0]["tensors"]
    assert (tensor["expected"], tensor["max_error"]) == (1 + step, step)
    trials(mock, *options, "--rtol", step * 0.8, status=1)


def test_a_kernel_that_varies_by_itself_is_not_blamed(mock):
    capture(mock, "scale(data, out)", source("varies"))
    options = ["--with", cubin(mock, source())]
    assert "does not repeat its own results" in replay(mock, *options, status=3).stdout
    trials(mock, *options, "--rtol", "1e-4")
    trials(mock, "--with", cubin(mock, source("wrong")), status=1)
    rewrite(mock, lambda record: record["type"] == "step" and record.update(not_held=["a table"]))
    assert "what the capture lacks: a table" in replay(mock, "--with", cubin(mock, source()), status=3).stdout


def test_each_launch_gets_its_captured_inputs(driver):
    work = "scale(data, data), launch(load(), 1), scale(data, out, factor=2), scale(out, out, count=0)"
    capture(driver, work)
    rewrite(driver, keep_only_hashes)
    wrong = cubin(driver, source("wrong"))
    found = trials(driver, "--with", wrong, status=1)
    assert [(each["seq"], each["tensors"][0]["expected"]) for each in found[:2]] == [(0, 9), (2, 18)]
    assert [each["seq"] for each in trials(driver, "--with", wrong, "--seq", "2", status=1)] == [2]
    assert "does not hold launch 9" in refusal(driver, "--with", wrong, "--seq", "9")
    assert "no result to compare" in replay(driver, "--with", "original.cubin", "--seq", "3", status=3).stdout
    assert "for one kernel" in refusal(driver, "--grid", "2")


def test_results_that_were_there_already_are_cleared(driver):
    capture(driver, "scale(data, out, 6), scale(data, out, 6), scale(out, data)")
    first, second, third = trials(driver, "--with", "original.cubin")
    assert "arg1 already held" in second["notes"][1] and first["tensors"] == second["tensors"]
    assert third["verdict"] == "matches"
    assert trials(driver, "--seq", "1", "--grid", "4", status=1)[0]["tensors"][0]["differing"] == 2


def test_both_are_timed(mock):
    capture(mock)
    (trial,) = trials(mock, "--with", cubin(mock, source("slow")), "--repeat", "7")
    assert (trial["captured"]["median_ns"], trial["changed"]["median_ns"], trial["count"]) == (2000, 4000, 7)
    assert all(math.isclose(trial[key], 2) for key in ("ratio", "ratio_low", "ratio_high"))
    assert trial["changed"]["registers"] == 32


def test_the_shape_and_the_scalars_can_be_changed(driver):
    capture(driver)
    (trial,) = trials(driver, "--grid", "2", "--block", "4", "--shared", "64")
    assert [trial["changed"][key] for key in ("grid", "block", "shared_bytes")] == [[2, 1, 1], [4, 1, 1], 64]
    assert trials(driver, "--grid", "5", status=1)[0]["tensors"][0]["differing"] == 3
    (tensor,) = trials(driver, "--arg", "3=2.5", "--arg", "arg2=8", status=1)[0]["tensors"]
    assert (tensor["actual"], tensor["expected"]) == (20, 24)
    assert trials(driver, "--arg", "args+20=2.5", status=1)[0]["tensors"] == [tensor]
    assert "3 of 8 differ, and still have their old values" in replay(driver, "--grid", "5", status=1).stdout
    assert "the driver refuses launch 0" in refusal(driver, "--block", "2048")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--arg count=1", "no argument called count. Its scalars are: arg2 (int), arg3 (float)"),
        ("--arg args+21=1", "among all 24 bytes"),
        ("--arg 0=1", "arg0 is not a scalar"),
        ("--arg 2=1.5", "'1.5' does not fit arg2"),
        ("--arg 2=2147483648", "does not fit arg2"),
        ("--arg 3=1e99", "'1e99' does not fit arg3"),
        ("--arg 2", "NAME=VALUE"),
        ("--grid 1,2,3,4", "more than three"),
        ("--block 0", "from 1"),
        ("--rtol -1", "from 0 up"),
        ("--atol nan", "from 0 up"),
        ("--dtype float", "not a dtype"),
        ("--grid 8 --dtype y=float32", "no pointer called y"),
        ("--as other", "requires --with"),
        ("--with missing.cubin", "cannot open missing.cubin"),
        ("--with cap/log.jsonl", "is no cubin or PTX"),
        ("--with original.cubin --constant N=1", "for a Triton"),
    ],
)
def test_bad_options(mock, options, message):
    capture(mock)
    assert message in refusal(mock, *options.split())


@pytest.mark.parametrize(
    ("heading", "message"),
    [
        ("scaled(float* in, float* out, int count, float factor, int more)", "it has 5, and not 4"),
        ("scaled(float* in, float* out, long count, float factor)", "parameter 2 has 8 bytes, and not 4"),
        (
            "scaled(float* in, float* out, float factor, int count)",
            "2 is a floating-point number, and not an integer",
        ),
        ("other(float* in, float* out, int count, float factor)", "has no kernel scaled. Name the one"),
        ("__launch_bounds__(32) scaled(float* in, float* out, int count, float factor)", "allows 32 threads"),
    ],
)
def test_a_kernel_that_does_not_fit(mock, heading, message):
    capture(mock)
    assert message in refusal(
        mock, "--block", "64", "--with", cubin(mock, source(heading="__global__ void " + heading))
    )


def test_code_that_cannot_run(mock):
    capture(mock)
    (mock.folder / "old.cubin").write_bytes(compiled(source(), "sm_80"))
    assert "old.cubin is for sm_80, and the capture was made on sm_90" in refusal(mock, "--with", "old.cubin")
    (mock.folder / "cut.cubin").write_bytes(compiled(source())[:900])
    assert "cut.cubin is damaged" in refusal(mock, "--with", "cut.cubin")
    message = refusal(mock, "--with", edit(mock, source().replace("in[at]", "oops")))
    assert '"oops" is undefined' in message and "edited.cu does not compile" in message


def test_a_cu_file_with_an_include_a_flag_and_another_symbol(driver):
    capture(driver)
    (driver.folder / "headers").mkdir()
    edit(driver, "using Input = const float* __restrict__;", "headers/input.h")
    heading = '#include "input.h"\n__global__ void scaled(Input in, float* out, unsigned count, float factor)'
    trials(driver, "--with", edit(driver, source(heading=heading) + "int main() {}"), "--nvcc-flag=-Iheaders")


def test_the_name_of_a_cu_file_stays_text(mock):
    capture(mock)
    (mock.folder / "a, $(touch ran)").mkdir()
    edit(mock, source(), "a, $(touch ran)/beside.h")
    trials(mock, "--with", edit(mock, '#include "beside.h"', "a, $(touch ran)/`touch ran` it's.cu"))
    assert not (mock.folder / "ran").exists()
    assert "has a double quote" in refusal(mock, "--with", edit(mock, source(), 'a"b.cu'))


def test_templates(driver):
    heading = "template <typename T, int N> __global__ void scaled(T* in, T* out, int count, T factor)"
    instance = "template __global__ void scaled<float, {}>(float*, float*, int, float);".format
    capture(
        driver, "scale(data, out, name='_Z6scaledIfLi1EEvPT_S1_iS0_')", source(heading=heading) + instance(1)
    )
    # As in a header, which instantiates nothing.
    trials(driver, "--with", edit(driver, source("wrong", heading)), status=1)
    trials(driver, "--with", cubin(driver, source(heading=heading) + instance(2)))
    several = cubin(driver, source(heading=heading) + instance(2) + instance(3))
    assert "2 kernels of edited.cubin could stand for" in refusal(driver, "--with", several)
    trials(driver, "--with", several, "--as", "scaled<float, 3>")


def test_ptx_gets_the_block_that_it_requires(driver):
    capture(driver)
    ptx = compiled(source(), "sm_75", "ptx").decode().replace("_param_3\n)", "_param_3\n)\n.reqntid 64, 1, 1")
    (trial,) = trials(driver, "--with", edit(driver, ptx, "edited.ptx"))
    assert trial["changed"]["block"] == [64, 1, 1] and "requires a block of (64, 1, 1)" in trial["notes"][0]
    assert "--block does not fit" in refusal(driver, "--with", "edited.ptx", "--block", "32")


def test_too_little_shared_memory_is_named(driver):
    capture(driver)
    name = edit(driver, source("needs_shared"))
    assert "needs more dynamic shared memory than the captured 0 bytes" in refusal(driver, "--with", name)
    trials(driver, "--with", name, "--shared", "65536")


def test_an_edit_that_faults(driver):
    capture(driver, "scale(data, out), scale(out, data)")
    run = replay(driver, "--with", cubin(driver, source("faults")), status=1)
    assert "launch 0, scaled: it fails with CUDA_ERROR_ILLEGAL_ADDRESS" in run.stdout
    assert "not checked: 1 launch behind the one that failed" in run.stdout


def test_a_captured_fault_and_its_fix(driver):
    capture(driver, text=source("faults"))
    assert "ILLEGAL_ADDRESS, as it did when it was captured" in replay(driver, status=1).stdout
    assert trials(driver, "--with", "original.cubin", status=1)[0]["verdict"] == "failed"
    assert "no longer fails" in replay(driver, "--with", cubin(driver, source()), status=3).stdout


def test_an_old_capture_and_a_modules_variables(mock):
    shutil.copytree(TESTS / "data/capture1", mock.folder / "cap")
    found = trials(mock, "--with", PROGRAMS / "captured.fatbin")
    assert [[tensor["name"] for tensor in each["tensors"]] for each in found] == [
        ["calls", "arg0"],
        ["calls", "arg0"],
        ["indirect1"],
        ["calls", "arg0"],
    ]


def test_a_tolerance_without_a_change(mock):
    capture(mock, "scale(data, out), scale(out, data)")
    (code,) = (mock.folder / "cap/code").glob("*.cubin")
    code.write_bytes(compiled(source("close")))
    assert replay(mock, "--edited", "--rtol", "1e-5").stdout.endswith("results match within the tolerance\n")
    first = json.loads(replay(mock, "--edited", "--rtol", "1e-8", "--json", status=1).stdout.splitlines()[0])
    assert (first["verdict"], first["tensors"][0]["differing"]) == ("differs", 8)
    rewrite(mock, keep_only_hashes)
    assert "only the hashes" in replay(mock, "--edited", "--rtol", "1e-5", status=3).stdout
