"""The built-in layouts and the labels, on the bytes and the kernels that PyTorch really launches."""

import pytest

from harness import entries, of_type
from workload_commands import torch_script, workload

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("healthy")]


def named(launch, name):
    return next(entry for entry in entries(launch) if entry.get("name") == name)


def only(run, label):
    (launch,) = (launch for launch in run.launches if launch["label"] == label)
    assert [entry for entry in entries(launch) if "hex" in entry] == []
    return launch


def test_scalars_and_types_are_the_programs(tracer):
    source = """
x = torch.ones(8, 8, device="cuda", dtype=torch.half)
x[:, ::2] % 3
x[:, ::2] * 2.5
x[:, ::2] != 7
torch.add(x[:, ::2], torch.ones(8, 4, device="cuda", dtype=torch.double), alpha=0.25)
torch.linalg.vector_norm(x, 3)
x.amax()
weight = torch.nn.Parameter(torch.ones(1000, device="cuda"))
weight.grad = torch.ones_like(weight)
torch.optim.AdamW([weight], lr=0.125, betas=(0.5, 0.75), eps=0.0625, weight_decay=0.375, fused=True).step()
"""
    run = tracer.trace(torch_script(tracer, source))
    assert named(only(run, "remainder<half>"), "b")["value"] == 3
    assert named(only(run, "mul<half>"), "a")["value"] == 2.5
    unequal = only(run, "compare_eq<half>")
    assert [named(unequal, name)["value"] for name in ("op_", "a")] == [1, 7]
    add = only(run, "add<double>")
    assert (named(add, "alpha_")["value"], named(add, "dtypes")["values"]) == (0.25, [7, 5, 7])
    assert named(only(run, "norm<half>"), "norm_")["value"] == 3
    assert named(only(run, "max_nan<half>"), "ident")["value"] == "-Infinity"
    adam = only(run, "foreach_fused_adam_math<float>")
    settings = [named(adam, name)["value"] for name in ("lr", "beta1", "beta2", "weight_decay", "eps")]
    assert settings == [0.125, 0.5, 0.75, 0.375, 0.0625] and named(adam, "numel_for_tensor")["values"] == [
        1000
    ]
    assert [notice for notice in of_type(run.records, "notice") if notice["kind"] == "layouts"] == []


@pytest.mark.parametrize("name", ["torch_resnet.py", "torch_libraries.py"])
def test_the_libraries_kernels_have_labels_of_their_own(tracer, name):
    symbols = {}
    for launch in tracer.trace(workload(name)).launches:
        if not launch["name"].startswith("at::") and "elementwise" not in launch["name"]:
            symbols.setdefault(launch["label"], set()).add(launch["demangled"])
    assert len(symbols) > 10
    assert {label: found for label, found in symbols.items() if len(found) > 1} == {}
