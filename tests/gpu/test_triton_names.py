"""Inductor's kernels on a GPU, against the code that it generated."""

import json

import pytest

from harness import of_type
from workload_commands import torch_script

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("healthy")]

COMPILED = """\
import json, sys
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
passed, run = {}, CachingAutotuner.run
def noting(self, *args, **kwargs):
    tensors = {n: a for n, a in zip(self.fn.arg_names, args) if isinstance(a, torch.Tensor)}
    truth = {n: [str(t.dtype).removeprefix("torch."), list(t.shape)] for n, t in tensors.items()}
    passed.setdefault(self.fn.__name__, []).append(truth)
    return run(self, *args, **kwargs)
CachingAutotuner.run = noting
layers = torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.LayerNorm(96)
model = torch.compile(torch.nn.Sequential(*layers).cuda().bfloat16(), mode=sys.argv[1])
for _ in range(4):
    model.zero_grad()
    model(torch.ones(32, 64, device="cuda", dtype=torch.bfloat16)).float().square().sum().backward()
print(json.dumps(passed))
"""


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_from_a_cold_and_a_warm_cache(tracer, mode):
    command = [*torch_script(tracer, COMPILED), mode]
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tracer.folder / "cache"), "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    for name, options in {"cold": {}, "warm": {"tensors": True}}.items():
        tracer.log = tracer.folder / name
        run = tracer.trace(command, options, env)
        passed = json.loads(run.stdout)
        kernels = {kernel["id"]: kernel for kernel in of_type(run.records, "kernel")}
        launches = [launch for launch in run.launches if launch["name"].startswith("triton_")]
        assert (
            launches and [each for each in of_type(run.records, "notice") if each["kind"] == "triton"] == []
        )
        assert any("graph" in launch for launch in launches) == (mode == "reduce-overhead")
        for launch in launches:
            kernel = kernels[launch["kernel_id"]]
            assert "num_warps" in [each["name"] for each in kernel["constants"]], kernel
            assert kernel.get("read_only") or kernel.get("write_only"), kernel
            tensors = {each["name"]: each["tensor"] for each in launch["args"] if "tensor" in each}
            truths = passed[launch["name"]]
            dtypes = {name: each["dtype"] for name, each in tensors.items()}
            assert dtypes in [{name: dtype for name, (dtype, _) in each.items()} for each in truths], launch
            if options:
                assert all("access" in each for each in launch["args"] if "tensor" in each), launch
                assert {name: [each["dtype"], each.get("shape")] for name, each in tensors.items()} in truths
