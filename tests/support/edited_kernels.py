"""A kernel to capture and edit. tests/programs/mock/edited_kernels.cpp does the same on the mock."""

import functools
import hashlib
import json
import subprocess
import tempfile
import textwrap
from pathlib import Path

import pytest

from harness import NVCC, read_log, script

SCALED = "_Z6scaledPfS_if"
FLAWS = {
    "close": "out[at] *= 1 + 1e-6f;",
    "wrong": "out[at] += at == 1 ? 0.25f : at == 2 ? 0.5f : 0;",
    "nan": "if (at == 3) out[at] = NAN;",
    "writes_input": "if (at == 0) in[0] = 7;",
    "overruns": "if (at == 0) out[count + 1] = 0;",
    "underruns": "if (at == 0) out[-1] = 0;",
    "faults": "*reinterpret_cast<volatile float*>(8) = 0;",
    "needs_shared": "extern __shared__ volatile float room[]; room[10000] = 1;",
    "varies": "out[at] *= 1 + 1e-6f * (clock64() / 32 % 7);",
    "slow": "__nanosleep(20000);",
}
START = f"""
start()
code = open("original.cubin", "rb").read()
data, out = upload(floats(*range(1, 9))), upload(bytes(32))
def scale(source, target, count=8, factor=3, name="{SCALED}"):
    assert launch(load(name, code), source, target, count, floats(factor), grid=8) == 0
    IS_MOCK or library.cuCtxSynchronize()
"""


def source(flaw="", heading="__global__ void scaled(float* in, float* out, int count, float factor)"):
    """The mock knows a flaw by the empty kernel that is named after it."""
    return f"""
{heading} {{
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= count) return;
  out[at] = in[at] * factor;
  {FLAWS.get(flaw, "")}
}}
__global__ void flaw_{flaw}() {{}}
"""


def architecture(tracer):
    return "native" if getattr(tracer, "is_real", False) else "sm_90"


@functools.cache
def compiled(text, target="sm_90", kind="cubin"):
    if not NVCC:
        pytest.skip("needs nvcc")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cu").write_text(text)
        subprocess.check_call([NVCC, f"-{kind}", f"-arch={target}", "k.cu", "-o", "k.out"], cwd=folder)
        return Path(folder, "k.out").read_bytes()


def cubin(tracer, text, name="edited.cubin"):
    (tracer.folder / name).write_bytes(compiled(text, architecture(tracer)))
    return name


def capture(tracer, work="scale(data, out)", text=None, options=None):
    cubin(tracer, text or source(), "original.cubin")
    tracer.log = tracer.folder / "cap/log.jsonl"
    options = {"output": None, "capture": "cap"} | (options or {})
    return tracer.trace(script(START + textwrap.dedent(work)), options, {"MOCK_MAY_WAIT": "1"})


def rewrite(tracer, change):
    """Calls `change` with each record of the capture."""
    records = read_log(tracer.log)
    for record in records:
        change(record)
    tracer.log.write_text("".join(json.dumps(record) + "\n" for record in records))


def keep_only_hashes(record):
    for result in record.get("results", []):
        del result["pieces"]


def with_tensors(*tensors):
    """For `rewrite`: gives the first pointers these tensors, as PyTorch would."""

    def change(record):
        for entry, tensor in zip(record["args"] if record["type"] == "launch" else [], tensors, strict=False):
            entry["tensor"] = dict(zip(("dtype", "shape", "strides"), tensor, strict=False))

    return change


def fingerprint(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}
