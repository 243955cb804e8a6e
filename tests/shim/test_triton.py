"""The real Triton and Inductor's real launchers, on the mock driver."""

import shutil
import sys

import pytest

from harness import PROGRAMS, TESTS, of_type, script, torch_on_mock

SCRATCH = [("global_scratch", "void*"), ("profile_scratch", "void*")]
PRELUDE = """
import triton.language as tl
from mock_triton import *
from triton_kernels import *
x, out = tensor(6, 50), tensor(300, dtype=torch.bfloat16)
"""
SCALE = PRELUDE + "scale[(3,)](x, None, out, 300, 1, 1.5, True, BLOCK=int(sys.argv[1]), num_warps=2)"
EVERYTHING = (
    SCALE
    + """
scale[(3,)](x[1:, 2:], x[3], out, 30, 50, 1.5, False, BLOCK=128, num_warps=2)
more = (1.5, "text", None, 1 << 70, (True, 2), int, torch.float16)
nested[(1,)](Pair(x.T, 7), (5, 1, 9), tensor(2, dtype=torch.int16), 1 << 40, tl.float16, double, more)
attend[(1,)](*(tensor(32, 32) for _ in range(4)), tensor(1, dtype=torch.int64), x, 9)

from triton.tools.tensor_descriptor import TensorDescriptor
tiles = [TensorDescriptor.from_tensor(tensor(64, 32, dtype=torch.float16), [16, 32]) for _ in range(2)]
copy_tile[(1,)](*tiles, 16)
# An older GPU has no TMA.
driver.get_device_capability = lambda _: (8, 0)
copy_tile.device_caches.clear()
copy_tile[(1,)](*tiles, 16)
driver.get_device_capability = lambda _: (9, 0)

types = ["*fp32", "*bf16", "*fp32", "*i1", "*fp32", "*fp32", "*fp32", "i32", "constexpr"]
tensors = [x, out, tensor(300, 1), tensor(3, 100, dtype=torch.bool)]
tensors += [tensor(rows, 300 // rows) for rows in (2, 4, 5)]
for is_static in (True, False):
    function = generated()
    signature = dict(zip(function.arg_names, types))
    kernel = inductor_kernel(function, signature, ["out_ptr1", "out_ptr3"], is_static)
    # From its second launch on, a later PyTorch takes a shorter way.
    for _ in range(2):
        kernel.run(*tensors, 300, stream=0)

stream = make("cuStreamCreate", 1)
driver.stream = stream.value
graph = capture(stream, lambda: scale[(3,)](x, x[2], out, 77, 2, 1.5, True, BLOCK=64))
call("cuGraphLaunch", instantiate(graph), stream)
"""
)


def trace(tracer, name, source, block=128, **options):
    tracer.log = tracer.folder / name
    return tracer.trace(torch_on_mock(source, block), options)


def parameters(launch):
    return [(entry["name"], entry.get("type")) for entry in launch["args"]]


def by_name(launch, key):
    return {entry["name"]: entry[key] for entry in launch["args"] if key in entry}


def kernel_of(run, launch):
    (kernel,) = (each for each in of_type(run.records, "kernel") if each["id"] == launch["kernel_id"])
    return kernel


def constants(run, launch):
    return {each["name"]: each.get("value") for each in kernel_of(run, launch)["constants"]}


def pointers_that_are(run, launch, key):
    ranges = [
        range(each["offset"], each["offset"] + each["size"]) for each in kernel_of(run, launch).get(key, [])
    ]
    return [entry["name"] for entry in launch["args"] if any(entry["offset"] in each for each in ranges)]


def named(run, name):
    return [launch for launch in run.launches if launch["name"] == name]


def check_scale(run):
    folded, whole, replayed = named(run, "scale")
    scalars = [("factor", "float"), ("is_negated", "bool"), *SCRATCH]
    assert parameters(folded) == [
        ("x_ptr", "float*"),
        ("out_ptr", "__nv_bfloat16*"),
        ("count", "int"),
        *scalars,
    ]
    assert [entry["value"] for entry in folded["args"][2:5]] == [300, 1.5, True]
    assert by_name(folded, "inferred") == {} and "undecoded" not in folded
    assert {name: each["dtype"] for name, each in by_name(folded, "tensor").items()} == {
        "x_ptr": "float32",
        "out_ptr": "bfloat16",
    }
    expected = {"bias_ptr": None, "stride": 1, "BLOCK": 128, "num_warps": 2, "num_ctas": 1, "num_stages": 3}
    assert list(constants(run, folded).items())[:6] == list(expected.items())
    assert by_name(whole, "value")["stride"] == 50 and "stride" not in constants(run, whole)
    assert pointers_that_are(run, whole, "read_only") == ["x_ptr", "bias_ptr"]
    assert pointers_that_are(run, whole, "write_only") == []
    assert "graph" in replayed and parameters(replayed) == parameters(whole)
    assert by_name(replayed, "value")["count"] == 77 and constants(run, replayed)["BLOCK"] == 64


def check_nested(run):
    (launch,) = named(run, "nested")
    integers = [("pair.step", "int"), ("sizes[0]", "int"), ("sizes[2]", "int")]
    assert parameters(launch) == [
        ("pair.data", "float*"),
        *integers,
        ("mask", "short const*"),
        ("far", "long"),
        *SCRATCH,
    ]
    assert [entry["value"] for entry in launch["args"][1:4]] == [7, 5, 9]
    known = constants(run, launch)
    assert (known["sizes[1]"], known["KIND"], known["APPLY"]) == (1, "fp16", "double")
    more = [each for each in kernel_of(run, launch)["constants"] if each["name"].startswith("MORE")]
    texts = [{"value": 1.5}, {"value": "text"}, {}, {"value": str(1 << 70)}]
    objects = [{"value": "<type>"}, {"value": "torch.float16"}]
    assert more == [{"name": "MORE", "fields": [*texts, {"values": [True, 2]}, *objects]}]


def check_descriptors(run):
    with_tma, without = named(run, "copy_tile")
    layout = {"shape[0]": 64, "shape[1]": 32, "strides[0]": 32, "strides[1]": 1}
    expected = {f"{side}.{name}": value for side in ("source", "target") for name, value in layout.items()}
    for launch in with_tma, without:
        assert by_name(launch, "value").items() >= (expected | {"row": 16}).items()
    assert [name for name, size in by_name(with_tma, "size").items() if size == 128] == ["source", "target"]
    assert by_name(without, "type")["target.base"] == "__half*"


def check_inductor(run):
    launches = named(run, "triton_poi_fused_0")
    assert len(launches) == 4 and launches[0]["api"] == "cuLaunchKernel" != launches[2]["api"]
    for launch in launches:
        outputs = [("out_ptr0", "bool*"), *((f"out_ptr{index}", "float*") for index in (1, 2, 3))]
        inputs = [("in_out_ptr0", "float*"), ("in_ptr0", "__nv_bfloat16*"), ("in_ptr1", "float*")]
        assert parameters(launch) == [*inputs, *outputs, ("xnumel", "int"), *SCRATCH]
        assert constants(run, launch).items() >= {"XBLOCK": 128, "num_warps": 2, "num_stages": 1}.items()
        assert pointers_that_are(run, launch, "read_only") == ["in_ptr0"]
        assert pointers_that_are(run, launch, "write_only") == ["out_ptr0"]


def check_shapes(run):
    def layouts(launch):
        assert not any("inferred" in each for each in by_name(launch, "tensor").values())
        return [(each["shape"], each["strides"]) for each in by_name(launch, "tensor").values()]

    x, row, out = ([6, 50], [50, 1]), ([50], [1]), ([300], [1])
    sliced = ([5, 48], [50, 1])
    assert list(map(layouts, named(run, "scale"))) == [[x, out], [sliced, row, out], [x, row, out]]
    assert layouts(named(run, "nested")[0]) == [([50, 6], [1, 50]), ([2], [1])]
    for launch in named(run, "triton_poi_fused_0"):
        shapes = [[6, 50], [300], [300, 1], [3, 100], [2, 150], [4, 75], [5, 60]]
        assert [shape for shape, _ in layouts(launch)] == shapes


def check_access(run):
    assert by_name(named(run, "scale")[0], "access") == {"x_ptr": "read", "out_ptr": "write"}
    # Whoever loads the address from `table` can write to `kept`.
    expected = {"q": "read", "k": "read", "out": "write", "table": "write"}
    assert by_name(*named(run, "attend"), "access") == expected
    without_tma = named(run, "copy_tile")[1]
    assert by_name(without_tma, "access") == {"source.base": "read", "target.base": "write"}
    expected = dict.fromkeys(["in_out_ptr0", "in_ptr1", "out_ptr2", "out_ptr3"], "read_write")
    expected |= {"in_ptr0": "read", "out_ptr0": "write", "out_ptr1": "write"}
    assert [by_name(launch, "access") for launch in named(run, "triton_poi_fused_0")] == [expected] * 4


def test_names_types_constants_and_shapes_from_a_cold_and_a_warm_cache(triton):
    cold = trace(triton, "cold", EVERYTHING)
    warm = trace(triton, "warm", EVERYTHING, tensors=True)
    for run in cold, warm:
        assert of_type(run.records, "notice") == []
        for check in check_scale, check_nested, check_descriptors, check_inductor:
            check(run)
    check_shapes(warm)
    check_access(warm)


def test_what_a_kernel_only_stores_to_is_no_input_for_check_finite(triton):
    source = """
bad = torch.full_like(out, torch.nan)
call("cuMemcpyHtoD_v2", c_void_p(out.data_ptr()), c_void_p(bad.data_ptr()), c_size_t(20))
during_launch(lambda: ctypes.memmove(out.data_ptr(), bad.data_ptr(), 30))
scale[(3,)](x, None, out, 300, 1, 1.5, True, BLOCK=128, num_warps=2)
"""
    (launch,) = trace(triton, "nans", PRELUDE + source, **{"check-finite": True}).launches
    assert (launch["wrote_nonfinite"], launch.get("clean_inputs")) == (5, True)


def test_diff_sees_only_a_changed_constexpr(triton):
    for name, block in {"first": 128, "again": 128, "changed": 256}.items():
        trace(triton, name, SCALE, block)
    triton.kspy("diff", "first", "again")
    assert "code" in triton.kspy("diff", "first", "changed", status=1).stdout


def test_a_signature_that_does_not_fit_names_nothing(triton):
    source = """
for block, change in (16, {"extra": "i32"}), (32, {"count": "i64"}):
    arguments = (x, None, out, 300, 1, 1.5, True, block)
    kernel = scale.warmup(*arguments, grid=(1,))
    # As if a later release had another way to pass arguments. Its launcher still works.
    launcher = driver.launcher_cls(kernel.src, kernel.metadata)
    driver.launcher_cls, real = lambda *_: launcher, driver.launcher_cls
    kernel.src.signature |= change
    kernel.src.fn = types.SimpleNamespace(arg_names=list(kernel.src.signature), launch_metadata=None)
    kernel[(1, 1, 1)](*arguments)
    driver.launcher_cls = real
"""
    run = trace(triton, "misfit", PRELUDE + "import types" + source)
    assert len(run.launches) == 2
    assert not any(
        "name" in entry or "tensor" in entry for launch in run.launches for entry in launch["args"]
    )
    (notice,) = of_type(run.records, "notice")
    assert notice["kind"] == "triton" and notice["message"].endswith("The first: scale")


def test_inductors_kernel_that_other_code_loads_gets_one_notice(mock):
    source = """
    for name in "plain", "triton_poi_0", "triton_poi_1":
        code = ".version 8.0\\n.target sm_75\\n.address_size 64\\n.entry %s(.param .u32 n) { ret; }" % name
        launch(load(name, code.encode()), 5)
    """
    run = mock.trace(script(source))
    (notice,) = of_type(run.records, "notice")
    assert notice["kind"] == "triton" and notice["message"].endswith("cpp_wrapper. The first: triton_poi_0")
    assert run.tags == [5, 5, 5]


# Stands in for Triton where that is not installed. As there, `self` is in a cell.
COMPILER = """
from collections import namedtuple
from types import SimpleNamespace
from cuda_driver import *

class CompiledKernel:
    def __init__(self):
        self.metadata = namedtuple("KernelMetadata", "num_warps")(8)
        function = SimpleNamespace(arg_names=["tag", "SIZE"])
        self.src = SimpleNamespace(fn=function, signature={"tag": "u32"}, constants={(1,): 0.5})

    def _init_handles(self):
        module = c_void_p()
        self.closure = lambda: (module, self)
        assert library.cuModuleLoadData(byref(module), image()) == 0
        return make("cuModuleGetFunction", module, b"tagged")

ctypes.CDLL(sys.argv[1])
start()
launch(CompiledKernel()._init_handles(), 7)
launch(load(), 8)
"""


@pytest.mark.parametrize("version", ["3.9", "3.10", "3.11", "3.12", "3.13", "3.13t", "3.14", "3.14t", "3.15"])
def test_each_python_is_read(mock, version):
    python = TESTS.parent / ".deps/python" / version / "bin/python"
    if not python.exists():
        pytest.skip(f"Python {version} comes from conda-forge, and there is no micromamba to get it")
    (mock.folder / "compiler").mkdir()
    (mock.folder / "compiler/compiler.py").write_text(COMPILER)
    library = shutil.copy(PROGRAMS / "libmock_c10.so", mock.folder / "libtriton.so")
    run = mock.trace([python, mock.folder / "compiler/compiler.py", library])
    tritons, other = run.launches
    assert parameters(tritons) == [("tag", "unsigned int")] and run.messages == []
    assert constants(run, tritons) == {"SIZE": 0.5, "num_warps": 8}
    assert "name" not in other["args"][0] and "constants" not in kernel_of(run, other)


def test_a_long_constant_is_cut_and_starts_no_garbage_collection(mock):
    source = COMPILER.replace("0.5}", "[[index] for index in range(3000)]}").replace(
        "start()", "import gc\nruns = []\ngc.callbacks.append(lambda *_: runs.append(0))\nstart()"
    )
    source = source.replace(
        "        module = c_void_p()\n",
        "        module = c_void_p()\n        runs.clear(), gc.set_threshold(1)\n",
    )
    (mock.folder / "compiler").mkdir()
    (mock.folder / "compiler/compiler.py").write_text(source + "print(len(runs), gc.isenabled())")
    library = shutil.copy(PROGRAMS / "libmock_c10.so", mock.folder / "libtriton.so")
    run = mock.trace([sys.executable, mock.folder / "compiler/compiler.py", library])
    runs, is_enabled = run.stdout.split()
    size = kernel_of(run, run.launches[0])["constants"][0]
    assert (len(size["fields"]), size["truncated"], is_enabled) == (16, True, "True")
    assert int(runs) < 1000 or sys.version_info < (3, 10)


def test_constants_of_over_4_mib_name_nothing(mock):
    (mock.folder / "compiler").mkdir()
    (mock.folder / "compiler/compiler.py").write_text(COMPILER.replace("0.5}", "['x' * 1000] * 5000}"))
    library = shutil.copy(PROGRAMS / "libmock_c10.so", mock.folder / "libtriton.so")
    run = mock.trace([sys.executable, mock.folder / "compiler/compiler.py", library])
    assert "constants" not in kernel_of(run, run.launches[0])
    assert [notice["kind"] for notice in of_type(run.records, "notice")] == ["triton"]
