"""How `kspy print`, the timeline and the dataflow picture show launches whose tensors are known."""

import pytest
from exports import edges_of
from written_logs import kernel, launch, pointer, process, save, tensor, timed

from harness import TESTS, of_type, read_log, torch_on_mock

X, Y = tensor(4, 8), tensor(4, 8, dtype="bfloat16")
WEIGHT = tensor(8, 16, strides=[1, 8], name="mlp.up.weight")
GEMM = {
    "id": 1,
    "m": 4,
    "n": 16,
    "k": 8,
    "batch": 1,
    "alpha": 1,
    "beta": 0,
    "epilogue": "none",
    "a": pointer(1) | X,
    "b": pointer(2) | WEIGHT,
    "result": pointer(3) | tensor(4, 16),
}
PRODUCT = "(buf1 float32[4, 8] @ mlp.up.weight float32[16, 8].T) -> buf3 float32[4, 16]"


@pytest.fixture
def printed(tracer):
    def lines(records, *options):
        return tracer.kspy("print", *options, save(tracer.log, process(records))).stdout.splitlines()

    return lines


@pytest.fixture(scope="module")
def llama():
    """The first launch of each label in a log from an H100, without its place in that run."""
    launches = of_type(read_log(TESTS / "golden/logs/llama.jsonl.zst"), "launch")
    kept = ("label", "grid", "block", "args", "gemm")
    return {each["label"]: {key: each[key] for key in kept if key in each} for each in reversed(launches)}


def with_tensors(real, *described, **more):
    """Gives the pointers of a real launch a tensor and an access each, in their order."""
    described = iter(described)

    def give(entry):
        if "buffer" in entry:
            return entry | dict(zip(("tensor", "access"), next(described), strict=False))
        return entry | ({"fields": list(map(give, entry["fields"]))} if "fields" in entry else {})

    return launch(**real | {"args": list(map(give, real["args"]))} | more)


def named(**values):
    keys = {dict: "tensor", list: "values"}
    return [
        {"name": name} | ({} if value is None else {keys.get(type(value), "value"): value})
        for name, value in values.items()
    ]


def test_a_cast_is_from_one_tensor_to_another(printed, llama):
    pointers = [(X, "write"), (Y, "read")]
    by_operator = {"op": "aten::copy_", "op_args": named(self=X, src=Y, non_blocking=False), "layer": "norm"}
    records = [with_tensors(llama["cast<float>"], *pointers, **more) for more in (by_operator, {})]
    assert printed(records) == [
        "norm: aten::copy_(buf71 bfloat16[4, 8]) -> buf86 float32[4, 8]  // cast<float><<<1, 128>>>",
        "cast<float><<<1, 128>>>(buf71 bfloat16[4, 8], N=64) -> buf86 float32[4, 8]",
    ]


def test_a_python_number_is_the_operators_and_not_the_kernels(printed, llama):
    loss = tensor()
    records = [
        with_tensors(llama["mul<float>"], (each, "write"), (each, "read"), op=op, op_args=arguments)
        for each, op, arguments in [
            (X, "aten::div", named(self=X, other=128)),
            (loss, "aten::mul", named(self=loss, other=0.0078125)),
        ]
    ]
    assert printed(records) == [
        "aten::div(buf35 float32[4, 8], other=128) -> buf36 float32[4, 8]  // mul<float><<<1, 128>>>",
        "aten::mul(buf35 float32[], other=0.0078125) -> buf36 float32[]  // mul<float><<<1, 128>>>",
    ]


def test_a_false_flag_stays_if_it_is_usually_true(printed):
    arguments = named(k=5, largest=False, sorted=True, keepdim=False)
    assert printed([launch(op="aten::topk", op_args=arguments)]) == [
        "aten::topk(k=5, largest=false, sorted=true)  // k<<<4, 256>>>"
    ]


def test_a_false_operand_stays_and_a_scalar_for_each_tensor_shows_once(printed):
    records = [
        launch(op="aten::fill_", op_args=named(value=False)),
        launch(op="aten::_foreach_div_", op_args=named(scalars=[0.5] * 3)),
        launch(op="aten::_foreach_div_", op_args=named(scalars=[0.5, 2])),
    ]
    assert [line.partition("  //")[0] for line in printed(records)] == [
        "aten::fill_(value=false)",
        "aten::_foreach_div_(scalars=[0.5 x 3])",
        "aten::_foreach_div_(scalars=[0.5, 2])",
    ]


def test_an_address_just_past_a_workspace_is_not_called_freed(printed):
    def freed(address, at):
        place = {"id": 9, "kind": "tensor", "offset": at, "size": 32768, "freed": True}
        return {"value": hex(address), "buffer": place}

    base = 7 << 32
    arguments = [pointer(7, workspace=True), freed(base + 33024, 512), freed(base + 34048, 1536)]
    arguments += [freed(base + 8192, 0), freed(base - 512, 64)]
    solve, own = printed([launch(op=op, op_args=named(n=1), args=arguments) for op in ("aten::lu", "my::lu")])
    assert "using workspace buf7, buf9(freed), buf9+64(freed), 2 past the workspace  //" in solve
    assert own.count("(freed)") == 4


def test_a_reduction_has_its_dimension_and_not_its_configuration(printed, llama):
    origin = {
        "op": "aten::mean",
        "op_args": named(self=X, dim=[-1], keepdim=True, dtype=None),
        "op_parents": ["autograd::engine::evaluate_function: PowBackward0", "PowBackward0"],
        "layer": "norm",
        "caller": "train.py:3",
    }
    assert printed([with_tensors(llama["mean<float>"], (X, "read"), (tensor(4, 1), "write"), **origin)]) == [
        "norm backward: aten::mean(buf102 float32[4, 8], dim=[-1], keepdim=true) -> buf103 float32[4, 1]"
        "  // mean<float><<<256, (32, 16)>>> at train.py:3"
    ]


def test_a_product_has_each_operand_once_and_its_workspace_apart(printed):
    words = [pointer(buffer, inferred=True) for buffer in (2, 1, 3, 2, 9, 3, 9)]
    common = {"args": [{"fields": words, "hex": "00"}], "gemm": GEMM}
    fused = GEMM | {"alpha": 0.5, "epilogue": "gelu_bias", "bias": pointer(4) | tensor(16)}
    records = [launch(**common, op="aten::mm", op_args=named(self=X, mat2=WEIGHT)), launch(gemm=fused)]
    assert printed(records) == [
        f"aten::mm{PRODUCT} using buf9?  // k<<<4, 256>>>",
        "k<<<4, 256>>>" + PRODUCT.replace(")", ", bias=buf4 float32[16], alpha=0.5, epilogue=gelu_bias)"),
    ]


def test_a_triton_kernel_has_its_names_and_constants(printed):
    arguments = [
        pointer(1, {"dtype": "float32"}, name="x_ptr"),
        {"name": "out", "hex": "00", "fields": [pointer(2, X, inferred=True)]},
        {"name": "n", "value": 1000},
        {"name": "stride_x", "value": 8},
        {"name": "global_scratch", "value": "0x0"},
    ]
    constants = named(BLOCK=256, HAS_BIAS=False, bias=None, num_warps=4, enable_fp_fusion=True)
    records = [kernel(1, constants=constants), launch(args=arguments)]
    assert printed(records) == [
        "k<<<4, 256>>>(x_ptr=buf1 float32, out=buf2 float32[4, 8], n=1000, BLOCK=256, HAS_BIAS=false)"
    ]
    (everything,) = printed(records, "--all")
    assert everything.endswith(
        "stride_x=8, global_scratch=0x0, BLOCK=256, HAS_BIAS=false, bias=None, num_warps=4, "
        "enable_fp_fusion=true)"
    )


def test_attentions_struct_keeps_its_scale_and_causality(printed):
    members = [
        pointer(1, X, name="q_ptr"),
        {"name": "q_row_stride", "type": "long", "value": 8},
        {"name": "seqlen_q", "type": "int", "value": 4},
        {"name": "scale_softmax", "type": "float", "value": 1},
        {"name": "is_causal", "type": "bool", "value": True},
        {"name": "is_local", "type": "bool", "value": False},
        {"name": "alibi_slopes_ptr", "type": "void*", "value": "0x0"},
    ]
    assert printed([launch(args=[{"name": "params", "fields": members}])]) == [
        "k<<<4, 256>>>(q_ptr=buf1 float32[4, 8], scale_softmax=1, is_causal=true)"
    ]


def test_a_tensor_map_stands_for_the_plain_copies_of_its_address(printed):
    words = [pointer(1, inferred=True), pointer(1, X, inferred=True), pointer(1, inferred=True)]
    assert printed([launch(args=[{"fields": words, "hex": "00"}])]) == ["k<<<4, 256>>>(buf1 float32[4, 8])"]


def test_what_is_unknown_or_inferred_says_so(printed):
    arguments = [
        pointer(1, X, "read_write"),
        pointer(1, X, "read_write"),
        pointer(2, {"dtype": "float32", "name": "w"}, "read", at=64),
        pointer(3, X | {"inferred": True}),
        pointer(4, inferred=True),
    ]
    assert printed([launch(args=arguments)]) == [
        "k<<<4, 256>>>(buf1 float32[4, 8], w(buf2+64) float32) -> buf1 using buf3 float32[4, 8]?, buf4?"
    ]


def test_without_pointers_the_operator_has_its_own_tensors(printed):
    records = [launch(args=None, op="aten::mm", op_args=named(self=X, mat2=WEIGHT)), launch(layer="mlp")]
    assert printed(records) == [
        "aten::mm(self=float32[4, 8], mat2=mlp.up.weight float32[16, 8].T)  // k<<<4, 256>>>",
        "mlp: k<<<4, 256>>>(...)",
    ]


def test_long_lists_are_cut_to_the_first_tensor_or_the_one_that_was_asked_for(printed):
    weights = [pointer(n + 1, {"name": f"w{n}"}) for n in range(5)]
    state = [pointer(n + 11) for n in range(5)]
    records = [launch(args=[{"fields": [{"fields": weights}, {"fields": state}]}])]
    assert printed(records) == ["k<<<4, 256>>>(w0, buf11, 8 more)"]
    assert printed(records, "--tensor=w3", "--tensor=buf12") == [
        "k<<<4, 256>>>(w1, w3, buf12, buf14, 6 more)"
    ]
    assert "buf5 w4" in printed(records, "--all")[0]
    assert printed([launch(args=[{"fields": weights}])]) == ["k<<<4, 256>>>(w0, w1, w2, w3, w4)"]


def test_a_kernel_that_works_on_copies_has_its_operators_tensors(printed):
    origin = {"op": "aten::conv", "op_args": named(input=X, weight=WEIGHT, groups=1)}
    records = [
        launch("copy", args=[pointer(1, X, "read"), pointer(9)], **origin),
        launch("main", args=[pointer(9)], **origin),
    ]
    lines = [
        "aten::conv(buf1 float32[4, 8], groups=1) using buf9  // copy<<<4, 256>>>",
        "aten::conv(input=float32[4, 8], weight=mlp.up.weight float32[16, 8].T, groups=1) using buf9"
        "  // main<<<4, 256>>>",
    ]
    assert printed(records) == lines
    assert printed(records, "--tensor=up.weight") == lines[1:]


def test_a_grouped_product_has_its_operators_tensors(printed):
    origin = {"op": "aten::_grouped_mm", "op_args": named(mat2=WEIGHT), "gemm": {"id": 1, "batch": 2}}
    assert printed([launch(args=[pointer(9)], **origin)], "--tensor=up.weight") == [
        "aten::_grouped_mm(mat2=mlp.up.weight float32[16, 8].T) using buf9 gemm 2 grouped  // k<<<4, 256>>>"
    ]


def test_all_shows_everything(printed, llama):
    origin = {"op": "aten::copy_", "op_args": named(self=X, non_blocking=False)}
    assert printed([with_tensors(llama["cast<float>"], (X, "write"), (Y, "read"), **origin)], "--all") == [
        "cast<float><<<1, 128>>>(N=64, f={}, data={buf86 float32[4, 8] strides [8, 1] write, "
        "buf71 bfloat16[4, 8] strides [8, 1] read}, ic={}, oc={}, l={dtypes={15}, element_sizes={2}}, "
        "s={dtypes={6}, element_sizes={4}})"
        "  // aten::copy_(self=float32[4, 8] strides [8, 1], non_blocking=false)"
    ]


@pytest.mark.parametrize("options", [[], ["--all"]])
def test_a_programs_text_is_harmless(printed, options):
    bad = "a\x1b[2J\n\x9b\x7f"
    described = {"dtype": bad, "name": bad}
    values = [{"name": bad, "value": bad}, {"name": "list", "values": [bad]}]
    arguments = [pointer(1, described, bad, name=bad), {"name": bad, "value": bad}]
    product = GEMM | {"epilogue": bad, "a": pointer(1) | described}
    records = [
        kernel(1, constants=values),
        launch(bad, layer=bad, op=bad, op_args=values, args=arguments, gemm=product),
        launch(bad, args=arguments),
    ]
    lines = printed(records, *options)
    assert len(lines) == 2 and all(line.isprintable() for line in lines)


MLP = [
    timed("cast", 0, 10, layer="mlp", args=[pointer(1, X, "write"), pointer(7, Y, "read", offset=8)]),
    timed(
        "product",
        20,
        10,
        layer="mlp.up",
        op="aten::mm",
        op_args=named(self=X, mat2=WEIGHT),
        gemm=GEMM,
        args=[pointer(1, X, "read"), pointer(2, WEIGHT, "read", offset=8)],
    ),
]


def test_the_timeline_nests_layers_and_names_tensors(tracer):
    pytest.importorskip("perfetto")
    from perfetto_model import read_slices

    trace = tracer.kspy("export", "--format=perfetto", save(tracer.log, process(MLP)), text=False).stdout
    on_gpu = {each.name: each for each in read_slices(trace) if each.track.startswith("GPU")}
    scopes = [
        (on_gpu[name].depth, on_gpu[name].end - on_gpu[name].start) for name in ("mlp", "mlp.up", "aten::mm")
    ]
    assert scopes == [(0, 30), (1, 10), (2, 10)]
    details = on_gpu["product"].details
    assert (details["layer"], details["operation"]) == ("mlp.up", "aten::mm" + PRODUCT)
    assert details["op_args"]["mat2"] == "mlp.up.weight float32[16, 8].T"
    assert details["args"]["1"] == "buf2 mlp.up.weight float32[16, 8].T read"


def test_the_picture_names_layers_and_weights_and_greys_what_was_not_chosen(tracer):
    picture = tracer.kspy("export", "--format=dot", "--layer=up", save(tracer.log, process(MLP))).stdout
    product = r"1: aten::mm\nproduct\n4x8 @ 8x16\nmlp.up"
    assert {edge[:3] for edge in edges_of(picture)} == {
        (r"0: cast\nmlp", product, r"float32[4, 8]\n 128 B"),
        (r"input\nmlp.up.weight", product, r"float32[16, 8].T\n 512 B"),
    }
    assert [
        "#999999" in line for line in picture.splitlines() if ": aten::mm" in line or ": cast" in line
    ] == [False, True]


def test_a_real_model_reads_the_same_live_and_from_its_log(pytorch):
    source = """
        from torch import nn
        model = model_on_gpu(nn.ModuleDict({"up": nn.Linear(4, 8, bias=False), "act": nn.GELU("tanh")}))
        model.forward = lambda x: model.act(model.up(x))
        x = on_gpu(torch.ones(5, 4))
        with launching():
            model(x).clamp(max=float("inf")).sum().backward()
        """
    run = pytorch.trace(torch_on_mock(source), {"tensors": True, "print": True})
    lines = pytorch.kspy("print", pytorch.log).stdout.splitlines()
    assert lines == [line for line in run.stderr.splitlines() if not line.startswith("kspy: ")]
    assert lines[:2] == [
        "up: aten::mm(buf2 float32[5, 4], up.weight float32[8, 4].T) -> buf3 float32[5, 8]"
        "  // operate<<<1, 1>>>",
        "act: aten::gelu(buf3 float32[5, 8], approximate=tanh) -> buf4 float32[5, 8]  // operate<<<1, 1>>>",
    ]
    assert "max=Infinity" in lines[2] and lines[-1].startswith("up backward: aten::mm(")
    assert pytorch.kspy("print", "--tensor=up.weight", pytorch.log).stdout.splitlines() == lines[:1]

    run = pytorch.trace(torch_on_mock(source), {"layer": "acts", "force": True})
    assert run.messages[0].endswith(f"--layer left out all {len(lines)}. The closest layers were 'act', 'up'")
