"""How much of real models --tensors describes, and that it describes nothing wrongly."""

import collections
import json

import pytest

from harness import entries
from workload_commands import workload

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("healthy")]
MODELS = ["llama", "generate", "resnet", "vit"]


def trace(tracer, model, mode, **options):
    run = tracer.trace(
        [*workload("torch_models.py"), model, mode], {"tensors": True, "range": "step"} | options
    )
    return run.launches, json.loads((tracer.folder / "truth.json").read_text())


def pointers(launch):
    return [entry for entry in entries(launch) if entry.get("buffer", {}).get("kind") == "tensor"]


def buffers_that_carry_data(launches):
    """Known without --tensors: a product's operands, what Triton gets, and what goes between operators."""
    ids, users = set(), collections.defaultdict(set)
    for launch in launches:
        given = {entry["buffer"]["id"] for entry in pointers(launch)}
        if "gemm" in launch:
            operands = [each for each in launch["gemm"].values() if isinstance(each, dict)]
            ids |= {each["buffer"]["id"] for each in operands if "buffer" in each}
        elif launch["name"].startswith("triton"):
            ids |= given
        else:
            names = [*launch.get("op_parents", []), launch.get("op", "")]
            for each in given:
                users[each].add(next((name for name in names if name.startswith("aten::")), names[-1]))
    return ids | {each for each, names in users.items() if len(names) > 1}


def buffers_holding(addresses, launches):
    """An operator can free a workspace and get its memory back for an output, so the newest buffer counts."""
    spans = {
        entry["buffer"]["id"]: (int(entry["value"], 16) - entry["buffer"]["offset"], entry["buffer"]["size"])
        for launch in launches
        for entry in pointers(launch)
    }
    return {
        max((each for each, (start, size) in spans.items() if 0 <= address - start < size), default=None)
        for address in addresses
    }


def share(pairs, has):
    """Also the labels that lack it most often."""
    lacking = collections.Counter(launch["label"] for launch, entry in pairs if not has(entry))
    return 1 - lacking.total() / len(pairs), lacking.most_common(8)


@pytest.mark.parametrize(
    ("model", "mode"),
    [
        *((model, "eager") for model in MODELS),
        *((model, "compiled") for model in MODELS if model != "generate"),
    ],
)
def test_most_pointers_have_their_tensor(tracer, model, mode):
    launches, truth = trace(tracer, model, mode, time=True)
    every = [(launch, entry) for launch in launches for entry in pointers(launch)]
    # A pointer that kspy calls neither a tensor nor a workspace counts against it.
    pairs = [(launch, entry) for launch, entry in every if "workspace" not in entry]

    def weight_of(entry):
        address = int(entry["value"], 16)
        return next(
            (name for name, (start, size) in truth["weights"].items() if 0 <= address - start < size), None
        )

    data = buffers_that_carry_data(launches)
    mistaken = [
        (launch["label"], entry)
        for launch, entry in every
        if "workspace" in entry and (entry["buffer"]["id"] in data or weight_of(entry))
    ]
    unknown = {launch["seq"] for launch, entry in pairs if "tensor" not in entry}
    known_ns = sum(
        each["gpu_duration_ns"] for each in launches if pointers(each) and each["seq"] not in unknown
    )
    shares = {
        "dtype": share(pairs, lambda entry: "tensor" in entry),
        "shape": share(pairs, lambda entry: "shape" in entry.get("tensor", {})),
        "name": share(
            [(launch, entry) for launch, entry in pairs if weight_of(entry)],
            lambda entry: entry.get("tensor", {}).get("name") == weight_of(entry),
        ),
        "time": (
            known_ns / sum(each["gpu_duration_ns"] for each in launches),
            sorted({each["label"] for each in launches if not pointers(each) or each["seq"] in unknown}),
        ),
    }
    figures = ", ".join(f"{key} {each[0]:.1%}" for key, each in shares.items())
    print(f"shares of {model}, {mode}: {figures} of {len(pairs)} pointers, {len(every) - len(pairs)} aside")
    least = {"dtype": 0.95, "shape": 0.9 if mode == "eager" else 0.7, "name": 0.99, "time": 0.9}
    assert not mistaken, f"these are no workspaces: {mistaken[:8]}"
    assert all(each[0] >= least[key] for key, each in shares.items()), str(shares)


@pytest.mark.parametrize("model", MODELS)
def test_what_is_not_inferred_is_what_pytorch_says(tracer, model):
    launches, truth = trace(tracer, model, "logged")
    by_number = collections.defaultdict(list)
    for launch in launches:
        if numbers := [int(name) for name in launch["ranges"] if name.isdigit()]:
            by_number[numbers[-1]].append(launch)

    # The pointers into what PyTorch gives as their operator's inputs and outputs. None is a workspace.
    pairs, checked, wrong = [], 0, []
    for number, its_launches in by_number.items():
        tensors = truth["operators"][number]
        held = buffers_holding([address for address, *_ in tensors], its_launches)
        its_pairs = [
            (launch, entry)
            for launch in its_launches
            for entry in pointers(launch)
            if entry["buffer"]["id"] in held
        ]
        pairs += its_pairs
        for launch, entry in its_pairs:
            tensor = entry.get("tensor", {})
            said = [rest for address, *rest in tensors if address == int(entry["value"], 16)]
            # An operator that another one calls has views that the log of the outer ones lacks.
            is_outermost = launch.get("op_parents", [""])[-1] == "PythonDispatchMode"
            is_sure = is_outermost and bool(said) and "shape" in tensor and not tensor.get("inferred")
            checked += is_sure
            differs = is_sure and [tensor["dtype"], tensor["shape"], tensor["strides"]] not in said
            if differs or "workspace" in entry:
                wrong.append((launch["label"], entry, said))

    dtypes = share(pairs, lambda entry: "tensor" in entry)
    shapes = share(pairs, lambda entry: "shape" in entry.get("tensor", {}))
    figures = f"dtype {dtypes[0]:.1%}, shape {shapes[0]:.1%} of {len(pairs)} pointers"
    print(f"shares of {model}, by PyTorch's log: {figures}, {len(wrong)} wrong of {checked} compared")
    assert not wrong and checked > 100, str(wrong[:8])
    assert dtypes[0] >= 0.95 and shapes[0] >= 0.9, str((dtypes, shapes))
