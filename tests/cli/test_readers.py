"""The readers, on a log of each format and on what users make of one."""

import bz2
import gzip
import json
import lzma
import random
import subprocess

import pytest
from written_logs import kernel, launch, process, save, timed

from harness import TESTS, parse

SAMPLE = TESTS / "data/format1.jsonl"
LOG = SAMPLE.read_bytes()


def through(*command):
    return subprocess.check_output(command, input=LOG)


def test_the_sample_with_origins_and_times(tracer):
    log = TESTS / "data/format1-origins.jsonl"
    first = "divide<<<4, 1>>>(buf1, buf2, 256, 2)  // 4.00us aten::addmm in step/forward at train.py:30"
    assert tracer.kspy("print", log).stdout.splitlines()[1] == first
    rows = parse(tracer.kspy("summary", "--json", "--by", "op", log).stdout)
    assert {row["op"]: row["gpu_time_ns"] for row in rows} == {
        None: 18000,
        "aten::addmm": 4000,
        "aten::mul_": 2000,
    }


def test_print(tracer):
    run = tracer.kspy("print", SAMPLE)
    assert run.stderr == "" and run.stdout.splitlines()[2:] == [
        "fill<half><<<4, 256>>>(0x0, 1000, 1.5) = cudaErrorInsufficientDriver",
        "axpy<float><<<4, 256>>>(1000, 2.5, 0x0, 0x0) = cudaErrorInsufficientDriver",
    ]


def test_summary_of_several_logs(tracer):
    rows = parse(tracer.kspy("summary", "--json", SAMPLE, "-", stdin=LOG.decode()).stdout)
    assert [(row["label"], row["count"], row["shapes"]) for row in rows] == [
        ("fill<float>", 4, 1),
        ("axpy<float>", 2, 1),
        ("fill<half>", 2, 1),
    ]
    first_row = tracer.kspy("summary", SAMPLE).stdout.splitlines()[1]
    assert first_row.split() == ["2", "50.0%", "2", "1", "?", "?", "fill<float>"]


SAME_LOG = {
    "crlf": lambda: LOG.replace(b"\n", b"\r\n"),
    "blank lines": lambda: b"\n" + LOG.replace(b"\n", b"\n \n\n"),
    "cr alone": lambda: LOG.replace(b"\n", b"\r"),
    "byte order mark": lambda: b"\xef\xbb\xbf" + LOG,
    "no last newline": LOG.rstrip,
    "jq": lambda: through("jq", "."),
    "jq with tabs and sorted keys": lambda: through("jq", "--tab", "-S", "."),
    "another list last": lambda: through("jq", "-c", "del(.grid) + {grid}"),
    "only launches": lambda: through("jq", "-c", 'select(.type == "launch")'),
    "newer types and fields": lambda: b'{"type":"new"}\n' + LOG.replace(b'"grid"', b'"new":[{}],"grid"'),
    "zstd": lambda: through("zstd", "-q"),
}


@pytest.mark.parametrize("form", SAME_LOG)
@pytest.mark.parametrize("command", ["print", "summary"])
def test_a_log_as_users_save_it(tracer, form, command):
    tracer.log.write_bytes(SAME_LOG[form]())
    run = tracer.kspy(command, tracer.log)
    assert (run.stdout, run.stderr) == (tracer.kspy(command, SAMPLE).stdout, "")


EVERY_READER = [
    "print",
    "summary --by op",
    "kernels",
    "diff",
    *(f"export --format {form}" for form in ("perfetto", "dot", "plan")),
]
POINTER = {"offset": 0, "size": 8, "value": "0x1000", "buffer": {"id": 1, "offset": 0, "size": 64}}
WITH_OP = process([launch(op="aten::mm", ranges=["step"], args=[POINTER])])


def answer(tracer, reader, rewrite):
    """`diff` compares with a log that lacks only the op and the ranges."""
    other = save(tracer.folder / "other", process([launch(args=[POINTER])]))
    save(tracer.log, [rewrite(each) if each["type"] == "launch" else each for each in WITH_OP])
    logs = [other, tracer.log] if reader == "diff" else [tracer.log]
    run = tracer.kspy(*reader.split(), *logs, status=None, text=False)
    return run.status, run.stdout, run.stderr


SAME_LAUNCH = {
    "fields after args": lambda record: (
        {key: record[key] for key in record if key not in ("op", "label", "ranges")}
        | {"op": record["op"], "label": record["label"], "ranges": record["ranges"], "notes": [{"a": 1}]}
    ),
    "fields between the lists that summary skips": lambda record: (
        {"type": "launch", "undecoded": [], "first_uses": []} | record
    ),
    "sorted keys": lambda record: json.loads(json.dumps(record, sort_keys=True)),
}


@pytest.mark.parametrize("reader", EVERY_READER)
def test_the_order_of_a_launchs_fields_means_nothing(tracer, reader):
    expected = answer(tracer, reader, dict)
    assert expected[0] != 2 and expected[1]
    for form, reorder in SAME_LAUNCH.items():
        assert answer(tracer, reader, reorder) == expected, form


@pytest.mark.parametrize("field", ["label", "grid", "block"])
@pytest.mark.parametrize("reader", EVERY_READER)
def test_all_readers_need_the_same_fields_of_a_launch(tracer, reader, field):
    status, _, stderr = answer(
        tracer, reader, lambda record: {key: record[key] for key in record if key != field}
    )
    assert (status, stderr.decode()) == (2, f'kspy: {tracer.log}:2: the record has no valid "{field}"\n')


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in list(value.values() if isinstance(value, dict) else value):
            yield from objects_in(inner)


def with_nulls(lines):
    """As DuckDB and Spark write a log back."""
    records = [json.loads(line) for line in lines]
    keys = {key for each in objects_in(records) for key in each} | {"cluster", "cubin", "on_host", "priority"}
    for each in objects_in(records):
        each |= dict.fromkeys(sorted(keys - each.keys()))
    return records


def with_floats(lines):
    """As pandas does."""
    return [json.loads(line, parse_int=float) for line in lines]


@pytest.mark.parametrize("form", [with_nulls, with_floats])
def test_a_log_that_went_through_a_table(tracer, form):
    lines = (TESTS / "data/capture1/log.jsonl").read_text().splitlines()
    struct = {"offset": 0, "size": 4, "fields": [{"offset": 0, "size": 4, "value": 3}]}
    more = process([launch(args=[struct])], filtered=2, lost=1)
    lines += map(json.dumps, more)
    first = json.loads(lines[0])["process"]

    def results():
        commands = [["print"], ["summary"], ["kernels"], ["export", "--format=dot"]]
        runs = [tracer.kspy(*command, tracer.log) for command in commands]
        plan = tracer.kspy("export", "--format=plan", "--process", first, tracer.log)
        return [(run.stdout, run.stderr) for run in runs], json.loads(plan.stdout)

    original = save(tracer.folder / "original", map(json.loads, lines))
    tracer.log.write_bytes(original.read_bytes())
    expected = results()
    save(tracer.log, form(lines))
    assert results() == expected
    assert "1 launch was lost" in tracer.kspy("diff", original, tracer.log, status=3).stderr


def test_pandas_writes_false_as_a_number(tracer):
    save(tracer.log, process([launch(wrote_nonfinite=2.0, clean_inputs=1.0)], complete=0.0, reason="stopped"))
    run = tracer.kspy("print", tracer.log)
    assert "from inputs with none" in run.stdout
    assert run.stderr == f"kspy: {tracer.log} is incomplete: records were lost (reason: stopped)\n"


def test_numbers_in_quotes(tracer):
    save(tracer.log, process([launch(grid=["2", "3", "1"], shared_bytes="1024", gpu_duration_ns="1500")]))
    run = tracer.kspy("print", tracer.log)
    assert (run.stdout, run.stderr) == ("k<<<(2, 3), 256, 1024>>>(...)  // 1.50us\n", "")


@pytest.mark.parametrize("reader", EVERY_READER)
def test_a_field_of_the_wrong_type_is_named(tracer, reader):
    warning = 'has a field of the wrong type in 1 record, first "{}" at line 2'
    assert warning.format("status").encode() in answer(tracer, reader, lambda each: each | {"status": 700})[2]
    if reader.split()[0] not in ("summary", "kernels"):
        assert (
            warning.format("args").encode() in answer(tracer, reader, lambda each: each | {"args": "[]"})[2]
        )


NOT_A_LOG = {
    "a bare NaN is not JSON": lambda: json.dumps(launch(op=float("nan"))).encode() + b"\n",
    ":2: not a kspy record": lambda: b"\nhello\nworld\n",
    "JSON array": lambda: through("jq", "-sc", "."),
    "xzcat": lambda: lzma.compress(LOG),
    "bzcat": lambda: bz2.compress(LOG),
    "jq -c '.[]'": lambda: through("jq", "-s", "."),
    "zcat": lambda: gzip.compress(LOG),
    'no valid "type"': lambda: through("jq", "-c", "{seq}"),
    'no valid "grid"': lambda: through("jq", "-c", "del(.grid)"),
    "format 2": lambda: LOG.replace(b'"format":1', b'"format":2'),
    "UTF-8": lambda: LOG.decode().encode("utf-16"),
    "too deep": lambda: b'{"type":' + b"[" * 100_000 + b"]" * 100_000 + b"}\n",
    "longer than 64 MiB": lambda: b"x" * (65 << 20),
}


@pytest.mark.parametrize("cause", NOT_A_LOG)
def test_bad_input_names_its_cause(tracer, cause):
    tracer.log.write_bytes(NOT_A_LOG[cause]())
    for command in ("print", "summary"):
        assert cause in tracer.kspy(command, tracer.log, status=2).stderr


def test_a_missing_file_and_a_full_disk_are_errors(tracer):
    assert "No such file" in tracer.kspy("print", "absent", status=2).stderr
    with open("/dev/full", "w") as full:
        assert "No space" in tracer.kspy("print", SAMPLE, status=2, stdout=full).stderr


@pytest.mark.parametrize("cut", [LOG.index(b'"seq":3'), LOG.index(b'{"type":"end"')])
def test_a_log_that_is_cut_short_opens_and_says_so(tracer, cut):
    tracer.log.write_bytes(LOG[:cut])
    run = tracer.kspy("print", tracer.log)
    assert len(run.stdout.splitlines()) == LOG[:cut].count(b"]}\n") and "is incomplete" in run.stderr


ODD_VALUES = [
    None,
    True,
    -1,
    0.5,
    2**63,
    -(2**63),
    2**64 - 1,
    1e300,
    "",
    "\x1b",
    [],
    [None],
    [[1]],
    {},
    {"name": 1},
]


@pytest.mark.parametrize(
    "command",
    [["print"], ["summary"], ["summary", "--json", "--by=rank"], ["export", "--format=perfetto"]],
    ids=str,
)
def test_odd_values_give_a_result_or_a_message(tracer, command):
    generator = random.Random(7)
    more = {
        "op": "o",
        "op_parents": ["p"],
        "ranges": ["r"],
        "caller": "c",
        "gemm": {},
        "args": [{"value": 1}],
    }
    for _ in range(100):
        records = process([kernel(1, registers=8, static_shared_bytes=8), timed("k", 1, 1, **more)])
        for record in generator.choices(records, [1, 2, 9, 1], k=3):
            record[generator.choice(list(record))] = generator.choice(ODD_VALUES)
        run = tracer.kspy(*command, save(tracer.log, records), status=None, errors="replace")
        assert run.status == 0 or (run.status == 2 and "log.jsonl:" in run.stderr), records
        assert "export" in command or "\x1b" not in run.stdout


@pytest.mark.parametrize("second", ["end", "kernel", "finding"])
def test_a_second_type_does_not_make_a_launch_another_record(tracer, second):
    save(tracer.log, process([launch(status="CUDA_ERROR_INVALID_VALUE", grid=[0, 1, 1], args=[])]))
    expected = tracer.kspy("check", tracer.log, status=None)
    tracer.log.write_text(tracer.log.read_text().replace('"args":', f'"type":"{second}","args":'))
    assert tracer.kspy("check", tracer.log, status=None) == expected
