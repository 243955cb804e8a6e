"""--check on real frameworks: each planted bug is charged to its lines, and nothing else is."""

import json

import pytest

from harness import errors_in, findings_in, marked_line, of_type
from workload_commands import WORKLOADS, workload

pytestmark = pytest.mark.gpu

CHECK = {"check": True}
ALL_CHECKS = dict.fromkeys(["check", "check-bounds", "check-finite", "locate"], True)
ALLOCATORS = {
    "native": {},
    "expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "async": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    "uncached": {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
}
RACES = [
    "no_wait",
    "early_copy",
    "no_record_stream",
    "other_thread",
    "triton_rows",
    "graph_branches",
    "early_read",
    "early_refill",
]


def evidence(run):
    """With the records between the two launches of the first error."""
    ordered = [each for each in run.records if each["type"] in ("work", "sync")]
    blamed = [each.get("seq") for each in errors_in(run.records)[:1]]
    end = next((at + 1 for at, each in enumerate(ordered) if each.get("seq", -1) in blamed), len(ordered))
    return "\n".join([run.stderr[-8000:], *(json.dumps(each)[100:900] for each in ordered[:end][-25:])])


def planted(tracer, *arguments, options=CHECK, env=None):
    command = workload("torch_streams.py")
    return tracer.trace([*command, *arguments], options, env), lambda name: marked_line(command[1], name)


@pytest.mark.parametrize("case", RACES)
def test_a_race_is_charged_to_both_lines(tracer, case):
    run, line = planted(tracer, case)
    found = [
        (each["kind"], {each["caller"], each["related"][0]["caller"]}) for each in errors_in(run.records)
    ]
    assert found == [("race", {line(case), line(f"{case} earlier")})], evidence(run)
    assert ("record_stream" in errors_in(run.records)[0]["remedy"]) == (case == "no_record_stream")


@pytest.mark.parametrize("allocator", ["expandable", "async"])
def test_each_allocator_can_give_a_block_out_too_early(tracer, allocator):
    run, line = planted(tracer, "no_record_stream", env=ALLOCATORS[allocator])
    found = [(each["caller"], "record_stream" in each["remedy"]) for each in errors_in(run.records)]
    assert found == [(line("no_record_stream"), True)], evidence(run)


def test_a_graphs_freed_tensor(tracer):
    run, line = planted(tracer, "freed_weight")
    found = [[each["caller"], *(one["caller"] for one in each["related"])] for each in errors_in(run.records)]
    assert found == [list(map(line, ["freed_weight", "allocates", "frees", "reuses", "replays"]))], evidence(
        run
    )


@pytest.mark.parametrize("case", [*RACES, "freed_weight", "recompile"])
def test_the_fixed_twin_is_quiet(tracer, case):
    run, _ = planted(tracer, case, "fixed")
    assert {each["kind"] for each in findings_in(run.records)} <= {"host_sync", "host_busy"}, evidence(run)
    assert "unchecked" not in of_type(run.records, "coverage")[-1], evidence(run)


@pytest.mark.parametrize("options", [CHECK, CHECK | {"time": True}], ids=str)
def test_an_idle_gpu_is_explained(tracer, options):
    run, line = planted(tracer, "idle", options=options)
    advice = [json.loads(each) for each in tracer.kspy("check", "--json", tracer.log).stdout.splitlines()]
    waits = {each["caller"] for each in advice if each["kind"] == "host_sync"}
    assert waits == set(map(line, ["uploads", "counts", "reads"])), run.stderr
    assert (advice[0]["kind"], advice[0]["caller"]) == ("host_busy", line("reads")), run.stderr
    assert "late_load" not in {each["kind"] for each in advice}, run.stderr


def test_a_new_shape_is_a_late_load(tracer):
    run, line = planted(tracer, "recompile")
    advice = [
        (each["kind"], each["caller"]) for each in findings_in(run.records) if each["kind"] != "host_busy"
    ]
    assert advice == [("late_load", line("recompile"))], run.stderr


WITH_STREAMS = [
    (case, "native")
    for case in ["checkpointing", "reduce_overhead", "graph_with_dropout", "rows", "libraries_with_streams"]
]
WITH_STREAMS += [
    (case, each) for case in ["prefetching", "ddp", "backward_on_two_streams"] for each in ALLOCATORS
]


@pytest.mark.parametrize("name", [*WORKLOADS, "torch_llama.py"])
def test_a_healthy_workload_has_no_error(tracer, name):
    run = tracer.trace(workload(name), ALL_CHECKS)
    assert errors_in(run.records) == [], evidence(run)


@pytest.mark.parametrize("options", [CHECK, ALL_CHECKS], ids=["alone", "all"])
@pytest.mark.parametrize(("case", "allocator"), WITH_STREAMS)
def test_correct_uses_of_streams_have_no_error(tracer, case, allocator, options):
    run = tracer.trace([*workload("torch_healthy.py"), case], options, ALLOCATORS[allocator])
    assert errors_in(run.records) == [], evidence(run)
