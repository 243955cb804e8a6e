"""`kspy summary`: its sums, what it does not know, and how it looks."""

import re
import unicodedata

import pytest
from written_logs import Screen, kernel, launch, process, save, timed

from harness import SCENARIOS, parse

STEP = [
    kernel(1, registers=32, static_shared_bytes=1024),
    kernel(2, registers=168, static_shared_bytes=0),
    timed("add", 0, 1000, caller="a.py:1", op="aten::add"),
    timed("add", 0, 2000, caller="a.py:2", op="aten::add", grid=[8, 1, 1]),
    timed("gemm", 0, 9000, caller="a.py:2", kernel_id=2, shared_bytes=49152),
]


@pytest.fixture
def rows(tracer):
    def run(records, *options):
        return parse(tracer.kspy("summary", "--json", *options, save(tracer.log, records)).stdout)

    return run


@pytest.fixture
def table(tracer):
    return lambda records, *options: tracer.kspy("summary", *options, save(tracer.log, records)).stdout


def on_screen(tracer, records, columns, *options, **env):
    screen = Screen(columns)
    env = {"TERM": "xterm", "NO_COLOR": ""} | env
    tracer.kspy("summary", *options, save(tracer.log, records), stdout=screen.fd, env=env)
    return screen.text()


def test_the_table(table):
    assert table(process(STEP)).splitlines() == [
        "LAUNCHES  GPU TIME  SHARE    MEAN  SHAPES  REGS  SHARED  LABEL",
        "       1    9.00us  75.0%  9.00us       1   168     48K  gemm",
        "       2    3.00us  25.0%  1.50us       2    32      1K  add",
        "       3    12.0us         4.00us                        total",
    ]


def test_faults_and_nans_are_counted_and_the_first_are_named(table, rows):
    nans = [launch("log", wrote_nonfinite=7, clean_inputs=is_clean) for is_clean in (True, False)]
    records = process([launch("add"), *nans, launch("add", fault="graph")])
    lines = table(records).splitlines()
    assert [line.split()[2:4] for line in lines[:3]] == [["FAULTED", "NAN/INF"], ["1", "0"], ["0", "2"]]
    assert lines[5:7] == [
        "The first fault was in the graph replay that has launch 3 (add; rank 0, node0, pid 10).",
        "The first seen to write NaN or inf was launch 1 (log; rank 0, node0, pid 10), "
        "from inputs with none.",
    ]
    assert [(row.get("faulted"), row.get("nonfinite_launches")) for row in rows(records)] == [
        (1, None),
        (None, 2),
    ]


def test_json(rows):
    assert rows(process(STEP))[1] == {
        "label": "add",
        "count": 2,
        "failed": 0,
        "shapes": 2,
        "gpu_time_ns": 3000,
        "gpu_share": 0.25,
        "duration_ns": {"min": 1000, "max": 2000, "count": 2},
        "registers_per_thread": {"min": 32, "max": 32, "count": 2},
        "total_shared_bytes": {"min": 1024, "max": 1024, "count": 2},
        "dynamic_shared_bytes": {"min": 0, "max": 0, "count": 2},
    }


@pytest.mark.parametrize(
    ("by", "key", "expected"),
    [
        ("label", "label", [("gemm", 18000), ("add", 6001)]),
        ("kernel", "mangled", [("_Zgemm", 18000), ("_Zadd", 6000), ("_Zother", 1)]),
        ("caller", "caller", [("a.py:2", 22000), ("a.py:1", 2000), (None, 1)]),
        ("op", "op", [(None, 18001), ("aten::add", 6000)]),
        ("rank", "rank", [(2, 12000), (10, 12001)]),
    ],
)
def test_by(rows, by, key, expected):
    records = process([*STEP, timed("add", 0, 1, mangled="_Zother")], rank=10) + process(STEP, rank=2)
    assert [(row[key], row["gpu_time_ns"]) for row in rows(records, "--by", by)] == expected


@pytest.mark.parametrize(
    ("by", "option"), [("caller", "--stack"), ("op", "--ops"), ("layer", "--tensors"), ("range", "NVTX")]
)
def test_a_key_that_was_not_recorded_names_its_option(tracer, by, option):
    run = tracer.kspy("summary", "--by", by, save(tracer.log, process([launch()])))
    assert option in run.stderr and "(none)" in run.stdout


def test_an_unknown_key_lists_the_others(tracer):
    assert "op, rank, layer or range" in tracer.kspy("summary", "--by", "x", "-", status=2).stderr


def test_without_times_the_share_is_of_launches_and_says_so(table, rows):
    records = process([launch("a"), launch("b"), launch("b"), launch("b")], filtered=5)
    text = table(records)
    assert "GPU TIME" not in text and "75.0%" in text and "--time" in text and "left out 5 launches" in text
    assert not {"gpu_time_ns", "gpu_share", "duration_ns"} & rows(records)[0].keys()


def test_untimed_launches_are_in_no_mean(table):
    text = table(process([timed("a", 0, 500), launch("a", untimed="it failed"), launch("b")]))
    assert [line.split()[:5] for line in text.splitlines()[1:3]] == [
        ["2", "500ns", "100.0%", "500ns", "1"],
        ["1", "-", "-", "-", "1"],
    ]
    assert "2 untimed launches" in text and "it failed" in text


def test_resources_that_differ_or_are_missing(table):
    kernels = [kernel(1, registers=32, static_shared_bytes=0), kernel(2, registers=40, static_shared_bytes=8)]
    launches = [launch("both"), launch("both", kernel_id=2), launch("some"), launch("some", kernel_id=9)]
    # Another process's kernel 1 is another kernel.
    text = table(process(kernels + launches) + process([launch("none", shared_bytes=1536)], pid=11))
    assert [line.split()[-3:] for line in text.splitlines()[1:4]] == [
        ["32-40", "0-8", "both"],
        ["32?", "0?", "some"],
        ["?", "1.5K+?", "none"],
    ]


@pytest.mark.parametrize(
    ("nanoseconds", "text"),
    [(0, "0ns"), (999, "999ns"), (9996, "10.0us"), (999_600, "1.00ms"), (4000 * 10**9, "4000s")],
)
def test_units(table, nanoseconds, text):
    assert table(process([timed("a", 0, nanoseconds)])).splitlines()[1].split()[1] == text


def test_whole_numbers_that_pandas_wrote_as_floats(rows):
    assert rows(process([timed("a", 0, 1500.0)]))[0]["gpu_time_ns"] == 1500


def test_shapes_are_counted_up_to_a_limit(rows):
    (row,) = rows(process([launch(grid=[n, 1, 1]) for n in range(1001)]))
    assert (row["shapes"], row["more_shapes"]) == (1000, True)


@pytest.mark.parametrize("columns", [20, 40, 60, 80, 200])
def test_it_fits_the_terminal(tracer, columns):
    records = process([*STEP, timed("long" * 15, 0, 1), launch("核" * 60, status="no", kernel_id=9)])
    lines = on_screen(tracer, records, columns, NO_COLOR="1").splitlines()
    widths = [sum(1 + (unicodedata.east_asian_width(c) == "W") for c in line) for line in lines]
    assert max(widths) <= columns and lines[1].endswith("gemm")
    assert ("long" * 15 in lines[3]) == (columns == 200) and ("GPU TIME" in lines[0]) == (columns >= 60)


@pytest.mark.parametrize("columns", [20, 40, 80])
def test_a_long_caller_keeps_its_line_number(tracer, columns):
    records = process(
        [timed("k", 0, line, caller=f"modeling_{'long_' * 20}.py:{line}") for line in (1204, 87)]
    )
    rows = on_screen(tracer, records, columns, "--by", "caller", NO_COLOR="1").splitlines()[1:3]
    assert [(len(row), row.partition("...")[2]) for row in rows] == [(columns, ":1204"), (columns, ":87")]


def test_colour_only_at_a_terminal_that_wants_it(tracer, table):
    plain = table(process(STEP))
    coloured = on_screen(tracer, process(STEP), 80)
    assert coloured != plain == re.sub("\x1b\\[\\d*m", "", coloured)
    assert on_screen(tracer, process(STEP), 80, NO_COLOR="1") == plain
    assert on_screen(tracer, process(STEP), 80, TERM="dumb") == plain


def test_a_pipe_gets_whole_names_and_no_control_characters(table):
    assert "x" * 500 + "\\x1b[2J" in table(process([launch(caller="x" * 500 + "\x1b[2J")]), "--by", "caller")


@pytest.mark.parametrize(("launches", "has_table"), [(3, True), (200_001, False)])
def test_a_run_at_a_terminal_ends_with_the_table_if_that_is_quick(mock, launches, has_table):
    screen = Screen(60)
    mock.kspy("run", "-o", "l.zst", SCENARIOS, "storm", launches, stderr=screen.fd)
    lines = screen.text().splitlines()
    assert any(re.fullmatch(f"kspy: +{launches} .* tagged", line) and len(line) <= 60 for line in lines)
    assert any("SHARE" in line for line in lines) == has_table


def test_kernels_that_share_a_label_have_a_row_each(rows, table):
    def launches(label, *names):
        return [launch(label, name=name, demangled=f"{name}(float*)") for name in names]

    log = process(launches("kernel", "fwd::kernel", "bwd::kernel", "fwd::kernel"))
    assert [(row["label"], row["demangled"], row["count"]) for row in rows(log)] == [
        ("kernel", "fwd::kernel(float*)", 2),
        ("kernel", "bwd::kernel(float*)", 1),
    ]
    assert "kernel  bwd::kernel(float*)" in table(log)
    loops = launches(
        "add<float>", "at::native::elementwise_kernel", "at::native::unrolled_elementwise_kernel"
    )
    assert [row["count"] for row in rows(process(loops))] == [2]


def test_a_narrow_terminal_keeps_the_end_of_a_layers_path(tracer):
    layers = [f"model.language_model.layers.11.self_attn.{name}_proj" for name in "qk"]
    records = process([timed("gemm", 0, 2000 - index, layer=layer) for index, layer in enumerate(layers)])
    for columns, start in (100, "model.language_model.layers"), (80, "...language_model.layers"), (45, ".."):
        lines = on_screen(tracer, records, columns, "--by=layer", NO_COLOR="1").splitlines()[1:3]
        assert [line.split()[-1] for line in lines] == [f"{start}.11.self_attn.{x}_proj" for x in "qk"]
        assert all(len(line) <= columns and "2.00us" in line for line in lines)


def test_sizes_that_round_alike_are_shown_once(table):
    launches = [launch(shared_bytes=size) for size in (213188, 213204)]
    assert " 208.2K  k" in table(process([kernel(1, registers=32, static_shared_bytes=0), *launches]))
