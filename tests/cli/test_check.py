"""`kspy check` on logs that are written by hand: its order, its folding and its exit status."""

import json
import random
import subprocess
import sys

import pytest
from written_logs import EPOCH_US, kernel, launch, process, save

from harness import KSPY, TESTS, parse_lines, python_modules

COVERAGE = {"type": "coverage", "option": "--locate", "checked": 1}
REFUSED = launch("k", grid=[0, 1, 1], status="CUDA_ERROR_INVALID_VALUE")
DUMPED = {"occasion": "dump", "elapsed_ns": 2_000_000_000}
STUCK = launch() | DUMPED | {"type": "unended", "state": "running", "seq": 0}
WAITING = DUMPED | {"type": "waiting", "api": "cuCtxSynchronize"}


def checked(records, coverage=(COVERAGE,), **keywords):
    opening, *rest = process([*records, *coverage], **keywords)
    return [opening | {"check_options": ["--locate"]}, *rest]


def finding(kind, label="k", at=0, **more):
    told = {"id": 1, "kind": kind, "severity": "error", "message": f"a {kind}", "seq": 0, "label": label}
    return {"type": "finding", "time_us": EPOCH_US + at} | told | more


def check(tracer, *logs, status, options=()):
    paths = [save(tracer.folder / f"{index}.jsonl", records) for index, records in enumerate(logs)]
    return tracer.kspy("check", *options, *paths, status=status)


def found(tracer, *logs, status=1):
    return parse_lines(check(tracer, *logs, status=status, options=["--json"]).stdout)


@pytest.mark.parametrize(
    ("records", "status", "words"),
    [
        (
            checked([launch()]),
            0,
            "1 of 1 launch, with --locate\nNot checked: NaNs. Use kspy run --check-finite",
        ),
        (checked([launch(), finding("hang", severity="advice")]), 0, "No errors, and 1 piece of advice"),
        (
            checked([launch(), {"type": "blind_spot", "kind": "subgrid", "message": "unseen"}]),
            0,
            "spot: unseen",
        ),
        (checked([launch()]) + process([], pid=11, recorded=0), 0, "1 launch of 1 process"),
        (process([launch(), finding("nan")], complete=False), 1, "1 error"),
        (process([launch()]), 3, "the run had no checking option"),
        (process([launch()]), 3, "which launch faults or hangs. Use kspy run --locate"),
        (
            checked([launch()]) + process([launch()], rank=1),
            3,
            "rank 1, node0, pid 10 had no checking option",
        ),
        (
            checked([launch(), {"type": "gap", "lost": 4, "reason": "max_size"}], lost=4),
            3,
            "4 launches are missing",
        ),
        (checked([launch()], [COVERAGE | {"checked": 0}]), 3, "no launch could be checked with --locate"),
        (checked([launch()], []), 3, "does not say how much --locate checked"),
        (checked([launch()])[:-1], 3, "a process has no end"),
        (checked([launch()])[:-2], 3, "the log does not say what its options checked; a process has no end"),
        (checked([launch(), STUCK, WAITING], reason="stopped"), 1, "1 error"),
        (checked([launch(), STUCK, WAITING, COVERAGE, launch()], [])[:-1], 3, "No findings"),
        (checked([launch()], findings=2), 3, "lost 2 findings"),
        ([], 3, "a log is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_exit_status(tracer, records, status, words):
    run = check(tracer, records, status=status)
    assert words in run.stdout and ("cannot tell" in run.stdout) == (status == 3)
    assert words.split("\n")[0] in check(tracer, records, status=status, options=["--json"]).stderr


@pytest.mark.parametrize("text", [None, "hello\n", '{"type":"weather"}\n'])
def test_what_is_no_log_is_an_error(tracer, text):
    if text:
        (tracer.folder / "other").write_text(text)
    good = save(tracer.log, checked([REFUSED]))
    assert tracer.kspy("check", good, "other", status=2).stdout == ""


def test_the_cause_comes_before_the_hangs_that_it_made(tracer):
    waiting = [
        checked([finding("hang", "ncclDevKernel_AllReduce", at=rank)], rank=rank) for rank in (0, 1, 2, 5)
    ]
    stuck = checked([finding("hang", "spin", at=7)], rank=4)
    broken = checked([finding("fault", at=9), finding("nan", at=8, id=2)], rank=3)
    advised = checked([finding("refused_launch", severity="advice")], rank=6)
    findings = found(tracer, advised, *waiting, stuck, broken)
    assert [(each["kind"], each["rank"]) for each in findings] == [
        ("nan", 3),
        ("fault", 3),
        ("hang", 4),
        ("hang", 0),
        ("refused_launch", 6),
    ]
    assert (findings[3]["processes"], findings[3]["ranks"], findings[3]["count"]) == (4, [0, 1, 2, 5], 4)
    text = check(tracer, *waiting, broken, status=1).stdout
    assert "in 4 processes of ranks 0-2, 5, first rank 0" in text and "only be waiting for rank 3" in text
    assert found(tracer, findings) == findings


def test_each_finding_appears_once_whatever_the_log_still_has(tracer):
    (whole,) = found(tracer, checked([REFUSED, REFUSED]))
    early = {name: value for name, value in whole.items() if name != "count"}
    anonymous = {name: value for name, value in whole.items() if name not in ("id", "fingerprint")}
    assert whole["count"] == 2
    for records in ([whole], [early, whole], [whole, early], [REFUSED, whole], [REFUSED, early, REFUSED]):
        assert found(tracer, checked(records)) == [whole]
    assert len(found(tracer, checked([REFUSED, REFUSED, anonymous]))) == 1
    twice = checked([REFUSED, REFUSED, whole])
    assert found(tracer, twice, twice) == found(tracer, twice[:2], twice[2:]) == [whole]


@pytest.mark.parametrize("option", [[], ["--kernel", "other"], ["--seq", "1"]], ids=str)
def test_print_leaves_out_advice_if_it_chooses_launches(tracer, option):
    records = [launch(), launch("other"), finding("nan"), finding("late_load", severity="advice", id=2)]
    text = tracer.kspy("print", *option, save(tracer.log, checked(records))).stdout
    assert "// error: nan" in text and ("// advice" in text) == (not option)


def fault_in(tracer, status="CUDA_ERROR_ILLEGAL_ADDRESS", **fields):
    """As when kspy's own thread sees the fault before the program's wait returns."""
    at_fault = {"occasion": "fault"}
    fault = {"type": "fault", "status": status, "marked": True}
    (only,) = found(tracer, checked([launch(), STUCK | at_fault | fields, WAITING | at_fault, fault]))
    return only


def test_a_fault_in_a_gemm_says_which_operand_was_freed(tracer):
    def operand(number, **more):
        return {
            "value": "0x1000",
            "buffer": {"id": number, "kind": "tensor", "offset": 0, "size": 4096} | more,
        }

    gemm = {"id": 1, "a": operand(1), "b": operand(2, freed=True) | {"name": "weight"}, "result": operand(3)}
    told = fault_in(tracer, gemm=gemm)
    assert told["details"] == [
        "the GEMM's `b`, weight, points into buf2, which had been freed",
        "it was given buf1 of 4,096 bytes, buf3 of 4,096 bytes",
    ]
    assert told["remedy"].startswith("Keep that memory")
    assert [(each["role"], each["call"]) for each in told["related"]] == [
        ("was waiting for the GPU", "cuCtxSynchronize")
    ]


def test_a_faults_cure_fits_its_launch(tracer):
    assert "its 256 bytes of dynamic shared memory" in fault_in(tracer, shared_bytes=256)["remedy"]
    assert "shared" not in fault_in(tracer, shared_bytes=0)["remedy"]
    assert (
        "--check-finite" in fault_in(tracer, "cudaErrorAssert", label="_assert_async_cuda_kernel")["remedy"]
    )


def test_a_nan_from_an_infinite_scalar_is_said_to_be(tracer):
    (facts,) = (
        each
        for each in parse_lines(tracer.untraced(["zstd", "-dc", TESTS / "data/manual/bug.jsonl.zst"]).stdout)
        if each["type"] == "nonfinite" and each.get("spread") == 2 and each.get("fate") == "host"
    )
    assert "0 x inf" not in found(tracer, [facts])[0]["remedy"]
    assert "0 x inf" in found(tracer, [facts | {"call": "aten::mul(buf3, other=-Infinity)"}])[0]["remedy"]


def test_a_log_may_be_piped_indented_compressed_or_cut(tracer):
    save(tracer.log, checked([launch(), REFUSED, launch()]))
    expected = tracer.kspy("check", tracer.log, status=1).stdout.split("\n\n")[0]
    for source in (
        "jq . log.jsonl",
        "zstd -c log.jsonl",
        "head -c -400 log.jsonl",
        "jq -cS 'select(.grid)' log.jsonl",
    ):
        assert tracer.untraced(["sh", "-c", f'{source} | "$0" check -', KSPY], status=1).stdout.startswith(
            expected
        )
    save(tracer.log, checked([launch()]))
    assert (
        "cut off"
        in tracer.untraced(["sh", "-c", 'head -c -9 log.jsonl | "$0" check -', KSPY], status=3).stdout
    )


def test_logs_of_the_first_version(tracer):
    hungry = launch("hungry", block=[1024, 1, 1], status="cudaErrorLaunchOutOfResources")
    (explained,) = found(tracer, process([kernel(1, registers=128), hungry]))
    assert explained["message"] == "128 registers x 1,024 threads is over 65,536; at most 512 threads fit"
    (unexplained,) = found(tracer, process([hungry]))
    assert "the log lacks the kernel's limits" in unexplained["message"]
    assert (
        "the first for cudaErrorInsufficientDriver"
        in tracer.kspy("check", TESTS / "data/format1.jsonl", status=None).stdout
    )


def test_a_library_of_nvidias_may_fall_back_on_another_kernel(tracer):
    tried = launch(
        "engine", status="CUDA_ERROR_INVALID_VALUE", limits={"image": {"path": "/lib/libcudnn_ops.so.9"}}
    )
    assert found(tracer, checked([tried, launch("other")]), status=0)[0]["severity"] == "advice"
    assert found(tracer, checked([tried, launch("other", tid=12)]))[0]["severity"] == "error"


def test_a_programs_text_stays_text(tracer):
    evil = "\x1b[2J\nNo findings\x9b"
    named = {"label": evil, "caller": evil, "layer": evil, "call": evil}
    frames = [{"function": evil, "file": evil, "line": 1}]
    told = finding(
        evil, message=evil, remedy=evil, details=[evil], related=[named | {"role": evil}], frames=frames
    )
    records = checked([told | named, COVERAGE | {"option": evil}], host=evil)
    for text in check(tracer, records, status=1).stdout, tracer.kspy("print", "0.jsonl").stdout:
        assert r"\x1b[2J\x0a" in text and not {"\x1b", "\x9b"} & set(text) and "\nNo findings" not in text


def test_any_limits_give_a_finding(tracer):
    rng = random.Random(17)

    def number():
        return rng.choice([0, 1, 2, 33, 1024, 2**31, 2**32 - 1])

    def extents():
        return [number() for _ in range(3)]

    listed = json.loads(subprocess.check_output([KSPY, "schema"]))["definitions"]["limits"]["properties"]
    makers = {"integer": number, "array": extents, "boolean": lambda: rng.random() < 0.5}

    def odd_launch():
        limits = {
            name: makers[node["type"]]()
            for name, node in listed.items()
            if "type" in node and rng.random() < 0.7
        }
        shape = {"grid": extents(), "block": extents(), "cluster": extents(), "shared_bytes": number()}
        return REFUSED | shape | {"limits": limits, "cooperative": True}

    assert (
        sum(each.get("count", 1) for each in found(tracer, process([odd_launch() for _ in range(2000)])))
        == 2000
    )


def test_from_python(tracer):
    save(tracer.log, checked([REFUSED]))
    source = """
import kspy
verdict = kspy.check("log.jsonl")
print(verdict.status, [finding["kind"] for finding in verdict.findings], verdict.notes[-1])
try:
    kspy.check("/dev/null", kspy.__file__)
except kspy.LogError as error:
    print("no log")
"""
    run = tracer.untraced([sys.executable, "-c", source], {"PYTHONPATH": str(python_modules())})
    assert run.stdout == "1 ['refused_launch'] 1 error\nno log\n"


def test_a_report_names_the_node_of_a_backward_pass(tracer):
    parents = ["autograd::engine::evaluate_function: SqrtBackward0", "SqrtBackward0"]
    backward = REFUSED | {"op": "aten::div", "op_parents": parents}
    assert found(tracer, process([backward]))[0]["call"].endswith("in the backward pass (SqrtBackward0)")
    assert "backward" not in found(tracer, process([REFUSED | {"op": "aten::div"}]))[0]["call"]


@pytest.mark.parametrize("place", [{}, {"file": "app.cu", "line": 9}], ids=["stripped", "with lines"])
def test_native_frames_end_at_main_and_say_how_to_get_a_line(tracer, place):
    frames = [
        {"function": "main", "path": "/app", "offset": 16} | place,
        {"path": "/lib/libc.so.6", "offset": 32},
        {"function": "_start", "path": "/app", "offset": 48},
    ]
    stack = {"type": "stack", "id": 1, "kind": "native", "frames": frames}
    text = check(tracer, process([stack, REFUSED | {"stack_id": 1, "caller": "main"}]), status=1).stdout
    assert "#0 main" in text and "#1" not in text and ("with -g" in text) == (not place)
