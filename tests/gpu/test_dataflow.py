"""A three-layer MLP's dataflow, against its true one, and its plan."""

import json
from pathlib import Path

import pytest
from exports import RUN_PLAN, bytes_of, edges_of

from workload_commands import workload

pytestmark = pytest.mark.gpu

TRUE_EDGES = {
    *[("x", "linear0"), ("0.weight", "linear0"), ("0.bias", "linear0"), ("linear0", "relu0")],
    *[("relu0", "linear1"), ("2.weight", "linear1"), ("2.bias", "linear1"), ("linear1", "relu1")],
    *[("relu1", "linear2"), ("4.weight", "linear2"), ("4.bias", "linear2"), ("linear2", "y")],
}


def record(tracer, *options):
    """Returns the bytes of the model's tensors, by name. No two have the same size."""
    folder = tracer.folder / "tensors"
    folder.mkdir()
    tracer.kspy("run", *options, *workload("torch_mlp.py"), folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def export(tracer, form, log):
    return tracer.kspy("export", "--format", form, log).stdout


def name_steps(plan, tensors):
    """The kernels of one product share a name."""
    by_size = {len(data): name for name, data in tensors.items()}
    names, products, relus = {}, {}, 0
    for step in plan["steps"]:
        if "gemm" in step:
            names[step["id"]] = products.setdefault(step["gemm"]["id"], f"linear{len(products)}")
        elif step["kind"] == "launch":
            names[step["id"]], relus = f"relu{relus}", relus + 1
        elif step["kind"] in ("upload", "download"):
            names[step["id"]] = by_size[step["size"]]
    return names


def sources_in(value):
    if isinstance(value, dict):
        yield from value.get("from", [])
        value = list(value.values())
    for inner in value if isinstance(value, list) else []:
        yield from sources_in(inner)


def check_edges(plan, picture, tensors, is_observed):
    names = name_steps(plan, tensors)
    sources = [(source, step["id"]) for step in plan["steps"] for source in sources_in(step)]
    edges = {(source["step"], step): source.get("inferred", False) for source, step in sources}
    assert len(edges_of(picture)) == len(edges)
    assert {step["id"] for step in plan["steps"] if step["kind"] == "launch"} <= {tail for tail, _ in edges}
    named = {
        (names[tail], names[head]): is_inferred
        for (tail, head), is_inferred in edges.items()
        if names[tail] != names[head]
    }
    assert named == {(tail, head): not is_observed and tail not in tensors for tail, head in TRUE_EDGES}


@pytest.mark.parametrize(
    "options", [["--capture", "run"], ["--memory", "-o", "run"], ["--memory", "--hash", "-o", "run"]]
)
def test_the_edges_are_the_models(tracer, options):
    tensors = record(tracer, *options)
    is_observed = "--capture" in options or "--hash" in options
    check_edges(json.loads(export(tracer, "plan", "run")), export(tracer, "dot", "run"), tensors, is_observed)


def test_the_sample_runs_the_plan(tracer):
    tensors = record(tracer, "--capture", "run")
    text = export(tracer, "plan", "run")
    plan = json.loads(text)
    inputs = {bytes_of(plan, each): each for each in plan["inputs"]}
    assert set(inputs) == {data for name, data in tensors.items() if name != "y"}
    assert "results match" in tracer.untraced([RUN_PLAN, "/dev/stdin"], stdin=text).stdout

    with Path(plan["folder"], plan["memory_file"]).open("r+b") as memory:
        memory.seek(inputs[tensors["x"]]["pieces"][0]["at"] + 3)
        memory.write(b"\x42")
    assert "differs" in tracer.untraced([RUN_PLAN, "/dev/stdin"], stdin=text, status=1).stdout
