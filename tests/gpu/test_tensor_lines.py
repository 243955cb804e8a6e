"""What the readers make of --tensors on the real PyTorch."""

import re

import pytest

from harness import parse
from workload_commands import torch_script

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("healthy")]

STEP = """
from torch import nn
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act = nn.Linear(256, 512, bias=False), nn.GELU("tanh")
    def forward(self, x):
        return self.act(self.up(x)).float() * 0.25
model = Model().cuda().bfloat16()
x = torch.randn(128, 256, device="cuda", dtype=torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
with torch.cuda.nvtx.range("step"):
    model(x).sum().backward()
    optimizer.step()
torch.cuda.synchronize()
"""


def test_a_training_step_reads_as_a_person_would_say_it(tracer):
    tracer.trace(torch_script(tracer, STEP), {"tensors": True, "time": True})

    def printed(*options):
        return re.sub(r"buf\d+", "B", tracer.kspy("print", "--range=step", *options, tracer.log).stdout)

    text = printed()
    for line in (
        "up: aten::mm(B bfloat16[128, 256] @ up.weight bfloat16[512, 256].T) -> B bfloat16[128, 512]",
        "act: aten::gelu(B bfloat16[128, 512], approximate=tanh) -> B bfloat16[128, 512]",
        "aten::copy_(B bfloat16[128, 512]) -> B float32[128, 512]",
        "aten::mul(B float32[128, 512], other=0.25) -> B float32[128, 512]",
        "up backward: aten::mm(B bfloat16[128, 512].T @ B bfloat16[128, 256]) -> B bfloat16[512, 256]",
    ):
        assert line in text, text
    touching = printed("--tensor=up.weight")
    assert set(re.findall(r"aten::\w+", touching)) == {"aten::mm", "aten::_fused_adamw_"}, touching

    rows = parse(tracer.kspy("summary", "--json", "--by=layer", tracer.log).stdout)
    assert {row["layer"] for row in rows if row.get("gpu_time_ns")} == {"up", "act", None}, rows
