"""`kspy diff --rtol --atol`, on captures and on logs with --values."""

import json
import shutil
import tarfile

import pytest
from edited_kernels import SCALED, compiled
from edited_kernels import source as scaled_source

from capturing import program
from harness import TESTS, parse, script, torch_on_mock

TOLERANCE = ["--rtol", "1e-4", "--atol", "1e-5"]
MAY_WAIT = {"MOCK_MAY_WAIT": "1"}

# PyTorch takes long to start, so one process runs each build in a child of its own.
BUILDS = """
import two_builds
torch.set_num_threads(1)
for build in sys.argv[1:]:
    if os.fork() == 0:
        model = model_on_gpu(two_builds.Model(build))
        with launching(is_faithful=True), torch.no_grad():
            model(on_gpu(model.input))
        sys.exit()
    assert os.wait()[1] == 0
"""
NAMES = ["plain", "flipped", "halves", "eps", "flipped+eps", "halves+eps", "longer"]
WAYS = {
    "values": {"values": "data", "tensors": True, "stack": True},
    "capture": {"output": None, "capture": "all", "count": 1000},
}


@pytest.fixture(scope="module")
def traced():
    return {}


@pytest.fixture(params=WAYS)
def builds(request, pytorch, traced):
    """A tracer whose folder has a log or a capture for each build, and the name of each."""
    way = request.param
    if way in traced:
        return traced[way]
    pytorch.log = pytorch.folder / ("all/log.jsonl" if way == "capture" else "log.jsonl")
    records = pytorch.trace(torch_on_mock(BUILDS, *NAMES), WAYS[way], MAY_WAIT).records
    processes = dict.fromkeys(each["process"] for each in records if each["type"] == "launch")
    for name, process in zip(NAMES, processes, strict=True):
        log = pytorch.folder / name
        if way == "capture":
            log = shutil.copytree(pytorch.folder / "all", log) / "log.jsonl"
        log.write_text("".join(json.dumps(each) + "\n" for each in records if each["process"] == process))
    traced[way] = pytorch
    return pytorch


def diff(tracer, a, b, status, tolerance=TOLERANCE):
    text = tracer.kspy("diff", *tolerance, a, b, status=None)
    assert text.status == status, text.stdout + text.stderr
    return parse(tracer.kspy("diff", "--json", *tolerance, a, b, status=status).stdout)[0]


def reasons(report):
    return [each["reason"] for each in report["unchecked"]]


@pytest.mark.parametrize("other", ["flipped", "halves"])
def test_another_order_of_summation_passes(builds, other):
    for a, b in [("plain", other), (other, "plain")]:
        report = diff(builds, a, b, 0)
        assert report["intermediates"] > 0 and 0 < report["layers"][-1]["max_absolute_error"] < 1e-5
    assert diff(builds, "plain", other, 1, ["--rtol", "0"])["first"]["a"]["layer"].startswith("layers.0")


@pytest.mark.parametrize("other", ["eps", "flipped+eps", "halves+eps"])
def test_a_wrong_eps_is_named(builds, other):
    report = diff(builds, "plain", other, 1)
    first = report["first"]
    for site in (first["a"], first["b"]):
        assert (site["layer"], site["op"]) == ("layers.1.norm", "aten::add") and "caller" in site
    assert (first["a"]["tensor"]["shape"], first["differing"], first["worst_index"][1]) == ([8, 1], 8, 0)
    assert first["in_b"] - first["in_a"] == pytest.approx(0.1, rel=1e-3)
    assert diff(builds, other, "plain", 1)["first"]["a"]["op"] == "aten::add"
    parted = [(row["layer"], row["differences"] > 0) for row in report["layers"]]
    assert parted == [(f"layers.{n}{part}", n > 0) for n in range(3) for part in (".norm", "")]


def test_the_report_for_people(builds):
    lines = builds.kspy("diff", *TOLERANCE, "plain", "eps", status=1).stdout.splitlines()
    assert lines[0] == "First tensor that parts: args[1]=float32[8, 1] in layer layers.1.norm"
    assert lines[1].startswith("  A  plain  seq 9: operate in aten::add at cuda_driver.py:")
    assert lines[10].split()[:3] + lines[10].split()[5:] == ["7", "5", "3", "layers.1.norm", "<-", "first"]
    assert "12 of 21 tensors differ by more than --rtol 0.0001 --atol 1e-05." in lines


def test_a_layer_that_one_build_lacks_is_not_checked(builds):
    report = diff(builds, "plain", "longer", 3)
    assert reasons(report) == ["unpaired"] and report["unchecked"][0]["first"]["layer"] == "layers.3.norm"


DIVIDE = """
function, source = load(DIVIDE), upload(floats(1, 2, 3, 4))
target = upload(floats(*[float(sys.argv[2])] * 6))
launch_divide(function, source, target, 4, float(sys.argv[1]))
"""


def divide(tracer, name, by, garbage=0, **options):
    """Traces into the capture of that name, or with `values` into the log."""
    tracer.log = tracer.folder / (name if "values" in options else f"{name}/log.jsonl")
    way = {} if "values" in options else {"output": None, "capture": name}
    tracer.trace(script(DIVIDE, by, garbage), way | options, MAY_WAIT)


def test_a_kernels_own_types_serve_without_a_framework(driver):
    divide(driver, "a", 2), divide(driver, "near", 2.0001, garbage=7), divide(driver, "log", 4, values="data")
    assert diff(driver, "a", "near", 0)["compared"] == 1
    first = diff(driver, "a", "log", 1)["first"]
    assert (first["worst_index"], first["in_a"], first["in_b"], first["max_relative_error"]) == (
        [3],
        2,
        1,
        0.5,
    )


def test_a_gemm_is_its_result(mock):
    source = """
        start()
        blas, handle = ctypes.CDLL("libcublas.so.13"), c_void_p()
        blas.cublasCreate_v2(byref(handle))
        if sys.argv[2] == "split":
            blas.cublasSetWorkspace_v2(handle, allocate(4096), c_size_t(4096))
        a, b, c = (upload(floats(*range(6))) for _ in range(3))
        blas.cublasSgemm_v2(handle, 0, 0, 3, 2, 2, floats(float(sys.argv[1])), a, 3, b, 2, floats(0), c, 3)
        """
    for name, alpha in [("plain", 1), ("split", 1), ("twice", 2)]:
        mock.trace(script(source, alpha, name), {"output": name, "values": "data"}, MAY_WAIT)
    assert diff(mock, "plain", "split", 0)["compared"] == 1
    first = diff(mock, "split", "twice", 1)["first"]
    assert (first["a"]["argument"], first["worst_index"], first["in_b"]) == ("result", [1, 2], 38)


def test_a_selection_cannot_tell_garbage_from_an_earlier_result(mock):
    source = DIVIDE + "launch_divide(function, source, target, 4, float(sys.argv[1]))"
    for name, by in [("a", 2), ("b", 4)]:
        mock.trace(script(source, by, 0), {"output": None, "capture": name, "seq": "1:"}, MAY_WAIT)
    report = diff(mock, "a", "b", 3)
    assert (report["compared"], reasons(report)) == (0, ["stale"])


def test_integers_must_be_equal(mock):
    source = """
        start()
        reader = load("_Z11read_storedPiPKS_", image("foreign_addresses.fatbin"))
        launch(reader, upload(bytes(4)), upload(bytes(upload(struct.pack("i", int(sys.argv[1]))))))
        """
    for token in ("50000", "50001"):
        mock.trace(script(source, token), {"output": None, "capture": token}, MAY_WAIT)
    assert diff(mock, "50000", "50001", 1)["first"]["in_b"] == 50001


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda folder: shutil.rmtree(folder / "data"), "no_values"),
        (
            lambda folder: [path.write_bytes(path.read_bytes()[:-4]) for path in folder.glob("data/*")],
            "no_values",
        ),
        (
            lambda folder: (folder / "b").write_text((folder / "b").read_text().replace('"end"', '"x"')),
            "incomplete",
        ),
    ],
)
def test_what_is_lost_is_not_checked(mock, damage, reason):
    divide(mock, "a", 2), divide(mock, "b", 2, values="data")
    assert diff(mock, "a", "b", 0)["same"]
    damage(mock.folder)
    assert reasons(diff(mock, "a", "b", 3)) == [reason]


def test_runs_without_numbers_are_not_checked(mock):
    mock.trace(script(DIVIDE, 2, 0))
    assert "neither --values nor --capture" in diff(mock, mock.log, mock.log, 3)["unchecked"][0]["message"]
    old = TESTS / "data/capture1"
    assert "no_values" in reasons(diff(mock, old, old, 3))


def test_bytes_with_no_type_must_be_equal(mock):
    for name, count in [("a", 4), ("b", 4), ("c", 3)]:
        mock.trace(program(f"launch(scale, a, {count})"), {"output": None, "capture": name}, MAY_WAIT)
    assert diff(mock, "a", "b", 0)["compared"] == 2 and reasons(diff(mock, "a", "c", 3)) == ["untyped"]


def test_bad_options(tracer):
    assert "not a number from 0 up" in tracer.kspy("diff", "--rtol", "-1", "a", "b", status=2).stderr
    assert "--strict" in tracer.kspy("diff", "--atol", "1", "--strict", "a", "b", status=2).stderr


def test_two_builds_of_a_kernel_in_an_arena(driver):
    for name, flaw in [("a", ""), ("b", "close")]:
        work = f"""
            scaled = load({SCALED!r}, {compiled(scaled_source(flaw), "sm_75", "ptx")!r})
            arena = upload(floats(*range(1000)), allocate(32 << 20))
            launch(scaled, arena, at(arena, 1 << 24), 1000, floats(3), grid=1000)
            """
        driver.trace(program(work), {"output": None, "capture": name, "count": 1}, MAY_WAIT)
    assert diff(driver, "a", "b", 0)["compared"] == 1
    assert diff(driver, "a", "b", 1, ["--rtol", "1e-8"])["first"]["elements"] == 1000


def test_an_eager_run_and_a_compiled_one(tracer):
    """Three blocks of a layer norm and an MLP. In the third capture, the second norm has a wrong `eps`."""
    with tarfile.open(TESTS / "data/eager_and_compiled.tar.xz") as archive:
        archive.extractall(tracer.folder)
    for a, b in [("eager", "compiled"), ("compiled", "eager")]:
        report = diff(tracer, a, b, 0)
        assert report["compared"] >= 8 and report["not_compared"] == ["trials"]
    assert diff(tracer, "eager", "compiled_eps", 1)["first"]["a"]["layer"] == "1.norm"
    assert diff(tracer, "compiled_eps", "eager", 1)["first"]["b"]["layer"] == "1.norm"
    assert diff(tracer, "compiled", "compiled_eps", 1)["first"]["a"]["label"].startswith("triton_per_fused")
