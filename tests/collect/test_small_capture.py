"""--capture with a selection: what it holds, and what it costs the other launches."""

import json
import textwrap

import numpy
import pytest
from edited_kernels import SCALED, compiled
from edited_kernels import source as scaled_source

from capturing import capture, program, replay
from harness import errors_in, of_type, torch_on_mock

MB = 1_000_000
OTHER = "other = upload(os.urandom(8 << 20))\n"
SCALE = {"kernel": "scale_and_count"}


def size_of(tracer):
    """Without the code."""
    return sum(path.stat().st_size for path in (tracer.folder / "cap").iterdir() if path.is_file())


def memory_of(tracer):
    (memory,) = (tracer.folder / "cap").glob("memory-*.bin")
    return memory.read_bytes()


def seqs_of_steps(run):
    return [[each.get("seq") for each in step["operations"]] for step in of_type(run.records, "step")]


@pytest.mark.parametrize("options", [SCALE, {"seq": "1:2"}, {"skip": 1, "count": 1}])
def test_it_holds_what_the_launch_reaches(driver, options):
    source = """
        for _ in range(3000):
            upload(floats(1), b)
        data = upload(floats(*range(10_000)))
        launch(read_clock, other), launch(scale, data, 10_000)
        """
    run = capture(driver, OTHER + textwrap.dedent(source), options)
    assert seqs_of_steps(run) == [[1]] and run.messages == [] and "caller" in run.launches[0]
    assert size_of(driver) < 2 * 40_000 + 50_000
    assert json.loads(replay(driver, "--json").stdout)["checked"] == 1


def test_hash_makes_it_hold_all_memory(mock):
    capture(mock, OTHER + "launch(scale, a, 4)", SCALE | {"hash": True})
    assert size_of(mock) > 8 * MB and "match" in replay(mock).stdout


def test_zeros_take_no_room(driver):
    capture(driver, "launch(scale, upload(bytes(30 << 20)), 1 << 16)", SCALE)
    assert len(memory_of(driver)) < 100 and "match" in replay(driver, status=None).stdout


def test_stored_pointers_are_followed(driver):
    source = """
        far = upload(floats(11))
        inner = upload(bytes(a) + bytes(far) + bytes(upload(floats(13))))
        launch(add_rows, bytes(inner) + struct.pack("i4x", 3))
        outer = upload(bytes(upload(floats(17))) + bytes(inner))
        launch(add_rows, bytes(outer) + struct.pack("i4x", 1))
        """
    run = capture(driver, OTHER + textwrap.dedent(source), {"kernel": "add_rows"})
    assert [len(step["buffers"]) for step in of_type(run.records, "step")] == [4, 6]
    assert size_of(driver) < MB and json.loads(replay(driver, "--json").stdout)["checked"] == 2


def test_a_stored_pointer_to_what_cannot_be_held_is_named(mock):
    source = """
        mmap = ctypes.CDLL(None).mmap
        mmap.restype = c_void_p
        page = mmap(c_void_p(0x5000_1234_0000), size(4096), 3, 0x22, -1, size(0))
        reader = load("_Z11read_storedPiPKS_", image("foreign_addresses.fatbin"))
        launch(reader, a, upload(struct.pack("Q", page)))
        """
    capture(mock, source, {"count": 1})
    assert "read_stored, uses an address that the capture does not hold, probably 0x500012340000" in (
        replay(mock, status=2).stderr
    )


def test_a_launch_that_faults_has_its_inputs(driver):
    source = """
        reader = load("_Z11read_storedPiPKS_", image("foreign_addresses.fatbin"))
        launch(scale, b, 1), launch(reader, a, upload(struct.pack("Q", 0x7000_0000_1000)))
        """
    (step,) = of_type(capture(driver, source, {"kernel": "read_stored"}).records, "step")
    assert (step["fault"], step["results"]) == ("CUDA_ERROR_ILLEGAL_ADDRESS", [])
    assert (0x7000_0000_1000).to_bytes(8, "little") in memory_of(driver)


def test_a_refused_launch_spoils_nothing(mock):
    source = "launch(scale, a, 4), launch(None, a, 4), launch(scale, a, 4, grid=0), launch(scale, a, 4)"
    assert seqs_of_steps(capture(mock, source, {"count": 9})) == [[0], [3]]
    assert "replayed 2 launches" in replay(mock).stdout


# A launch that asks the collector cannot return while that is stopped.
UNASKED = """
import json
def unasked(work):
    waits = c_int.in_dll(library, "mock_stream_queries").value
    while not (lines := Path("cap/log.jsonl").read_text().splitlines()):
        time.sleep(0.01)
    collector = json.loads(lines[0])["collector_pid"]
    os.kill(collector, signal.SIGSTOP), work(), os.kill(collector, signal.SIGCONT)
    assert c_int.in_dll(library, "mock_stream_queries").value == waits
"""


@pytest.mark.parametrize(
    ("options", "selected"),
    [(SCALE, [0, 1003]), ({"count": 1}, [0]), ({"seq": "50000:"}, []), ({"range": "absent"}, [])],
)
def test_other_launches_and_copies_wait_for_nothing(mock, options, selected):
    source = """
        graph = instantiate(capture(stream, lambda: launch(read_clock, b, stream=stream)))
        def others(count):
            for _ in range(count):
                launch(read_clock, b), upload(floats(1), b)
                "range" in sys.argv or call("cuGraphLaunch", graph, stream)
        launch(scale, a, 4), others(1)
        unasked(lambda: others(500))
        launch(scale, a, 4)
        """
    mock.env["KSPY_PATIENCE"] = "3"
    run = capture(mock, f"sys.argv += {list(options)}" + UNASKED + textwrap.dedent(source), options)
    assert run.end["complete"] and seqs_of_steps(run) == [[seq] for seq in selected]


@pytest.mark.parametrize("options", [{"seq": "700:702"}, {"skip": 333, "every": 167}])
def test_no_selected_launch_slips_past(mock, options):
    source = """
        graph = instantiate(capture(stream, lambda: [launch(scale, b, 1, stream=stream) for _ in range(7)]))
        for _ in range(100):
            launch(scale, a, 1), call("cuGraphLaunch", graph, stream)
        """
    run = capture(mock, source, options)
    assert seqs_of_steps(run) == [[launch["seq"]] for launch in run.launches] != []


GRAPH = """
big, middle = upload(floats(*range(1 << 20))), allocate(16)
table = upload(bytes(a) + bytes(middle))
def nodes():
    launch(scale, big, 16, stream=stream)
    call("cuMemsetD32Async", middle, 0x40000000, size(4), stream)
    launch(scale, middle, 4, stream=stream)
    launch(add_rows, bytes(table) + struct.pack("i4x", 2), stream=stream)
    call("cuMemsetD32Async", middle, 0, size(4), stream)
    launch(scale, a, 4, stream=stream)
graph = capture(stream, nodes)
"""
REPLAYS = """
executable = instantiate(graph)
call("cuGraphLaunch", executable, stream), call("cuGraphLaunch", executable, stream)
show(a), show(middle), show(big)
"""


@pytest.mark.parametrize(
    ("options", "steps"),
    [({"kernel": "add_rows"}, [[2], [6]]), ({"seq": "1:4"}, [[1], [2], [3]]), ({"seq": "7:"}, [[7]])],
)
def test_one_kernel_of_a_graph(driver, options, steps):
    run = capture(driver, GRAPH + REPLAYS, options)
    assert run.stdout == driver.untraced(program(GRAPH + REPLAYS)).stdout and run.messages == []
    assert seqs_of_steps(run) == steps and size_of(driver) < MB
    assert all(launch["writes"] for launch in run.launches)
    assert json.loads(replay(driver, "--json").stdout)["checked"] == len(steps)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ("library.mock_add_last_node(graph, 7)", {}, "it has an event"),
        ("", {"locate": True}, "the other options need the graph's own replay"),
    ],
)
def test_a_graph_that_cannot_be_split_is_captured_whole(mock, change, options, cause):
    source = GRAPH + change + REPLAYS
    run = capture(mock, source, {"kernel": "add_rows", "count": 1} | options)
    assert run.stdout == mock.untraced(program(source)).stdout
    assert f"the capture has all of graph 1, because {cause}" in run.stderr
    assert seqs_of_steps(run) == [[0, None, 1, 2, None, 3]] and "4 launches" in replay(mock).stdout


# The kernel tagged 2 spins until one on another branch has run.
BRANCHES = """
from steps import control, order, step_node, stream
graph = make("cuGraphCreate", 0)
def scale_node(*after):
    return add_node("cuGraphAddKernelNode_v2", graph, after, node_params(scale, a, 4))
fork = add_node("cuGraphAddEmptyNode", graph, [scale_node()])
spinning, beside = step_node(graph, 2, fork), scale_node(fork)
scale_node(spinning, add_node("cuGraphAddKernelNode_v2", graph, [beside], node_params(read_clock, control)))
order.value = -2
call("cuGraphLaunch", instantiate(graph), stream)
while library.cuStreamQuery(stream) == 600:
    pass
show(a)
"""


@pytest.mark.parametrize("seq", [0, 4])
def test_branches_beside_no_selected_kernel_still_run_together(driver, seq):
    run = capture(driver, BRANCHES, {"seq": f"{seq}:{seq + 1}"})
    assert run.stdout == driver.untraced(program(BRANCHES)).stdout and run.messages == []
    assert seqs_of_steps(run) == [[seq]] and "match" in replay(driver).stdout


def test_a_graph_is_not_cut_between_branches_that_may_wait_for_each_other(driver):
    run = capture(driver, BRANCHES, {"seq": "2:3"})
    assert run.stdout == driver.untraced(program(BRANCHES)).stdout
    assert "scale_and_count is on a parallel branch, and step might wait for another branch" in run.stderr
    assert "has not ended in 1 s. If it is only slow" in replay(driver, "--timeout", "1", status=2).stderr


def test_a_graph_is_cut_between_branches_of_kernels_that_never_wait(mock):
    source = """
        code = b".version 8.0 .target sm_75 .address_size 64 .entry triton_poi_0(.param .u64 a) { ret; }"
        graph, params = make("cuGraphCreate", 0), node_params(load("triton_poi_0", code), a)
        for _ in range(3):
            add_node("cuGraphAddKernelNode_v2", graph, [], params)
        call("cuGraphLaunch", instantiate(graph), stream)
        """
    run = capture(mock, source, {"seq": "1:2"})
    assert seqs_of_steps(run) == [[1]]


def test_a_graph_with_a_node_of_another_context_is_not_cut(driver):
    source = """
        home, graph = make("cuCtxGetCurrent"), make("cuGraphCreate", 0)
        first = add_node("cuGraphAddKernelNode_v2", graph, [], node_params(scale, a, 4))
        other = c_void_p(8)
        IS_MOCK or call("cuCtxCreate_v2", byref(other), 0, 0)
        clock = make("cuModuleGetFunction", make("cuModuleLoadData", image(CODE)), b"read_clock")
        params = NodeParams(clock, (1, 1, 1, 1, 1, 1, 0), pointers([allocate(8)]), None, None, other)
        add_node("cuGraphAddKernelNode_v2", graph, [first], byref(params))
        call("cuCtxSetCurrent", home), call("cuGraphLaunch", instantiate(graph), stream), show(a)
        """
    run = capture(driver, source, SCALE)
    assert run.stdout == driver.untraced(program(source)).stdout and "spans contexts" in run.stderr


def test_a_selected_kernel_that_another_stream_waits_for(driver):
    source = """
        from steps import control, order, other, steps
        launch(read_clock, b), steps(1, on=other)
        IS_MOCK or call("cuCtxSynchronize")
        order.value = -2
        steps(2, on=other), launch(scale, a, 4, stream=stream)
        order.value = 0
        show(a)
        """
    run = capture(driver, "launch(scale, b, 1)" + textwrap.dedent(source), {"seq": "4:"})
    assert seqs_of_steps(run) == [[4]] and run.messages == []


def test_the_parts_cannot_break_a_graph_capture_in_another_thread(mock):
    source = GRAPH + REPLAYS + 'print(c_int.in_dll(library, "mock_unrelaxed_destroys").value)'
    run = capture(mock, source, {"kernel": "add_rows"})
    assert seqs_of_steps(run) == [[2], [6]] and run.stdout.endswith("\n0\n")


def test_a_graph_runs_to_its_end_when_the_capture_is_cut_within_it(mock):
    run = capture(mock, GRAPH + REPLAYS, {"seq": "0:3", "max-capture": "1MB"})
    assert run.stdout == mock.untraced(program(GRAPH + REPLAYS)).stdout and "--max-capture" in run.stderr


VIEWS = """
os.environ["MOCK_MAY_WAIT"] = "1"
scale = load("scale_and_count", image("captured.fatbin"))
ours = torch.library.Library("ours", "DEF")
ours.define("scale_(Tensor(a!) x, int count) -> ()")
def scale_(x, count):
    assert launch(scale, c_void_p(x.data_ptr()), count) == 0
ours.impl("scale_", scale_, "CompositeExplicitAutograd")
torch.manual_seed(0)
"""


def capture_views(tracer, source, options=SCALE):
    tracer.log = tracer.folder / "cap/log.jsonl"
    command = torch_on_mock(VIEWS + textwrap.dedent(source))
    return tracer.trace(command, {"output": None, "capture": "cap", "force": True} | options)


def test_a_view_of_a_large_storage(pytorch):
    run = capture_views(
        pytorch,
        """
        large = on_gpu(torch.rand(1000, 10_000))
        torch.ops.ours.scale_(large[500:510], 100_000)
        torch.ops.ours.scale_(large[:, 2000:2100], 100)
        """,
    )
    assert [launch["args"][0]["tensor"]["shape"] for launch in run.launches] == [[10, 10_000], [1000, 100]]
    assert size_of(pytorch) < 2 * 0.8 * MB and "match" in replay(pytorch).stdout


def test_the_rows_of_a_narrow_view_are_not_listed(pytorch):
    source = """
        rows = load("rows", b".version 8.0 .target sm_75 .address_size 64 .entry rows(.param .u64 a) {ret;}")
        ours.define("rows_(Tensor(a!) x) -> ()")
        def rows_(x):
            during_launch(lambda: x.numpy().__imul__(2)), launch(rows, c_void_p(x.data_ptr()))
        ours.impl("rows_", rows_, "CompositeExplicitAutograd")
        torch.ops.ours.rows_(on_gpu(torch.rand(20_000, 100) + 1)[:, 8:16])
        """
    capture_views(pytorch, source, {"count": 1})
    assert size_of(pytorch) < 2 * 20_000 * 32 + 100_000
    pytorch.kspy("extract", "cap", "--output", "bug")
    before, after = (numpy.load(pytorch.folder / f"bug/{each}/arg0.npy") for each in ("inputs", "expected"))
    assert before.shape == (20_000, 8) and before.min() >= 1 and (after == 2 * before).all()

    (memory,) = (pytorch.folder / "cap").glob("memory-*.bin")
    memory.write_bytes(b"x" + memory.read_bytes()[1:])
    assert "does not have its hash" in replay(pytorch, status=2).stderr


def test_a_tensor_behind_a_table_has_its_type(pytorch):
    source = """
        add_rows = load("add_rows", image("captured.fatbin"))
        launch_on()
        x = replayable(torch.rand(4))
        with launching():
            x.neg_()
        table = replayable(torch.tensor([x.data_ptr()] * 2))
        launch(add_rows, struct.pack("Qi4x", table.data_ptr(), 2))
        """
    capture_views(pytorch, source, {"kernel": "add_rows"})
    pytorch.kspy("extract", "cap", "--output", "bug")
    assert numpy.load(pytorch.folder / "bug/expected/indirect1.npy").dtype == "float32"


@pytest.mark.parametrize(("elements", "status"), [(50_000, 0), (2_000_000, 0), (10_000_000, 2)])
def test_a_kernel_that_writes_beyond_its_view(pytorch, elements, status):
    capture_views(pytorch, f"torch.ops.ours.scale_(replayable(torch.rand({elements}))[:10], 50_000)")
    run = replay(pytorch, status=status)
    assert (
        "match" in run.stdout
        if status == 0
        else "outside the tensors of scale_and_count (--hash" in run.stderr
    )


def test_a_kernel_that_reads_beyond_its_view(pytorch):
    source = """
        add_rows = load("add_rows", image("captured.fatbin"))
        ours.define("add_rows(Tensor table, Tensor(a!) x) -> ()")
        def add(table, x):
            launch(add_rows, struct.pack("Qi4x", table.data_ptr(), 3))
        ours.impl("add_rows", add, "CompositeExplicitAutograd")
        x, table = replayable(torch.rand(4)), replayable(torch.zeros(ELEMENTS, dtype=torch.int64))
        table[:3] = x.data_ptr()
        torch.ops.ours.add_rows(table[:2], x)
        """
    capture_views(pytorch, source.replace("ELEMENTS", "1000"), {"kernel": "add_rows"})
    assert "match" in replay(pytorch).stdout
    run = capture_views(pytorch, source.replace("ELEMENTS", "1_000_000"), {"kernel": "add_rows"})
    (step,) = of_type(run.records, "step")
    assert step["not_held"] == ["the rest of a buffer in which its tensor lies (--hash captures all memory)"]


def test_a_layer(pytorch):
    source = """
        model = model_on_gpu(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))))
        x = on_gpu(torch.rand(8, 64))
        with launching(is_faithful=True), torch.no_grad():
            model(x)
            unasked(lambda: model[2](model[0](x)))
            model(x)
        """
    pytorch.env["KSPY_PATIENCE"] = "20"
    run = capture_views(pytorch, UNASKED + textwrap.dedent(source), {"layer": "1"})
    assert [launch["layer"] for launch in run.launches] == ["1", "1"] and run.end["complete"]
    assert seqs_of_steps(run) == [[1], [6]]


def test_a_backward_pass_waits_only_in_the_selected_layer(pytorch):
    source = """
        model = model_on_gpu(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))))
        x = on_gpu(torch.rand(8, 64))
        with launching():
            model(x).sum().backward()
            unasked(lambda: model[2](model[0](x)).sum().backward())
            model(x).sum().backward()
        """
    pytorch.env["KSPY_PATIENCE"] = "20"
    run = capture_views(pytorch, UNASKED + textwrap.dedent(source), {"layer": "1"})
    assert [each["op"] for each in run.launches].count("aten::mm") == 4 and run.end["complete"]
    assert seqs_of_steps(run) == [[each["seq"]] for each in run.launches]


@pytest.mark.parametrize(("options", "observed"), [({}, False), ({"check": True}, True)])
def test_operators_are_not_observed_once_the_selection_is_over(pytorch, options, observed):
    source = """
        has_observers = ctypes.CDLL(torch.__path__[0] + "/lib/libtorch_cpu.so")._ZN2at18hasGlobalCallbacksEv
        has_observers.restype = ctypes.c_bool
        x = on_gpu(torch.rand(2, 4))
        for _ in range(3):
            torch.ops.ours.scale_(x, 8)
            print(has_observers())
        """
    run = capture_views(pytorch, source, SCALE | {"count": 2} | options)
    assert run.stdout.split() == ["True", str(observed), str(observed)]
    assert [(each["op"], each["args"][0]["tensor"]["shape"]) for each in run.launches] == [
        ("ours::scale_", [2, 4])
    ] * 2


RESTING = """
model = model_on_gpu(torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2))))
x = on_gpu(torch.rand(4, 8))
def pass_time(launches):
    for _ in range(launches):
        launch_on()
"""


@pytest.mark.parametrize(
    ("options", "is_observed"), [({}, False), ({"tensors": True}, True), ({"skip": 1}, True)]
)
def test_a_late_first_match_has_its_operator(pytorch, options, is_observed):
    source = """
        library_ = torch.library.Library("aten", "IMPL")
        library_.impl("neg_", lambda x: (kernel(x), x)[1], "CPU")
        library_.impl("abs_", lambda x: x.neg_(), "CPU")
        kernel = launch_on
        x = replayable(x)
        x.abs_()
        "skip" in sys.argv and scale_(x, 1)
        pass_time(2100)
        x.abs_(), x.neg_()
        kernel = lambda x: scale_(x, 32)
        x.abs_(), x.abs_()
        """
    source = f"sys.argv += {list(options)}" + RESTING + textwrap.dedent(source)
    run = capture_views(pytorch, source, SCALE | options)
    first, second = run.launches
    assert [(each["op"], each["op_parents"]) for each in run.launches] == [("aten::neg_", ["aten::abs_"])] * 2
    assert ("op_args" in first) == is_observed == ("Add --tensors" not in run.stderr) and "caller" in first
    assert second["args"][0]["tensor"]["shape"] == [4, 8]
    assert "match" in replay(pytorch).stdout


def test_a_late_first_match_in_a_backward_pass_has_its_node(pytorch):
    source = """
        library_ = torch.library.Library("aten", "IMPL")
        library_.impl("threshold_backward", lambda y, *_: (kernel(x), y)[1], "CPU")
        for kernel in launch_on, launch_on, lambda x: scale_(x, 32), lambda x: scale_(x, 32):
            pass_time(2100)
            model(x).relu().sum().backward()
        """
    late, observed = capture_views(pytorch, RESTING + textwrap.dedent(source)).launches
    assert "op_args" not in late and "op_args" in observed and observed["op"] == "aten::threshold_backward"
    assert (late["op"], late["op_parents"]) == (observed["op"], observed["op_parents"])


def test_a_node_of_pythons_never_rests(pytorch):
    """It takes the GIL to say its name, which must not happen within a launch."""
    source = """
        class Ours(torch.autograd.Function):
            forward = staticmethod(lambda _, y: y.clone())
            backward = staticmethod(lambda _, y: (kernel(x), y)[1])
        for kernel in launch_on, launch_on, lambda x: scale_(x, 32):
            pass_time(2100)
            Ours.apply(model(x)).sum().backward()
        """
    run = capture_views(pytorch, RESTING + textwrap.dedent(source))
    assert [each["op"] for each in run.launches] == ["OursBackward"] and "came late" not in run.stderr


def test_only_the_operators_of_a_match_stay_observed(pytorch):
    source = """
        library_ = torch.library.Library("aten", "IMPL")
        library_.impl("neg_", lambda x: (scale_(x, 32), x)[1], "CPU")
        library_.impl("abs_", lambda x: (kernel(x), x)[1], "CPU")
        for kernel in launch_on, launch_on, lambda x: scale_(x, 32):
            x.neg_(), x.abs_(), pass_time(2100)
        """
    launches = capture_views(pytorch, RESTING + textwrap.dedent(source)).launches
    assert [(each["op"], "op_args" in each) for each in launches] == [
        *[("aten::neg_", True)] * 3,
        ("aten::abs_", False),
    ]


@pytest.mark.parametrize("call", ["torch.ops.ours.scale_(x, 32)", "x.neg_()"])
def test_a_new_operator_or_one_of_the_programs_own_is_observed(pytorch, call):
    source = """
        library_ = torch.library.Library("aten", "IMPL")
        library_.impl("neg_", lambda x: (scale_(x, 32), x)[1], "CPU")
        pass_time(2100)
        """
    (launch,) = capture_views(pytorch, RESTING + textwrap.dedent(source) + call).launches
    assert launch["args"][0]["tensor"]["shape"] == [4, 8]


def test_a_rare_kernel_that_is_selected_by_number_has_its_operator(pytorch):
    source = """
        library_ = torch.library.Library("aten", "IMPL")
        library_.impl("neg_", lambda x: (scale_(x, 32), x)[1], "CPU")
        for _ in range(3):
            x.neg_(), pass_time(12_000)
        """
    (launch,) = capture_views(pytorch, RESTING + textwrap.dedent(source), SCALE | {"seq": "23000:"}).launches
    assert launch["op"] == "aten::neg_" and "op_args" in launch


@pytest.mark.parametrize(("pause", "layers"), [(5000, ["1", "1", "0"]), (21_000, [None] * 3)])
def test_a_selection_by_number_has_its_operators_and_no_wrong_layer(pytorch, pause, layers):
    source = f"""
        with launching():
            model(x).sum().backward()
            pass_time(3000)
            loss = model(x).sum()
            pass_time({pause})
            loss.backward(), model(x)
        """
    run = capture_views(pytorch, RESTING + textwrap.dedent(source), {"seq": f"{3000 + pause}:"})
    origins = [(each["op"], each.get("layer")) for each in run.launches if "op" in each]
    assert origins[-2:] == [("aten::addmm", "0"), ("aten::addmm", "1")]
    assert [layer for op, layer in origins if op == "aten::mm"] == layers


# Nothing shows what becomes of its pointer.
HIDE = """hide = load("hide", b".version 8.0 .target sm_75 .address_size 64 .entry hide(.param .u64 a) "
    b"{ ld.param.u64 %rd1, [a]; st.local.u64 [%rd2], %rd1; ret; }")
"""


def test_a_whole_pool_is_named(mock):
    run = capture(mock, HIDE + "launch(hide, upload(floats(1), allocate(1100 << 20)))", {"count": 1})
    assert "all of an allocation of 1153 MB" in run.stderr and len(memory_of(mock)) < 70_000


def test_ptx_tells_what_a_kernel_uses_of_an_arena(driver):
    source = f"""
        scaled = load({SCALED!r}, {compiled(scaled_source(), "sm_75", "ptx")!r})
        arena = upload(os.urandom(32 << 20))
        launch(scaled, at(arena, 4096), at(arena, 1 << 24), 1000, floats(3), grid=1000)
        """
    run = capture(driver, source, {"count": 1})
    assert run.messages == [] and size_of(driver) < MB and "match" in replay(driver).stdout


ROWS = "for (int k = 0; k < count; ++k) sum += in[at * count + k]; out[at] = sum;"
# Each with its count, grid and block, and the floats of `in` and of `out` that it reaches.
IN_AN_ARENA = {
    "a special case": ("out[at] = in[at]; if (at == 37) out[1000] = in[200000];", 0, 4, 64, 200_001, 1001),
    "a grid-stride loop": (
        "for (int k = at; k < count; k += gridDim.x * blockDim.x) out[k] = in[k];",
        *(300_001, 33, 128, 300_001, 300_001),
    ),
    "a loop of size_t": (
        "for (size_t k = at; k < count; k += size_t{gridDim.x} * blockDim.x)"
        "  if (in[k] > 0) out[k] = sqrtf(in[k]);",
        *(300_001, 33, 128, 300_001, 300_001),
    ),
    "a loop over a row": (ROWS, 999, 4, 64, 256 * 999, 256),
    "a block for each row": (
        """__shared__ float part[128];
        for (int k = threadIdx.x; k < count; k += blockDim.x) sum += in[blockIdx.x * count + k];
        part[threadIdx.x] = sum;
        for (int half = blockDim.x / 2; half > 0; half /= 2) {
          __syncthreads();
          if (threadIdx.x < half) part[threadIdx.x] += part[threadIdx.x + half];
        }
        if (threadIdx.x == 0) atomicAdd(out + blockIdx.x, part[0]);""",
        *(1000, 300, 128, 300_000, 300),
    ),
    "a transpose": (
        "if (at < count * count) out[at % count * count + at / count] = in[at];",
        *(500, 1000, 256, 250_000, 250_000),
    ),
}


def capture_in_arena(tracer, body, count, grid, block):
    code = f"""
        extern "C" __global__ void walk(const float* in, float* out, int count) {{
          const int at = blockIdx.x * blockDim.x + threadIdx.x;
          [[maybe_unused]] float sum = 0;
          {body}
        }}"""
    source = f"""
        walk = load("walk", {compiled(code, "sm_75", "ptx")!r})
        arena = upload(floats(3) * (4 << 20) + floats(5) * (4 << 20))
        addresses = pointers([at(arena, 4096), at(arena, 1 << 24), {count}])
        call("cuLaunchKernel", walk, {grid}, 1, 1, {block}, 1, 1, 0, None, addresses, None)
        """
    return capture(tracer, source, {"count": 1})


@pytest.mark.parametrize("name", IN_AN_ARENA)
def test_ptx_bounds_what_all_threads_use_of_an_arena(driver, name):
    *launch, read, written = IN_AN_ARENA[name]
    run = capture_in_arena(driver, *launch)
    (step,) = of_type(run.records, "step")
    assert run.messages == [] and len(step["buffers"]) == 2
    for region, floats in zip(step["buffers"], [read, written], strict=True):
        assert region["size"] == 4 * floats
    # The mock does not run such a kernel, so it has no result there.
    replay(driver, status=0 if driver.is_real else 3)


def test_an_index_from_memory_keeps_all_of_an_arena(mock):
    run = capture_in_arena(mock, "out[at] = in[__float_as_int(in[at])];", 0, 4, 64)
    assert "all of an allocation of 33 MB" in run.stderr


def test_an_arena_that_is_taken_whole_is_named(mock):
    run = capture(mock, HIDE + "launch(hide, at(allocate(8 << 20), 4096))", {"count": 1})
    assert "all of an allocation of 8 MB" in run.stderr


def test_a_fusion_in_the_pool_of_jax(mock):
    source = """
        from mock_xla import *
        function, *_ = kernel_of(3)
        pool = upload(os.urandom(32 << 20))
        with module(), operation(*EXP):
            launch(function, *(at(pool, index << 22) for index in range(3)))
        """
    capture(mock, source, {"count": 1})
    assert len(memory_of(mock)) == 2 * 4 * 32 * 64 + 2 * 32


def test_a_custom_call_in_the_pool_of_jax(mock):
    source = """
        from mock_xla import *
        function, *_ = kernel_of(3)
        pool = upload(os.urandom(32 << 20))
        hlo = (
            'call.1 = f32[8,64]{1,0} custom-call(x.1, y.1), custom_call_target="ours", '
            "operand_layout_constraints={f32[32,64]{1,0}, s32[]}, api_version=API_VERSION_TYPED_FFI"
        )
        with module(), operation(hlo):
            launch(function, *(at(pool, index << 22) for index in range(3)))
        """
    capture(mock, source, {"count": 1})
    assert len(memory_of(mock)) == 3 * 4 * 32 * 64


@pytest.mark.parametrize(
    ("target", "made", "result", "operands", "elements"),
    [
        ("Forward", "40,3,3,24", "4,15,15,40", "x.1, made", 4 * 32 * 32 * 24),
        ("Forward", "4,30,30,24", "4,15,15,40", "made, w.1", 4 * 31 * 31 * 24),
        ("BackwardInput", "400,3,3,24", "4,30,30,24", "y.1, made", 4 * 16 * 16 * 400),
        ("BackwardFilter", "4,15,15,40", "40,3,3,24", "x.1, made", 4 * 32 * 32 * 24),
        ("Forward", "1", "4,15,15,40", "x.1, w.1", None),
    ],
)
def test_a_convolution_in_the_pool_of_jax(mock, target, made, result, operands, elements):
    hlo = (
        f"conv.1 = (f32[{result}]{{3,2,1,0}}, u8[0]{{0}}) custom-call({operands}), "
        "window={size=3x3 stride=2x2 pad=0_1x0_1}, dim_labels=b01f_o01i->b01f, "
        f'custom_call_target="__cudnn$conv{target}"'
    )
    source = f"""
        from mock_xla import *
        function, *_ = kernel_of(3)
        pool = allocate(32 << 20)
        with module():
            for hlo in "made = f32[{made}]{{3,2,1,0}} fusion(p.1), kind=kInput", {hlo!r}:
                with operation(hlo):
                    launch(function, *(at(pool, index << 22) for index in range(3)))
        """
    (step,) = of_type(capture(mock, source, {"seq": "1:"}).records, "step")
    assert [each["size"] for each in step["buffers"]] == ([4 * elements + 4] * 3 if elements else [32 << 20])


def test_a_gemm_leaves_out_its_stale_workspace_and_the_pool(mock):
    source = """
        blas, handle, workspace = ctypes.CDLL("libcublas.so.13"), c_void_p(), upload(os.urandom(4 << 20))
        blas.cublasCreate_v2(byref(handle)), blas.cublasSetWorkspace_v2(handle, workspace, size(4 << 20))
        pool = upload(os.urandom(32 << 20))
        matrices = [word for index in range(3) for word in (at(pool, index << 22), 8)]
        blas.cublasSgemm_v2(handle, 0, 0, 8, 8, 8, floats(1), *matrices[:4], floats(0), *matrices[4:])
        """
    capture(mock, source, {"gemm": True, "count": 1})
    assert len(memory_of(mock)) == 65536 + 4 * 8 * 8


@pytest.mark.parametrize(("tag", "faults"), [(2, ["CUDA_ERROR_ILLEGAL_ADDRESS"]), (3, [None]), (1, [])])
def test_a_fault_in_a_graph_reaches_the_program_as_usual(driver, tag, faults):
    source = f"""
        from steps import chain, order, stream
        order.value = {tag}
        print(library.cuGraphLaunch(instantiate(chain(1, 2, 3)[0]), stream))
        while (status := library.cuStreamQuery(stream)) == 600:
            pass
        print(status)
        """
    run = capture(driver, source, {"seq": "1:2"})
    assert run.stdout == "0\n700\n" and [step.get("fault") for step in of_type(run.records, "step")] == faults
    assert "capture ends here" in run.stderr


@pytest.mark.parametrize(("tag", "suspects"), [(1, [0]), (3, [2]), (5, [3, 4])])
def test_a_fault_in_a_graph_is_charged_to_its_part(driver, tag, suspects):
    source = f"""
        from steps import chain, order, stream
        order.value = {tag}
        library.cuGraphLaunch(instantiate(chain(1, 2, 3, 4, 5)[0]), stream)
        """
    run = capture(driver, source, {"seq": "1:3"})
    assert [each["seq"] for each in of_type(run.records, "unended")] == suspects, run.stderr
    assert tag != 3 or errors_in(run.records)[0]["seq"] == 2


def test_the_launch_that_locate_blames_in_a_graph_is_named_and_extracted(driver):
    source = """
        reader = load("_Z11read_storedPiPKS_", image("foreign_addresses.fatbin"))
        table = upload(struct.pack("Q", 0x7000_0000_1000))
        def nodes():
            launch(scale, a, 4, stream=stream), launch(reader, a, table, stream=stream)
            launch(scale, b, 4, stream=stream)
        library.cuGraphLaunch(instantiate(capture(stream, nodes)), stream)
        """
    run = capture(driver, source, {"kernel": "read_stored", "locate": True}, status=None)
    assert errors_in(run.records)[0]["seq"] == 1, run.stderr
    assert "the graph whose fault was in launch 1, read_stored, fails" in replay(driver, status=1).stdout
    assert "launch 1, read_stored, with" in driver.kspy("extract", "cap", "--output", "bug").stdout
    assert "as it did when it was captured" in driver.untraced(["bug/run.sh"], status=1).stdout
