"""The commands of docs/command-line.md under the real launchers. torchrun's is in tests/gpu."""

import os
import shutil
import socket

import pytest

from doc_pages import code_blocks, shell_environment
from harness import of_type, read_log
from training_job import TRAIN

COMMANDS = code_blocks("command-line.md", "sh")
ON_THIS_MACHINE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


def check_two_ranks(tracer, launcher, env, rank_source):
    shutil.copy(TRAIN, tracer.folder)
    tracer.untraced(["sh", "-c", *COMMANDS[launcher]], shell_environment(tracer) | env)
    logs = sorted(tracer.folder.glob("logs/*"))
    assert [log.name for log in logs] == [f"{socket.gethostname()}-{rank}.jsonl.zst" for rank in (0, 1)]
    for rank, launches in enumerate((39, 41)):
        records = read_log(logs[rank])
        assert {record["rank"] for record in records} == {rank}
        assert records[0]["rank_source"] == rank_source
        assert len(of_type(records, "launch")) == launches and records[-1]["complete"]


def test_mpirun(mock):
    check_two_ranks(mock, "mpirun", ON_THIS_MACHINE, "OMPI_COMM_WORLD_RANK")


@pytest.mark.skipif("TEST_SLURM_CONF" not in os.environ, reason="needs TEST_SLURM_CONF, of a one-node Slurm")
def test_srun(mock):
    check_two_ranks(mock, "Slurm", {"SLURM_CONF": os.environ["TEST_SLURM_CONF"]}, "SLURM_PROCID")
