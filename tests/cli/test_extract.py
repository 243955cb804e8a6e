"""`kspy extract`, and the reproducers that it writes."""

import os
import shutil
import subprocess

import numpy
import pytest
from edited_kernels import SCALED, capture, compiled, keep_only_hashes, rewrite, source, with_tensors

from harness import PROGRAMS, TESTS


def extract(tracer, *options, status=0, output="bug", env=None):
    return tracer.kspy("extract", "cap", "--output", output, *options, status=status, env=env)


def run(tracer, *options, status=0, folder="bug"):
    """With nothing of kspy's or the capture's left."""
    shutil.rmtree(tracer.folder / "cap", ignore_errors=True)
    result = tracer.untraced([f"./{folder}/run.sh", *options], status=None)
    assert result.status == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def array(tracer, name):
    return numpy.load(tracer.folder / "bug" / f"{name}.npy")


def test_a_reproducer_runs_and_checks(driver):
    capture(driver, "scale(data, data), scale(data, out, factor=0.5)")
    rewrite(driver, with_tensors(["float32", [4, 2], [1, 4]], ["float32", [2, 4], [4, 1]]))
    # A capture with its results needs no GPU.
    extract(driver, "--seq", "1", env={"MOCK_NO_DEVICE": "1", "CUDA_VISIBLE_DEVICES": ""})
    given, expected = array(driver, "inputs/arg0"), array(driver, "expected/arg1")
    assert given.dtype == numpy.float32 and given.tolist() == [[3, 15], [6, 18], [9, 21], [12, 24]]
    assert expected.tolist() == (given.T / 2).tolist()
    main = driver.folder / "bug/main.cpp"
    assert "launch.set<float>(20, 0.5F);" in main.read_text() and len(main.read_text().splitlines()) < 30
    assert run(driver) == "arg1: 0 of 8 differ\nthe results match\n"

    numpy.save(driver.folder / "bug/expected/arg1.npy", expected * numpy.float32(1.001))
    assert "arg1: 8 of 8 differ, greatest error 0.012" in run(driver, status=1)
    run(driver, "--rtol", "2e-3", "--together")
    assert "usage" in run(driver, "--rtol", status=2)
    numpy.save(driver.folder / "bug/expected/arg1.npy", expected[:1])
    assert "expected/arg1.npy" in run(driver, status=2)
    numpy.save(driver.folder / "bug/expected/arg1.npy", expected)
    (driver.folder / "bug/kernel.cubin").write_bytes(
        compiled(source("writes_input"), "native" if driver.is_real else "sm_90")
    )
    assert "was to stay as it was" in run(driver, status=1)


def test_results_that_were_there_already_are_cleared(driver):
    capture(driver, "upload(floats(*[5] * 8), out), scale(data, out, 6), scale(data, out, 6)")
    extract(driver, "--seq", "1")
    assert array(driver, "inputs/arg1").tolist() == [0] * 6 + [5] * 2
    assert array(driver, "expected/arg1").tolist() == [3, 6, 9, 12, 15, 18, 5, 5]
    run(driver)


def test_a_capture_of_hashes_gives_the_same_files(mock):
    capture(mock, "scale(data, data), scale(data, out)")
    extract(mock, "--seq", "1", output="whole")
    rewrite(mock, keep_only_hashes)
    extract(mock, "--seq", "1")
    assert subprocess.run(["diff", "-r", "whole", "bug"], cwd=mock.folder).returncode == 0


@pytest.mark.parametrize(
    "seq", [1, 2, 3], ids=["variables", "pointers in a struct and in memory", "to a variable"]
)
def test_an_old_capture(mock, seq):
    shutil.copytree(TESTS / "data/capture1", mock.folder / "cap")
    extract(mock, "--seq", seq)
    assert run(mock).endswith("the results match\n")


def test_a_variable_with_its_initial_value_is_left_to_the_module(driver):
    names = ["kept", "blank", "changed", "pointed_to"]
    text = "__constant__ float kept = 2; __device__ float blank, changed, pointed_to;"
    work = f"""
        module = make("cuModuleLoadData", code)
        kept, changed, pointed_to = c_void_p(), c_void_p(), c_void_p()
        for name in "kept", "changed", "pointed_to":
            call("cuModuleGetGlobal_v2", byref(globals()[name]), byref(c_size_t()), module, name.encode())
        upload(floats(2), kept), upload(floats(5), changed), upload(floats(1), out)
        launch(make("cuModuleGetFunction", module, b"{SCALED}"), pointed_to, out, 1, floats(3))
        """
    capture(driver, work, text + source())
    extract(driver)
    main = (driver.folder / "bug/main.cpp").read_text()
    assert [name for name in names if f'"{name}")' in main] == names[2:] and "2 other variables" in main
    run(driver)


def test_narrow_floats_keep_every_bit(mock):
    text = "__global__ void nudge(void* data, int count, int size) {}"
    bits = [0x3F7F, 0x7F80, 0xFF90, 0x0000]
    capture(mock, f"launch(load('_Z5nudgePvii', code), upload(struct.pack('4H', *{bits})), 4, 2)", text)
    extract(mock, "--dtype", "bfloat16", "--rtol", "0.01")
    assert array(mock, "inputs/arg0").view("u4").tolist() == [each << 16 for each in bits]
    assert array(mock, "expected/arg0")[0] == 1 and "0 of 4 differ\n" in run(mock)
    (mock.folder / "bug/kernel.cubin").write_bytes(compiled(text + "__global__ void flaw_close() {}"))
    # 1 is off by 2^-7, two NaNs stay NaNs, and the least number doubles.
    assert "1 of 4 differ, greatest error 0.00781" in run(mock, status=1)


def test_a_tma_descriptor_is_rebuilt(mock):
    text = "struct Map { char bytes[128]; }; __global__ void tiles(Map map) {}"
    # Eight floats in one dimension, in boxes of four.
    descriptor = "(bytes(data) + struct.pack('I20xI16xI', 7 << 7, 7, 3 << 24)).ljust(128, bytes(1))"
    capture(mock, f"launch(load('_Z5tiles3Map', code), {descriptor})", text)
    extract(mock)
    assert array(mock, "inputs/arg0").tolist() == list(range(1, 9))
    assert "launch.pointer(0, buf0);  // arg0: a TMA descriptor" in (mock.folder / "bug/main.cpp").read_text()
    assert "no results to compare" in run(mock, status=3)


def test_a_kernel_that_varies_cannot_be_judged_to_the_bit(mock):
    capture(mock, text=source("varies"))
    extract(mock)
    numpy.save(mock.folder / "bug/expected/arg1.npy", array(mock, "expected/arg1") * numpy.float32(1.0001))
    assert "also differ from run to run" in run(mock, status=3)
    run(mock, "--rtol", "1e-3"), run(mock, "--rtol", "1e-5", status=1)


def test_a_fault_comes_again(driver):
    capture(driver, "scale(data, out), scale(c_void_p(0x7000_0000_1000), out)")
    assert "launch 1, scaled" in extract(driver).stdout
    assert array(driver, "inputs/arg1").tolist() == list(range(3, 27, 3))
    assert run(driver, status=1).endswith("CUDA_ERROR_ILLEGAL_ADDRESS, as it did when it was captured\n")


def test_freed_memory_that_caused_a_fault_stays_away(mock):
    work = """
        scale(data, out)
        call("cuMemFree_v2", data), ctypes.CDLL(None).munmap(data, 4096)
        scale(data, out)
        """
    capture(mock, work)
    extract(mock)
    assert os.listdir(mock.folder / "bug/inputs") == ["arg1.npy"]
    assert "launch.set<uint64_t>(0, 0x" in (mock.folder / "bug/main.cpp").read_text()


def test_names_stay_text(mock):
    name = 'x"); system("touch hit"); //\\\n*/ ??/\n$(touch hit) `touch hit` ../../hit \u202e'

    def rename(record):
        if record["type"] == "kernel":
            record["symbol"] = SCALED + name
        for entry in record.get("args", []):
            entry["name"] = name

    capture(mock)
    rewrite(mock, rename)
    folder = "a b $(touch hit)"
    extract(mock, output=folder)
    main = (mock.folder / folder / "main.cpp").read_text()
    assert main.isascii() and "\\\n" not in main
    assert len(os.listdir(mock.folder / folder / "inputs")) == 2
    # The mock finds any name, but not its parameters.
    (mock.folder / folder / "main.cpp").write_text(main.replace(f'"{SCALED}', '"other'))
    assert "the results differ" in run(mock, status=1, folder=folder)
    assert not list(mock.folder.rglob("hit")) and not list(mock.folder.glob("*.npy"))


def test_which_launch_and_which_folder(mock):
    capture(mock, "scale(data, out), launch(load(), 1), scale(out, data)")
    assert "--seq 1  tagged" in extract(mock, status=2).stderr and not (mock.folder / "bug").exists()
    assert "does not hold launch 7" in extract(mock, "--seq", "7", status=2).stderr
    (mock.folder / "bug").mkdir()
    assert "the first of 2 launches" in extract(mock, "--kernel", "scaled").stderr
    for taken in ("bug", "original.cubin", "cap"):
        assert "is not an empty folder" in extract(mock, "--seq", "0", output=taken, status=2).stderr


def test_a_small_capture_with_pointers_in_memory(driver):
    work = """
        rows = [upload(floats(value)) for value in (1, 2, 4)]
        table = upload(b"".join(map(bytes, rows)))
        scale(data, out)
        launch(load("add_rows", image("captured.fatbin")), bytes(table) + struct.pack("i4x", 3))
        """
    capture(driver, work, options={"kernel": "add_rows"})
    driver.kspy("replay", "cap", "--with", PROGRAMS / "captured.fatbin")
    extract(driver, "--dtype", "indirect1=float32")
    assert array(driver, "expected/indirect1").tolist() == [7]
    run(driver)
