"""--values, --stats and --check-finite under --tensors, on a real PyTorch and the mock driver."""

import json
import os
import signal
import textwrap

import numpy

from harness import await_ready, of_type, torch_on_mock, wait_until

VALUES = {"tensors": True, "values": "data"}

START = """
import json, numpy
os.environ["MOCK_MAY_WAIT"] = "1"
ours = torch.library.Library("ours", "DEF")
def define(schema, function):
    ours.define(schema)
    ours.impl(schema.split("(")[0], function, "CompositeExplicitAutograd")
    return getattr(torch.ops.ours, schema.split("(")[0])
def padded(like, padding=99):
    "With those strides, in a storage that is rounded up. No operator tells kspy of it."
    storage = torch.full([like.untyped_storage().nbytes() // like.element_size() + 9], padding).to(like.dtype)
    return on_gpu(storage.as_strided(like.shape, like.stride()))
def launch_writing(target, values, *inputs):
    "The kernel has no types. It writes the elements of `target` and nothing else."
    written = target.untyped_storage().clone()
    target.new_empty(0).set_(written, target.storage_offset(), target.shape, target.stride()).copy_(values)
    to, source, size = target.untyped_storage().data_ptr(), written.data_ptr(), written.nbytes()
    during_launch(lambda: ctypes.memmove(to, source, size))
    launch_on(*inputs, target)
    library.mock_during_launch(None)
    return target
x = on_gpu(torch.arange(15.0).reshape(3, 5))
"""


def program(source):
    return torch_on_mock(START + textwrap.dedent(source))


def data_of(launch):
    return [entry["data"] for entry in launch["args"] if "buffer" in entry]


def flags(data):
    return {name for name in ("whole_range", "inferred", "changed") if data.get(name)}


def assert_holds(tracer, data, moment, expected):
    """The file and the statistics are of exactly these elements."""
    shown = data[moment]
    numpy.testing.assert_array_equal(numpy.load(tracer.folder / shown["file"]), expected, strict=True)
    numbers = numpy.stack([expected.real, expected.imag]) if expected.dtype.kind == "c" else expected
    assert data["shape"] == list(expected.shape)
    assert (shown["min"], shown["max"], shown["nonfinite"]) == (numbers.min(), numbers.max(), 0)
    numpy.testing.assert_allclose(shown["mean"], numbers.astype(float).mean(), atol=1e-9)


def test_inputs_and_outputs_of_any_strides_and_type(pytorch):
    source = """
        big, image = torch.arange(10000.0).reshape(100, 100), torch.arange(120.0).reshape(2, 3, 4, 5)
        pool = torch.empty(3 << 28)
        pool[:: 1 << 27] = torch.arange(6.0)
        inputs = [
            x, x.T, big[2:5, 10:15], big[::7, ::9].T, x[1].expand(2, 4, 5), x[2, 3], x[:, 1:2],
            image.contiguous(memory_format=torch.channels_last),
            image.view(2, 1, 3, 2, 2, 1, 5).permute(6, 0, 4, 1, 2, 5, 3),
            pool[:: 1 << 27].view(2, 3).T, pool[1 << 27 :][:1], x.T > 6,
            *(x.to(dtype).T for dtype in (
                torch.bfloat16, torch.half, torch.double, torch.int8, torch.long, torch.uint16,
                torch.float8_e4m3fn, torch.complex32, torch.complex128,
            )),
        ]
        copy = define("copy(Tensor a) -> Tensor", lambda a: launch_writing(padded(a.clone(), 0), a, a))
        for each in inputs:
            copy(on_gpu(each))
        wide = {torch.bfloat16: torch.float, torch.float8_e4m3fn: torch.float, torch.complex32: torch.cfloat}
        numpy.savez("truth.npz", *(each.to(wide.get(each.dtype, each.dtype)).numpy() for each in inputs))
        print(json.dumps([describe(each)["dtype"] for each in inputs]))
        """
    run = pytorch.trace(program(source), VALUES)
    truth = numpy.load(pytorch.folder / "truth.npz").values()
    assert run.messages == []
    for launch, expected, dtype in zip(run.launches, truth, json.loads(run.stdout), strict=True):
        given, written = data_of(launch)
        assert (flags(given), flags(written)) == (set(), {"changed"})
        assert given["dtype"] == written["dtype"] == dtype
        assert_holds(pytorch, given, "before", expected)
        assert_holds(pytorch, written, "before", numpy.zeros_like(expected))
        assert_holds(pytorch, written, "after", expected)


def test_what_is_not_sure_is_marked(pytorch):
    source = """
        def steps(a):
            out = padded(a.T)
            launch_on(a[1], a[1, 1], padded(a))
            launch_writing(out, a.T + 1), launch_writing(out, a.T + 2)
            # The kernel writes only what lies behind the tensor.
            during_launch(lambda: ctypes.memset(out.data_ptr() + out.nbytes, 0, 4))
            launch_on(out)
            library.mock_during_launch(None)
            return out
        launch_on(define("steps(Tensor a) -> Tensor", steps)(x))
        def grow(out):
            launch_on(out.resize_(2, 2))
            return out
        define("grow(*, Tensor(a!) out) -> Tensor(a!)", grow)(out=x[0, :2])
        define("swell(Tensor(a!) a) -> Tensor(a!)", grow)(x[0, :2])
        """
    run = pytorch.trace(program(source), VALUES)
    (rows, middle, scratch), (first,), (second,), (behind,), (later,), (grown,), (swollen,) = map(
        data_of, run.launches
    )
    x = numpy.arange(15, dtype="float32").reshape(3, 5)
    assert (flags(rows), flags(middle)) == (set(), {"whole_range"})
    assert_holds(pytorch, rows, "after", x[1:])
    assert_holds(pytorch, middle, "after", x.ravel()[6:])
    assert flags(scratch) & {"whole_range", "inferred"}
    assert_holds(pytorch, first, "after", x.T + 1)
    assert_holds(pytorch, second, "after", x.T + 2)
    assert (flags(second), flags(behind), flags(later)) == ({"changed"}, set(), {"inferred"})
    assert_holds(pytorch, later, "before", x.T + 2)
    assert (grown["shape"], flags(grown), flags(swollen)) == ([2, 2], set(), {"inferred"})


def test_the_attention_of_one_layer_adds_up(pytorch):
    source = """
        class Attention(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.qkv = torch.nn.Linear(8, 24)
            def forward(self, x):
                q, k, v = self.qkv(x).view(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
                y = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.5)
                return y.transpose(1, 2).reshape(2, 5, 8)
        model = model_on_gpu(torch.nn.Sequential(Attention(), Attention()))
        with torch.no_grad(), launching():
            model(on_gpu(torch.randn(2, 5, 8)))
        """
    run = pytorch.trace(program(source), {"layer": "1", "values": "data"})
    (launch,) = (each for each in run.launches if "attention" in each["op"])
    q, k, v, out = (numpy.load(pytorch.folder / data["after"]["file"]) for data in data_of(launch)[:4])
    weights = numpy.exp(q @ k.swapaxes(2, 3) * 0.5)
    assert q.shape == out.shape == (2, 2, 5, 4)
    numpy.testing.assert_allclose(weights / weights.sum(-1, keepdims=True) @ v, out, atol=1e-5)


SLOW = """
    def slow(a, hangs_in_launch):
        out = launch_writing(padded(a), a + 1, a)
        during_launch(wait_for_test) if hangs_in_launch else wait_for_test()
        launch_on(out)
        return out
    slow = define("slow(Tensor a, bool hangs_in_launch) -> Tensor", slow)
    """


def assert_has_data_without_outputs(launch):
    given, written = data_of(launch)
    assert (given["shape"], flags(given)) == ([3, 5], set())
    assert written["changed"] and flags(written) & {"whole_range", "inferred"}


def test_a_launch_that_hangs_is_soon_pending_behind_the_earlier_ones(pytorch):
    process = pytorch.start(program(SLOW + "slow(x, True)"), VALUES)
    await_ready(process)
    (pending,) = wait_until(
        lambda: [each for each in of_type(pytorch.records_so_far(), "pending") if each["seq"]]
    )
    waited_s = pytorch.log.stat().st_mtime - pending["time_us"] / 1e6
    assert_has_data_without_outputs(*of_type(pytorch.records_so_far(), "launch"))
    os.kill(pending["pid"], signal.SIGKILL)
    run = pytorch.finish(process, -signal.SIGKILL, log=pytorch.log)
    assert [launch["status"] for launch in run.launches] == ["ok", "unfinished"] and waited_s < 30


def test_a_dump_and_a_death_inside_the_operator(pytorch):
    source = """
    def die(a):
        launch_writing(padded(a), a + 1, a)
        os._exit(0)
    slow(x, False), define("die(Tensor a) -> Tensor", die)(x)
    """
    process = pytorch.start(program(SLOW + source), VALUES | {"last": 5})
    await_ready(process)
    (described,) = wait_until(lambda: of_type(pytorch.records_so_far(), "process"))
    pytorch.kspy("ctl", described["pid"], "dump")
    assert_has_data_without_outputs(*wait_until(lambda: of_type(pytorch.records_so_far(), "launch")))
    _, returned, died = pytorch.finish(process, stdin="\n", log=pytorch.log).launches
    assert [(data["shape"], flags(data)) for data in data_of(returned)] == [([3, 5], set())]
    assert_has_data_without_outputs(died)


def test_kill_waits_for_the_outputs(pytorch):
    source = """
        def late(a):
            out = launch_writing(padded(a.T), a.T)
            time.sleep(0.5)
            return out
        define("late(Tensor a) -> Tensor", late)(x), time.sleep(200)
        """
    (launch,) = pytorch.trace(program(source), VALUES | {"count": 1, "kill": True}, status=None).launches
    (written,) = data_of(launch)
    assert (written["shape"], written["after"]["mean"], flags(written)) == ([5, 3], 7, {"changed"})


def test_the_check_takes_types_and_ends_from_tensors(pytorch):
    source = """
        nan = float("nan")
        def put(a, b, value): launch_writing(b, torch.tensor(value), a)
        put = define("put(Tensor a, Tensor(b!) b, float value) -> ()", put)
        a, b = padded(x, nan).fill_(1), padded(x, nan).fill_(1)
        put(a, b, 2), put(a, b[1:], nan)
        launch_on(a)
        """
    run = pytorch.trace(program(source), {"tensors": True, "check-finite": True, "stats": True})
    healthy, culprit, remembered = run.launches
    assert not {"skipped", "wrote_nonfinite"} & healthy.keys()
    assert [data["after"]["nonfinite"] for data in data_of(healthy) + data_of(culprit)] == [0, 0, 0, 10]
    assert (culprit["wrote_nonfinite"], culprit["clean_inputs"]) == (10, True)
    assert not {"wrote_nonfinite", "clean_inputs"} & remembered.keys()
