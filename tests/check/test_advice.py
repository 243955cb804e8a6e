"""Why the GPU was idle. The logs are written here, so no test depends on a clock."""

import json

import pytest

from harness import findings_in, of_type, parse, script


class Timeline:
    """A process whose calls take 10 us each."""

    def __init__(self, is_timed=False):
        self.is_timed = is_timed
        self.now, self.gpu_until, self.serial, self.seq = 1_000_000, 0, 0, 0
        self.kernels, self.lines, self.records = set(), {}, []
        self.add("process", format=1, command=[], versions={"kspy": "0"}, check_options=["--check"])

    def add(self, kind, **fields):
        self.records.append(
            {"type": kind, "process": "p", "host": "h", "pid": 1, "rank": 0, "time_us": self.now, **fields}
        )

    def call(self, kind, line, wait_us=None, **fields):
        waited = {} if wait_us is None else {"wait_ns": 1000 * wait_us}
        place = {"caller": f"train.py:{line}", "stack_id": self.lines.setdefault(line, len(self.lines) + 1)}
        self.add(kind, serial=self.serial, tid=1, device=0, stream=7, **place | waited | fields)
        self.serial += 1
        self.now += wait_us or 10

    def launch(self, line, label="gemm", gpu_us=100, variant=0, **fields):
        is_new = (label, variant) not in self.kernels
        self.kernels.add((label, variant))
        start = max(self.now, self.gpu_until)
        self.gpu_until = start + gpu_us
        times = {"gpu_start_us": start, "gpu_duration_ns": 1000 * gpu_us} if self.is_timed else {}
        submitted = self.now
        self.call("work", line, api="cuLaunchKernel", seq=self.seq, label=label, new_kernel=is_new, **fields)
        self.add(
            "launch", seq=self.seq, label=label, grid=[1, 1, 1], block=[1, 1, 1], time_us=submitted, **times
        )
        self.seq += 1

    def synchronize(self, line, **fields):
        wait_us = max(self.gpu_until - self.now, 1)
        self.call("sync", line, wait_us, action="synchronize", api="cuStreamSynchronize", **fields)

    def read(self, line, op):
        self.call("work", line, api="cuMemcpyDtoHAsync", label="copy", transfer="to_host")
        self.synchronize(line, op=op)

    def upload(self, line, wait_us):
        self.call(
            "work",
            line,
            wait_us,
            api="cuMemcpyHtoDAsync",
            label="copy",
            transfer="from_pageable",
            op="aten::to",
        )
        self.synchronize(line, op="aten::to")

    def advice(self, tracer):
        self.add("coverage", option="--check", checked=self.seq)
        self.add("end", recorded=self.seq, filtered=0, lost=0, complete=True, reason="exit")
        tracer.log.write_text("".join(json.dumps(record) + "\n" for record in self.records))
        return parse(tracer.kspy("check", "--json", tracer.log).stdout)


def idle_job(is_timed):
    job = Timeline(is_timed)
    for _ in range(8):
        job.upload(3, 2000)  # The model's weights.
    for _ in range(6):
        job.now += 10_000
        job.upload(9, 7000)
        job.launch(10, gpu_us=20_000)
        job.read(11, "aten::nonzero")
        job.launch(12, "mean", gpu_us=500)
        job.read(13, "aten::item")
        job.launch(14, "step")
    job.read(20, "aten::item")
    return job


def summary(advice):
    return [(each["kind"], each["caller"].removeprefix("train.py:"), each.get("count")) for each in advice]


def test_without_times_it_ranks_by_the_hosts_waits(tracer):
    advice = idle_job(False).advice(tracer)
    assert summary(advice) == [("host_sync", "11", 6), ("host_sync", "9", 5), ("host_sync", "13", 6)]
    assert advice[0]["message"].startswith("the host waited 120ms")
    assert advice[1]["message"].endswith("in aten::to (a copy from pageable memory)")
    assert "pin_memory" in advice[1]["remedy"]


def test_with_times_it_ranks_by_the_gpus_idle_time(tracer):
    advice = idle_job(True).advice(tracer)
    assert summary(advice)[:2] == [("host_busy", "14", 4), ("host_sync", "9", 5)]
    assert advice[0]["lost_ns"] == 4 * (10_010 - 100) * 1000
    assert advice[0]["related"][0]["caller"] == "train.py:9"
    assert sorted(summary(advice[2:])) == [("host_sync", "11", 6), ("host_sync", "13", 6)]
    assert all("lost_ns" not in each and "too briefly to measure" in each["message"] for each in advice[2:])


def test_a_slow_loader_after_a_wait_needs_no_times(tracer):
    job = Timeline()
    for _ in range(5):
        job.launch(10)
        job.synchronize(11)
        job.now += 10_000
    busy = job.advice(tracer)[0]
    assert (busy["kind"], busy["count"], busy["lost_ns"]) == ("host_busy", 4, 40_000_000)
    assert busy["message"].endswith("while the host went from train.py:11 to train.py:10")


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_slow_start_does_not_hide_a_slow_loader(tracer, is_timed):
    job = Timeline(is_timed)
    job.launch(2)
    job.launch(2)
    job.now += 5_000_000
    for _ in range(10):
        job.launch(10)
        job.synchronize(11)
        job.now += 10_000
    assert [each for each in summary(job.advice(tracer)) if each[0] == "host_busy"] == [
        ("host_busy", "11", 9)
    ]


def test_a_synchronize_that_costs_next_to_nothing_gets_no_advice(tracer):
    job = Timeline()
    for _ in range(5):
        job.launch(10)
        job.synchronize(11)
        job.launch(12, gpu_us=50_000)
        job.read(13, "aten::item")
    assert summary(job.advice(tracer)) == [("host_sync", "13", 5)]


def test_a_host_that_runs_ahead_of_the_gpu_gets_no_advice(tracer):
    job = Timeline(True)
    for _ in range(20):
        job.launch(10, gpu_us=30_000)
        job.now += 10_000
    job.synchronize(11)
    assert job.advice(tracer) == []


def training(job, steps, variant=0):
    """A loop over layers lies within each step, and each kernel takes long to load."""
    for _ in range(steps):
        for line, label in [(5, "attention"), (6, "mlp")] * 12 + [(8, "head")] + [(9, "backward")] * 24:
            job.now += 0 if (label, variant * (label == "mlp")) in job.kernels else 50_000
            job.launch(line, label, variant=variant * (label == "mlp"))


def test_the_first_steps_loads_are_warm_up(tracer):
    job = Timeline()
    for _ in range(200):
        job.launch(2, "normal")
    training(job, 5)
    assert job.advice(tracer) == []


def test_an_optimizer_that_makes_its_state_is_warm_up(tracer):
    job = Timeline()
    for step in range(2):
        training(job, 1)
        for _ in range(20 * (step == 0)):
            job.launch(11, "fill", stack_id=100)
        job.now += 50_000 * (step == 0)
        job.launch(11, "adam")
    assert job.advice(tracer) == []


def test_an_autotuner_is_part_of_its_kernels_load(tracer):
    job = Timeline()
    training(job, 4)
    job.add("stack", id=100, frames=[{"function": "do_bench", "file": "testing.py", "line": 1}])
    job.now += 700_000
    for trial in range(5):
        job.synchronize(6, stack_id=100)
        job.launch(6, "mlp", variant=trial + 1, stack_id=100)
    training(job, 4, variant=1)
    (late,) = job.advice(tracer)
    assert (late["kind"], late["count"], late["lost_ns"] // 10**8) == ("late_load", 5, 7)


def test_a_kernel_that_is_compiled_again_is_a_late_load(tracer):
    job = Timeline()
    training(job, 4)
    training(job, 4, variant=1)
    (late,) = job.advice(tracer)
    assert (late["kind"], late["label"], late["caller"], late["seq"]) == (
        "late_load",
        "mlp",
        "train.py:6",
        4 * 49 + 1,
    )
    assert late["message"].startswith("mlp was compiled or loaded again after warm-up, and the host took 50")


def test_a_run_records_its_waits(mock):
    source = """
        from stream_work import *
        for _ in range(3):
            run("produce", None, data, COUNT)
            copy("DtoH", pageable(), data)
    """
    run = mock.trace(script(source), {"check": True})
    (advice,) = findings_in(run.records)
    assert (advice["kind"], advice["count"]) == ("host_sync", 3)
    assert advice["message"].endswith("in a copy to the host")
    assert [each["api"] for each in of_type(run.records, "sync")] == ["cuMemcpyDtoH"] * 3
    assert run.stderr.count("advice: host_sync") == 1
    assert "No errors, and 1 piece of advice" in mock.kspy("check", mock.log).stdout
