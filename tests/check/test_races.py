"""--check on the driver API: each planted bug beside its fixed twin."""

import json
import re
import textwrap

import pytest

from harness import errors_in, findings_in, marked_line, of_type, script, torch_on_mock


def trace(tracer, body, *arguments, options=None, image="streams.fatbin"):
    """The script is a file, so that findings have its lines."""
    path = tracer.folder / "job.py"
    path.write_text(
        script("from stream_work import *\n" + textwrap.dedent(body))[-1] + "call('cuCtxSynchronize')\n"
    )
    # The helpers count as a package's, so the caller is the script's own line.
    packages = tracer.folder / "site-packages"
    if not packages.exists():
        packages.symlink_to(tracer.env["PYTHONPATH"].split(":")[0])
    env = {
        "MOCK_PROGRAM_SYNCHRONIZES": "1",
        "MOCK_PROGRAM_COPIES": "1",
        "TEST_STREAMS_IMAGE": image,
        "PYTHONPATH": str(packages),
    }
    command = [*script("")[:2], path, *arguments]
    return tracer.trace(command, {"check": True, "force": True} | (options or {}), env)


def races_in(run, severity="error"):
    return [
        each for each in findings_in(run.records) if (each["kind"], each["severity"]) == ("race", severity)
    ]


def unchecked_in(run):
    return {
        each["reason"]: each["count"] for each in of_type(run.records, "coverage")[-1].get("unchecked", [])
    }


UNKNOWN_ORDER = "a flag, a semaphore, a host function or a graph's event may order two uses of its memory"
UNORDERED = """
    for _ in range(5):
        run("produce", first, data, COUNT)  # writes
        if "fixed" in sys.argv:
            wait_stream(second, first)
        run("consume", second, data, result, COUNT)  # reads
        run("consume", second, data, other, COUNT)
        call("cuCtxSynchronize")
"""


def test_a_race_in_a_loop_is_one_finding_with_both_lines(driver):
    run = trace(driver, UNORDERED)
    (race,) = errors_in(run.records)
    writes, reads = (marked_line(driver.folder / "job.py", name) for name in ("writes", "reads"))
    assert (race["kind"], race["seq"], race["caller"], race["count"]) == ("race", 1, reads, 5)
    assert race["call"].startswith("consume<<<8, 128>>>(buf1")
    assert [(each["role"], each["seq"], each["caller"]) for each in race["related"]] == [
        ("writes it", 0, writes)
    ]
    assert "reads buf1" in race["message"]
    producer, consumer = (run.launches[seq]["stream"] for seq in (0, 1))
    assert race["remedy"] == (
        f"Call cudaEventRecord(event, stream {producer}) after {writes}, "
        f"and cudaStreamWaitEvent(stream {consumer}, event) before {reads}"
    )
    assert "error: race: consume reads" in run.stderr
    assert "--check checked 15 of 15 launches" in run.stderr

    assert errors_in(trace(driver, UNORDERED, "fixed").records) == []
    assert "Checked: 15 of 15 launches, with --check" in driver.kspy("check", driver.log).stdout


def test_a_log_gives_the_finding_again(mock):
    run = trace(mock, UNORDERED)
    stored = mock.kspy("check", "--json", mock.log, status=1).stdout
    mock.log.write_text("".join(json.dumps(each) + "\n" for each in run.records if each["type"] != "finding"))
    again = mock.kspy("check", "--json", mock.log, status=1).stdout
    assert [json.loads(line) for line in again.splitlines()] == [
        json.loads(line) for line in stored.splitlines()
    ]


def test_a_log_without_its_waits_invents_no_race(mock):
    run = trace(mock, UNORDERED, "fixed")
    mock.log.write_text("".join(json.dumps(each) + "\n" for each in run.records if each["type"] != "sync"))
    assert "race" not in mock.kspy("check", "--json", mock.log, status=None).stdout


@pytest.mark.parametrize(
    "options",
    [{"last": 2}, {"kernel": "add_one"}, {"paused": True}, {"args": "none"}, {"locate": True}],
    ids=str,
)
def test_other_options_drop_no_finding(mock, options):
    run = trace(mock, UNORDERED, options=options)
    (race,) = errors_in(run.records)
    assert (race["seq"], race["count"], race["related"][0]["seq"]) == (1, 5, 0)
    assert race["call"].startswith("consume<<<8, 128>>>")
    assert race["frames"][0]["file"].endswith("job.py")
    assert bool(of_type(run.records, "work")) == ("args" in options or "locate" in options)
    assert mock.kspy("check", mock.log, status=1).stdout.count("error: race") == 1


# What comes between a write on one stream and a read on another, and whether that orders them.
BETWEEN = {
    "nothing": ("pass", False),
    "stream synchronize": ("call('cuStreamSynchronize', first)", True),
    "the other stream's": ("call('cuStreamSynchronize', second)", False),
    "context synchronize": ("call('cuCtxSynchronize')", True),
    "event synchronize": ("call('cuEventRecord', done, first); call('cuEventSynchronize', done)", True),
    "event query": ("call('cuEventRecord', done, first)\nwhile library.cuEventQuery(done): pass", True),
    "an event's time": (
        "timed = make('cuEventCreate', 0); call('cuEventRecord', timed, first)\n"
        "while library.cuEventElapsedTime(byref(ctypes.c_float()), timed, timed): pass",
        True,
    ),
    "an event from before": ("call('cuStreamWaitEvent', second, early, 0)", False),
    "an event that is recorded later": (
        "call('cuStreamWaitEvent', second, done, 0); call('cuEventRecord', done, first)",
        False,
    ),
    "an event that is recorded again": (
        "call('cuEventRecord', done, first); call('cuEventRecord', done, third)\n"
        "call('cuStreamWaitEvent', second, done, 0)",
        False,
    ),
    "the wrong way round": ("wait_stream(first, second)", False),
    "through a third stream": ("wait_stream(third, first); wait_stream(second, third)", True),
    "on another thread": (
        "thread = threading.Thread(target=lambda: (start(), call('cuStreamSynchronize', first)))\n"
        "thread.start(); thread.join()",
        True,
    ),
    "a launch on the legacy stream": ("run('produce', None, other, COUNT)", False),
    "a free": ("call('cuMemFree_v2', other)", True),
    "a copy to pageable memory": ("copy('DtoH', pageable(), other, on=first)", True),
    "a copy to pinned memory": ("copy('DtoH', host, other, on=first)", False),
    "a blocking copy": ("copy('DtoH', host, other)", False),
    "a host function": ("call('cuLaunchHostFunc', first, ctypes.CDLL(None).getpid, None)", True),
}


@pytest.mark.parametrize("case", BETWEEN)
def test_what_orders_two_streams(driver, case):
    between, is_ordered = BETWEEN[case]
    opening = (
        "third, done, early, host = stream(), event(), event(), pinned()\ncall('cuEventRecord', early, first)"
    )
    lines = [
        opening,
        "run('produce', first, data, COUNT)",
        between,
        "run('consume', second, data, result, COUNT)",
    ]
    body = "\n".join(lines) + "\n"
    assert [race["label"] for race in errors_in(trace(driver, body).records)] == (
        [] if is_ordered else ["consume"]
    )


@pytest.mark.parametrize(
    ("writer", "between", "reader", "is_ordered"),
    [
        ("None", "pass", "stream(blocking=True)", True),
        ("stream(blocking=True)", "pass", "None", True),
        ("None", "pass", "first", False),
        ("stream(blocking=True)", "pass", "stream(blocking=True)", False),
        ("stream(blocking=True)", "run('produce', None, other, COUNT)", "stream(blocking=True)", True),
        ("stream(blocking=True)", "copy('DtoH', pageable(), other)", "first", True),
        ("c_void_p(2)", "pass", "None", True),
        ("c_void_p(2)", "pass", "stream(blocking=True)", False),
    ],
)
def test_the_legacy_stream_orders_blocking_streams(driver, writer, between, reader, is_ordered):
    body = (
        f"run('produce', {writer}, data, COUNT)\n{between}\nrun('consume', {reader}, data, result, COUNT)\n"
    )
    assert len(errors_in(trace(driver, body).records)) == (0 if is_ordered else 1)


# Work for two streams, and what kspy says of it with PTX and without: an error, advice, or nothing.
PAIRS = {
    "write and read": ("run('produce', S, data, COUNT)", "run('consume', S, data, result, COUNT)", "EE"),
    "read and write": ("run('consume', S, data, result, COUNT)", "run('produce', S, data, COUNT)", "EE"),
    "no const": ("run('produce', S, data, COUNT)", "run('consume_plainly', S, data, result, COUNT)", "EE"),
    "two reads": (
        "run('consume_plainly', S, data, result, COUNT)",
        "run('consume_plainly', S, data, other, COUNT)",
        "--",
    ),
    "after a spin": ("run('produce_slowly', S, data, COUNT)", "run('consume', S, data, result, COUNT)", "EE"),
    "a loop": (
        "run('produce_in_strides', S, data, COUNT, grid=2)",
        "run('consume', S, data, result, COUNT)",
        "EE",
    ),
    "in a struct": ("run('produce_span', S, span(data))", "run('consume', S, data, result, COUNT)", "E-"),
    "by the data": ("run('copy_positive', S, other, data)", "run('consume', S, data, result, COUNT)", "EE"),
    "halves by offset": (
        "run('add_one', S, data, COUNT // 2, grid=4)",
        "run('add_one', S, data, 0, grid=4)",
        "--",
    ),
    "halves that meet": (
        "run('add_one', S, data, 1, grid=4)",
        "run('add_one', S, data, COUNT // 2, grid=4)",
        "EA",
    ),
    "one element, on a grid that is too large": (
        "run('produce', S, data, 301)",
        "run('produce', S, at(data, 4 * 300), 100)",
        "E-",
    ),
    "the elements of two owners": (
        "run('fill_own', S, data, other, 0, COUNT)",
        "run('fill_own', S, data, other, 1, COUNT)",
        "AA",
    ),
    "one kernel twice": ("run('produce', S, data, COUNT)", "run('produce', S, data, COUNT)", "EA"),
    "halves by pointer": (
        "run('produce', S, data, COUNT // 2, grid=4)",
        "run('produce', S, at(data, BYTES // 2), COUNT // 2, grid=4)",
        "--",
    ),
    "columns": (
        "run('fill_columns', S, data, 64, 0, grid=16, block=32)",
        "run('fill_columns', S, data, 64, 32, grid=16, block=32)",
        "-A",
    ),
    "columns by a mask": (
        "run('fill_masked', S, data, 0, 32, grid=16, block=64)",
        "run('fill_masked', S, data, 32, 64, grid=16, block=64)",
        "-A",
    ),
    "columns that two blocks read": (
        "run('read_left_twice', S, data, result, grid=8, block=32)",
        "run('fill_columns', S, data, 64, 32, grid=4, block=32)",
        "--",
    ),
    "behind a kernel's flag": (
        "run('produce', S, data, COUNT); run('tally', S, other)",
        "run('consume_on_flag', S, other, data, result)",
        "--",
    ),
    "behind a flag that is tested once": (
        "run('produce', S, data, COUNT); run('raise_flag', S, other)",
        "run('consume_if_flag', S, other, data, result)",
        "--",
    ),
    "behind a flag that an atomic reads once": (
        "run('produce', S, data, COUNT); run('raise_flag', S, other)",
        "run('consume_if_atomic', S, other, data, result)",
        "--",
    ),
    "behind the host's flag": (
        "run('produce', S, data, COUNT)",
        "run('consume_on_flag', S, host, data, result)",
        "E-",
    ),
    "behind a kernel that only waits for the host": (
        "run('produce', S, data, COUNT)",
        "run('await_flag', S, host); run('consume', S, data, result, COUNT)",
        "EE",
    ),
    "behind a loop that updates a word": (
        "run('produce', S, data, COUNT)",
        "run('update_by_swap', S, other); run('consume', S, data, result, COUNT)",
        "E-",
    ),
    "a range that ends where the other begins": (
        "run('produce', S, at(data, BYTES // 2), COUNT // 2, grid=4)",
        "run('add_up', S, data, at(data, BYTES // 2), result)",
        "--",
    ),
    "a copy of the other half": (
        "copy('HtoD', data, pinned(), BYTES // 2, on=S)",
        "run('add_one', S, data, COUNT // 2, grid=4)",
        "--",
    ),
    "a copy of all": (
        "run('add_one', S, data, COUNT // 2, grid=4)",
        "copy('DtoH', pinned(), data, on=S)",
        "EE",
    ),
    "scatters": ("run('scatter', S, data, other, grid=1)", "run('scatter', S, data, other, grid=1)", "AA"),
    "a scatter and a copy": (
        "run('scatter', S, data, other, grid=1)",
        "copy('DtoD', result, data, on=S)",
        "EE",
    ),
    "atomics": ("run('tally', S, data)", "run('tally', S, data)", "--"),
    "an atomic and a memset": (
        "call('cuMemsetD32Async', data, 0, c_size_t(1), S)",
        "run('tally', S, data)",
        "EE",
    ),
    "pinned memory": ("copy('DtoH', host, data, on=S)", "copy('HtoD', result, host, on=S)", "EE"),
    "from pageable memory": (
        "copy('HtoD', data, pageable())",
        "run('consume', S, data, result, COUNT)",
        "AA",
    ),
    "from pinned memory": ("copy('HtoD', data, host)", "run('consume', S, data, result, COUNT)", "--"),
}


@pytest.mark.parametrize("has_ptx", [True, False], ids=["ptx", "sass"])
@pytest.mark.parametrize("case", PAIRS)
def test_which_uses_race(mock, case, has_ptx):
    earlier, later, verdicts = PAIRS[case]
    body = f"host = pinned()\nS = first\n{earlier}\nS = second\n{later}\n"
    run = trace(mock, body, image="streams.fatbin" if has_ptx else "streams.cubin")
    found = "E" * len(races_in(run)) + "A" * len(races_in(run, "advice"))
    assert (found or "-") == verdicts[0 if has_ptx else 1], of_type(run.records, "work")


def test_it_says_what_it_could_not_tell(mock):
    body = """
        run('consume_plainly', first, data, result, COUNT)
        run('consume_plainly', second, data, other, COUNT)
    """
    assert unchecked_in(trace(mock, body)) == {}
    reason = "kspy cannot tell a read from a write of memory that two streams use"
    assert unchecked_in(trace(mock, body, image="streams.cubin")) == {reason: 1}
    assert f"1 because {reason} (launch 1, consume_plainly)" in mock.kspy("check", mock.log).stdout


def test_a_doubt_about_a_copy_is_counted_as_the_launchs(mock):
    body = """
        run("add_one", first, data, COUNT // 2, grid=4)
        for _ in range(3):
            copy("HtoD", data, pinned(), BYTES // 2, on=second)
    """
    assert "--check checked 0 of 1 launch." in trace(mock, body, image="streams.cubin").stderr


@pytest.mark.gpu
@pytest.mark.parametrize("is_managed", [False, True])
def test_a_blocking_memset_waits_only_on_managed_memory(tracer, is_managed):
    body = f"""
        block = make("cuMemAllocManaged", c_size_t(BYTES), 1) if {is_managed} else data
        call("cuMemsetD32_v2", block, 0, c_size_t(COUNT))
        run("consume", second, block, result, COUNT)
    """
    assert len(errors_in(trace(tracer, body).records)) == (not is_managed)


def test_work_behind_a_wait_for_a_value_is_not_judged(mock):
    run = trace(
        mock,
        """
        call("cuStreamWaitValue32_v2", second, other, 0, 0)
        run("consume", second, data, result, COUNT)
        run("produce", first, data, COUNT)
        call("cuStreamSynchronize", second)
        run("consume", second, data, result, COUNT)
        run("produce", first, result, COUNT)
        """,
    )
    assert [race["seq"] for race in errors_in(run.records)] == [3]
    assert unchecked_in(run) == {UNKNOWN_ORDER: 2}


PRODUCE, CONSUME = "run('produce', first, data, COUNT)", "run('consume', second, data, result, COUNT)"
RAISE = "run('raise_flag', first, other)"
BY_FLAG = {
    "a kernel that only waits": [PRODUCE, RAISE, "run('await_flag', second, other)", CONSUME],
    "that is launched first": ["run('await_flag', second, other)", CONSUME, PRODUCE, RAISE],
    "as libcu++ does": [PRODUCE, RAISE, "run('await_atomic', second, other)", CONSUME],
    "for a variable": [PRODUCE, "run('await_variable', second)", CONSUME],
    "in a graph": [
        PRODUCE,
        "graph = capture(second, lambda: run('await_flag', second, other))",
        "call('cuGraphLaunch', instantiate(graph), second)",
        CONSUME,
    ],
    "that the host has seen end": [
        PRODUCE,
        "third = stream(); run('await_flag', third, other); call('cuStreamSynchronize', third)",
        CONSUME,
    ],
    "a word for the host": [PRODUCE, "copy('DtoH', pinned(), other, 4, on=first)", CONSUME],
    "a flag for the host": [PRODUCE, "run('raise_flag', first, pinned())", CONSUME],
}


@pytest.mark.parametrize("image", ["streams.fatbin", "streams.cubin"])
@pytest.mark.parametrize("case", BY_FLAG)
def test_work_that_a_flag_may_order_is_unchecked(mock, case, image):
    run = trace(mock, "\n".join(BY_FLAG[case]) + "\n", image=image)
    assert findings_in(run.records) == []
    assert UNKNOWN_ORDER in unchecked_in(run)


def test_a_kernel_that_waits_leaves_other_work_checked(mock):
    body = f"""
        run("await_flag", second, other)
        {CONSUME}
        call("cuStreamSynchronize", second)
        {PRODUCE}
        {CONSUME}
    """
    run = trace(mock, body)
    assert ([race["seq"] for race in errors_in(run.records)], unchecked_in(run)) == ([3], {})


GRAPH = """
    def node(name, after, *values):
        params = NodeParams(kernels[name], (COUNT // BLOCK, 1, 1, BLOCK, 1, 1, 0), pointers(values))
        return add_node("cuGraphAddKernelNode_v2", graph, after, byref(params))

    graph, counter = make("cuGraphCreate", 0), allocate(4)
    child = capture(first, lambda: run("tally", first, counter))
"""


@pytest.mark.parametrize(
    ("after", "races"),
    [
        ("[]", 1),
        ("[writes]", 0),
        ("[apart]", 1),
        ("[add_node('cuGraphAddEmptyNode', graph, [apart, writes])]", 0),
        (
            "[add_node('cuGraphAddChildGraphNode', graph, [writes], child)]",
            0,
        ),
    ],
)
def test_the_branches_of_a_graph(driver, after, races):
    body = f"""
    writes, apart = node("produce", [], data, COUNT), node("produce", [], other, COUNT)
    node("consume", {after}, data, result, COUNT)
    executable = instantiate(graph)
    for on in (first, second, first):
        call("cuGraphLaunch", executable, on)
    """
    found = errors_in(trace(driver, GRAPH + body.rstrip(" ")).records)
    assert [race["count"] for race in found] == [3] * races
    assert all("in another branch of the graph" in race["message"] for race in found)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_replay_races_with_another_stream(driver, is_fixed):
    body = """
        graph = capture(first, lambda: run("consume", first, data, result, COUNT))  # captures
        executable = instantiate(graph)
        run("produce", first, data, COUNT)
        if sys.argv[1] == "True":
            wait_stream(second, first)
        call("cuGraphLaunch", executable, second)  # replays
    """
    found = errors_in(trace(driver, body, str(is_fixed)).records)
    captures, replays = (marked_line(driver.folder / "job.py", name) for name in ("captures", "replays"))
    assert [(race["caller"], race["related"][1]["caller"]) for race in found] == [(captures, replays)] * (
        not is_fixed
    )


@pytest.mark.parametrize(
    ("waits", "message"),
    [
        ((True, True), None),
        ((False, True), "after cuMemAllocAsync, which allocates"),
        ((True, False), "cuMemFreeAsync frees"),
    ],
)
def test_stream_ordered_allocation(mock, waits, message):
    body = f"""
        for _ in range(3):
            block = make("cuMemAllocAsync", c_size_t(BYTES), first)
            {"wait_stream(second, first)" if waits[0] else "pass"}
            run("produce", second, block, COUNT)
            {"wait_stream(first, second)" if waits[1] else "pass"}
            call("cuMemFreeAsync", block, first)
    """
    found = errors_in(trace(mock, body).records)
    assert [(message in race["message"], race["count"]) for race in found] == ([(True, 3)] if message else [])


@pytest.mark.parametrize("waits", [False, True])
def test_a_plain_free_of_a_pools_memory_waits_for_nothing(mock, waits):
    body = f"""
        call("cuMemFree_v2", make("cuMemAllocAsync", c_size_t(BYTES), first))
        block = make("cuMemAllocAsync", c_size_t(BYTES), first)
        run("produce", first, block, COUNT)
        {"call('cuStreamSynchronize', first)" if waits else "pass"}
        call("cuMemFree_v2", block)
    """
    found = [(each["label"], each["related"][0]["label"]) for each in errors_in(trace(mock, body).records)]
    assert found == ([] if waits else [("cuMemFree", "produce")])


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
def test_a_race_on_a_graphs_own_memory(tracer, waits):
    """The mock cannot capture two streams."""
    body = f"""
        def work():
            block = make("cuMemAllocAsync", c_size_t(BYTES), first)
            call("cuMemsetD32Async", block, 0, c_size_t(COUNT), first)
            wait_stream(second, first)
            run("produce", first, block, COUNT)
            {"wait_stream(second, first)" if waits else "pass"}
            run("consume", second, block, result, COUNT)
            wait_stream(first, second)
            call("cuMemFreeAsync", block, first)
        executable = instantiate(capture(first, work))
        for on in (first, second):
            call("cuGraphLaunch", executable, on)
    """
    run = trace(tracer, body)
    assert [(each["kind"], each["count"]) for each in errors_in(run.records)] == [("race", 2)] * (not waits)
    assert unchecked_in(run) == {}


@pytest.mark.parametrize("waits", [False, True])
def test_pytorch_may_free_a_pools_memory_early_if_the_next_owner_waits(pytorch, waits):
    source = f"""
        import mock_gpu
        first, second, done = make("cuStreamCreate", 1), make("cuStreamCreate", 1), make("cuEventCreate", 2)
        def wait(waiting, awaited):
            call("cuEventRecord", done, awaited), call("cuStreamWaitEvent", waiting, done, 0)
        on_gpu(torch.ones(1))
        mock_gpu.on_gpu = lambda tensor: tensor
        def zero(stream):
            block = make("cuMemAllocAsync", ctypes.c_size_t(64), first)
            x = torch.frombuffer((ctypes.c_float * 16).from_address(block.value), dtype=torch.float32)
            wait(second, first)
            with launching(stream=stream):
                x.zero_()
            call("cuMemFreeAsync", block, first)
            return block.value
        address = zero(second)
        {"wait(first, second)" if waits else "pass"}
        assert zero(first) == address
    """
    run = pytorch.trace(torch_on_mock(textwrap.dedent(source)), {"check": True}, {"MOCK_POOL_REUSES": "1"})
    found = errors_in(run.records)
    assert [("given out again" in each["message"], each["seq"]) for each in found] == [(True, 1)] * (
        not waits
    )


def test_a_launch_on_freed_memory(mock):
    body = """
        block = allocate(BYTES)  # allocates
        call("cuMemFree_v2", block)  # frees
        run("ignore_first", first, block, result)
        for _ in range(2):
            run("consume", first, block, result, COUNT)  # uses
        copy("DtoD", result, block, on=first)
    """
    (stale,) = errors_in(trace(mock, body).records)
    line = {name: marked_line(mock.folder / "job.py", name) for name in ("allocates", "frees", "uses")}
    assert (stale["kind"], stale["seq"], stale["caller"], stale["count"]) == (
        "stale_pointer",
        1,
        line["uses"],
        3,
    )
    assert [(each["role"], each.get("label"), each["caller"]) for each in stale["related"][:2]] == [
        ("allocated it", None, line["allocates"]),
        ("freed it", None, line["frees"]),
    ]
    assert (stale["related"][2]["role"], stale["related"][2]["label"]) == ("uses it too", "copy")


@pytest.mark.parametrize("count", [0, 1024])
def test_a_freed_pointer_in_a_struct_counts_if_it_is_followed(mock, count):
    run = trace(mock, f"call('cuMemFree_v2', data)\nrun('produce_span', first, span(data, {count}))\n")
    assert [each["message"] for each in errors_in(run.records)] == [
        "produce_span writes buf1, which has been freed"
    ] * (count > 0)
    assert unchecked_in(run) == {}


@pytest.mark.parametrize("image", ["streams.fatbin", "streams.cubin"])
def test_freed_memory_in_a_parameter_of_no_type(mock, image):
    run = trace(mock, 'call("cuMemFree_v2", data)\nrun("produce_in_c", first, data)\n', image=image)
    assert [(each["kind"], each["seq"]) for each in errors_in(run.records)] == [("stale_pointer", 0)]


# PyTorch's allocator, as far as kspy sees it.
TENSORS = """
    c10 = ctypes.CDLL(str(PROGRAMS / "libmock_c10.so"), ctypes.RTLD_GLOBAL)
    def tensor(address):
        c10.report_tensor(address, ctypes.c_long(BYTES), 1)
        return address
    def free(address):
        c10.report_tensor(address, ctypes.c_long(-BYTES), 1)
"""


@pytest.mark.parametrize("image", ["streams.fatbin", "streams.cubin"])
def test_the_end_of_a_range_may_point_to_a_freed_neighbour(mock, image):
    body = """
    pool = allocate(2 * BYTES)
    left, right = tensor(pool), tensor(at(pool, BYTES))
    free(right)
    run("add_up", first, left, right, result)
    run("add", first, left, right, result, COUNT)
    """
    run = trace(mock, TENSORS + body.rstrip(" "), image=image)
    assert [(each["kind"], each["label"]) for each in errors_in(run.records)] == [("stale_pointer", "add")]


@pytest.mark.parametrize(
    "launch",
    [
        "'fill_backwards', second, right",
        "'fill_from_last', second, right, COUNT",
        "'add_one', second, right, -COUNT",
    ],
)
@pytest.mark.parametrize(
    ("right", "kind"), [("copy('HtoD', right, pinned(), on=first)", "race"), ("free(right)", "stale_pointer")]
)
@pytest.mark.parametrize("has_neighbour", [False, True])
def test_sass_may_go_backwards_from_a_lone_end(mock, launch, right, kind, has_neighbour):
    body = f"""
    pool = allocate(3 * BYTES)
    left, right = tensor(at(pool, BYTES * {has_neighbour})), tensor(at(pool, 2 * BYTES))
    {right}
    run({launch})
    """
    (found,) = findings_in(trace(mock, TENSORS + body.rstrip(" "), image="streams.cubin").records)
    assert (found["kind"], found["severity"]) == (kind, "advice" if has_neighbour else "error")
    assert ("may go backwards" in str(found.get("details"))) == has_neighbour


@pytest.mark.parametrize(
    ("launch", "is_used"),
    [
        ("'ignore_first', first, data, result", False),
        ("'add_bias', first, result, data, bytes(1)", False),
        ("'add_bias', first, result, data, bytes([1])", True),
        ("'blend', first, result, data, struct.pack('f', 0)", False),
        ("'blend', first, result, data, struct.pack('f', 2)", True),
        ("'shift', first, data, result, 0", True),
    ],
)
def test_a_freed_pointer_that_sass_may_not_use_is_no_error(mock, launch, is_used):
    run = trace(mock, f"call('cuMemFree_v2', data)\nrun({launch})\n", image="streams.cubin")
    assert [each["kind"] for each in errors_in(run.records)] == ["stale_pointer"] * is_used


@pytest.mark.parametrize("kernel", ["consume_past_cache", "subtract_neighbour"])
def test_sass_that_tests_no_flag_and_goes_forwards_has_its_race(mock, kernel):
    body = f"""
    pool = allocate(2 * BYTES)
    left, right = tensor(at(pool, 0)), tensor(at(pool, BYTES))
    copy('HtoD', right, pinned(), on=first)
    run('{kernel}', second, right, result)
    """
    run = trace(mock, TENSORS + body.rstrip(" "), image="streams.cubin")
    assert [each["kind"] for each in errors_in(run.records)] == ["race"]


def test_a_copy_is_not_taken_for_a_kernel(mock):
    trace(mock, f"copy('HtoD', data, pinned(), on=first)\n{CONSUME}\n")
    text = mock.kspy("check", mock.log, status=1).stdout
    assert "after a copy, which writes it" in text
    assert re.search(r"writes it: a copy, on stream \d+\n +cuMemcpyHtoDAsync\n", text), text


@pytest.mark.parametrize("image", ["streams.fatbin", "streams.cubin"])
def test_a_pointer_just_outside_its_array_may_lie_where_a_larger_one_was(mock, image):
    body = """
    pool = allocate(4 * BYTES)
    c10.report_tensor(pool, ctypes.c_long(4 * BYTES), 1)
    c10.report_tensor(pool, ctypes.c_long(-4 * BYTES), 1)
    array = tensor(at(pool, BYTES))
    run("add_one", first, at(array, BYTES), -COUNT)
    run("add_one", first, at(array, -4), 1)
    run("add_one", first, at(array, 2 * BYTES), 0)
    """
    run = trace(mock, TENSORS + body.rstrip(" "), image=image)
    assert [(each["kind"], each["seq"], each.get("count")) for each in errors_in(run.records)] == [
        ("stale_pointer", 2, None)
    ]


def test_another_processs_memory_where_a_freed_buffer_was(mock):
    body = """
        call("cuMemFree_v2", data)
        class Handle(ctypes.Structure):
            _fields_ = (("words", c_uint64 * 8),)
        run("consume", first, make("cuIpcOpenMemHandle_v2", Handle((data.value,)), 1), result, COUNT)
    """
    assert errors_in(trace(mock, body).records) == []


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_graph_whose_tensor_has_been_freed(mock, is_reused):
    body = f"""
    c10.report_tensor(data, ctypes.c_long(BYTES), 1)  # allocates
    executable = instantiate(capture(first, lambda: run("consume", first, data, result, COUNT)))  # captures
    call("cuGraphLaunch", executable, first)
    c10.report_tensor(data, ctypes.c_long(-BYTES), 1)  # frees
    {"c10.report_tensor(data, ctypes.c_long(BYTES), 1)" if is_reused else "pass"}  # reuses
    call("cuGraphLaunch", executable, first)  # replays
    """
    (stale,) = errors_in(trace(mock, TENSORS + body.rstrip(" ")).records)
    names = ["allocates", "frees", *["reuses"] * is_reused, "replays"]
    assert (stale["kind"], stale["seq"]) == ("stale_pointer", 1)
    assert stale["caller"] == marked_line(mock.folder / "job.py", "captures")
    assert [each["caller"] for each in stale["related"]] == [
        marked_line(mock.folder / "job.py", name) for name in names
    ]
    assert ("given to another owner" in stale["message"]) == is_reused


@pytest.mark.parametrize("records_stream", [False, True])
def test_a_block_that_is_given_out_too_early(mock, records_stream):
    body = f"""
    run("produce", first, tensor(data), COUNT)
    wait_stream(second, first)
    run("consume_plainly", second, data, result, COUNT)
    free(data)
    if {records_stream}:
        done = event()
        call("cuEventRecord", done, second)
        call("cuEventQuery", done)
    run("consume_plainly", first, other, tensor(data), COUNT)
    """
    found = errors_in(trace(mock, TENSORS + body.rstrip(" "), image="streams.cubin").records)
    assert [(race["seq"], race["related"][0]["seq"]) for race in found] == [(2, 1)] * (not records_stream)
    assert all("given out again" in race["message"] and "record_stream" in race["remedy"] for race in found)


@pytest.mark.parametrize(
    ("earlier", "later", "verdict"),
    [
        ("torch.mul(y, 2, out=x)", "x.sum()", "error"),
        ("x.sum()", "x.zero_()", "error"),
        ("x.sum()", "x * 2", None),
        ("x[:4].zero_()", "x[4:].zero_()", None),
        ("x[:, :4].zero_()", "x[:, 4:].zero_()", None),
        ("x[::2].zero_()", "x[1::2].sum()", None),
        ("x[:, :5].zero_()", "x[3:].sum()", "error"),
        ("x.index_fill_(0, low, 1)", "x.index_fill_(0, high, 1)", "advice"),
        ("x.index_fill_(0, low, 1)", "x.sum()", "error"),
        ("x[4:, :4].zero_()", "x.triu()", None),
        ("x.zero_()", "x.triu()", "error"),
    ],
)
def test_pytorchs_operators_say_what_they_touch(pytorch, earlier, later, verdict):
    source = f"""
        first, second = make("cuStreamCreate", 1), make("cuStreamCreate", 1)
        x, y, low, high = torch.ones(8, 8), torch.ones(8, 8), torch.tensor([0]), torch.tensor([7])
        with launching(stream=first):
            kept = {earlier}
        with launching(stream=second):
            also_kept = {later}
    """
    run = pytorch.trace(torch_on_mock(textwrap.dedent(source)), {"check": True})
    found = findings_in(run.records)
    assert [(each["kind"], each["severity"]) for each in found] == ([("race", verdict)] if verdict else [])
    assert all("float32[" in each["message"] and "wait_stream" in each["remedy"] for each in found)


@pytest.mark.parametrize(
    ("direction", "then", "said"),
    [
        ("DtoH", "host.sum(), host.max()", "aten::sum reads"),
        ("DtoH", "host[3].item()", "aten::item reads"),
        ("DtoH", "torch.cat([host, host])", "aten::cat reads"),
        ("DtoH", "call('cuStreamSynchronize', side), host.sum()", None),
        ("DtoH", "host[8:].sum(), host.view(4, 4).t(), host.numpy(), torch.empty_like(host)", None),
        ("HtoD", "host.copy_(torch.ones(16))", "aten::copy_ writes"),
        ("HtoD", "torch.add(torch.ones(16), 1, out=host)", "aten::add writes"),
        ("HtoD", "host.sum(), host.clone(), host[8:].zero_()", None),
    ],
)
def test_the_host_uses_a_pinned_tensor_during_its_copy(pytorch, direction, then, said):
    source = f"""
        from cuda_driver import allocate
        side, device = make("cuStreamCreate", 1), allocate(64)
        pinned = make("cuMemAllocHost_v2", ctypes.c_size_t(64))
        host = torch.frombuffer((ctypes.c_float * 16).from_address(pinned.value), dtype=torch.float32)
        on_gpu(torch.ones(1))
        sides = (pinned, device) if "{direction}" == "DtoH" else (device, pinned)
        call("cuMemcpy{direction}Async_v2", *sides, ctypes.c_size_t(32), side)
        {then}
    """
    run = pytorch.trace(
        torch_on_mock(textwrap.dedent(source)),
        {"check": True},
        {"MOCK_PROGRAM_COPIES": "1", "MOCK_PROGRAM_SYNCHRONIZES": "1"},
    )
    found = findings_in(run.records)
    assert [(each["severity"], each["message"].partition(" buf")[0]) for each in found] == (
        [("error", said)] if said else []
    )
    assert all("on the host, and nothing orders that after a copy" in each["message"] for each in found)


def test_a_host_operator_has_no_tensors_from_the_rings_last_lap(pytorch):
    source = """
        from cuda_driver import allocate
        def pin():
            pointer = make("cuMemAllocHost_v2", ctypes.c_size_t(64))
            memory = (ctypes.c_float * 16).from_address(pointer.value)
            return pointer, torch.frombuffer(memory, dtype=torch.float32)
        (pointer, busy), (_, free) = pin(), pin()
        on_gpu(torch.ones(1))
        for index in range(1500):
            torch.cat([busy] * (100 + index % 97))
        call("cuMemcpyDtoHAsync_v2", pointer, allocate(64), ctypes.c_size_t(64), make("cuStreamCreate", 1))
        for view in [free[0], free, free.view(4, 4), free.view(2, 2, 4), free.view(2, 2, 2, 2)] * 400:
            view.zero_()
    """
    command = torch_on_mock(textwrap.dedent(source))
    run = pytorch.trace(command, {"check": True, "last": 10}, {"MOCK_PROGRAM_COPIES": "1"})
    assert findings_in(run.records) == []


def test_the_default_stream_is_named(pytorch):
    source = """
        x = torch.ones(8)
        with launching(stream=make("cuStreamCreate", 1)):
            x.zero_()
        with launching():
            x.sum()
    """
    (race,) = findings_in(pytorch.trace(torch_on_mock(source), {"check": True}).records)
    assert "on the default stream, and nothing" in race["message"]
    assert race["remedy"].endswith("torch.cuda.default_stream().wait_stream(other)")


def test_pytorch_fills_its_seed_before_a_capture_and_before_a_replay(pytorch):
    source = """
        seed, side = on_gpu(torch.ones(1)), make("cuStreamCreate", 1)
        with launching(stream=side):
            seed.fill_(0)
        executable = instantiate(capture(side, lambda: launch_on(seed, stream=side)))
        with launching():
            seed.fill_(0)
        call("cuGraphLaunch", executable, None)
    """
    assert findings_in(pytorch.trace(torch_on_mock(source), {"check": True}).records) == []


def test_a_library_that_begins_with_a_memset_on_a_stream_of_its_own(pytorch):
    source = """
        import functools, mock_gpu
        first, second = make("cuStreamCreate", 1), make("cuStreamCreate", 1)
        x = on_gpu(torch.ones(8))
        start = ctypes.c_void_p(x.data_ptr())
        params = pointers([start] * POINTERS)
        calls = [
            functools.partial(library.cuMemsetD32Async, start, 0, ctypes.c_size_t(4), first),
            functools.partial(library.cuLaunchKernel, operate, 1, 1, 1, 1, 1, 1, 0, second, params, None),
        ]
        mock_gpu.launch_on = lambda *_: [each() for each in calls]
        with launching():
            x.zero_()
    """
    run = pytorch.trace(torch_on_mock(source), {"check": True})
    assert [each["label"] for each in of_type(run.records, "work")] == ["memset", "operate"]
    assert findings_in(run.records) == []


TRITON = """
import torch, triton, triton.language as tl
import mock_triton
from cuda_driver import make

@triton.jit
def double_rows(x, first_row, COLUMNS: tl.constexpr):
    at = x + (first_row + tl.program_id(0)) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(at, 2 * tl.load(at))

x = mock_triton.tensor(16, 512)
for first_row in (0, 8, 15):
    mock_triton.driver.stream = make("cuStreamCreate", 1).value
    double_rows[(8 if first_row < 15 else 1,)](x, first_row, 512)
"""


def test_tritons_code_says_which_rows(pytorch):
    (pytorch.folder / "rows.py").write_text(TRITON)
    run = pytorch.trace(
        [*torch_on_mock("")[:3], "rows.py"], {"check": True}, {"TRITON_CACHE_DIR": str(pytorch.folder)}
    )
    (race,) = findings_in(run.records)
    assert (race["severity"], race["seq"], race["related"][0]["seq"]) == ("error", 2, 1)
    assert "x float32[16, 512]" in race["message"]
