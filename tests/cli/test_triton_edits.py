"""`kspy replay --with` for Triton: the real compiler, on the mock driver."""

import os
import sys

import pytest

from harness import TESTS, parse, torch_on_mock

RMS = TESTS / "gpu/workloads/triton_rms.py"
PROGRAM = f"""
import triton.language as tl
from mock_triton import *
from triton.tools.tensor_descriptor import TensorDescriptor
from triton_kernels import *
sys.path.append({str(RMS.parent)!r})
import triton_rms

torch.manual_seed(0)
x, weights, y = map(replayable, (torch.randn(4, 1008), torch.rand(1008), torch.zeros(4, 1008)))
for each in (x, weights, y):
    call("cuMemMap", c_void_p(each.data_ptr()), c_size_t(each.nbytes), c_size_t(0), c_uint64(0), c_uint64(0))
torch.zeros_like = lambda _: y
triton_rms.normalize(x, weights)
triton_rms.write_variants(".", x, weights)
scale[(3,)](x, None, y, 300, 1, 1.5, True, BLOCK=128, num_warps=2)
nested[(1,)](Pair(x, 7), (5, 1, 9), y, 1 << 40, tl.float16, double, (1.5, "text", None))
copy_tile[(1,)](*(TensorDescriptor.from_tensor(each, [4, 32]) for each in (x, y)), 0)
"""


@pytest.fixture(scope="module")
def triton(triton):
    """It has captured the program."""
    triton.log = triton.folder / "cap/log.jsonl"
    triton.trace(torch_on_mock(PROGRAM), {"output": None, "capture": "cap"}, {"MOCK_MAY_WAIT": "1"})
    return triton


def replay(tracer, file, *options, seq=0, status=0):
    python = ["--python", os.environ.get("TEST_PYTHON", sys.executable)]
    run = tracer.kspy(
        "replay", "cap", "--json", "--seq", seq, "--with", file, *python, *options, status=status
    )
    return run.stderr if status == 2 else parse(run.stdout)[0]


def edited(tracer, *changes):
    text = RMS.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (tracer.folder / "edited.py").write_text(text)
    return "edited.py"


def test_variants_as_cubins(triton):
    (tensor,) = replay(triton, "wrong.cubin", "--rtol", "1e-4", status=1)["tensors"]
    assert (tensor["name"], tensor["dtype"], tensor["shape"]) == ("y_ptr", "float32", [4, 1008])
    replay(triton, "close.cubin", "--rtol", "1e-4")
    trial = replay(triton, "warps8.cubin", "--rtol", "1e-4")
    assert (trial["changed"]["block"], trial["changed"]["shared_bytes"]) == ([256, 1, 1], 32)
    assert "more shared memory than the captured 16 bytes" in trial["notes"][1]


def test_the_rest_of_the_file_does_not_run(triton):
    program = "import missing\nx = at = missing.start()\nWIDTH = tl.constexpr(1024)\n"
    autotune = "@triton.autotune(missing.configs(), key=[])\n"
    name = edited(triton, ("@triton.jit", program + autotune + "@triton.jit"), ("(0, BLOCK)", "(0, WIDTH)"))
    assert replay(triton, name)["notes"] == ["its machine code is the same as the captured kernel's"]


def test_an_edit_of_the_body_and_of_the_parameters(triton):
    replay(
        triton,
        edited(triton, ("squares / columns + eps)", "squares / BLOCK + eps)")),
        "--rtol",
        "1e-4",
        status=1,
    )
    name = edited(triton, ("FLAW: tl.constexpr", "FLAW: tl.constexpr, MORE: tl.constexpr"))
    assert "has no argument MORE" in replay(triton, name, status=2)
    replay(triton, name, "--constant", "MORE=1")
    replay(triton, edited(triton, ("columns", "width")))


def test_constants_and_options(triton):
    replay(triton, RMS, "--constant", "FLAW=wrong", "--rtol", "1e-4", status=1)
    trial = replay(triton, RMS, "--constant", "num_warps=8")
    assert (trial["changed"]["block"], trial["changed"]["shared_bytes"]) == ([256, 1, 1], 32)
    assert "needs 32 bytes of shared memory, more than the captured 16" in trial["notes"][1]
    assert "has no parameter BLOK" in replay(triton, RMS, "--constant", "BLOK=8", status=2)


def test_errors(triton):
    message = replay(triton, edited(triton, ("tl.sum(x * x)", "tl.sum(oops)")), status=2)
    assert "oops is not defined" in message and "edited.py: it does not compile" in message
    assert "--as: renamed" in replay(triton, edited(triton, ("def rmsnorm", "def renamed")), status=2)


@pytest.mark.parametrize(
    "seq", [4, 5, 6], ids=["folded arguments", "tuples, types and functions", "descriptors"]
)
def test_the_signature_is_as_triton_made_it(triton, seq):
    trial = replay(triton, TESTS / "support/triton_kernels.py", seq=seq, status=3)
    assert trial["notes"] == ["its machine code is the same as the captured kernel's"]
