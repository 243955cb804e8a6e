"""One forward pass with random weights. Usage: torch_infer.py resnet|gpt2"""

import sys

import torch

torch.manual_seed(0)
with torch.inference_mode():
    if sys.argv[1] == "resnet":
        from torchvision.models import resnet18

        output = resnet18().eval().cuda()(torch.randn(8, 3, 224, 224).cuda())
    else:
        from transformers import GPT2Config, GPT2LMHeadModel

        output = GPT2LMHeadModel(GPT2Config()).eval().cuda()(torch.randint(0, 50257, (1, 128)).cuda()).logits
    print(f"sum {output.sum().item():.4f}")
