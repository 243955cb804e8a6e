"""A refused launch is explained with no option. Each is tried beside its fixed twin."""

import re
import textwrap

import pytest

from harness import PROGRAMS, errors_in, findings_in, of_type, parse, script

# The mock refuses a launch when it is told to. The real driver needs no telling.
PRELUDE = r'''
MOST_THREADS, STATIC_SHARED, REGISTERS, DYNAMIC_SHARED, CLUSTER_WIDTH, NON_PORTABLE = 0, 1, 4, 8, 11, 14

def kernel(name, directives="", body="", mocked={}):
    heading = f".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry {name}(.param .u32 tag)"
    function = load(name, f"{heading} {directives} {{ {body} ret; }}".encode())
    for attribute, value in ({DYNAMIC_SHARED: 48 << 10} | mocked).items() if IS_MOCK else ():
        call("cuFuncSetAttribute", function, attribute, value)
    return function

def attempt(function, status=0, grid=(1, 1, 1), block=(32, 1, 1), shared=0, attributes=(), tag=None):
    """Each is other work than the last, unless they are given the same tag."""
    attempt.count = getattr(attempt, "count", 100) + 1
    if IS_MOCK:
        library.mock_refuse_next_launch(status)
    packed = b"".join(struct.pack(f"q{len(each)}i", key, *each).ljust(72, b"\0") for key, each in attributes)
    config = Config((*grid, *block, shared), None, packed, len(attributes))
    result = library.cuLaunchKernelEx(byref(config), function, pointers([tag or attempt.count]), None)
    assert (result == 0) == (status == 0), f"attempt {attempt.count} returned {result}"
'''

# A name, what makes the kernel, the error, the bad launch, its fixed twin, and what the finding must say.
CASES = [
    ("threads", "", 1, "block=(64, 32, 1)", "block=(32, 32, 1)", "2,048 threads is over the GPU's 1,024"),
    ("deep", "", 1, "block=(1, 1, 65)", "block=(65, 1, 1)", "blockDim.z of 65 is over 64.*in x"),
    ("tall", "", 1, "grid=(1, 65536, 1)", "grid=(65536, 1, 1)", "gridDim.y of 65,536 is over 65,535.*in x"),
    ("wide", "", 1, "grid=(2**31, 1, 1)", "", "gridDim.x of 2,147,483,648 is over 2,147,483,647.*negative"),
    ("no_blocks", "", 1, "grid=(4, 0, 1)", "grid=(4, 1, 1)", r"the grid \(4, 0, 1\) is empty.*Skip"),
    ("no_threads", "", 1, "block=(0, 1, 1)", "", r"the block \(0, 1, 1\) is empty"),
    (
        "bounded",
        "'.maxntid 128, 1, 1', mocked={MOST_THREADS: 128}",
        1,
        "block=(256, 1, 1)",
        "block=(128, 1, 1)",
        r"256 threads is over the kernel's __launch_bounds__ of 128.*__launch_bounds__\(256\)",
    ),
    (
        "exact",
        "'.reqntid 64, 2'",
        1,
        "block=(32, 1, 1)",
        "block=(64, 2, 1)",
        r"the block is \(32, 1, 1\), and the kernel was compiled for exactly \(64, 2, 1\)",
    ),
    (
        "unasked",
        "",
        1,
        "shared=60000",
        "shared=49152",
        r"60,000 bytes .* present limit of 49,152; the GPU allows 232,448.*cudaFuncSetAttribute\(.*60000\)",
    ),
    ("greedy", "", 1, "shared=300000", "", "300,000 bytes .* over the GPU's 232,448.*at most 232,448"),
    (
        "ragged",
        "",
        912,
        "grid=(3, 1, 1), attributes=[(CLUSTER, (2, 1, 1))]",
        "grid=(4, 1, 1), attributes=[(CLUSTER, (2, 1, 1))]",
        r"the grid \(3, 1, 1\) is no multiple of the cluster \(2, 1, 1\)",
    ),
    (
        "crowd",
        "",
        912,
        "grid=(16, 1, 1), attributes=[(CLUSTER, (16, 1, 1))]",
        "grid=(16, 1, 1), attributes=[(CLUSTER, (8, 1, 1))]",
        "a cluster of 16 blocks is over the kernel's limit of 8.*NonPortableClusterSizeAllowed",
    ),
    (
        "paired",
        "'.explicitcluster .reqnctapercluster 2, 1, 1', mocked={CLUSTER_WIDTH: 2, 12: 1, 13: 1}",
        912,
        "grid=(4, 1, 1), attributes=[(CLUSTER, (4, 1, 1))]",
        "grid=(4, 1, 1), attributes=[(CLUSTER, (2, 1, 1))]",
        r"the cluster is \(4, 1, 1\), and the kernel takes only \(2, 1, 1\)",
    ),
    (
        "together",
        "",
        720,
        "grid=(9999, 1, 1), block=(1024, 1, 1), attributes=[(COOPERATIVE, (1,))]",
        "grid=(16, 1, 1), block=(1024, 1, 1), attributes=[(COOPERATIVE, (1,))]",
        r"9,999 blocks is over the \d+ that can run at once: 2 on each of \d+ multiprocessors",
    ),
]


def attempts(source):
    return script(PRELUDE + textwrap.dedent(source))


def words_of(finding):
    return f"{finding['message']}. {finding.get('remedy')}"


def test_each_limit_is_named_with_its_value_and_a_remedy(driver):
    lines = [f"attempt(kernel('{name}', {made}), {status}, {bad})" for name, made, status, bad, *_ in CASES]
    run = driver.trace(attempts("\n".join(lines)))
    found = {finding["label"]: finding for finding in errors_in(run.records)}
    assert list(found) == [name for name, *_ in CASES], run.stderr
    for name, *_, words in CASES:
        assert re.search(words, words_of(found[name])), (found[name], run.launches[found[name]["seq"]])
        assert "details" not in found[name]

    # The launches alone say the same.
    driver.untraced(["sh", "-c", """grep '^{"type":"launch"' log.jsonl > launches.jsonl"""])
    again = parse(driver.kspy("check", "--json", "launches.jsonl", status=1).stdout)
    assert again == list(found.values())


def test_the_fixed_twins_have_no_finding(driver):
    lines = [f"attempt(kernel('{name}', {made}), 0, {good})" for name, made, _, _, good, _ in CASES]
    run = driver.trace(attempts("\n".join(lines)))
    assert [launch["status"] for launch in run.launches if "limits" not in launch] == ["ok"] * len(CASES)
    assert findings_in(run.records) == [] and run.messages == []


@pytest.mark.parametrize(
    ("registers", "fitting", "threads", "words"),
    [
        (
            128,
            512,
            1024,
            "128 registers x 1,024 threads is over 65,536; at most 512 threads fit.* 64 registers",
        ),
        (
            65,
            896,
            992,
            "65 registers x 992 threads is over 65,536 once .* rounded .*; at most 896 threads fit",
        ),
        (32, 256, 512, "512 threads is over the kernel's limit of 256"),
    ],
)
def test_registers(mock, registers, fitting, threads, words):
    made = f"kernel('hungry', mocked={{REGISTERS: {registers}, MOST_THREADS: {fitting}}})"
    (finding,) = errors_in(mock.trace(attempts(f"attempt({made}, 701, block=({threads}, 1, 1))")).records)
    assert re.search(words, words_of(finding))


def test_the_limit_on_shared_memory_is_that_of_the_moment(driver):
    source = """
        function = kernel("tile")
        call("cuFuncSetAttribute", function, DYNAMIC_SHARED, 70000)
        attempt(function, 1, shared=80000, grid=(0, 1, 1))
        """
    (finding,) = errors_in(driver.trace(attempts(source)).records)
    assert "is empty" in finding["message"] and "present limit of 70,000" in finding["details"][0]


def test_bounds_are_read_from_a_cubin_too(driver):
    source = """
        function = load("bounded", image("bounded.cubin"))
        if IS_MOCK:
            call("cuFuncSetAttribute", function, MOST_THREADS, 96)
        attempt(function, 1, block=(128, 1, 1))
        """
    (finding,) = errors_in(driver.trace(attempts(source)).records)
    assert finding["message"] == "a block of 128 threads is over the kernel's __launch_bounds__ of 96"


def test_what_no_limit_explains_is_not_guessed(driver):
    (finding,) = errors_in(driver.trace(script("launch(load())")).records)
    assert finding["message"].endswith("CUDA_ERROR_INVALID_VALUE, and breaks no limit that kspy knows")
    assert "passed no arguments" in finding["details"][0]


@pytest.mark.parametrize("status", [700, 710, 719, 4, 100, 901])
def test_a_failure_that_is_not_the_launchs_own_is_no_refusal(mock, status):
    run = mock.trace(attempts(f"for _ in range(3): attempt(kernel('late'), {status}, grid=(0, 1, 1))"))
    assert len(run.launches) == 3 and "refused_launch" not in str(run.records) + run.stderr


def test_a_machine_without_a_gpu_has_no_findings(tracer, program):
    run = tracer.trace([program("runtime_routes")], env={"CUDA_VISIBLE_DEVICES": ""})
    assert len(run.launches) > 5 and findings_in(run.records) == []


def test_a_refused_replay_counts_once(mock):
    source = """
        function, stream = load(), make("cuStreamCreate", 0)
        graph = capture(stream, lambda: [launch(function, tag, stream=stream) for tag in (1, 2, 3)])
        executable = instantiate(graph)
        for _ in range(2):
            library.mock_refuse_next_launch(1)
            assert library.cuGraphLaunch(executable, stream) == 1
        """
    (finding,) = errors_in(mock.trace(script(source)).records)
    assert finding["count"] == 2 and finding["message"].startswith("the replay of graph 1 was refused")


AUTOTUNER = """
    function, other = kernel("tuned"), kernel("clear_cache")
    for _ in range(3):
        attempt(function, 1, block=(4096, 1, 1), tag=7)
        attempt(function, 1, block=(2048, 1, 1), tag=7)
        attempt(other)
        attempt(function, 0, block=(1024, 1, 1), tag=7)
    """


@pytest.mark.parametrize("options", [{}, {"last": 1}, {"count": 1}, {"sync": True}], ids=str)
def test_a_launch_that_is_tried_again_is_only_advice(driver, options):
    run = driver.trace(attempts(AUTOTUNER), options, {"MOCK_MAY_WAIT": "1"})
    (finding,) = findings_in(run.records)
    assert (finding["severity"], finding["count"]) == ("advice", 6) and "autotuner" in finding["message"]
    assert parse(driver.kspy("check", "--json", driver.log, status=0 if "sync" in options else 3).stdout) == [
        finding
    ]


@pytest.mark.parametrize(
    "afterwards",
    [
        "attempt(function, tag=9)",
        "attempt(other, tag=8)",
        "[attempt(other) for _ in range(99)]; attempt(function, tag=8)",
    ],
    ids=["other work", "another kernel", "much later"],
)
def test_one_refusal_that_nothing_made_up_for_is_an_error(mock, afterwards):
    source = f"{AUTOTUNER}attempt(function, 1, block=(2048, 1, 1), tag=8); {afterwards}"
    (finding,) = errors_in(mock.trace(attempts(source)).records)
    assert finding["count"] == 7 and "autotuner" not in finding["message"]


NO_CODE = """
    start()
    fatbin = fatbin_in("libplugin_cuda13.so")
    owner = make("cuLibraryLoadData", fatbin, None, None, 0, None, None, 0)
    """


@pytest.mark.parametrize(
    ("ending", "seq"),
    [
        ("assert library.cuKernelGetFunction(byref(c_void_p()), wanted) == 209", None),
        ("attempt(wanted, 209)", 0),
        ("library.cuKernelGetFunction(byref(c_void_p()), wanted); attempt(wanted, 209)", 0),
    ],
    ids=["as a static runtime", "at the launch", "as a shared runtime"],
)
def test_a_file_with_no_code_for_the_gpu(mock, ending, seq):
    source = NO_CODE + f"wanted = make('cuLibraryGetKernel', owner, b'tagged'); {ending}"
    run = mock.trace(
        attempts(source), env={"MOCK_REFUSES": "cuKernelGetFunction", "MOCK_REFUSES_WITH": "209"}
    )
    (finding,) = errors_in(run.records)
    assert (finding["label"], finding.get("seq"), finding.get("count")) == ("tagged", seq, None)
    assert f"in {(PROGRAMS / 'libplugin_cuda13.so').resolve()} has no code for this GPU" in finding["message"]
    assert "It has sm_75" in finding["message"] and "-gencode arch=compute_90,code=sm_90" in finding["remedy"]
    assert parse(mock.kspy("check", "--json", mock.log, status=1).stdout) == [finding]


def test_a_librarys_module_that_nobody_asked_a_kernel_of_is_no_finding(mock):
    source = NO_CODE + "assert library.cuLibraryGetModule(byref(c_void_p()), owner) == 209"
    run = mock.trace(script(source), env={"MOCK_REFUSES": "cuLibraryGetModule", "MOCK_REFUSES_WITH": "209"})
    assert len(of_type(run.records, "notice")) == 1 and findings_in(run.records) == []


@pytest.mark.gpu
@pytest.mark.parametrize("runtime", ["shared", "static", "cuda12_shared", "cuda12_static"])
def test_through_each_runtime(tracer, program, runtime):
    app = program(f"over_limits_{runtime}")
    run = tracer.trace([app])
    assert run.stdout == tracer.untraced([app]).stdout
    expected = [
        r"\d+ registers x 1,024 threads is over 65,536; at most \d+ threads fit",
        "a block of 2,048 threads is over the GPU's 1,024",
        r"the grid \(0, 1, 1\) is empty",
        "100,000 bytes of dynamic shared memory is over the kernel's present limit of 70,000",
        "a block of 256 threads is over the kernel's __launch_bounds__ of 128",
    ]
    if runtime == "cuda12_static":  # It checks those itself, and then calls nothing that kspy can hook.
        del expected[1:3]
    messages = [finding["message"] for finding in errors_in(run.records)]
    assert len(messages) == len(expected) and all(map(re.match, expected, messages)), (messages, run.launches)

    fitting = re.search(r"at most (\d+)", messages[0])[1]
    run = tracer.trace([app, fitting], {"force": True})
    assert set(run.stdout.split()) == {"cudaSuccess"} and findings_in(run.records) == [], run.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("loading", ["LAZY", "EAGER"])
@pytest.mark.parametrize("runtime", ["shared", "static"])
def test_a_program_for_another_gpu(tracer, program, runtime, loading):
    app = program(f"over_limits_sm75_{runtime}")
    run = tracer.trace([app, 32], env={"CUDA_MODULE_LOADING": loading})
    (finding,) = errors_in(run.records)
    assert f"in {app.resolve()} has no code for this GPU" in finding["message"], run.stderr
    assert finding["message"].endswith("It has sm_75") and "-gencode" in finding["remedy"]
