"""The torchrun command of docs/command-line.md."""

import socket
import sys

import pytest

from doc_pages import code_blocks, shell_environment
from harness import of_type, read_log
from workload_commands import torch_script

pytestmark = pytest.mark.gpu


def test_torchrun_gives_each_rank_its_log(tracer):
    source = """
import os
x = torch.ones(100, device="cuda")
for _ in range(3 + int(os.environ["RANK"])):
    x.cos_()
torch.cuda.synchronize()
"""
    torch_script(tracer, source)
    (command,) = code_blocks("command-line.md", "sh")["torchrun"]
    # This Python's torchrun, on a free port, since other tests run beside it.
    torchrun = f"{sys.executable} -m torch.distributed.run --standalone --local-addr=127.0.0.1"
    # As under `srun torchrun`, where Slurm's number is the machine's.
    env = shell_environment(tracer) | {"SLURM_PROCID": "7"}
    tracer.untraced(["sh", "-c", command.replace("torchrun", torchrun)], env)
    for rank in (0, 1):
        records = read_log(tracer.folder / f"logs/{socket.gethostname()}-{rank}.jsonl.zst")
        assert {record["rank"] for record in records} == {rank} and records[-1]["complete"]
        labels = [launch["label"] for launch in of_type(records, "launch")]
        assert labels == ["fill<float>"] + ["cos<float>"] * (3 + rank)
