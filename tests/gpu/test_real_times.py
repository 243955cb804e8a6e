"""--time on the real CUPTI. How well its totals agree with the oracle's is for tests/bench to say."""

import itertools
import json

import pytest

from harness import of_type, script
from workload_commands import WORKLOADS, torch_script, workload

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("healthy")]
TIME = {"time": True}


def end_ns(launch):
    return start_ns(launch) + launch["gpu_duration_ns"]


def start_ns(launch):
    return launch["time_us"] * 1000 + launch["gpu_delay_ns"]


@pytest.mark.parametrize("name", [*WORKLOADS, "runtime_graphs"])
def test_every_launch_is_timed(tracer, program, name):
    run = tracer.trace(workload(name) if name in WORKLOADS else [program(name)], TIME)
    assert [(each["seq"], each["untimed"]) for each in run.launches if "untimed" in each] == []
    assert run.launches and all(launch["gpu_duration_ns"] > 0 for launch in run.launches)
    assert all(end["complete"] for end in of_type(run.records, "end"))


def test_times_belong_to_their_own_nodes(tracer):
    """The nodes look alike, and the child graph is on a branch of its own."""
    source = """
        function, stream = load(DIVIDE), make("cuStreamCreate", 1)
        buffer = allocate(1 << 20)
        def add(graph, count, *after):
            params = node_params(function, buffer, buffer, count, floats(1))
            return add_node("cuGraphAddKernelNode_v2", graph, after, params)
        graph, child = make("cuGraphCreate", 0), make("cuGraphCreate", 0)
        add(child, 1, add(child, 200_001))
        add_node("cuGraphAddChildGraphNode", graph, [], child)
        add(graph, 200_002, add(graph, 2))
        for executable in (instantiate(graph), instantiate(make("cuGraphClone", graph))):
            for _ in range(2): call("cuGraphLaunch", executable, stream)
        call("cuCtxSynchronize")
        """
    launches = tracer.trace(script(source), TIME).launches
    assert len(launches) == 16
    for _, replay in itertools.groupby(
        launches, lambda launch: (launch["graph"]["id"], launch["graph"]["replay"])
    ):
        by_count = {launch["args"][2]["value"]: launch for launch in replay}
        assert end_ns(by_count[200_001]) <= start_ns(by_count[1])
        assert {count for count in by_count if "gpu_inferred" in by_count[count]} == {1, 200_001}
        assert end_ns(by_count[2]) <= start_ns(by_count[200_002])


def test_streams_are_not_serialised(tracer):
    """The first kernel can end only when the second has run."""
    source = """
        spin, append = load("_Z4spinPVi"), load("append")
        flag, streams = upload(bytes(64)), [make("cuStreamCreate", 1) for _ in range(2)]
        launch(append, c_void_p(), 0), call("cuCtxSynchronize")
        launch(spin, flag, stream=streams[0]), launch(append, flag, 0, stream=streams[1])
        call("cuCtxSynchronize")
        """
    _, waiting, freeing = tracer.trace(script(source), TIME).launches
    assert start_ns(freeing) < end_ns(waiting)


def test_the_programs_profiler_takes_over(tracer):
    source = """
import json
x = torch.ones(1 << 20, device="cuda")
torch.cuda.synchronize()
with torch.profiler.profile() as profile:
    for _ in range(7):
        x.sin_()
    torch.cuda.synchronize()
x.cos_()
print(json.dumps([event.device_time for event in profile.events() if "sin_kernel" in event.name]))
"""
    run = tracer.trace(torch_script(tracer, source), TIME)
    assert [duration > 0 for duration in json.loads(run.stdout)] == [True] * 7
    assert ["gpu_duration_ns" in launch for launch in run.launches] == [True] + [False] * 8
    assert ["the program's own profiler" in message for message in run.messages] == [True]


def test_an_injected_tool_keeps_cupti(tracer, program):
    oracle = {"CUDA_INJECTION64_PATH": str(program("liboracle.so")), "ORACLE_OUT": "truth"}
    run = tracer.trace(script('launch_tags(3), call("cuCtxSynchronize")'), TIME, oracle)
    (truth,) = tracer.folder.glob("truth.*.tsv")
    assert len(truth.read_text().splitlines()) == 3
    assert ["another tool" in launch["untimed"] for launch in run.launches] == [True] * 3
