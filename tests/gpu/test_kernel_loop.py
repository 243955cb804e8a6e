"""The whole loop on real kernels: capture, replay, extract and edit. `-rP` shows each report."""

import re
import shutil
import sys
import time

import numpy
import pytest

from harness import NVCC, parse
from workload_commands import torch_script, workload

pytestmark = pytest.mark.gpu

BLUR = """
#include <cuda_bf16.h>
#include <vector>
struct Image { const float* pixels; __nv_bfloat16* blurred; int width, height; };
__constant__ float weights[3];
__constant__ float gains[] = {1, 1};

template <int Radius>
__global__ void blur(Image image, float bias) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y;
  if (x < Radius || x + Radius >= image.width) return;
  float sum = bias;
  for (int at = -Radius; at <= Radius; ++at)
    sum += weights[at + Radius] * image.pixels[y * image.width + x + at];
  image.blurred[y * image.width + x] = sum * gains[y % 2];
}

int main() {
  constexpr int kSide = 512;
  std::vector<float> host(kSide * kSide);
  for (size_t at = 0; at < host.size(); ++at) host[at] = 1 + at * 37 % 101;
  const float chosen[] = {0.25f, 0.5f, 0.25f};
  float* pixels;
  __nv_bfloat16* blurred;
  cudaMalloc(&pixels, host.size() * 4), cudaMalloc(&blurred, host.size() * 2);
  cudaMemset(blurred, 0, host.size() * 2);
  cudaMemcpy(pixels, host.data(), host.size() * 4, cudaMemcpyHostToDevice);
  cudaMemcpyToSymbol(weights, chosen, sizeof chosen);
  blur<1><<<dim3(kSide / 128, kSide), 128>>>({pixels, blurred, kSide, kSide}, 0.5f);
  return cudaDeviceSynchronize() != cudaSuccess;
}
"""
NEW = "def new(*shape): return torch.randn(*shape).to('cuda', torch.bfloat16)\n"
LIBRARIES = {
    "aten": ("torch.nn.functional.gelu(new(300, 200).T)", {"kernel": "gelu"}),
    "aten with a list of tensors": (
        "torch._foreach_add_([new(100), new(7, 9)], 2)",
        {"kernel": "multi_tensor"},
    ),
    "flash attention": (
        "from torch.nn.attention import SDPBackend, sdpa_kernel\n"
        "q, k, v = new(2, 200, 3, 4, 64).permute(2, 0, 3, 1, 4)\n"
        "with sdpa_kernel(SDPBackend.FLASH_ATTENTION):\n"
        "    torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)",
        {"kernel": "flash_fwd"},
    ),
    "cudnn's attention": (
        "from torch.nn.attention import SDPBackend, sdpa_kernel\n"
        "with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):\n"
        "    torch.nn.functional.scaled_dot_product_attention(*new(3, 2, 4, 128, 64))",
        {"kernel": "sdpa"},
    ),
    "gemm": ("new(1024, 512) @ new(512, 2048)", {"gemm": True}),
}


def capture(tracer, command, options):
    tracer.log = tracer.folder / "cap/log.jsonl"
    run = tracer.trace(command, {"output": None, "capture": "cap", "count": 1} | options, status=None)
    print(run.stderr[-3000:], *(str(each)[:3000] for each in run.launches), sep="\n")


def expect(tracer, status, *command):
    start = time.monotonic()
    run = (
        tracer.kspy(*command, status=None)
        if command[0] in ("replay", "extract")
        else tracer.untraced(command, status=None)
    )
    print("$", *command, f" # {time.monotonic() - start:.1f} s\n{run.stdout[-3000:]}{run.stderr[-3000:]}")
    assert status is None or run.status == status
    return run


def replay(tracer, status, *options):
    expect(tracer, status, "replay", "cap", *options)
    return parse(tracer.kspy("replay", "cap", "--json", *options, status=status).stdout)[0]


def extract(tracer, status=0):
    expect(tracer, 0, "extract", "cap", "--output", "bug")
    print((tracer.folder / "bug/main.cpp").read_text()[:6000])
    return expect(tracer, status, "bug/run.sh")


def replay_and_extract(tracer):
    """Returns the expected results."""
    replay(tracer, 0)
    extract(tracer)
    expect(tracer, 0, "bug/run.sh", "--together")
    trial = replay(tracer, 0, "--with", "bug/kernel.cubin")
    assert trial["captured"]["registers"] == trial["changed"]["registers"] > 0 and trial["ratio"] > 0
    return {path.stem: numpy.load(path) for path in (tracer.folder / "bug/expected").iterdir()}


def build_blur(tracer, text=BLUR):
    if not NVCC:
        pytest.skip("needs nvcc")
    (tracer.folder / "blur.cu").write_text(text)
    expect(tracer, 0, NVCC, "-arch=native", "blur.cu", "-o", "blur")
    return ["./blur"]


def test_a_triton_kernel(tracer):
    command = workload("triton_rms.py")
    capture(tracer, command, {"kernel": "rmsnorm"})
    results = replay_and_extract(tracer)
    x, weights = (numpy.load(tracer.folder / f"bug/inputs/{name}.npy") for name in ("x_ptr", "w_ptr"))
    numpy.testing.assert_allclose(
        results["y_ptr"], x / numpy.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * weights, 1e-5
    )

    expect(tracer, 0, *command, ".")
    replay(tracer, 1, "--with", "wrong.cubin", "--rtol", "1e-4")
    replay(tracer, 0, "--with", "close.cubin", "--rtol", "1e-4")
    assert replay(tracer, 0, "--with", "warps8.cubin", "--rtol", "1e-4")["changed"]["block"] == [256, 1, 1]
    source = ["--python", sys.executable, "--with"]
    assert "same as the captured" in replay(tracer, 0, *source, command[1])["notes"][0]
    replay(tracer, 0, *source, command[1], "--constant", "num_warps=8", "--rtol", "1e-4")
    (tracer.folder / "edited.py").write_text(command[1].read_text().replace("columns + eps)", "BLOCK + eps)"))
    replay(tracer, 1, *source, "edited.py", "--rtol", "1e-4")
    (tracer.folder / "edited.py").write_text(command[1].read_text().replace("x_ptr, w_ptr", "w_ptr, x_ptr"))
    replay(tracer, 0, *source, "edited.py", "--rtol", "1e-5")


def test_a_triton_kernel_with_descriptors(tracer):
    workload("triton_rms.py")
    source = """
import triton, triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor
@triton.jit
def twice(source, target_ptr):
    target = tl.make_tensor_descriptor(target_ptr, [256, 64], [64, 1], [32, 64])
    target.store([tl.program_id(0) * 32, 0], 2 * source.load([tl.program_id(0) * 32, 0]))
triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
x = torch.randn(256, 64, device="cuda")
twice[(8,)](TensorDescriptor.from_tensor(x, [32, 64]), torch.zeros_like(x))
"""
    capture(tracer, torch_script(tracer, source), {"kernel": "twice"})
    assert replay_and_extract(tracer)["target_ptr"].shape == (256, 64)
    replay(tracer, 0, "--python", sys.executable, "--with", "train.py", "--constant", "num_warps=8")


def test_a_cuda_kernel(tracer):
    capture(tracer, build_blur(tracer), {"kernel": "blur"})
    replay_and_extract(tracer)

    def edited(status, old, new, *options):
        assert old in BLUR
        (tracer.folder / "edited.cu").write_text(BLUR.replace(old, new))
        return replay(tracer, status, "--with", "edited.cu", *options)

    # `weights` has what the program put there, and `gains` what the edit says.
    edited(0, "at = -Radius; at <= Radius; ++at", "at = Radius; at >= -Radius; --at", "--rtol", "1e-2")
    assert edited(1, "{1, 1}", "{1, 2}", "--rtol", "1e-2")["tensors"][0]["differing"] == 256 * 510
    assert edited(1, "sum = bias", "sum = bias + 9", "--atol", "1")["tensors"][0]["max_error"] >= 8
    narrow = edited(1, "sum = bias", "sum = bias", "--arg", "image.width=256")["tensors"][0]
    assert (narrow["name"], narrow["dtype"]) == ("image.blurred", "bfloat16")
    replay(tracer, 0, "--grid", "2,512", "--block", "256")
    replay(tracer, 1, "--arg", "1=3")


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_librarys_kernel(tracer, name):
    source, options = LIBRARIES[name]
    capture(tracer, torch_script(tracer, f"{NEW}{source}\ntorch.cuda.synchronize()"), options)
    results = replay_and_extract(tracer)
    print({name: (each.dtype, each.shape) for name, each in results.items()})
    assert all(numpy.isfinite(each).all() for each in results.values())
    assert len(list(tracer.folder.glob("bug/inputs/*"))) < 20
    if name == "gemm":
        a, b = (numpy.load(tracer.folder / f"bug/inputs/{operand}.npy") for operand in "ab")
        numpy.testing.assert_allclose(results["result"], a @ b, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("tool", ["compute-sanitizer", "ncu"])
def test_a_reproducer_under_a_tool(tracer, tool):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    source, options = LIBRARIES["gemm"]
    capture(tracer, torch_script(tracer, NEW + source), options)
    extract(tracer)
    command = [tool, *(["--clock-control", "none"] if tool == "ncu" else []), "bug/reproducer"]
    # ncu's own passes can fail while other processes use the GPU. A reproducer at fault fails each time.
    for _ in range(3):
        run = expect(tracer, None, *command)
        if "==ERROR== LaunchFailed" not in run.stdout:
            break
    if re.search(
        "Device not supported|Failed to initialize the profiler|ERR_NVGPUCTRPERM", run.stdout + run.stderr
    ):
        pytest.skip(f"{tool} does not work on this machine")
    assert "the results match" in run.stdout and re.search("ERROR SUMMARY: 0 errors|Duration", run.stdout)


def test_a_fault_comes_again(tracer):
    # Below the buffer, since above it may lie the window of shared memory, which gives another error.
    capture(tracer, build_blur(tracer, BLUR.replace("blurred[y *", "blurred[-(1LL << 32) + y *")), {})
    assert "failed with CUDA_ERROR_ILLEGAL_ADDRESS, as it did" in extract(tracer, status=1).stdout
    (tracer.folder / "fixed.cu").write_text(BLUR)
    assert "no longer fails" in replay(tracer, 3, "--with", "fixed.cu")["message"]
