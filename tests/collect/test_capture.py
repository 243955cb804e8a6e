"""--memory, --hash, --capture and kspy replay."""

import json
import os
import re
import shutil
import struct

import numpy
import pytest

from capturing import capture, program, replay
from harness import KSPY, TESTS, of_type, parse, read_log

MODEL = """
launch(scale, a, 4)
call("cuMemcpyDtoD_v2", at(b, 16), a, size(16))
call("cuMemsetD2D16_v2", at(b, 1024), size(512), 0x4000, size(2), size(3))
upload(floats(0.5), variable(b"factor"))
IS_MOCK or call("cuCtxSynchronize")
launch(scale, b, 8, stream=stream)
table = upload(bytes(a) + bytes(at(b, 16)) + bytes(at(b, 1536)))
IS_MOCK or call("cuCtxSynchronize")
launch(add_rows, bytes(table) + struct.pack("i4x", 3))
launch(scale, variable(b"factor"), 1)
show(a)
"""


def trace(tracer, source, options):
    return tracer.trace(program(source), {"force": True} | options, {"MOCK_MAY_WAIT": "1"})


def edit(tracer, change):
    records = read_log(tracer.log)
    for record in records:
        change(record)
    tracer.log.write_text("".join(json.dumps(record, indent=1) + "\r\n\n" for record in records))


def test_copies_memsets_and_allocations(driver):
    source = """
        pinned = make("cuMemHostAlloc", size(64), 0)
        call("cuMemcpy", pinned, a, size(16))
        launch(scale, a, 4)
        call("cuMemcpyDtoDAsync_v2_ptsz", at(b, 8), a, size(4), None)
        call("cuMemsetD2D32_v2", b, size(512), 7, size(2), size(3))
        side = "2Qi4x4Q"
        rows = struct.pack(side * 2 + "2Q", 4, 1, 2, 0, b.value, 0, 512, 0, 0, 2, 0, a.value, 0, 8, 4, 2)
        call("cuMemcpy2DUnaligned_v2", rows)
        call("cuMemFree_v2", a)
        """
    records = trace(driver, source, {"memory": True}).records

    def side(it):
        return it and (
            it.get("buffer", {}).get("id"),
            it.get("buffer", {}).get("offset"),
            it.get("on_host"),
            it.get("pitch"),
        )

    transfers = [each for each in records if each["type"] in ("copy", "memset")][1:]
    assert [
        (each["seq"], each["size"], side(each["destination"]), side(each.get("source"))) for each in transfers
    ] == [
        (0, 16, (1, 0, None, None), (None, None, True, None)),
        (0, 4096, (2, 0, None, None), (None, None, True, None)),
        (0, 16, (10**12 + 1, 0, True, None), (1, 0, None, None)),
        (1, 4, (2, 8, None, None), (1, 0, None, None)),
        (1, 8, (2, 0, None, 512), None),
        (1, 4, (1, 0, None, 8), (2, 516, None, 512)),
    ]
    assert (transfers[4]["value"], transfers[4]["element_size"], transfers[4]["rows"]) == (7, 4, 3)
    lives = [(each["type"], each["buffer"]["size"]) for each in records if each["type"] in ("alloc", "free")]
    assert lives == [("alloc", 16), ("alloc", 4096), ("alloc", 64), ("free", 16)]
    assert {each["type"] for each in trace(driver, source, {}).records} == {
        "process",
        "driver",
        "kernel",
        "launch",
        "end",
    }


def test_hashes_tell_what_was_written(driver):
    def run(garbage, first):
        source = f"""
            big = upload(bytes([{garbage}]) * 200_003)
            upload(floats({first}, *range(1, 20_000)), at(big, 60_000))
            launch(scale, at(big, 60_000), 20_000), launch(scale, a, 0)
            """
        return trace(driver, source, {"hash": True}).launches

    (base, idle), (stale, _), (other, _) = run(1, 5), run(2, 5), run(1, 6)
    (write,) = base["writes"]
    assert (write["buffer"]["offset"], write["size"], write["param"], idle["writes"]) == (
        60_000,
        80_000,
        0,
        [],
    )
    assert write["buffer_hash"] == base["args"][0]["hash"] != stale["args"][0]["hash"]
    assert write["hash"] == stale["writes"][0]["hash"] != other["writes"][0]["hash"]


@pytest.mark.parametrize("code", ["captured.fatbin", "captured.ptx"])
def test_a_capture_replays_after_it_is_moved(driver, code):
    run = capture(driver, MODEL, code=code)
    assert run.stdout == driver.untraced(program(MODEL)).stdout and run.messages == []
    kinds = [operation["kind"] for step in of_type(run.records, "step") for operation in step["operations"]]
    assert kinds == ["launch", "copy", "memset", "launch", "upload", "launch", "launch"]
    assert {region["symbol"] for region in of_type(run.records, "region") if "symbol" in region} == {
        "factor",
        "calls",
    }
    assert all(path.stat().st_mode & 0o077 == 0 for path in (driver.folder / "cap").rglob("*"))
    (driver.folder / "cap").rename(driver.folder / "moved")
    assert re.fullmatch(
        r"replayed 4 launches and 3 copies .*: all \d+ results match\n", driver.kspy("replay", "moved").stdout
    )
    assert driver.kspy("print", "moved").stdout.count("\n") == 4
    assert ".entry add_rows" in driver.kspy("show", "moved", "add_rows", "--ptx").stdout


@pytest.mark.parametrize("options", [{"skip": 1, "count": 2}, {"kernel": "add_rows"}, {"every": 2}])
def test_a_part_of_a_run(driver, options):
    run = capture(driver, MODEL, options)
    assert json.loads(replay(driver, "--json").stdout)["launches"] == len(run.launches) < 4


def test_a_result_has_its_bytes(driver):
    run = capture(driver, "launch(scale, a, 4)")
    (memory,) = (driver.folder / "cap").glob("memory-*.bin")
    (step,) = of_type(run.records, "step")
    (result,) = (each for each in step["results"] if each["address"] == run.launches[0]["args"][0]["value"])
    (piece,) = result["pieces"]
    assert struct.unpack_from("4f", memory.read_bytes(), piece["at"]) == (3, 6, 9, 12)


def test_a_launch_that_faults_has_its_inputs(driver):
    source = """
        reader = load("_Z11read_storedPiPKS_", image("foreign_addresses.fatbin"))
        launch(reader, a, upload(struct.pack("Q", 0x7000_0000_1000)))
        """
    run = capture(driver, source)
    (memory,) = (driver.folder / "cap").glob("memory-*.bin")
    (step,) = of_type(run.records, "step")
    assert (step["fault"], step["results"]) == ("CUDA_ERROR_ILLEGAL_ADDRESS", [])
    assert struct.pack("Q", 0x7000_0000_1000) in memory.read_bytes() and of_type(run.records, "capture_cut")


def test_a_launch_of_a_handle_that_is_no_kernel_spoils_no_capture(mock):
    capture(mock, "launch(scale, a, 4), launch(None, a, 4), launch(scale, a, 4)")
    assert "replayed 2 launches" in replay(mock).stdout
    assert json.loads(mock.kspy("export", "--format", "plan", "cap").stdout)["obstacles"] == []


def test_memory_that_the_driver_would_not_free_is_still_captured(mock):
    source = """
        launch(scale, a, 4)
        library.mock_set_stream_state(1), library.cuMemFree_v2(a), library.mock_set_stream_state(0)
        launch(scale, a, 4)
        """
    assert [len(launch["writes"]) for launch in capture(mock, source).launches] == [2, 2]
    assert json.loads(replay(mock, "--json").stdout)["checked"] == 2


def test_under_a_bare_preload(mock):
    mock.preload = True
    capture(mock, MODEL)
    assert "4 launches" in replay(mock).stdout
    assert "untraced" in capture(mock, MODEL).stderr and not (mock.folder / "cap/log-2.jsonl").exists()


def test_graphs_and_threads(driver):
    source = """
        context = make("cuCtxGetCurrent")
        def work():
            call("cuCtxSetCurrent", context)
            own = make("cuStreamCreate", 1)
            for _ in range(20):
                launch(scale, b, 1, stream=own)
        upload(floats(1), variable(b"factor"))
        threads = [threading.Thread(target=work) for _ in range(3)]
        [each.start() for each in threads]
        def nodes():
            call("cuMemsetD32Async", a, 0x40000000, size(2), stream)
            launch(scale, a, 4, stream=stream), launch(scale, a, 3, stream=stream)
        executable = instantiate(capture(stream, nodes))
        call("cuGraphLaunch", executable, stream), call("cuGraphLaunch", executable, stream)
        [each.join() for each in threads]
        """
    run = capture(driver, source)
    graphs = [
        [each["kind"] for each in step["operations"]]
        for step in of_type(run.records, "step")
        if len(step["operations"]) > 1
    ]
    assert graphs == [["memset", "launch", "launch"]] * 2
    assert [launch.get("writes_of") for launch in run.launches if "graph" in launch] == [None, "graph"] * 2
    assert "64 launches and 2 copies" in replay(driver).stdout


def test_an_idle_pool_stays_small(driver):
    source = """
        pool = allocate(1 << 28 if IS_MOCK else 20 << 30)
        for page in range(8):
            upload(floats(*range(16384)), at(pool, page << 24))
        launch(scale, at(pool, 1 << 24), 2)
        """
    capture(driver, source)
    (memory,) = (driver.folder / "cap").glob("memory-*.bin")
    assert memory.stat().st_size < 3 * 65536 and "match" in replay(driver).stdout


@pytest.mark.parametrize("is_random", [True, False])
def test_addresses_that_the_replay_itself_would_use(mock, is_random):
    capture(mock, "launch(scale, a, 4)")
    prefix = [] if is_random else ["setarch", "-R"]
    if not is_random and mock.untraced([*prefix, "true"], status=None).status != 0:
        pytest.skip("address randomisation cannot be turned off here")
    # All the addresses that libraries can get, but for those near the stack.
    region = {"type": "region", "process": read_log(mock.log)[0]["process"]}
    edit(mock, lambda record: record["type"] == "capture_end" and record.update(count=record["count"] + 3))
    with mock.log.open("a") as log:
        for address in (0x7EFF << 32, 0x7F7F << 32, 0x7FFFF7F00000):
            print(json.dumps(region | {"address": hex(address), "size": 4096}), file=log)
    for _ in range(5):
        assert "match" in mock.untraced([*prefix, KSPY, "replay", "cap"]).stdout


def test_a_changed_input_byte(driver):
    capture(driver, MODEL)
    (memory,) = (driver.folder / "cap").glob("memory-*.bin")
    data = memory.read_bytes()
    memory.write_bytes(data.replace(b"\x00\x00\x00\x40\x00\x00\x40\x40", b"\x00\x01\x00\x40\x00\x00\x40\x40"))
    assert memory.read_bytes() != data and "damaged" in replay(driver, status=2).stderr
    first, summary = parse(replay(driver, "--edited", "--json", status=1).stdout)
    assert (first["seq"], first["verdict"], summary["differs"], summary["follows"]) == (0, "differs", 1, 2)


def test_a_change_where_the_launch_had_made_none(driver):
    def scale_one_more(record):
        if record["type"] == "step" and record["operations"][0]["seq"] == 1:
            record["operations"][0]["hex"] = record["operations"][0]["hex"][:16] + "01000000"

    _, idle = of_type(capture(driver, "launch(scale, b, 0), launch(scale, a, 0)").records, "step")
    assert [check["size"] for check in idle["checks"]] == [16]
    edit(driver, scale_one_more)
    assert "launch 1, scale_and_count, gives another result" in replay(driver, status=1).stdout


def test_a_graph_that_sets_a_variable(driver):
    source = """
        factor = variable(b"factor")
        def nodes():
            call("cuMemsetD32Async", factor, 0x40000000, size(1), stream), launch(scale, a, 4, stream=stream)
        call("cuGraphLaunch", instantiate(capture(stream, nodes)), stream)
        """
    capture(driver, source)
    assert "1 launch and 1 copy or memset on" in replay(driver).stdout


def test_a_call_that_waits_for_another_threads_does_not_hang(mock):
    source = """
        inside, released = threading.Event(), threading.Event()
        def block_once():
            if not inside.is_set():
                inside.set(), released.wait()
        during_launch(block_once)
        thread = threading.Thread(target=launch, args=[scale, a, 1])
        thread.start(), inside.wait(), launch(scale, b, 1), released.set(), thread.join()
        """
    second, first = trace(mock, source, {"hash": True}).launches
    assert "another thread" in second["skipped"] and "not seen" in first["skipped"] and "writes" not in first


def test_a_kernel_that_varies(driver):
    capture(driver, "launch(scale, a, 4), launch(read_clock, b); call('cuMemcpyDtoD_v2', a, b, size(8))")
    lines = replay(driver, status=3).stdout.splitlines()
    assert lines[0].startswith("launch 1, read_clock, varies") and lines[1].endswith(
        "differ: 0, that vary: 1, that cannot be verified because of those: 1"
    )


@pytest.mark.parametrize(
    "overwrite",
    [
        "upload(floats(1), b), upload(floats(2) * 1023, at(b, 4))",
        # As work that was not selected does.
        "ctypes.memmove(b, bytes(byte ^ 1 for byte in ctypes.string_at(b, 4096)), 4096)",
    ],
)
def test_a_varying_result_that_was_overwritten_hides_no_later_mismatch(mock, overwrite):
    def scale_one_less(record):
        for operation in record.get("operations", []):
            if operation.get("seq") == 1:
                operation["hex"] = operation["hex"][:16] + "01000000"

    capture(mock, f"launch(read_clock, b); {overwrite}; launch(scale, b, 2)")
    edit(mock, scale_one_less)
    *mismatches, _ = parse(replay(mock, "--json", status=1).stdout)
    assert [(each["seq"], each["verdict"]) for each in mismatches] == [(0, "varies"), (1, "differs")]


def test_rows_on_both_sides_of_a_varying_result_do_not_differ(mock):
    capture(
        mock, "launch(read_clock, at(b, 512)); call('cuMemsetD2D8_v2', b, size(1024), 7, size(4), size(2))"
    )
    summary = parse(replay(mock, "--json", status=3).stdout)[-1]
    assert (summary["differs"], summary["varies"], summary["follows"]) == (0, 1, 1)


def test_a_changed_upload_over_a_varying_result_differs(mock):
    capture(mock, "launch(read_clock, b), upload(floats(5, 6), b)")
    (memory,) = (mock.folder / "cap").glob("memory-*.bin")
    memory.write_bytes(memory.read_bytes()[:-1] + b"\x41")
    summary = parse(replay(mock, "--edited", "--json", status=1).stdout)[-1]
    assert (summary["differs"], summary["varies"], summary["follows"]) == (1, 1, 0)


def test_a_later_modules_variable_is_checked_before_anything_runs(mock):
    def widen(record):
        if record["type"] == "region" and record.get("module") == 2:
            record["size"] = 8

    second = (
        'make("cuModuleGetFunction", make("cuModuleLoadData", image("captured.ptx")), b"scale_and_count")'
    )
    capture(mock, f"launch(scale, a, 4), launch({second}, a, 4)")
    edit(mock, widen)
    refused = replay(mock, "--repeat", "1", status=2)
    assert "has another size in its cubin" in refused.stderr and refused.stdout == ""


def test_a_piece_that_leads_to_another_pieces_bytes(mock):
    def misplace(record):
        for operation in record.get("operations", []):
            for piece in operation.get("pieces", []):
                piece["at"] = 0

    capture(mock, "launch(scale, a, 4), upload(floats(5), b)")
    edit(mock, misplace)
    assert "the data at byte 0 of" in replay(mock, status=2).stderr


def test_repeat_times_each_launch_from_the_same_state(driver):
    capture(driver, MODEL)
    *times, summary = parse(replay(driver, "--repeat", "5", "--json").stdout)
    assert [(each["seq"], each["count"]) for each in times] == [(seq, 5) for seq in range(4)] and summary[
        "matches"
    ]
    assert all(0 < each["min_ns"] <= each["median_ns"] <= each["max_ns"] for each in times)
    assert replay(driver, "--repeat", "1").stdout.splitlines()[3].split()[::4] == ["2", "add_rows"]


TEXTURE = """
resource, texture = struct.pack("i4xQ2iQ112x", 2, b.value, 0x20, 1, 4096), c_uint64()
call("cuTexObjectCreate", byref(texture), resource, bytes(104), None)
launch(takes_texture, texture)
"""


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (TEXTURE, "takes_texture takes a texture"),
        ("launch(load('ncclDevKernel_Fake'), a)", "ncclDevKernel_Fake is a collective"),
    ],
)
def test_what_cannot_be_replayed_is_named(driver, source, cause):
    assert cause in capture(driver, "launch(scale, a, 4)\n" + source).stderr
    refused = replay(driver, "--partial", status=2)
    assert cause in refused.stderr and refused.stdout == ""


def test_over_the_budget(mock):
    source = "for n in range(9): launch(scale, upload(bytes([n + 1]) * 1000, b), 4)"
    run = capture(
        mock,
        source + "\nupload(os.urandom(1 << 20)), upload(os.urandom(1 << 20)), launch(scale, a, 1)",
        {"max-capture": "500kB"},
    )
    assert len(run.launches) == 10 and "--max-capture" in run.messages[0]
    assert "cut short" in replay(mock, status=2).stderr and "9 launches" in replay(mock, "--partial").stdout


FORKS = """
launch(scale, a, 4)
os.wait() if os.fork() else launch(load("scale_and_count", image(CODE)), upload(floats(1)), 1)
"""


def test_several_processes(mock):
    run = capture(mock, FORKS)
    pids = [each["pid"] for each in of_type(run.records, "capture")]
    assert f"(pid {pids[1]})" in replay(mock, status=2).stderr and all(
        "1 launch " in replay(mock, "--process", pid).stdout for pid in pids
    )


def test_a_pid_that_two_processes_have_chooses_neither(mock):
    run = capture(mock, FORKS)
    edit(mock, setting("capture", "pid", 7))
    assert replay(mock, "--process", 7, status=2).stderr.count("(pid 7)") == 2
    for each in of_type(run.records, "capture"):
        assert "1 launch " in replay(mock, "--process", each["process"]).stdout


def setting(kind, key, value):
    return lambda record: record["type"] == kind and record.update({key: value})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: None, None),
        (setting("kernel", "architecture", "sm_80"), "made on sm_80, and this mock GPU is sm_90"),
        (setting("kernel", "cubin", "../outside"), "outside its folder"),
        (setting("kernel", "cubin", "code/link"), "outside its folder"),
        (setting("capture", "file", "/dev/zero"), "outside its folder"),
        (setting("kernel", "cubin", "code/none"), "code/none is missing"),
        (setting("step", "type", "other"), "lines are missing"),
        (setting("capture_end", "type", "other"), "lines are missing"),
        (
            setting("contents", "pieces", [{"address": "0x1000", "size": 9}]),
            "at 0x1000 that it does not hold",
        ),
        (setting("kernel", "id", 99), "no kernel record"),
        (setting("capture", "format", 3), "Upgrade kspy"),
        (setting("end", "type", "other"), "cut short"),
        (setting("region", "size", 1 << 50), 'no valid "size"'),
        (setting("region", "address", "12"), 'no valid "address"'),
        (setting("step", "operations", [{"kind": "launch"}]), 'no valid "seq"'),
        (
            setting("contents", "pieces", [{"address": "0x1", "size": 9, "at": 1 << 30, "hash": ""}]),
            "is cut short",
        ),
    ],
)
def test_a_damaged_capture_is_refused(mock, change, cause):
    capture(mock, MODEL)
    (mock.folder / "outside").write_text("")
    os.symlink("../../outside", mock.folder / "cap/code/link")
    edit(mock, change)
    run = replay(mock, status=2 if cause else 0)
    assert (cause in run.stderr and run.stdout == "") if cause else "match" in run.stdout


def test_options_and_overwriting(mock):
    assert "-o" in mock.kspy("run", "--capture", "cap", "-o", "x", "true", status=125).stderr
    assert "not a capture" in replay(mock, status=2).stderr
    capture(mock, MODEL)
    assert "-f" in capture(mock, MODEL, status=125).stderr
    capture(mock, MODEL, {"force": True})
    assert len(list((mock.folder / "cap").glob("memory-*"))) == 1
    for image in (mock.folder / "cap/code").glob("*.cubin"):
        image.write_bytes(image.read_bytes()[:-9])
    assert ".cubin does not have its hash" in replay(mock, status=2).stderr


def test_another_process_that_ran_untraced_is_not_checked(mock):
    shutil.copytree(TESTS / "data/capture1", mock.folder / "cap")
    spot = {
        "type": "blind_spot",
        "process": "other",
        "kind": "untraced_process",
        "message": "process 7 runs untraced",
    }
    with (mock.folder / "cap/log.jsonl").open("a") as log:
        log.write(json.dumps(spot) + "\n")
    assert (
        "not checked: the launches in a blind spot: process 7" in mock.kspy("replay", "cap", status=3).stdout
    )


def test_a_capture_of_format_1(mock):
    sample = TESTS / "data/capture1"
    assert "replayed 4 launches and 3 copies" in mock.kspy("replay", sample).stdout
    assert json.loads(mock.kspy("export", "--format", "plan", sample).stdout)["obstacles"] == []


def test_a_capture_of_format_2(mock):
    """It has six rows of a view, and the kernel adds 1 to the first element of each."""
    shutil.copytree(TESTS / "data/capture2", mock.folder / "cap")
    assert "results match" in replay(mock).stdout
    mock.kspy("extract", "cap", "--output", "bug")
    assert numpy.load(mock.folder / "bug/expected/arg0.npy").tolist() == [
        [3 * row + 1] * 2 for row in range(6)
    ]
    log = mock.folder / "cap/log.jsonl"
    whole = log.read_text()
    for field, value in [
        ("rows", 0),
        ("size", 0),
        ("rows", 5),
        ("rows", 1 << 40),
        ("pitch", 1),
        ("pitch", 1 << 50),
    ]:
        log.write_text(re.sub(f'"{field}":\\d+', f'"{field}":{value}', whole))
        assert ("pitch" if field == "pitch" else "rows") in replay(mock, status=2).stderr
