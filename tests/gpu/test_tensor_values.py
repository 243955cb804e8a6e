"""--values and --stats on real kernels: the data is that of PyTorch's tensors."""

import json

import numpy
import pytest

from harness import entries
from workload_commands import torch_script

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("healthy")]


def data_at(launches, address):
    """Of the last pointer to that address."""
    pointers = [entry for launch in launches for entry in entries(launch) if "data" in entry]
    found = [entry["data"] for entry in pointers if int(entry["value"], 16) == address]
    assert found, f"no pointer to {address:#x} has data in {[launch['label'] for launch in launches]}"
    return found[-1]


def test_statistics_are_of_exactly_the_elements(tracer):
    source = """
import json, torch.nn.functional as F
x = torch.arange(15.0, device="cuda").reshape(3, 5)
big = torch.arange(10000.0, device="cuda").reshape(100, 100)
image = torch.randn(2, 8, 6, 6, device="cuda").contiguous(memory_format=torch.channels_last)
weight = torch.randn(8, 8, 3, 3, device="cuda").contiguous(memory_format=torch.channels_last)
pool, rows = torch.ones(3 << 28, device="cuda"), torch.tensor([2, 0], device="cuda")
cases = {
    "dense": (x, lambda a: a + 1),
    "transposed": (x.T, lambda a: a + 1),
    "sliced": (big[2:5, 10:15], lambda a: a * 2),
    "broadcast": (x[1].expand(4, 5), lambda a: a * 2),
    "no dimensions": (x[1, 2], torch.neg),
    # ATen would split a span of over 2 GiB between two kernels.
    "pool": (pool[: 6 << 26 : 1 << 26], torch.neg),
    "sum": (x, lambda a: a.sum(1)),
    "softmax": (x, lambda a: a.softmax(-1)),
    "layer norm": (x, lambda a: F.layer_norm(a, (5,))),
    "bfloat16": (x.bfloat16(), torch.sigmoid),
    "cat": (x, lambda a: torch.cat([a, big[:2, :5]])),
    "index": (x, lambda a: a[rows]),
    "convolution": (image, lambda a: F.conv2d(a, weight, padding=1)),
}
def describe(tensor):
    numbers = tensor.cpu().double()
    statistics = [each.item() for each in (numbers.min(), numbers.max(), numbers.mean())]
    return [tensor.data_ptr(), list(tensor.shape), statistics]
truth = {}
for name, (given, function) in cases.items():
    with torch.cuda.nvtx.range("case"), torch.cuda.nvtx.range(name):
        result = function(given)
    truth[name] = [describe(given), describe(result)]
# Here it does split, and the second kernel's pointers are into the middle of their tensors.
given = pool[:: 1 << 27]
with torch.cuda.nvtx.range("case"), torch.cuda.nvtx.range("split"):
    result = given.neg()
truth["split"] = [describe(given), describe(given[3:]), describe(result[3:])]
print(json.dumps(truth))
"""
    run = tracer.trace(torch_script(tracer, source), {"tensors": True, "stats": True, "range": "case"})
    wrong = []
    for name, tensors in json.loads(run.stdout).items():
        for address, shape, statistics in tensors:
            data = data_at([launch for launch in run.launches if name in launch["ranges"]], address)
            shown = [data.get("after", {}).get(key) for key in ("min", "max", "mean")]
            # An operator may hand its kernel a view with axes of one element added.
            is_shaped = [size for size in data.get("shape", [0]) if size != 1] == shape
            if not is_shaped or "whole_range" in data or shown != pytest.approx(statistics, abs=1e-6):
                wrong.append((name, shape, statistics, data))
    assert wrong == []


def test_saved_attention_adds_up_in_numpy(tracer):
    source = """
import json
from torch.nn.attention import SDPBackend, sdpa_kernel
kept = {}
class Attention(torch.nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.qkv, self.backend = torch.nn.Linear(256, 768), backend
    def forward(self, x):
        q, k, v = self.qkv(x).view(2, 128, 3, 4, 64).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(self.backend):
            y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        kept[self] = q, k, v, y
        return x + y.transpose(1, 2).reshape(2, 128, 256)
backends = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
model = torch.nn.Sequential()
model.layers = torch.nn.Sequential(*map(Attention, backends))
model.cuda().half()(torch.randn(2, 128, 256, device="cuda").half())
print(json.dumps([[each.data_ptr() for each in kept[layer]] for layer in model.layers]))
"""
    run = tracer.trace(torch_script(tracer, source), {"layer": "layers", "values": "data"})
    for index, addresses in enumerate(json.loads(run.stdout)):
        launches = [
            each for each in run.launches if each["layer"] == f"layers.{index}" and "attention" in each["op"]
        ]
        saved = [data_at(launches, address) for address in addresses]
        assert all(sorted(data["shape"]) == [2, 4, 64, 128] and "inferred" not in data for data in saved), (
            saved
        )
        arrays = [numpy.load(tracer.folder / data["after"]["file"]).astype(float) for data in saved]
        # Some of the operators take the length before the heads.
        q, k, v, out = (each.swapaxes(1, 2) if each.shape[1] == 128 else each for each in arrays)
        weights = numpy.tril(numpy.exp(q @ k.swapaxes(2, 3) / 8))
        expected = weights / weights.sum(-1, keepdims=True) @ v
        numpy.testing.assert_allclose(out, expected, atol=5e-3, err_msg=f"{launches[-1]['op']}: {saved}")
