"""The filters that print, summary and export share."""

import random
import re
import sys

import pytest
from written_logs import launch, pointer, process, save, tensor, timed

from harness import TESTS, of_type, parse, parse_lines, script

UP = "model.layers.1.up"
WEIGHT = tensor(4, name=f"{UP}.weight")
STEP = [
    launch("gather", layer="model.embed", ranges=["step 1"], args=[pointer(1)]),
    launch("gemm", layer=UP, ranges=["step 1", "forward"], gemm={"b": pointer(2) | WEIGHT}),
    launch("gelu", layer="model.layers.10.act", ranges=["step 10"], args=[{"fields": [pointer(12, at=8)]}]),
    launch("reduce", ranges=["NCCL:AllReduce"], args=[pointer(3, tensor(4, name=f"{UP}.weight.grad"))]),
    launch("adam", op="aten::_fused_adam_", op_args=[{"name": "self", "fields": [{"tensor": WEIGHT}]}]),
    launch("stray", writes=[pointer(12, size=4)], args=[]),
]
LOG = process(STEP) + process([launch("other", args=[pointer(2, WEIGHT)])], rank=1)
LABELS = [each["label"] for each in of_type(LOG, "launch")]


def by_print(tracer, *words):
    return re.findall(r"(\w+)<<<", tracer.kspy("print", *words).stdout)


def by_summary(tracer, *words):
    return [row["label"] for row in parse(tracer.kspy("summary", "--json", *words).stdout)]


def by_picture(tracer, *words):
    return re.findall(
        r'label="\d+: (?:aten::\w+\\n)?(\w+)[^"]*"\]', tracer.kspy("export", "--format=dot", *words).stdout
    )


def by_timeline(tracer, *words):
    pytest.importorskip("perfetto")
    from perfetto_model import read_slices

    slices = read_slices(tracer.kspy("export", "--format=perfetto", *words, text=False).stdout)
    return [each.name for each in slices if each.category == "launch"]


@pytest.mark.parametrize("chosen_by", [by_print, by_summary, by_picture, by_timeline])
def test_every_reader_chooses_the_same(tracer, chosen_by):
    cases = {
        "--kernel=GE": "gemm gelu",
        "--kernel=gather|--kernel=regex:^re": "gather reduce",
        "--kernel=ge|--exclude=gelu": "gemm",
        "--range=step 1": "gather gemm",
        "--range=AllReduce|--range=forward": "gemm reduce",
        "--layer=layers.1": "gemm",
        "--layer=layers": "gemm gelu",
        "--tensor=up.weight": "gemm adam other",
        "--tensor=up.weight.grad": "reduce",
        "--tensor=grad": "reduce",
        "--tensor=regex:up": "gemm reduce adam other",
        "--tensor=buf12": "gelu stray",
        "--tensor=buf12+8": "gelu stray",
        "--tensor=buf2|--rank=0": "gemm",
        "--rank=1": "other",
        "--rank=1|--rank=0|--seq=:1": "gather other",
        "--seq=1:3|--layer=model": "gemm gelu",
        "--seq=2": "gelu",
        "--process=node0-1-10": "other",
    }
    save(tracer.log, LOG)
    found = {words: chosen_by(tracer, *words.split("|"), tracer.log) for words in cases}
    assert {words: " ".join(sorted(labels, key=LABELS.index)) for words, labels in found.items()} == cases


@pytest.mark.parametrize(
    "words", ["--kernel=TAGGED", "--exclude=tagged", "--range=forward", "--seq=2:5", "--kernel=regex:^_Z"]
)
def test_a_filter_means_what_it_does_in_a_run(mock, words):
    mock.env["MOCK_MAY_WAIT"] = "1"
    program = [sys.executable, "-S", TESTS / "golden/program.py"]
    mock.kspy("run", "-o", "whole", *program)
    mock.kspy("run", "-o", "part", words, *program)
    assert by_print(mock, words, "whole") == by_print(mock, "part")


def test_a_weight_is_near_by_the_parts_of_its_path_or_by_the_layer_that_it_is_tied_to(tracer):
    lora, base, norm = "att.q.lora_A.default.weight", "att.q.base_layer.weight", "layer_norm.weight"
    records = [
        launch(args=[pointer(1, tensor(4, name=name))]) for name in (lora, base, norm, "up_proj.weight")
    ]
    save(
        tracer.log, process([*records, launch(layer="head", args=[pointer(2, tensor(4, name="emb.weight"))])])
    )
    for query, said in {
        "lora_A.weight": f"log: '{lora}', ",
        "q.weight": f"log: '{base}', '{lora}', ",
        "up.weight": "log: 'up_proj.weight', ",
        "head.weight": "A tied weight has only its first name, and layer 'head' uses 'emb.weight'",
    }.items():
        assert said in tracer.kspy("print", "--tensor", query, tracer.log).stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--kernel=gemn", "no launch matches --kernel 'gemn'. Closest in the log: 'gemm', "),
        ("--exclude=adan", "no launch matches --exclude 'adan'. Closest in the log: 'adam', "),
        (
            "--kernel=aten::_fused_adam_",
            "no launch matches --kernel 'aten::_fused_adam_'. That is an operator. Among its kernels: 'adam'",
        ),
        ("--range=step", "no launch matches --range 'step'. Closest in the log: 'step 1', 'step 10', "),
        ("--layer=layer.1.up", f"no launch matches --layer 'layer.1.up'. Closest in the log: '{UP}', "),
        (
            "--layer=up --layer=EMBED",
            "no launch matches --layer 'EMBED'. Closest in the log: 'model.embed', ",
        ),
        (
            "--tensor=up.wieght",
            f"no launch matches --tensor 'up.wieght'. Closest in the log: '{UP}.weight', ",
        ),
        ("--tensor=buf13", "no launch matches --tensor 'buf13'. Their buffers lie between buf1 and buf12"),
        ("--rank=7 --layer=x", "no process matches --rank 7. Closest in the log: 1"),
        ("--seq=9:", "no launch is within --seq. They have seq 0 to 5"),
        (
            "--layer=embed --tensor=weight",
            "each filter matches some launch, but together they leave out all 7",
        ),
    ],
)
def test_a_filter_that_matches_nothing_says_what_is_near(tracer, words, said):
    for command in "print", "summary":
        (message,) = tracer.kspy(command, *words.split(), save(tracer.log, LOG)).messages
        assert message.startswith("kspy: " + said)


@pytest.mark.parametrize(
    ("words", "more", "said"),
    [
        ("--layer=x", {}, "--tensors records those of a PyTorch model"),
        ("--tensor=x", {"args": []}, "kspy run --tensors"),
        ("--tensor=buf1", {}, "--args none"),
        ("--range=x", {}, "None is inside an NVTX range"),
        ("--range=x", {"ranges": ["\x1b[2J"]}, "'\\x1b[2J'"),
    ],
)
def test_or_what_the_run_lacked(tracer, words, more, said):
    run = tracer.kspy("print", words, save(tracer.log, process([launch(**more)])))
    assert run.stdout == "" and said in run.stderr


def test_an_optimizers_kernel_touches_only_its_own_share_of_the_weights(tracer):
    weights = [tensor(4, name=name) for name in "ab"]
    step = {"op": "aten::_fused_adam_", "op_args": [{"fields": [{"tensor": each} for each in weights]}]}
    records = [launch(f"for_{each['name']}", args=[pointer(1, each)], **step) for each in weights]
    save(tracer.log, process(records))
    assert by_print(tracer, "--tensor=b", tracer.log) == ["for_b"]
    assert by_summary(tracer, "--tensor=b", tracer.log) == ["for_b"]


def test_a_run_without_layers_says_so(mock):
    (message,) = mock.trace(script("launch_tags(2)"), {"layer": "mlp"}).messages
    assert message.endswith("left out all 2. No launch was inside a module of a PyTorch model")


@pytest.mark.parametrize("words", ["--rank=-1", "--rank=x", "--seq=3-5", "--tensor=regex:(", "--kernel="])
def test_a_bad_filter_is_an_error_that_names_its_option(tracer, words):
    assert words.split("=")[0] in tracer.kspy("print", "-", words, status=2).stderr


def test_a_runs_variables_do_not_filter_a_log(tracer):
    tracer.env |= {"KSPY_KERNEL": "gemm", "KSPY_SEQ": "bad"}
    assert by_print(tracer, save(tracer.log, LOG)) == LABELS


def test_a_plan_is_of_a_whole_process(tracer):
    plan = [
        "export",
        "--format=plan",
        save(tracer.log, process([launch("a")]) + process([launch("b")], rank=1)),
    ]
    assert '"b"' in tracer.kspy(*plan, "--rank=1").stdout
    assert "capture only those" in tracer.kspy(*plan, "--layer=x", status=2).stderr


def test_marks_gaps_and_a_hung_call_outlast_filters_by_name(tracer):
    mark, gap = {"type": "mark", "name": "m", "seq": 1}, {"type": "gap", "lost": 1, "reason": "max_size"}
    slow, hung = (launch(label, type="pending", seq=seq) for label, seq in [("a", 0), ("hung", 2)])
    save(tracer.log, process([slow, launch("a"), mark, gap, launch("b"), hung]))
    run = tracer.kspy("print", "--kernel=b", tracer.log)
    assert [line[:6] for line in run.stdout.splitlines()] == ["// m", "// gap", "b<<<4,"]
    assert re.findall(r"has not returned from (\w+)", run.stderr) == ["hung"]
    assert "// m" not in tracer.kspy("print", "--seq=:1", tracer.log).stdout


def test_which_layer_and_which_range_is_slow(tracer):
    records = [
        timed("a", 0, 1, layer="norm", ranges=["step", "forward"]),
        timed("b", 0, 20, layer="mlp", ranges=["step", "forward"]),
        timed("c", 0, 30, layer="mlp", ranges=["step"]),
        timed("d", 0, 5),
    ]
    save(tracer.log, process(records))
    expected = {
        "layer": [("mlp", 50), (None, 5), ("norm", 1)],
        "range": [("step", 30), ("forward", 21), (None, 5)],
    }
    for key, times in expected.items():
        rows = parse(tracer.kspy("summary", "--json", "--by", key, tracer.log).stdout)
        assert [(row[key], row["gpu_time_ns"]) for row in rows] == times
    assert (
        "The table has 2 of 4 recorded launches." in tracer.kspy("summary", "--layer=mlp", tracer.log).stdout
    )


def test_no_text_in_op_args_makes_summary_skip_the_fields_behind_them(tracer):
    pieces, chance = ["[", "]", "]]", '"', "\\", "},", ',"args":[', ',"op_args":[', "x"], random.Random(16)

    def text():
        return "".join(chance.choices(pieces, k=chance.randrange(4)))

    launches = [
        launch(
            layer="mlp",
            op_args=[{"name": "a", "value": text()}, {"name": "b", "values": [text()], "tensor": WEIGHT}],
            fault="kernel",
            args=[pointer(1, WEIGHT)],
        )
        for _ in range(500)
    ]
    run = tracer.kspy("summary", "--json", "--by=layer", save(tracer.log, process(launches)))
    (row,) = parse_lines(run.stdout)
    assert (row["layer"], row["count"], row["faulted"], run.stderr) == ("mlp", 500, 500, "")
