"""--tensors on a real PyTorch, whose operators run on the CPU and launch on the mock driver."""

import json
import os
import re
import signal
import textwrap

from harness import LIBRARY, PROGRAMS, await_ready, of_type, script, torch_on_mock, wait_until

TENSORS = {"tensors": True}

MODEL = """
import json
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(4, 8), nn.GELU("tanh"), nn.Linear(8, 4, bias=False)
        self.register_buffer("scale", torch.ones(4))
    def forward(self, x):
        return nn.Softmax(-1)(self.down(self.act(self.up(x))))[1:] * self.scale

model = nn.ModuleDict()
model.layers = nn.Sequential(Block(), Block())
model.forward = lambda x: model.layers(x).sum()
model_on_gpu(model)
x = on_gpu(torch.ones(5, 4))
def mark(name): ctypes.CDLL(None).kspy_mark(name.encode())
"""


def with_model(source):
    return torch_on_mock(MODEL + textwrap.dedent(source))


def pointers(launch):
    return [entry for entry in launch["args"] if "buffer" in entry]


def tensors(launch):
    return [entry.get("tensor") for entry in pointers(launch)]


def names(launches):
    return {tensor["name"] for launch in launches for tensor in tensors(launch) if "name" in (tensor or {})}


def by_mark(run):
    parts = {}
    for record in run.records:
        if record["type"] == "mark":
            part = parts[record["name"]] = []
        elif record["type"] == "launch" and parts:
            part.append(record)
    return parts


def only(launches, op, layer=None):
    (launch,) = [each for each in launches if each["op"] == op and each.get("layer") == layer]
    return launch


def test_a_training_step(pytorch):
    source = """
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with launching() as launched:
            mark("forward"); loss = model(x)
            mark("backward"); loss.backward()
            mark("optimizer"); optimizer.step()
        print(json.dumps([launched, [name for name, _ in model.named_parameters()]]))
        """
    run = pytorch.trace(with_model(source), TENSORS)
    truth, weights = json.loads(run.stdout)
    assert run.messages == []
    shown = [
        [{key: each[key] for key in each if key != "name"} for each in tensors(one)] for one in run.launches
    ]
    assert shown == truth

    forward, backward, optimizer = by_mark(run).values()
    assert [launch.get("layer") for launch in forward[:5]] == [
        *("layers.0.up", "layers.0.act", "layers.0.down"),
        *("layers.0", "layers.0"),  # The Softmax is no part of the model.
    ]
    assert "layer" not in forward[-1] and not any("layer" in launch for launch in optimizer)
    assert names(forward) == {*weights, "layers.0.scale", "layers.1.scale"}
    assert names(optimizer) == {*weights, *(name + ".grad" for name in weights)}

    linear = only(forward, "aten::addmm", "layers.1.up")
    assert tensors(linear)[2] == {
        "dtype": "float32",
        "shape": [4, 8],
        "strides": [1, 4],
        "name": "layers.1.up.weight",
    }
    gelu = only(forward, "aten::gelu", "layers.0.act")
    assert [entry["access"] for entry in pointers(gelu)[:2]] == ["read", "write"]
    assert linear["op_args"][2:4] == [
        {"name": "mat2", "tensor": tensors(linear)[2]},
        {"name": "beta", "value": 1},
    ]
    assert {"name": "approximate", "value": "tanh"} in gelu["op_args"]

    # The slice launched nothing on the way forward.
    slices = [launch["layer"] for launch in backward if "SliceBackward0" in launch.get("op_parents", [])]
    assert list(dict.fromkeys(slices)) == ["layers.1", "layers.0"]
    down = [launch for launch in backward if launch.get("layer") == "layers.0.down"]
    assert [launch["op"] for launch in down] == ["aten::mm"] * 2 and names(down) == {"layers.0.down.weight"}


def test_names_follow_their_weights(pytorch):
    source = """
        from torch.utils.checkpoint import checkpoint
        model(x)
        with launching():
            mark("alone"); model.layers[1](x)
            old = model.layers[0].up.weight.data
            model_on_gpu(model.double())
            model.layers[1].up.weight = model.layers[0].up.weight
            mark("moved"); model(x.double())
            mark("old"); old.neg()
            mark("checkpoint"); checkpoint(model.layers[0], x.double(), use_reentrant=False).sum().backward()
            mark("others")
            for name in "abc" * 3:
                one = nn.ModuleDict({name: nn.Linear(4, 4, bias=False)})
                one.forward = one[name].__call__
                model_on_gpu(one)(x)
                del one
        """
    parts = by_mark(pytorch.trace(with_model(source), TENSORS))
    assert parts["alone"][0]["layer"] == "layers.1.up"
    tied = tensors(only(parts["moved"], "aten::addmm", "layers.1.up"))[2]
    assert (tied["name"], tied["dtype"]) == ("layers.0.up.weight", "float64")
    assert names(parts["old"]) == set()
    assert only(parts["checkpoint"], "aten::gelu_backward", "layers.0.act")
    products = [launch for launch in parts["others"] if launch["op"] == "aten::mm"]
    assert [(launch["layer"], *names([launch])) for launch in products] == [
        (name, f"{name}.weight") for name in "abc" * 3
    ]


def test_a_model_that_changes_with_no_operator_between_its_calls(pytorch):
    source = """
        def linear(): return model_on_gpu(nn.Linear(4, 4, bias=False))
        m, extra = nn.Sequential(linear(), linear()), linear()
        with torch.no_grad(), launching():
            mark("first"); m(x)
            m[0], m[1] = m[1], m[0]
            mark("modules"); m(x)
            m[0].weight, m[1].weight = m[1].weight, m[0].weight
            mark("weights"); m(x)
            m.append(extra)
            mark("appended"); m(x)
        """
    parts = by_mark(pytorch.trace(with_model(source), TENSORS))
    for name, count in {"first": 2, "modules": 2, "weights": 2, "appended": 3}.items():
        shown = [(launch.get("layer"), *names([launch])) for launch in parts[name]]
        assert shown == [(str(index), f"{index}.weight") for index in range(count)], name


def test_a_checkpoints_forward_pass_is_told_from_the_backward_one(pytorch):
    source = """
        from torch.utils.checkpoint import checkpoint
        x.requires_grad_()
        with launching():
            for is_reentrant in True, False:
                checkpoint(model.layers[0], x, use_reentrant=is_reentrant).sum().backward()
            torch.autograd.grad(model.layers[0](x).sum(), x, create_graph=True)
        """
    pytorch.trace(with_model(source), TENSORS)
    lines = pytorch.kspy("print", pytorch.log).stdout.splitlines()
    forward, again = "act: aten::gelu", "act recomputed: aten::gelu"
    starts = [line.partition("(")[0] for line in lines]
    assert [start for start in starts if "act" in start][:7] == [
        *(forward, again, "act backward: aten::gelu_backward") * 2,
        forward,
    ]
    assert not any("recomputed" in start for start in starts[len(starts) - starts[::-1].index(forward) :])


OPERATORS = """
ours = torch.library.Library("ours", "DEF")
def define(schema, function):
    ours.define(schema)
    ours.impl(schema.split("(")[0], function, "CompositeExplicitAutograd")
def fresh(*shape, **keywords): return on_gpu(torch.empty(shape, **keywords))
"""


def test_what_a_pointer_is_matched_with(pytorch):
    source = """
        def twice(a, b):
            out = fresh(2, 3, 1, 2, 1, 2, dtype=torch.bfloat16)
            launch_on(a, b, a[2], out), launch_on(out)
            return out
        define("twice(Tensor a, Tensor b) -> Tensor", twice)
        scalars = "int[] sizes, str text, Device device, ScalarType dtype, float? none, int large, bool flag"
        define(f"all(Tensor(a!)[] tensors, {scalars}) -> ()", lambda tensors, *_: launch_on(tensors[-1]))
        many = [fresh(size) for size in range(1, 21)]
        mark("twice"); torch.ops.ours.twice(x, x.T)
        mark("all"); torch.ops.ours.all(many, [1, 2], 'a"\\n', "cuda:1", torch.half, None, 2**60, False)
        mark("extension")
        define("make() -> Tensor", lambda: fresh(3, 2, dtype=torch.int32))
        y = torch.ops.ours.make()
        launch_on(y), launch_on(y[1])
        # The allocator gives the memory to another tensor, of which no operator tells.
        release(y.data_ptr(), y.nbytes)
        launch_on(y)
        """
    parts = by_mark(pytorch.trace(with_model(OPERATORS + textwrap.dedent(source)), TENSORS))
    first, second = parts["twice"]
    whole = {"dtype": "float32", "shape": [5, 4], "strides": [4, 1], "inferred": True}
    out = {"dtype": "bfloat16", "shape": [2, 3, 1, 2, 1, 2], "strides": [12, 4, 4, 2, 2, 1]}
    assert tensors(first) == [whole, whole, {"dtype": "float32"}, out] and tensors(second) == [out]
    assert [entry.get("access") for entry in pointers(first)] == ["read", "read", "read", None]

    (launch,) = parts["all"]
    listed, *scalars = launch["op_args"]
    assert (len(listed["fields"]), listed["truncated"], listed["fields"][1]["tensor"]["shape"]) == (
        16,
        True,
        [2],
    )
    assert (tensors(launch)[0]["shape"], pointers(launch)[0]["access"]) == ([20], "read_write")
    assert [(each["name"], each.get("value", each.get("values"))) for each in scalars] == [
        *(("sizes", [1, 2]), ("text", 'a"\n'), ("device", "cuda:1"), ("dtype", "float16")),
        *(("none", None), ("large", str(2**60)), ("flag", False)),
    ]

    assert [tensors(launch) for launch in parts["extension"]] == [
        [{"dtype": "int32", "shape": [3, 2], "strides": [2, 1], "inferred": True}],
        [{"dtype": "int32", "inferred": True}],
        [None],
    ]


def test_what_could_mislead(pytorch):
    source = """
        from torch.utils.checkpoint import checkpoint
        def accumulate(a):
            out = fresh(2).zero_()
            launch_on(out)
            return out
        define("accumulate(Tensor a) -> Tensor", accumulate)
        define("two(Tensor a, Tensor b) -> Tensor", lambda a, b: (launch_on(a, b), a.clone())[1])
        symbol = "multi_tensor_apply_kernel"
        chunk = load(symbol, f".version 8.0 .entry {symbol}(.param .u64 p) {{}}".encode())
        def foreach(tensors):
            for each in tensors: launch(chunk, ctypes.c_void_p(each.data_ptr()))
        define("foreach(Tensor(a!)[] tensors) -> ()", foreach)
        mark("foreach"); torch.ops.ours.foreach([fresh(1), fresh(2)])
        mark("accumulate"); torch.ops.ours.accumulate(x)
        two = "torch.ops.ours.two"
        unit = torch.jit.CompilationUnit(f"def f(a, b, c): return {two}(a, {two}(b, c))\\n")
        mark("script"); unit.f(fresh(1), fresh(2), fresh(3))

        class Shared(nn.Module):
            def __init__(self, act):
                super().__init__()
                self.act, self.down = act, nn.Linear(4, 4, bias=False)
            def inner(self, x): return self.down(x.sin())
            def forward(self, x): return self.act(checkpoint(self.inner, x, use_reentrant=False))
        class Outer(nn.Sequential):
            def encode(self, x): return self[1](self[0](x))
        act = nn.Tanh()
        outer, flat = Outer(Shared(act), Shared(act)), fresh(32)
        outer[0].down.weight.data, outer[1].down.weight.data = flat.view(2, 4, 4)
        with launching():
            mark("shared"); y = outer.encode(x)
            mark("backward"); y.sum().backward()
            mark("flat"); flat.neg()
        """
    parts = by_mark(pytorch.trace(with_model(OPERATORS + textwrap.dedent(source)), TENSORS))
    assert "access" not in pointers(*parts["accumulate"])[0]
    assert [pointers(launch)[0].get("access") for launch in parts["foreach"]] == ["read_write"] * 2
    inner = parts["script"][0]
    assert [each["tensor"]["shape"] for each in inner["op_args"]] == inner["op_shapes"] == [[2], [3]]
    assert [launch["layer"] for launch in parts["shared"]] == ["0", "0.down", "0.act", "1", "1.down", "1"]
    assert names(parts["shared"]) == {"0.down.weight", "1.down.weight"} and names(parts["flat"]) == set()
    assert [launch.get("layer") for launch in parts["backward"] if launch["op"] == "aten::sin"] == [None] * 2


def test_an_rnn_with_flat_weights_and_a_reserve_space(pytorch):
    source = """
        symbol = "_Z3rnnPKfS0_PfS1_Pi"
        params = ", ".join(f".param .u64 p{index}" for index in range(5))
        kernel = load(symbol, f".version 8.0 .entry {symbol}({params}) {{}}".encode())
        def rnn(weights, flat, reserve):
            given = weights[1], weights[0][1], reserve, reserve[8:], reserve
            launch(kernel, *(ctypes.c_void_p(each.data_ptr()) for each in given))
        define("rnn(Tensor[] weights, Tensor flat, Tensor reserve) -> ()", rnn)
        flat, reserve, cell = fresh(8), fresh(64, dtype=torch.uint8), nn.Module()
        cell.ih, cell.hh = map(nn.Parameter, flat.view(2, 2, 2))
        cell.forward = lambda: torch.ops.ours.rnn([cell.ih, cell.hh], flat, reserve)
        cell()
        """
    (launch,) = pytorch.trace(with_model(OPERATORS + textwrap.dedent(source)), TENSORS).launches
    assert tensors(launch) == [
        {"dtype": "float32", "shape": [2, 2], "strides": [2, 1], "name": "hh"},
        {"dtype": "float32", "name": "ih"},
        *[{"dtype": "float32"}] * 2,
        {"dtype": "uint8", "shape": [64], "strides": [1]},
    ]
    assert [entry.get("access") for entry in pointers(launch)] == ["read", "read", None, None, None]


def test_tritons_launch_takes_no_gil_inside_another_tools_wrapper(pytorch):
    """A module that has run no operator gets its layer only if its launch takes the GIL."""
    source = """
        def __call__(entry, arguments, *args): assert entry(operate, *[1] * 6, 0, None, arguments, None) == 0
        __call__.__code__ = __call__.__code__.replace(co_filename="/triton/backends/nvidia/driver.py")
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
        for entry in resolve("cuLaunchKernel", "linked"), library.cuLaunchKernel:
            outer, values = nn.Sequential(nn.Module()), [c_void_p(x.data_ptr())] * POINTERS
            outer[0].forward = lambda x: __call__(entry, pointers(values), x)
            outer(x)
        """
    pytorch.preload = True
    env = {"LD_PRELOAD": f"{PROGRAMS}/libother_tool.so {LIBRARY}", "TOOL_LOOKS_IN": "next"}
    run = pytorch.trace(with_model(source), TENSORS, env)
    assert [(launch.get("layer"), tensors(launch)[0]["shape"]) for launch in run.launches] == [
        (None, [5, 4]),
        ("0", [5, 4]),
    ]


def test_workspaces_are_told_from_tensors_and_from_unknown_memory(pytorch):
    source = """
        def raw(size):
            "Memory from the allocator that no operator shows."
            return on_gpu(torch.frombuffer(bytearray(size), dtype=torch.uint8))
        define("make(ScalarType dtype) -> Tensor", lambda dtype: fresh(64, dtype=dtype))
        kept = raw(64)
        def convolve(a):
            out, make = fresh(2), torch.ops.ours.make
            launch_on(a, out, raw(64)[8:], make(torch.uint8), make(torch.half), kept)
            return out
        define("convolve(Tensor a) -> Tensor", convolve)
        mark("operator"); torch.ops.ours.convolve(x)

        blas, handle, size = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p(), ctypes.c_size_t(64)
        def at(tensor): return ctypes.c_void_p(tensor.data_ptr())
        first, second, one = raw(128), raw(64), ctypes.byref(ctypes.c_float(1))
        blas.cublasCreate_v2(ctypes.byref(handle))
        blas.cublasLtMatmul(handle, *[None] * 12, at(second), size, None)
        blas.cublasSetWorkspace_v2(handle, at(first), size)
        mark("cublas")
        for out in kept, first:
            blas.cublasSgemm_v2(handle, 0, 0, 1, 1, 1, one, at(x), 1, at(x), 1, one, at(out), 1)
        launch_on(second, first[64:])
        release(second.data_ptr(), 64)
        launch_on(second)
        """
    command = [*with_model(OPERATORS + textwrap.dedent(source)), PROGRAMS / "mock/libcublas.so.13"]
    parts = by_mark(pytorch.trace(command, TENSORS))
    shown = {
        name: [["workspace" in entry for entry in pointers(launch)] for launch in launches]
        for name, launches in parts.items()
    }
    assert shown["operator"][0] == [False, False, True, True, False, False]
    assert shown["cublas"] == [[True, False], [True, False], [True, False], [False]]
    line = next(line for line in pytorch.kspy("print", pytorch.log).stdout.splitlines() if "convolve" in line)
    assert re.search(r"using workspace buf\d+\+8\?, workspace buf\d+\? uint8\[64\]\?, buf", line), line


def test_the_compilers_fake_tensors_give_no_message(pytorch):
    source = """
        from torch._subclasses.fake_tensor import FakeTensorMode
        class Wrapper(torch.Tensor):
            @classmethod
            def __torch_dispatch__(cls, function, types, args, kwargs=None):
                function(inner)
                return args[0]
        def compute(a):
            launch_on(constant := fresh(1))
            return constant
        define("compute(Tensor a) -> Tensor", compute)
        def with_constant(a):
            with torch._subclasses.fake_tensor.unset_fake_temporarily(): torch.ops.ours.compute(x)
            return torch.empty(1)
        torch.library.register_fake("ours::compute", with_constant)
        wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (2, 2))
        inner = FakeTensorMode().from_tensor(x)
        torch.ops.ours.compute(inner), torch.ops.ours.compute(wrapper)
        inner = x
        if sys.argv[1] == "real": torch.ops.ours.compute(wrapper)
        """
    for kind, messages in ("fake", 0), ("real", 1):
        run = pytorch.trace(
            [*with_model(OPERATORS + textwrap.dedent(source)), kind], TENSORS | {"force": True}
        )
        assert (len(run.launches), len(run.messages)) == (2 + messages, messages), run.messages


def test_vmap_gives_no_message_and_an_object_is_not_none(pytorch):
    source = """
        def double(a):
            launch_on(a, out := fresh(*a.shape))
            return out
        define("double(Tensor a) -> Tensor", double)
        torch.library.register_vmap("ours::double", lambda _, axes, a: (torch.ops.ours.double(a), axes[0]))
        torch.vmap(torch.ops.ours.double)(x)
        define("draw(Generator? given, Generator? absent) -> ()", lambda *_: launch_on(x))
        torch.ops.ours.draw(torch.Generator(), None)
        """
    run = pytorch.trace(with_model(OPERATORS + textwrap.dedent(source)), TENSORS)
    mapped, drawn = run.launches
    assert (run.messages, tensors(mapped)[0]["shape"]) == ([], [5, 4])
    assert drawn["op_args"] == [{"name": "given", "value": "<object>"}, {"name": "absent"}]


def test_unusual_tensors_give_less_and_one_message(pytorch):
    source = """
        from torch._subclasses.fake_tensor import FakeTensorMode
        class Wrapper(torch.Tensor):
            @classmethod
            def __torch_dispatch__(cls, function, types, args, kwargs=None): return launch_on(x)
        define("take(Tensor a) -> ()", lambda a: launch_on(x))
        for key in "AutogradNestedTensor", "Meta":
            ours.impl("take", lambda a: launch_on(x), key)
        for each in (
            x.to_sparse(), x.to_sparse_csr(), torch.nested.nested_tensor([x, x[1:]]), x.to("meta"),
            torch.Tensor._make_wrapper_subclass(Wrapper, (2, 2)),
        ):
            torch.ops.ours.take(each)
        with FakeTensorMode():
            Block()(torch.ones(5, 4)).sum().backward()
        torch.vmap(model.layers[0].up)(x)
        try: model(x.T)
        except RuntimeError: pass
        with launching():
            mark("after"); model(x)
        """
    run = pytorch.trace(with_model(OPERATORS + textwrap.dedent(source)), TENSORS)
    unread = [{"name": "a", "value": "<tensor>"}]
    assert [launch.get("op_args", unread) for launch in run.launches[:5]] == [unread] * 5
    (notice,) = of_type(run.records, "notice")
    assert run.messages == ["kspy: " + notice["message"]] and "sparse" in notice["message"]
    assert notice["message"].endswith("The first: a tensor of ours::take")
    first = by_mark(run)["after"][0]
    assert (first["layer"], tensors(first)[0]["name"]) == ("layers.0.up", "layers.0.up.bias")


def test_graphs_keep_their_tensors_and_layer_selects(pytorch):
    source = """
        stream = make("cuStreamCreate", 1)
        # Nothing is allocated during the capture, since kspy would ask PyTorch's CUDA for its stream.
        out = fresh(5, 4)
        define("use(Tensor w) -> Tensor", lambda w: (launch_on(w, out, stream=stream), out)[1])
        for block in model.layers:
            block.down.forward = lambda _, down=block.down: torch.ops.ours.use(down.weight.detach())
        graph = instantiate(capture(stream, lambda: model(x)))
        del model
        call("cuGraphLaunch", graph, stream)
        """
    run = pytorch.trace(with_model(OPERATORS + textwrap.dedent(source)), {"layer": "1.down"})
    (launch,), (node,) = run.launches, of_type(run.records, "graph_node")
    assert (launch["layer"], names([launch])) == ("layers.1.down", {"layers.1.down.weight"})
    assert tensors(launch) == tensors(node) and tensors(launch)[-1]["shape"] == [5, 4]
    assert launch["op_args"] == node["op_args"]


def test_a_compiled_kernel_has_the_layer_of_its_weights(pytorch):
    source = """
        first, second = model.layers[:2]
        second.down.weight = first.down.weight
        define("split_k(Tensor w) -> ()", lambda w: (launch_on(x), launch_on(w))[0])
        def backend(graph, inputs):
            def run(*arguments):
                for weights in ([first.up], [first.up, second.up], [second.down], []):
                    launch_on(*(each.weight for each in weights))
                torch.ops.ours.split_k(second.up.weight.detach())
                return graph(*arguments)
            return run
        torch.compile(model, backend=backend)(x)
        launch_on(first.up.weight)
        """
    command = with_model(OPERATORS + textwrap.dedent(source))
    layers = [launch.get("layer") for launch in pytorch.trace(command, TENSORS).launches]
    assert layers[-7:] == ["layers.0.up", "layers", "layers", None, "layers.1.up", "layers.1.up", None]


def test_torch_compile_goes_as_untraced(pytorch):
    source = """
        from torch._dynamo.utils import counters
        def breaking(x):
            y = model.layers[0](x)
            print(end="")
            return model.layers[1](y).sum()
        model.forward = breaking
        compiled = torch.compile(model, backend="eager")
        for _ in range(3): compiled(x).backward()
        print(compiled(x).item(), counters["frames"], counters["stats"], len(counters["graph_break"]))
        with launching(): model.layers[0].up.weight.neg()
        """
    command = torch_on_mock("torch.manual_seed(0)\n" + MODEL + textwrap.dedent(source))
    untraced = pytorch.popen(command)
    run = pytorch.trace(command, TENSORS)
    assert run.stdout == pytorch.finish(untraced).stdout
    assert names(run.launches) == {"layers.0.up.weight"}


def test_an_operator_that_hangs_keeps_no_launch_from_the_log(pytorch):
    source = """
        define("hang(Tensor a) -> Tensor", lambda a: (launch_on(a, fresh(2)), wait_for_test()))
        torch.ops.ours.hang(x)
        """
    process = pytorch.start(with_model(OPERATORS + textwrap.dedent(source)), TENSORS)
    await_ready(process)
    (launch,) = wait_until(lambda: of_type(pytorch.records_so_far(), "launch"))
    assert tensors(launch)[0]["shape"] == [5, 4]
    os.kill(launch["pid"], signal.SIGKILL)
    pytorch.finish(process, -signal.SIGKILL)


def test_a_pytorch_that_kspy_cannot_read(mock):
    source = """
        torch = ctypes.CDLL(sys.argv[1])
        divide, source, target = load(DIVIDE), allocate(64), allocate(64)
        body = ctypes.CFUNCTYPE(None)(lambda: launch_divide(divide, source, target, 4, 2.0))
        torch.run_operator(b"aten::div", 1, body)
        """
    run = mock.trace(script(source, PROGRAMS / "libmock_torch.so"), TENSORS)
    (launch,), (message,) = run.launches, run.messages
    assert "--tensors cannot read this version of PyTorch" in message
    assert launch["op"] == "aten::div" and tensors(launch) == [{"dtype": "float32"}] * 2
    assert [entry.get("access") for entry in pointers(launch)] == ["read", None]
