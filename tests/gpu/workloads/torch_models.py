"""Runs a small model, and writes what PyTorch says of its tensors to truth.json.

Usage: torch_models.py llama|generate|resnet|vit eager|compiled|logged
The last step is the NVTX range `step`. Under `logged`, each operator is a range too, named by its number.
"""

import contextlib
import json
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

name, mode = sys.argv[1:]
operators = []


class Logging(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with torch.cuda.nvtx.range(str(len(operators))):
            result = function(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, torch.Tensor)]
        operators.append(
            [
                [each.data_ptr(), str(each.dtype)[6:], list(each.shape), list(each.stride())]
                for each in tensors
            ]
        )
        return result


torch.manual_seed(0)
with torch.device("cuda"):
    if name in ("llama", "generate"):
        import transformers

        sizes = {"vocab_size": 8192, "hidden_size": 2048, "intermediate_size": 5632}
        heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=2)
        ).bfloat16()
        inputs = torch.randint(0, 8192, (4, 1024))
    else:
        from torchvision import models

        model = models.resnet18() if name == "resnet" else models.VisionTransformer(224, 16, 2, 4, 256, 1024)
        inputs = torch.randn(16, 3, 224, 224)
run = torch.compile(model) if mode == "compiled" else model
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def step():
    if name == "generate":
        model.generate(inputs[:, :64], max_new_tokens=8, do_sample=True, top_p=0.9, pad_token_id=0)
        return
    loss = (
        run(inputs, labels=inputs, use_cache=False).loss if name == "llama" else run(inputs).square().mean()
    )
    loss.backward()
    if name == "llama":
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


step()
with torch.cuda.nvtx.range("step"), Logging() if mode == "logged" else contextlib.nullcontext():
    step()
torch.cuda.synchronize()
weights = {name: [each.data_ptr(), each.nbytes] for name, each in model.named_parameters()}
Path("truth.json").write_text(json.dumps({"operators": operators, "weights": weights}))
