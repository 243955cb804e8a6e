"""--check-bounds names the launch that wrote outside its tensors, and no launch that did not."""

import json
import textwrap

import pytest

from harness import errors_in, findings_in, marked_line, of_type, parse, script, torch_on_mock

BOUNDS = {"check-bounds": True}
WAITS = {"MOCK_MAY_WAIT": "1", "MOCK_PROGRAM_SYNCHRONIZES": "1"}
THREE = "x, out, weight = tensors(1024, 1024, 1024)\n"


def check(tracer, source, options=None):
    source = "from stray_kernels import *\n" + textwrap.dedent(source) + "\nsync()"
    return tracer.trace(script(source), BOUNDS | (options or {}), WAITS)


def only_finding(run):
    assert len(findings_in(run.records)) == 1, run.stderr
    return findings_in(run.records)[0]


def coverage(run):
    """How many launches were checked, and the reasons for the others."""
    (record,) = (each for each in of_type(run.records, "coverage") if each["option"] == "--check-bounds")
    return record["checked"], " ".join(each["reason"] for each in record.get("unchecked", []))


def assert_quiet(run, reason=""):
    assert findings_in(run.records) == [] and reason in coverage(run)[1], run.stderr


@pytest.mark.parametrize(
    ("first", "count", "message"),
    [
        (0, 300, "up to 176 bytes past the end of buf3, into buf4 of 1024 bytes"),
        (256, 1, "up to 4 bytes past the end of buf3, into buf4 of 1024 bytes"),
        (-3, 10, "up to 12 bytes before the start of buf3, into buf2 of 1024 bytes"),
        (1000, 1, "up to 2980 bytes past the end of buf3, into free memory"),
        (0, 50_000, "at least 131072 bytes past the end of buf3, into buf4 of 1024 bytes"),
    ],
)
def test_a_stray_write_amid_good_launches(driver, first, count, message):
    run = check(driver, THREE + f"put(x, 0, 256); put(out, {first}, {count}); put(weight, 0, 256)")
    finding = only_finding(run)
    assert (finding["kind"], finding["severity"], finding["seq"]) == ("stray_write", "error", 1)
    assert finding["message"] == "put wrote " + message and finding["message"] in run.stderr
    assert coverage(run) == (3, "") and "--check-bounds checked 3 of 3 launches" in run.stderr


@pytest.mark.parametrize(
    ("first", "count", "changes", "distance"),
    [
        (0, 300, "176 bytes, within the first 176 bytes of buf4", ""),
        (-3, 1, "4 bytes, within bytes 1012 to 1015 of buf2", ", and the nearest change is 8 bytes away"),
        (0, 520, "1056 bytes, within the first 1024 bytes of buf4, and 32 bytes of free memory", ""),
    ],
)
def test_a_report_says_where_the_damage_is(mock, first, count, changes, distance):
    details = only_finding(check(mock, THREE + f"put(out, {first}, {count})"))["details"]
    assert details == [f"it changed {changes}", f"its own buf3 has 1024 bytes{distance}"]


def test_the_fixed_twin_is_fine(either_way):
    run = check(either_way, THREE + "for each in (x, out, weight) * 200: put(each, 0, 256)")
    assert findings_in(run.records) == [] and coverage(run) == (600, "")
    either_way.kspy("check", either_way.log)


def test_random_writes_are_measured_to_the_byte(driver):
    source = """
        import json, random
        random.seed(5)
        pool, made = tensors(*(512 * random.randint(1, 9) for _ in range(40))), []
        for case in range(24):
            index = random.randrange(3, 37)
            size = pool[index + 1].value - pool[index].value
            near, count = random.randrange(99), random.randint(1, 200)
            is_before = case % 2 == 1
            first = -near - count if is_before else size // 4 + near
            values = pointers(arguments(pool[index], first, count))
            line = "library.cuLaunchKernel(PUT, 1, 1, 1, 1, 1, 1, 0, stream, values, None)"
            exec(compile(line, f"case{case}.py", "exec"))  # Each line has a finding of its own.
            made.append([is_before, size, 4 * near, 4 * (near + count), 4 * count])
        print(json.dumps(made))
        """
    run = check(driver, source)
    found = [
        [each.get("is_before", False), each["size"], each["gap"], each["distance"], each["changed_bytes"]]
        for each in of_type(run.records, "overrun")
    ]
    assert found == json.loads(run.stdout)


def test_a_bug_in_a_loop_is_one_finding_and_a_log_gives_it_again(mock):
    run = check(mock, THREE + "for _ in range(300): put(out, 0, 260)")
    assert only_finding(run)["count"] == 300 and len(of_type(run.records, "overrun")) <= 10
    mock.log.write_text("".join(json.dumps(each) + "\n" for each in run.records if each["type"] != "finding"))
    (again,) = parse(mock.kspy("check", "--json", mock.log, status=1).stdout)
    assert (again["message"], again["count"]) == (only_finding(run)["message"], 300)


def test_the_victim_is_the_one_that_was_there_when_the_kernel_ran(mock):
    source = """
        flag = zeros(4)
        call("cuStreamWaitValue32_v2", stream, flag, 1, 0)
        put(out, 0, 260)
        free_tensor(weight); report_tensor(weight, ctypes.c_int64(512), 1)
        ctypes.memset(flag, 1, 1)
        """
    assert only_finding(check(mock, THREE + textwrap.dedent(source)))["message"].endswith(
        "buf4 of 1024 bytes"
    )


def test_an_allocation_of_plain_cuda_and_its_padding(driver):
    finding = only_finding(check(driver, "out = zeros(400); put(out, 0, 100); put(out, 0, 101)"))
    assert finding["seq"] == 1
    assert finding["message"].endswith("4 bytes past the end of buf1, into the padding of buf1")


def test_neighbouring_allocations(driver):
    source = """
        made = sorted(zeros(4096).value for _ in range(30))
        out = next(each for each in made if each + 4096 in made)
        put(c_void_p(out), 0, 1030)
        """
    message = only_finding(check(driver, source))["message"]
    assert "up to 24 bytes past the end" in message and message.endswith("of 4096 bytes")


@pytest.mark.parametrize(
    "options",
    [
        {"check-finite": True},
        {"locate": True},
        {"check": True},
        {"sync": True},
        {"last": 1},
        {"seq": "1:2"},
        {"hash": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_it_combines_with_other_options(driver, options):
    run = check(driver, THREE + "put(x, 0, 9); put(out, 0, 260); put(x, 0, 9); put(x, 0, 9)", options)
    assert (only_finding(run)["seq"], only_finding(run)["kind"]) == (1, "stray_write")


def test_nans_and_stray_writes_are_found_in_one_graph(mock):
    source = """
        divide, a = load(DIVIDE), upload(floats(0, 0))
        executable = instantiate(capture(stream, lambda: (put(x, 0, 9), put(out, 0, 260))))
        call("cuGraphLaunch", executable, stream)
        launch_divide(divide, a, allocate(8), 2, 0, stream)
        """
    run = check(mock, THREE + textwrap.dedent(source), {"check-finite": True})
    assert sorted((each["kind"], each["seq"]) for each in errors_in(run.records)) == [
        ("nan", 2),
        ("stray_write", 1),
    ]


def test_a_paused_launch_is_said_to_be_unchecked(mock):
    assert_quiet(check(mock, THREE + "put(out, 0, 260)", {"paused": True}), "a pause left it out")


def test_a_kernel_in_a_graph(driver):
    source = """
        graph = capture(stream, lambda: (put(weight, 0, 256), put(out, 0, 260), put(x, 0, 256)))
        executable = instantiate(graph)
        for _ in range(3): call("cuGraphLaunch", executable, stream)
        """
    run = check(driver, THREE + textwrap.dedent(source))
    finding = only_finding(run)
    assert (finding["graph"], finding["count"]) == ({"id": 1, "replay": 0, "node": 1}, 3)
    assert coverage(run) == (9, "")


@pytest.mark.parametrize(("beside", "is_found"), [("weight", False), ("x", True)])
def test_a_branch_of_a_graph_is_not_blamed_for_what_another_may_write(driver, beside, is_found):
    source = f"""
        graph = make("cuGraphCreate", 0)
        for values in (arguments(out, 0, 260), arguments({beside}, 100, 1)):
            add_node("cuGraphAddKernelNode_v2", graph, [], node_params(PUT, *values))
        call("cuGraphLaunch", instantiate(graph), stream)
        """
    run = check(driver, THREE + textwrap.dedent(source))
    assert len(errors_in(run.records)) == is_found, run.stderr
    assert is_found or "other work" in coverage(run)[1]


MEANWHILE = """
table = upload(bytes(weight))
thread = threading.Thread(target=lambda: {})
during_launch(lambda: threading.current_thread() is thread or (thread.start(), thread.join()))
put(out, 0, 256)
library.mock_during_launch(None)
"""


@pytest.mark.parametrize(
    ("work", "options"),
    [
        ("put(weight, 0, 9, on=side)", {}),
        ("put(weight, 0, 9)", {}),
        ("put(weight, 0, 9, on=side)", {"seq": "0:1"}),
        ("put(table, 0, 9, kernel=PUT_THROUGH, on=side)", {}),
        ("upload(b'abcd', weight)", {}),
        ("call('cuMemsetD32Async', weight, 5, c_size_t(9), side)", {}),
        ("launch(nccl, stream=side) or ctypes.memset(weight, 1, 4)", {}),
    ],
)
def test_no_launch_is_blamed_for_what_runs_beside_it(mock, work, options):
    nccl = "nccl = load('ncclDevKernel', b'.version 8.0 .entry ncclDevKernel() {}')"
    assert_quiet(check(mock, THREE + nccl + MEANWHILE.format(work), options), "other work")


def test_work_that_has_ended_or_writes_elsewhere_is_no_excuse(mock):
    source = "put(weight, 0, 9, on=side); upload(b'abcd', weight); sync()" + MEANWHILE.format(
        "put(x, 0, 9, on=side)"
    )
    run = check(mock, THREE + source.replace("put(out, 0, 256)", "put(out, 0, 260)"))
    assert only_finding(run)["seq"] == 1


def test_two_busy_streams_on_neighbours(driver):
    source = """
        pool = tensors(*[4096] * 8)
        for round in range(500):
            put(pool[round % 4 * 2], 0, 1024); put(pool[round % 4 * 2 + 1], 0, 1024, on=side)
            call("cuMemsetD32Async", pool[7], round, c_size_t(1024), side)
        """
    assert_quiet(check(driver, source))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("put(out, 0, 300, other=weight)", ""),
        ("put(out, 0, 300, other=c_void_p(weight.value + 1000))", ""),
        ("put(c_void_p(weight.value - 4), 1, 9)", ""),
        ("put(out, 0, 300, other=c_void_p(weight.value + 4096))", "may be a pool"),
        ("upload(bytes(weight), out); sync(); put(out, 0, 9, kernel=PUT_THROUGH)", "may have had a pointer"),
        ("call('cuIpcGetMemHandle', bytes(65)[1:], x); put(out, 0, 260)", "another process"),
    ],
)
def test_a_neighbour_that_the_launch_or_another_process_may_write(driver, source, reason):
    assert_quiet(check(driver, THREE + source), reason)


@pytest.mark.parametrize(
    ("first", "count", "severity"), [(0, 260, "error"), (-2, 2, "error"), (256, 256, "advice")]
)
def test_a_write_to_an_input_that_is_const(mock, first, count, severity):
    params = ["out", "first", "count", "value", {"name": "other", "type": "const int*"}]
    (mock.folder / "my.json").write_text(json.dumps({"kernels": [{"kernel": "put", "params": params}]}))
    source = THREE + f"put(out, {first}, {count}, other={'x' if first < 0 else 'weight'})"
    assert only_finding(check(mock, source, {"layouts": "my.json"}))["severity"] == severity


def test_a_variable_may_point_to_a_neighbour(mock):
    source = """
        made = sorted(zeros(4096).value for _ in range(30))
        out = next(each for each in made if each + 4096 in made)
        variable = ctypes.create_string_buffer(8)
        upload(struct.pack("Q", out + 4096), c_void_p(ctypes.addressof(variable)))
        put(c_void_p(out), 1024, 9)
        """
    assert only_finding(check(mock, source))["severity"] == "advice"


def test_a_guard_ends_with_the_mapped_memory(mock):
    source = """
        all = make("cuMemAddressReserve", c_size_t(3 * 4096), c_size_t(0), None, c_uint64(0))
        for page in (0, 2): ctypes.CDLL(None).mprotect(c_void_p(all.value + page * 4096), 4096, 0)
        out = c_void_p(all.value + 4096)
        call("cuMemMap", out, c_size_t(4096), c_size_t(0), c_uint64(1), c_uint64(0))
        report_tensor(out, ctypes.c_int64(4096), 1)
        put(out, 0, 1024)
        """
    assert coverage(check(mock, source)) == (1, "")


# The launch does not use `gone`, so the program may unmap that at once.
UNMAPS = """
from stray_kernels import *
gone = make("cuMemAddressReserve", c_size_t(4096), c_size_t(0), None, c_uint64(0))
call("cuMemMap", gone, c_size_t(4096), c_size_t(0), c_uint64(1), c_uint64(0))
report_tensor(gone, ctypes.c_int64(512), 1)
flag, out = zeros(4), zeros(512)
call("cuStreamWaitValue32_v2", stream, flag, 1, 0)
put(out, 0, 9, other=gone)
def go_on():
    ctypes.memset(flag, 1, 1); sync()
if sys.argv[1] == "soon": threading.Timer(0.2, go_on).start()
call("cuMemUnmap", gone, c_size_t(4096))
ctypes.CDLL(None).mprotect(gone, 4096, 0)
go_on()
"""


@pytest.mark.parametrize("option", ["check-bounds", "check-finite"])
@pytest.mark.parametrize("when", ["soon", "never"])
def test_memory_is_not_unmapped_under_a_scan(mock, option, when):
    """The mock's scan would crash. If the stream waits for the unmapping thread, the scan is given up."""
    run = mock.trace(script(UNMAPS, when), {option: True}, WAITS)
    assert ("was freed before it ended" in run.stderr) == (when == "never"), run.stderr


def test_a_free_in_the_stream_of_the_scans_does_not_wait(mock):
    source = """
        flag, out = zeros(4), zeros(400)
        call("cuStreamWaitValue32_v2", stream, flag, 1, 0)
        put(out, 0, 9); call("cuMemFreeAsync", out, stream)
        ctypes.memset(flag, 1, 1)
        """
    assert coverage(check(mock, source)) == (1, "")


PYTORCH = """
import sys, triton, triton.language as tl
from mock_triton import *
from mock_gpu import *
from stray_kernels import *
segment = allocate(2 << 20)
def tensor(at, count, size=None):
    memory = (ctypes.c_char * (size or 4 * count)).from_address(segment.value + at)
    return on_gpu(torch.frombuffer(memory, dtype=torch.float32))[:count]
def writing(address, count):
    during_launch(lambda: ctypes.memmove(address, struct.pack("I", next(words)) * count, 4 * count))
@triton.jit
def scale(x_ptr, out_ptr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.load(x_ptr + i) * 2)
class Model(torch.nn.Module):
    def forward(self): return self.weight + 1
@torch.library.custom_op("test::rounded", mutates_args=())
def rounded(like: torch.Tensor) -> torch.Tensor: return tensor(40960, 100, 512)

x, out, flat, model = tensor(0, 1280), tensor(5120, 1280), tensor(20480, 1024), Model()
model.weight = torch.nn.Parameter(tensor(10240, 1280).view(10, 128))
with launching(): model()
small = rounded(x)
def write(target, count): writing(target.data_ptr(), count if sys.argv[1] == "bugs" else target.numel())
write(out, 2048); scale[(1,)](x, out, BLOCK=128)  # weight
write(x, 1290); scale[(1,)](out, x, BLOCK=128)  # input
write(flat[:100], 128); scale[(1,)](x, flat[:100], BLOCK=128)  # view
write(flat[512:520], 128); scale[(1,)](x, flat[512:520], BLOCK=128)  # address
values = pointers(arguments(c_void_p(small.data_ptr()), 0, 0))
write(small, 101); library.cuLaunchKernel(PUT, *[1] * 6, 0, None, values, None)  # padding
too_long = tensor(5120, 1296 if sys.argv[1] == "bugs" else 1280)
with launching(is_faithful=True): too_long.fill_(0.3)
"""
MESSAGES = {
    "weight": (
        "error",
        "3072 bytes past the end of out_ptr (buf3) float32[1280], into weight (buf5) float32[10, 128]",
    ),
    "input": ("error", "40 bytes past the end of out_ptr (buf2) float32[1280], into buf3 float32[1280]"),
    "view": ("error", "112 bytes past the end of out_ptr (buf4) float32[100], into buf4 of 4096 bytes"),
    "address": (
        "advice",
        "480 bytes past the end of out_ptr (buf4+2048) float32[8], into buf4 of 4096 bytes",
    ),
    "padding": ("error", "4 bytes past the end of buf7 float32[100], into the padding of buf7"),
}
TOO_LONG = "64 bytes past the end of buf3 float32, into weight (buf5) float32[10, 128]"


@pytest.mark.parametrize("twin", ["bugs", "fixed"])
def test_triton_and_an_extension_on_the_tensors_of_pytorch(pytorch, twin):
    path = pytorch.folder / "train.py"
    path.write_text("from cuda_driver import *" + PYTORCH)
    env = WAITS | {"TRITON_CACHE_DIR": str(pytorch.folder / "triton")}
    run = pytorch.trace([*torch_on_mock("")[:-2], path, twin], BOUNDS, env)
    found = {
        each["caller"]: (each["severity"], each["message"].partition(" up to ")[2])
        for each in findings_in(run.records)
    }
    expected = {marked_line(path, name): message for name, message in MESSAGES.items()}
    expected[next((caller for caller in found if caller.startswith("cuda_driver.py")), "")] = (
        "error",
        TOO_LONG,
    )
    assert found == (expected if twin == "bugs" else {})
