"""XLA's operations, from the NVTX calls that it makes."""

import ctypes
import textwrap

import pytest

from harness import PROGRAMS, of_type, script

TENSORS = {"tensors": True}
PRELUDE = "from mock_xla import *\nkernel = kernel_of(3)\n"
EXP_TENSORS = [
    ({"dtype": "float32", "shape": [32, 64], "strides": [1, 32]}, "read"),
    ({"dtype": "bfloat16", "shape": [32], "strides": [1]}, "read"),
    ({"dtype": "float32", "shape": [32, 64], "strides": [64, 1]}, "write"),
]
NO_TENSORS = [(None, None)] * 3


@pytest.fixture(autouse=True)
def needs_payloads():
    if not hasattr(ctypes.CDLL(str(PROGRAMS / "libxla_ranges.so")), "push_module"):
        pytest.skip("the toolkit's NVTX has no payload extension")


def trace(mock, source, options=TENSORS):
    """The source is run as main.py. It begins with an empty line."""
    (mock.folder / "main.py").write_text(textwrap.dedent(source))
    return mock.trace(
        script(PRELUDE + 'exec(compile(open("main.py").read(), "/app/main.py", "exec"))'), options
    )


def column(run, field):
    return [launch.get(field) for launch in run.launches]


def tensors(launch):
    return [(each.get("tensor"), each.get("access")) for each in launch["args"]]


def frames(run, launch):
    (stack,) = [each for each in of_type(run.records, "stack") if each["id"] == launch["stack_id"]]
    own = [frame for frame in stack["frames"] if frame["file"].endswith(("main.py", "model.py"))]
    return [(frame["function"], frame["line"]) for frame in own]


STEP = """
    with module():
        with operation(*WHILE), operation(*EXP): launch(*kernel)
        with operation(*GEMM): launch(*kernel)
        launch(*kernel)
    launch(*kernel)
    """


def test_a_launch_has_its_operation_line_layer_and_tensors(either_way):
    run = trace(either_way, STEP)
    assert run.messages == []
    assert column(run, "op") == ["subtract_exponential_fusion", "custom-call.1", "jit_step", None]
    assert column(run, "op_parents") == [["jit_step", "while.14"], ["jit_step"], None, None]
    assert column(run, "op_shapes") == [[[32, 64], [32]], None, None, None]
    assert column(run, "caller") == ["model.py:4", "model.py:8", "main.py:5", None]
    assert column(run, "layer") == ["head.row", "MLP.Dense_0", None, None]
    assert list(map(tensors, run.launches)) == [EXP_TENSORS, NO_TENSORS, NO_TENSORS, NO_TENSORS]
    fusion, gemm, *_ = run.launches
    assert frames(run, fusion) == [("softmax", 4), ("loss", 13), ("step", 17), ("<module>", 3)]
    assert fusion["op_args"] == [
        {"name": "cond.7", "tensor": EXP_TENSORS[0][0]},
        {"name": "wrapped_reduce", "tensor": EXP_TENSORS[1][0]},
        {"name": "op_name", "value": "jit(step)/jvp(head)/vmap(row)/exp"},
    ]
    assert gemm["op_args"][1:3] == [
        {"name": "weights_0_.1"},
        {"name": "custom_call_target", "value": "__cublas$lt$matmul"},
    ]


def test_each_option_gives_only_its_own_fields(mock):
    plain = trace(mock, STEP, {}).launches[0]
    run = trace(mock, STEP, {"ops": True, "stack": True, "force": True})
    assert run.launches[0].keys() - plain.keys() == {
        "op",
        "op_parents",
        "op_shapes",
        "ranges",
        "caller",
        "stack_id",
    }
    assert (run.launches[0]["caller"], tensors(run.launches[0]), run.messages) == (
        "main.py:3",
        NO_TENSORS,
        [],
    )
    assert column(trace(mock, STEP, TENSORS | {"layer": "Dense_0", "force": True}), "op") == ["custom-call.1"]


def test_a_module_that_is_run_again_has_the_line_that_runs_it(mock):
    source = r"""
        def run(name, number, locations):
            with module(name, number, None), operation(EXP[0], locations): launch(*kernel)
        eager = "jit_exp", 1, "\n- /app/main.py:6:4[&lt;module&gt;]\n"
        jitted = "jit_step", 2, "\n- main.py:8:4[&lt;module&gt;]\n-- model.py:17:49[f.&lt;locals&gt;.step]\n"
        run(*eager)
        run(*eager)
        run(*jitted)
        run(*jitted)
        """
    run = trace(mock, source)
    step, call = ("f.<locals>.step", 17), ("run", 3)
    assert [frames(run, launch) for launch in run.launches] == [
        [call, ("<module>", 6)],
        [call, ("<module>", 7)],
        [step, call, ("<module>", 8)],
        [step, call, ("<module>", 9)],
    ]


def test_an_operation_takes_no_line_from_another_that_is_fused_with_it(mock):
    source = r"""
        tree = "\n- /app/model.py:6:4[loss] a,b-&gt;c/p['w']/mul\n- /app/model.py:5:1[norm]\n"
        tree += "-- /app/model.py:2:1[mean] reduce_sum\n"
        name = r'op_name="jit(step)/a,b->c/p[\'w\']/mul"'
        for metadata in name + " stack_frame_id=3", name, "", 'op_name="jit(step)/add" stack_frame_id=3':
            with module(), operation("f = f32[] fusion(), metadata={%s}" % metadata, tree): launch(*kernel)
        """
    assert column(trace(mock, source), "caller") == ["model.py:6", *["main.py:6"] * 3]


def test_print_has_the_pass_and_the_primitive_and_not_xlas_ranges(mock):
    source = """
        for name in "jvp(a)/exp", "transpose(jvp(a))/mul", "vmap(transpose(jvp()))/neg", "a/transpose", (
            "transpose(jvp(a))/checkpoint/rematted_computation/b/add"
        ):
            with module(), operation('y = f32[] f(), metadata={op_name="jit(f)/%s"}' % name): launch(*kernel)
        """
    trace(mock, source)
    lines = mock.kspy("print", mock.log).stdout.splitlines()
    assert [line.partition(" using")[0] for line in lines] == [
        "a: y(primitive=exp)",
        "a backward: y(primitive=mul)",
        "backward: y(primitive=neg)",
        "a: y(primitive=transpose)",
        "a.b recomputed: y(primitive=add)",
    ]
    assert lines[0].endswith("// fusion<<<1, 1>>> at main.py:5")
    assert "TSL:Thunk:" in mock.kspy("print", "--all", mock.log).stdout


def test_check_finite_takes_constants_for_code_and_tells_the_autotuners_launches_apart(mock):
    source = """
        function, x, _, y = kernel
        with module(), operation(*EXP): launch(function, x, ctypes.c_void_p(0x7E0000000000), y)
        with module("gemm_fusion_dot"): launch(*kernel)
        """
    step, trial = trace(mock, source, {"check-finite": True}).launches
    assert "skipped" not in step and "autotuner" in trial["skipped"]


GRAPH = """
    stream, graph = make("cuStreamCreate", 1), make("cuGraphCreate", 0)
    def gemm(arguments=kernel_of(3)):
        return capture(stream, lambda: launch(*arguments, stream=stream))
    library_graph = make("cuGraphCreate", 0)
    add_node("cuGraphAddKernelNode_v2", library_graph, [], node_params(*kernel, grid=3))
    with module():
        with operation(*EXP): first = add_node("cuGraphAddKernelNode_v2", graph, [], node_params(*kernel))
        with operation(*GEMM): second = add_node("cuGraphAddChildGraphNode", graph, [first], gemm())
        with operation("cudnn.2 = f32[4]{0} custom-call(x)"):
            third = add_node("cuGraphAddChildGraphNode", graph, [second], library_graph)
        add_node("cuGraphAddKernelNode_v2", graph, [third], node_params(*kernel))
        executable = instantiate(graph)
        with command_buffer(): call("cuGraphLaunch", executable, stream)
    moved = node_params(*kernel_of(3))
    with module(), command_buffer():
        with operation(*EXP): call("cuGraphExecKernelNodeSetParams_v2", executable, first, moved)
        with operation(*GEMM): call("cuGraphExecChildGraphNodeSetParams", executable, second, gemm())
        call("cuGraphLaunch", executable, stream)
    """


def test_a_command_buffer_is_not_checked_for_races(mock):
    replayed = [each for each in trace(mock, GRAPH, {"check": True}).records if each["type"] == "work"]
    assert {each.get("skipped") for each in replayed} == {
        "its memory is in XLA's pool, whose blocks kspy cannot see"
    }


def test_the_kernels_of_a_command_buffer_have_their_operations(mock):
    run = trace(mock, GRAPH)
    replayed = [launch for launch in run.launches if "graph" in launch]
    assert [
        (launch["op"], launch["caller"], launch.get("layer"), tensors(launch)) for launch in replayed
    ] == [
        each
        for line in ("main.py:14", "main.py:19")
        for each in [
            ("subtract_exponential_fusion", "model.py:4", "head.row", EXP_TENSORS),
            ("custom-call.1", "model.py:8", "MLP.Dense_0", NO_TENSORS),
            ("cudnn.2", line, None, NO_TENSORS),
            ("jit_step", line, None, NO_TENSORS),
        ]
    ]
    assert replayed[0]["args"][0]["value"] != replayed[4]["args"][0]["value"]
    assert [frames(run, replayed[index])[-1] for index in (0, 4)] == [("<module>", 14), ("<module>", 19)]


# In the forms that jaxlib prints.
LAYERS = {
    "jit(step)/mul": None,
    "jit(<lambda>)/transpose(jvp())/broadcast_in_dim": None,
    "jit(step)/jvp(MLP)/Dense_0/jit(relu)/max": "MLP.Dense_0",
    "jit(step)/jvp(head)/ij,jk->ik/dot_general": "head",
    "jit(step)/transpose(jvp(head))/cond/branch_1_fun/neg": "head",
    "jit(step)/jvp(head)/while/cond/lt": "head",
    "jit(step)/train/jvp(Net)/j/jit(mid)/mid/leaf/sin": "train.Net.j.mid.leaf",
    "jit(<lambda>)/transpose(jvp(Net))/jvp(Net)/checkpoint/rematted_computation/a/up/add": "Net.a.up",
    "jit(f)/a/transpose(jvp(Net))/b/a/jvp(Net)/b/checkpoint/c/checkpoint/d/mul": "a.Net.b.c.d",
    "jit(step)/transpose(jvp(Net))/dec/while/body/eval_jaxpr/blk/sub/blk/sub/remat2": "Net.dec.blk.sub",
    "jit(step)/train/transpose(train)/jvp(Net)/cv/inbwd/cos": "train.Net.cv.inbwd",
    "jit(f)/jvp(a/b)/cond/body/add": "a.b.cond.body",
    "jit(f)/a/add;jit(f)/b/mul": "a",
    "params['a/b/c']": None,
}


def test_a_layer_has_only_the_users_scopes(mock):
    source = f"""
        for name in {list(LAYERS)}:
            with module(), operation('y = f32[] copy(x), metadata={{op_name="%s"}}' % name): launch(*kernel)
        """
    assert dict(zip(LAYERS, column(trace(mock, source), "layer"), strict=True)) == LAYERS


def test_tensors_are_given_only_where_the_parameters_are_sure(mock):
    source = r"""
        hlo, locations, called = EXP
        def run(hlo=hlo, called=called, kernel=kernel):
            with module(), operation(hlo, locations, called): launch(*kernel)
        custom = hlo.replace("kLoop", "kCustom")
        run(custom + ', backend_config={"fusion_backend_config":{"kind":"__triton_nested_gemm_fusion"}}')
        run(custom + ', backend_config={"fusion_backend_config":{"kind":"__cudnn$fusion"}}')
        run(called=called.replace("exponential(", "sort("))
        run(called="\n" + " " * 70_000 + called)
        run(kernel=kernel_of(4))
        shape = "(s32[], s4[8]{0:E(4)}, f16[<=8]{0}, (u8[8,128]{1,0:T(8,128)}, c64[1]{0}), "
        shape += "/*index=5*/pred[2,3,4]{1,2,0})"
        run(f"f = {shape} fusion(), kind=kInput, calls=g", kernel=kernel_of(6))
        """
    *plain, several = trace(mock, source).launches
    assert list(map(tensors, plain)) == [EXP_TENSORS, NO_TENSORS, NO_TENSORS, NO_TENSORS, [(None, None)] * 4]
    assert [tensor for tensor, _ in tensors(several)] == [
        {"dtype": "int32", "shape": [], "strides": []},
        None,
        {"dtype": "float16"},
        {"dtype": "uint8"},
        {"dtype": "complex64", "shape": [1], "strides": [1]},
        {"dtype": "bool", "shape": [2, 3, 4], "strides": [12, 1, 3]},
    ]


def test_text_that_is_cut_gives_less_and_damaged_text_does_no_harm(mock):
    source = r"""
        import random
        random.seed(1)
        pieces = [*'()[]{},:;-/\\"\n 09', "", "9" * 30]
        def cut(text):
            return text[: random.randrange(2 * len(text))]
        def damaged(text):
            letters = list(text)
            for _ in range(random.randrange(6)):
                letters[random.randrange(len(letters))] = random.choice(pieces)
            return "".join(letters)
        for _ in range(300):
            with module(), operation(*map(cut, EXP)): launch(*kernel)
        for _ in range(1500):
            with module(), operation(*map(damaged, EXP)): launch(*kernel)
        """
    launches = trace(mock, source).launches
    assert len(launches) == 1800
    cut = launches[:300]
    assert {launch["op"] for launch in cut} == {"subtract_exponential_fusion", "jit_step"}
    assert {launch.get("layer") for launch in cut} == {"head.row", None}
    assert {launch["caller"] for launch in cut} <= {"main.py:13", *(f"model.py:{n}" for n in (3, 4, 5, 13))}
    assert all(tensors(launch) in (EXP_TENSORS, NO_TENSORS) for launch in cut)


def test_past_the_limit_on_text_launches_lack_their_operations(mock):
    source = """
        with module(), operation(*EXP): launch(*kernel)
        for size in (60_000, 1):
            for number in range(2300): xla.compile(b"%d" % number + b" " * size)
        with module("jit_later", 2), operation(*GEMM): launch(*kernel)
        with module(), operation(*EXP): launch(*kernel)
        """
    run = trace(mock, source)
    assert column(run, "op") == ["subtract_exponential_fusion", None, "subtract_exponential_fusion"]
    (message,) = run.messages
    assert "later modules lack their operations" in message
