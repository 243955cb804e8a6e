"""One forward pass of a three-layer MLP, whose weights and input are copied from the host.

Given a folder, it saves each tensor's bytes there under the tensor's name.
"""

import sys
from pathlib import Path

import torch
from torch.nn import Linear, ReLU, Sequential

torch.manual_seed(0)
model = Sequential(Linear(96, 256), ReLU(), Linear(256, 128), ReLU(), Linear(128, 10))
tensors = {name: weight.clone() for name, weight in model.state_dict().items()} | {"x": torch.randn(32, 96)}
with torch.no_grad():
    tensors["y"] = model.cuda()(tensors["x"].cuda()).cpu()
print(f"sum {tensors['y'].sum():.3f}")

if len(sys.argv) > 1:
    for name, tensor in tensors.items():
        Path(sys.argv[1], name).write_bytes(tensor.numpy().tobytes())
