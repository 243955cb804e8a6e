"""The queries of docs/scripting.md, in the real engines, over three ranks' logs."""

import functools
import json
import math
import os
import subprocess
from contextlib import contextmanager

import pytest

from doc_pages import DOCS, code_blocks, evaluate
from harness import KSPY, Tracer, parse
from training_job import SLOW_RANK, line_with, run_rank

SQL, PYTHON = (code_blocks("scripting.md", language) for language in ("sql", "python"))
STEPS = 10_100  # Of 3 launches. After them each rank has 9 more, and rank 1 has 11.
LATE = 3 * STEPS
REST_NS = 9 * 1000
RANKS = range(3)


def ms(each_step_ns, rest_ns=0):
    return pytest.approx((STEPS * each_step_ns + rest_ns) / 1e6, rel=1e-12)


ANSWERS = {
    "Which logs are incomplete?": [(SLOW_RANK, None)],
    "Which rank is the slowest?": [
        (SLOW_RANK, ms(9000, REST_NS), ms(6000)),
        (1, ms(6000, REST_NS + 8000), ms(9000)),
        (0, ms(6000, REST_NS), ms(9000)),
    ],
    "In which kernels is it slow?": [("divide", SLOW_RANK, ms(3000, -8000))],
    "Which operators and lines take the time?": [
        (None, line_with("launch(all_reduce"), 3 * STEPS, ms(24_000)),
        ("aten::addmm", line_with("launch(divide"), 3 * STEPS + 1, ms(15_000, 8000)),
        ("aten::mul_", line_with("launch(scale"), 3 * STEPS + 1, ms(6000)),
        (None, line_with("cublasSgemm"), 3 * 6, ms(0, 18_000)),
        (None, line_with("cuda.capture"), 3 * 2, ms(0, 6000)),
        (None, line_with("TAKES_POINTERS"), 3, ms(0, 3000)),
    ],
    "How far did each rank get?": [
        (0, STEPS, "takes_pointers"),
        (1, STEPS, "untyped"),
        (2, STEPS, "takes_pointers"),
    ],
    "Which GEMMs do the ranks run?": [(3, 2, 4, "float32", 6), (5, 2, 4, "float32", 3)],
}


class DuckDB:
    name, blocks = "DuckDB", SQL

    def __init__(self, folder):
        import duckdb

        self.connection = duckdb.connect()
        self.connection.execute(f"SET file_search_path = '{folder}'")
        # A dot command belongs to DuckDB's shell.
        command, views = SQL["DuckDB"][0].split("\n", 1)
        self.connection.execute((folder / command.removeprefix(".read ")).read_text() + views)

    def rows(self, query):
        return self.connection.execute(query).fetchall()


class Spark:
    name, blocks = "Spark", SQL

    def __init__(self, folder, session):
        self.session = session.newSession()
        # The JVM has a working directory of its own.
        source = PYTHON["Spark"][0].replace('"logs"', repr(str(folder / "logs")))
        with working_in(folder):
            exec(source, {"spark": self.session})

    def rows(self, query):
        return list(map(tuple, self.session.sql(query).collect()))


class Pandas:
    name, blocks = "pandas", PYTHON

    def __init__(self, folder):
        self.names = {}
        with working_in(folder):
            exec(PYTHON["pandas"][0], self.names)

    def rows(self, query):
        result = evaluate(query, dict(self.names))
        if isinstance(result, set):
            return [(each,) for each in result]
        table = result.reset_index().astype(object)
        return list(table.where(table.notna(), None).itertuples(index=False, name=None))


@contextmanager
def working_in(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield


def folder_for_logs(factory):
    folder = factory.mktemp("job")
    (folder / "logs").mkdir()
    (folder / "columns").symlink_to(DOCS / "columns")
    return folder


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The logs as kspy wrote them, each a series of zstd frames. The slow rank's has lost its `end`."""
    tracer = Tracer(folder_for_logs(tmp_path_factory))
    tracer.use_libraries("mock")
    for rank in RANKS:
        run_rank(tracer, rank, STEPS, {"output": "logs/%q{RANK}.jsonl.zst"})
    log = tracer.folder / f"logs/{SLOW_RANK}.jsonl.zst"
    log.write_bytes(subprocess.check_output(f"zstd -dc {log} | sed '$d' | zstd -1", shell=True))
    return tracer.folder


@pytest.fixture(scope="module", params=["duckdb", "pandas", "spark"])
def load(request, tmp_path_factory):
    if request.param != "spark":
        yield functools.cache({"duckdb": DuckDB, "pandas": Pandas}[request.param])
        return
    if not os.environ.get("TEST_SPARK"):
        pytest.skip("needs TEST_SPARK=1, Java and pyspark")
    from pyspark.sql import SparkSession

    settings = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": False,
        "spark.sql.shuffle.partitions": 2,
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as session:
        yield functools.cache(lambda folder: Spark(folder, session))


def test_every_query_has_an_answer():
    assert {heading: len(SQL[heading]) for heading in SQL if "?" in heading} == dict.fromkeys(ANSWERS, 1)
    assert [heading for heading in PYTHON if "?" in heading] == ["Which rank is the slowest?"]


def test_queries(load, job):
    engine = load(job)
    answers = {
        question: engine.rows(blocks[0]) for question, blocks in engine.blocks.items() if "?" in question
    }
    assert answers == {question: ANSWERS[question] for question in answers}


def test_arguments(load, job):
    engine = load(job)
    nans, seeds = map(engine.rows, engine.blocks[f"Arguments in {engine.name}"])
    assert nans == [(1, LATE + 9, "divide", 20)]
    assert seeds == [(2**64 - 1,)]


def test_fields_that_first_appear_late_are_read(load, job):
    engine = load(job)
    query = "SELECT rank, seq, graph.replay FROM launches WHERE graph IS NOT NULL"
    if engine.name == "pandas":
        query = "launches.set_index(['rank', 'seq']).graph.dropna().str.get('replay')"
    assert sorted(engine.rows(query)) == [
        (rank, LATE + 6 + replay, replay) for rank in RANKS for replay in (0, 1)
    ]


def test_duckdb_misses_them_without_the_list(job):
    import duckdb

    guessed = duckdb.connect().read_json(str(job / "logs/*.jsonl.zst")).columns
    assert "label" in guessed and "graph" not in guessed


def test_every_kind_of_number_is_read_exactly(load, tmp_path_factory):
    """Also an id that looks like a number, as some do by chance."""
    values = [True, -7, 0.1, 1e-320, 2**53, str(-(2**100)), "0xffffffffffffff00", "-Infinity"]
    launch = {
        "type": "launch",
        "process": "012345678e12",
        "gpu_start_us": 2**53 - 1,
        "gemm": {"alpha": "-Infinity"},
    }
    launch["args"] = [{"value": value} for value in values] + [{"values": values}]
    folder = folder_for_logs(tmp_path_factory)
    lines = f'{json.dumps(launch)}\n{{"type":"new","process":"012345678e12","colour":"red"}}\n'.encode()
    (folder / "logs/0.jsonl.zst").write_bytes(subprocess.check_output(["zstd"], input=lines))
    engine = load(folder)
    if engine.name == "pandas":
        ((_, process, start, gemm, args),) = engine.rows(
            "launches[['process', 'gpu_start_us', 'gemm', 'args']]"
        )
        read = [[arg["value"] for arg in args[:-1]], args[-1]["values"]]
    else:
        ((process, start, gemm, args),) = engine.rows(
            "SELECT process, gpu_start_us, gemm, args FROM launches"
        )
        read = [
            [
                text if isinstance(value, str) else json.loads(text)
                for text, value in zip(texts, values, strict=True)
            ]
            for texts in ([arg["value"] for arg in args[:-1]], args[-1]["values"])
        ]
    assert (process, start, float(gemm["alpha"])) == ("012345678e12", 2**53 - 1, -math.inf)
    assert read == [values, values]


def test_summary_takes_them_all(job):
    rows = parse(subprocess.check_output([KSPY, "summary", "--json", *job.glob("logs/*")], text=True))
    assert sum(row["count"] for row in rows) == 3 * (LATE + 9) + 2
