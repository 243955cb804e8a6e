"""A small model, and builds of it that sum in other orders or have a wrong `eps`. It runs on any device."""

import torch


class Norm(torch.nn.Module):
    def __init__(self, build, eps):
        super().__init__()
        self.build, self.eps = build, eps

    def forward(self, x):
        if "flipped" in self.build:
            variance = x.flip(-1).pow(2).mean(-1, keepdim=True)
        elif "halves" in self.build:
            variance = x.pow(2).view(len(x), 2, -1).sum(-1).sum(-1, keepdim=True) / x.shape[-1]
        else:
            variance = x.pow(2).mean(-1, keepdim=True)
        shifted = variance + self.eps  # eps
        return x * shifted.rsqrt()


class Block(torch.nn.Module):
    def __init__(self, build, eps):
        super().__init__()
        self.build = build
        self.norm = Norm(build, eps)
        self.weight = torch.nn.Parameter(torch.randn(64, 64) / 8)

    def forward(self, x):
        normal = self.norm(x)
        if "halves" in self.build:
            return normal[:, :32] @ self.weight[:32] + normal[:, 32:] @ self.weight[32:] + x
        return normal @ self.weight + x


class Model(torch.nn.Module):
    """`build` has any of the words flipped, halves, eps and longer."""

    def __init__(self, build):
        super().__init__()
        torch.manual_seed(0)
        self.input = torch.randn(8, 64)
        count = 4 if "longer" in build else 3
        blocks = (Block(build, 0.1 if "eps" in build and index == 1 else 1e-5) for index in range(count))
        self.layers = torch.nn.ModuleList(blocks)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x
