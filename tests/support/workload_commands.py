"""Commands that run real frameworks. They skip the test if the framework is missing."""

import importlib.util
import sys

import pytest

from harness import TESTS

WORKLOADS = {
    "torch_gpt2.py": "transformers",
    "torch_resnet.py": "torchvision",
    "torch_graphs.py": "torch",
    "torch_libraries.py": "torch",
    "jax_mlp.py": "jax",
    "triton_add.py": "triton",
    "cupy_numba.py": "cupy",
    "cuda_python_nvrtc.py": "cuda",
}


# Those that only some tests run.
NEEDS = WORKLOADS | {
    "torch_faults.py": "triton",
    "torch_healthy.py": "triton",
    "torch_infer.py": "transformers",
    "torch_llama.py": "transformers",
    "torch_models.py": "transformers",
    "torch_mlp.py": "torch",
    "torch_nans.py": "triton",
    "torch_pairs.py": "triton",
    "torch_strays.py": "triton",
    "torch_streams.py": "triton",
    "triton_rms.py": "triton",
    "tvm_mlp.py": "tvm",
}


def workload(name):
    if importlib.util.find_spec(NEEDS[name]) is None:
        pytest.skip(f"needs the Python package {NEEDS[name]}")
    return [sys.executable, TESTS / "gpu/workloads" / name]


def torch_script(tracer, source):
    workload("torch_graphs.py")
    path = tracer.folder / "train.py"
    path.write_text("import torch\n" + source)
    return [sys.executable, path]
