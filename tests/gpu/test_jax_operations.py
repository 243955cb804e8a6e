"""--tensors on the real JAX, against the HLO that it reports."""

import re

import pytest

from harness import entries
from workload_commands import workload

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("healthy")]

SOURCE = """\
import os
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import jax, jax.numpy as jnp
def loss(weights, x):
    for index, w in enumerate(weights):
        with jax.named_scope("MLP"), jax.named_scope(f"Dense_{index}"):
            x = jax.nn.softmax(x @ w)
    return (x**2).mean()
@jax.jit
def step(weights, x):
    return [w - 0.1 * g for w, g in zip(weights, jax.grad(loss)(weights, x))]
weights, x = [jnp.eye(128, 256), jnp.eye(256, 64), jnp.eye(64, 32)], jnp.ones((48, 128))
for _ in range(3):
    weights = step(weights, x)
x = jnp.tanh(x)
x = jnp.tanh(x)
open("step.hlo", "w").write(step.lower(weights, x).compile().as_text())
print([f"{float(w.sum()):.2f}" for w in weights])
"""


def shown(launches):
    fields = ("label", "op", "op_parents", "caller", "layer", "graph", "ranges")
    return "\n".join(str({field: launch.get(field) for field in fields}) for launch in launches)


def test_launches_have_their_operations_lines_and_tensors(tracer):
    path = tracer.folder / "train.py"
    path.write_text(SOURCE)
    command = [workload("jax_mlp.py")[0], path]
    plain = tracer.trace(command)
    run = tracer.trace(command, {"tensors": True, "force": True})
    assert (run.stdout, run.messages) == (plain.stdout, [])
    hlo = (tracer.folder / "step.hlo").read_text()
    shapes = dict(re.findall(r"^ +(?:ROOT )?%?(\S+) = (\(.*?\)|\S+) [\w-]+\(", hlo, re.MULTILINE))

    step = [
        launch for launch in run.launches if launch.get("op_parents", [launch.get("op")])[0] == "jit_step"
    ]
    assert step, shown(run.launches[-40:])
    assert all(launch["op"] in shapes for launch in step), shown(step)
    # Command buffers stay on.
    assert any("graph" in launch for launch in step), shown(step)
    callers = {launch["caller"] for launch in step}
    assert {"train.py:7"} <= callers <= {f"train.py:{line}" for line in (7, 8, 11, 14)}, shown(step)
    assert {launch.get("layer") for launch in step} - {None} == {f"MLP.Dense_{n}" for n in range(3)}, shown(
        step
    )

    # XLA names the kernels that it generates after their fusions. Tuning may give a product to a library.
    generated = [launch for launch in step if launch["name"] == launch["op"].replace(".", "_")]
    assert generated, shown(step)

    def sizes_of(name):
        return [
            [int(size) for size in each.split(",") if size] for each in re.findall(r"\[(.*?)\]", shapes[name])
        ]

    results = {}
    for launch in generated:
        pointers = [each for each in entries(launch) if "buffer" in each]
        read, written = (
            [each for each in pointers if each.get("access") == how] for how in ("read", "write")
        )
        operands = [each["name"] for each in launch["op_args"] if "tensor" in each]
        assert [each["tensor"]["shape"] for each in written] == sizes_of(launch["op"]), str(launch)
        assert [[each["tensor"]["shape"]] for each in read] == list(map(sizes_of, operands)), str(launch)
        # The parameters are matched by position, so each operand must be where its fusion wrote it.
        for name, each in zip(operands, read, strict=True):
            assert results.get(name, each["value"]) == each["value"], f"{name} in {launch}"
        results[launch["op"]] = written[0]["value"]

    eager = [launch for launch in run.launches if launch.get("op_parents") == ["jit_tanh"]]
    assert [launch["caller"] for launch in eager] == ["train.py:15", "train.py:16"], shown(eager)
