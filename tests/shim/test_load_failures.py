"""Code that the driver refuses is named, with what it has. A static runtime shows no more than that."""

import pytest

from harness import PROGRAMS, of_type, script

PTX = b".version %s\n.target sm_75\n.address_size 64\n.visible .entry k() { %s ret; }\n"


def refusing(call, status):
    """The real driver needs no telling."""
    return {"MOCK_REFUSES": call, "MOCK_REFUSES_WITH": str(status)}


def failure_of(run):
    (notice,) = of_type(run.records, "notice")
    assert notice["kind"] == "load_failure" and notice["message"] in run.stderr
    assert "launched no kernel" not in run.stderr
    return notice["message"]


@pytest.mark.parametrize(
    ("call", "names_kernel"),
    [
        ("cuLibraryLoadData", False),
        ("cuLibraryGetModule", False),
        ("cuLibraryGetKernel", True),
        ("cuKernelGetFunction", True),
        ("cuKernelGetAttribute", True),
        ("cuModuleGetFunction", True),
    ],
)
def test_whichever_call_finds_no_code_for_the_gpu(mock, call, names_kernel):
    source = """
        start()
        fatbin = fatbin_in("libplugin_cuda13.so")
        owner, module, kernel, function = (c_void_p() for _ in range(4))
        def attempts():
            yield library.cuLibraryLoadData(byref(owner), fatbin, None, None, 0, None, None, 0)
            for _ in range(2):
                yield library.cuLibraryGetModule(byref(module), owner)
                yield library.cuLibraryGetKernel(byref(kernel), owner, b"tagged")
                yield library.cuKernelGetAttribute(byref(c_int()), 0, kernel, 0)
                yield library.cuKernelGetFunction(byref(function), kernel)
                yield library.cuModuleGetFunction(byref(function), module, b"tagged")
        print(next(filter(None, attempts())))
        """
    run = mock.trace(script(source), env=refusing(call, 209))
    message = failure_of(run)
    assert run.stdout == "209\n" and ("of tagged " in message) == names_kernel
    assert f"in {(PROGRAMS / 'libplugin_cuda13.so').resolve()} has no code for this GPU, an sm_90" in message
    assert "sm_75" in message.partition("It has")[2] and "for compute_75" in message


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        (
            PTX % (b"99.9", b""),
            222,
            ["too new for the driver, which is for CUDA 1", "PTX 99.9 for compute_75"],
        ),
        (PTX % (b"8.0", b"nonsense;"), 218, ["cannot be loaded (CUDA_ERROR_INVALID_PTX)"]),
        (
            b"neither a fatbin nor PTX",
            200,
            ["cannot be loaded (CUDA_ERROR_INVALID_", "cannot read it either"],
        ),
    ],
    ids=["too new", "wrong", "no code"],
)
def test_code_in_memory_is_reported_once(driver, code, status, words):
    source = f"start(); print([library.cuModuleLoadData(byref(c_void_p()), {code!r}) for _ in range(3)])"
    env = refusing("cuModuleLoadData", status)
    run = driver.trace(script(source), env=env)
    assert run.stdout == driver.untraced(script(source), env).stdout
    assert all(word in failure_of(run) for word in ["loaded from memory", *words])


def test_a_missing_file_is_named(driver):
    source = "start(); assert library.cuModuleLoad(byref(c_void_p()), b'missing.cubin') == 301"
    run = driver.trace(script(source), env=refusing("cuModuleLoad", 301))
    assert failure_of(run) == "the module in missing.cubin cannot be loaded (CUDA_ERROR_FILE_NOT_FOUND)"


def test_a_name_that_a_module_lacks_is_no_failure_of_its_code(driver):
    source = """
        start()
        assert library.cuModuleGetFunction(byref(c_void_p()), make("cuModuleLoadData", image()), b"no") == 500
        """
    assert (
        of_type(driver.trace(script(source), env=refusing("cuModuleGetFunction", 500)).records, "notice")
        == []
    )


def test_nccl_may_ask_after_kernels_for_other_gpus(mock):
    source = """
        start()
        name = b"_Z44ncclSymkDevKernel_ReduceScatter_LDMC_sum_f8e4m3v"
        assert library.cuModuleGetFunction(byref(c_void_p()), make("cuModuleLoadData", image()), name) == 209
        """
    assert (
        of_type(mock.trace(script(source), env=refusing("cuModuleGetFunction", 209)).records, "notice") == []
    )


@pytest.mark.gpu
@pytest.mark.parametrize("loading", ["LAZY", "EAGER"])
def test_a_static_runtime_with_no_code_for_this_gpu(tracer, program, loading):
    plugin = program("libplugin_static_sm75.so")
    command = script("print(ctypes.CDLL(sys.argv[1]).launch_from_plugin(1))", plugin)
    run = tracer.trace(command, env={"CUDA_MODULE_LOADING": loading})
    assert run.stdout == "209\n"
    assert f"in {plugin.resolve()} has no code for this GPU" in failure_of(run)
    assert failure_of(run).endswith("It has sm_75")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "refused_by_driver"),
    [
        ("refused_launches_static", [2048, 33, 34]),
        # CUDA 12's runtime checks the grid and the block itself, and then calls nothing that kspy can hook.
        ("refused_launches_cuda12_static", [34]),
    ],
)
def test_launches_that_a_static_runtime_refuses(tracer, program, name, refused_by_driver):
    run = tracer.trace([program(name)])
    assert run.stdout == tracer.untraced([program(name)]).stdout
    assert [(launch["status"] == "ok", launch["block"][0]) for launch in run.launches] == [
        (True, 32),
        *((False, threads) for threads in refused_by_driver),
    ]
