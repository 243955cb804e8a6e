"""The collector's copies of the device code that a program makes in memory."""

import os

import pytest

from harness import await_ready, of_type, script, values, wait_until

# Only the PTX says that the parameter is a float. Its comment does not compress.
MODULES = r"""
    import random
    junk = random.randbytes(1 << 20).translate(bytes.maketrans(b"\0\n\r", b"..."))
    def module(padding=0):
        ptx = b".version 8.0\n.target sm_90\n.address_size 64\n"
        ptx += b".visible .entry k(.param .f32 a)\n{\nret;\n}\n//"
        return make("cuModuleLoadData", ptx + junk * padding + b"\n")
    def run(owner):
        launch(make("cuModuleGetFunction", owner, b"k"), floats(1.5))
    start()
    """


def test_a_missing_temporary_folder_costs_no_type(mock):
    run = mock.trace(script(MODULES + "run(module())"), env={"TMPDIR": "/gone"})
    assert (values(run.launches[0]), run.messages) == ([1.5], [])


def test_no_copy_is_kept_on_disk(mock):
    temporary = mock.folder / "temporary"
    temporary.mkdir()
    process = mock.start(script(MODULES + "run(module(2)); wait_for_test()"), env={"TMPDIR": str(temporary)})
    await_ready(process)
    wait_until(lambda: of_type(mock.records_so_far(), "launch"))
    descriptors = f"/proc/{mock.records_so_far()[0]['collector_pid']}/fd"
    paths = {os.readlink(f"{descriptors}/{fd}") for fd in os.listdir(descriptors) if int(fd) < 30}
    assert {path for path in paths if path.startswith(str(temporary))} == set()
    assert list(temporary.iterdir()) == []
    mock.finish(process, stdin="\n")


def test_a_copy_that_had_to_be_dropped_is_reported(mock):
    source = "first = module(); [module(10) for _ in range(14)]; run(first); run(module())"
    run = mock.trace(script(MODULES + source))
    (notice,) = of_type(run.records, "notice")
    assert "128 MiB" in notice["message"] and run.messages == [f"kspy: {notice['message']}"]
    assert [launch["args"][0].get("inferred", False) for launch in run.launches] == [True, False]


@pytest.mark.parametrize(
    "release", ["call('cuModuleUnload', owner)", "call('cuDevicePrimaryCtxReset_v2', 0); start()"]
)
def test_copies_go_with_their_module_or_context(mock, release):
    # A library outlives a context. It is the oldest copy, so it would be the first to be dropped.
    source = f"""
    kept = load_kernel()
    for _ in range(14):
        owner = module(10)
        {release}
    launch(kept, 7)
    """
    run = mock.trace(script(MODULES + source), {"code": mock.folder / "code"})
    assert run.messages == [] and "cubin" in of_type(run.records, "kernel")[0]
