"""A three-layer perceptron compiled by Apache TVM, run on its CUDA runtime and checked against NumPy.

tvm_mlp.py                  compile for sm_90 and run
tvm_mlp.py --export LIB.so  compile and save; needs libcuda.so.1 (the toolkit's stub will do) but no GPU
tvm_mlp.py LIB.so           run a saved library; needs only TVM's runtime
"""

import argparse
import ctypes
import itertools
import os
from pathlib import Path

import numpy as np
import tvm
from tvm.runtime.vm import VirtualMachine

BATCH = 32
WIDTHS = (128, 256, 64, 10)


def make_inputs():
    """The batch, then each layer's weight and bias."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((BATCH, WIDTHS[0]))]
    for n, m in itertools.pairwise(WIDTHS):
        arrays += [rng.standard_normal((n, m)) / np.sqrt(n), rng.standard_normal(m) / 10]
    return [a.astype(np.float32) for a in arrays]


def reference(x, w1, b1, w2, b2, w3, b3):
    h = np.maximum(x.astype(np.float64) @ w1 + b1, 0)
    e = np.exp(np.tanh(h @ w2 + b2) @ w3 + b3)
    return e / e.sum(axis=1, keepdims=True)


def build(arrays):
    from tvm import relax  # Needs the compiler, which a runtime-only install lacks.

    params = [relax.Var(f"p{i}", relax.TensorType(a.shape, "float32")) for i, a in enumerate(arrays)]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            h = params[0]
            activations = (relax.op.nn.relu, relax.op.tanh, relax.op.nn.softmax)
            for w, b, activation in zip(params[1::2], params[2::2], activations, strict=True):
                h = builder.emit(activation(relax.op.matmul(h, w) + b))
            out = builder.emit_output(h)
        builder.emit_func_output(out)
    target = tvm.target.Target("nvidia/nvidia-h100", host="llvm")
    with target:
        return tvm.compile(builder.get(), target, relax_pipeline=relax.get_default_pipeline(target))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("library", nargs="?", help="run this prebuilt library instead of compiling")
    mode.add_argument("--export", metavar="LIB.so", help="save the compiled model and exit")
    args = parser.parse_args()

    os.environ.setdefault("TVM_CUDA_COMPILE_MODE", "nvcc")  # NVRTC would need cuda-bindings.
    # TVM skips its CUDA runtime in a runtime-only install, and elsewhere hides a failure to load it.
    ctypes.CDLL(str(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"))
    arrays = make_inputs()
    if args.export:
        build(arrays).export_library(args.export)
        return
    module = tvm.runtime.load_module(os.path.abspath(args.library)) if args.library else build(arrays)
    device = tvm.cuda(0)
    vm = VirtualMachine(module, device)
    out = vm["main"](*(tvm.runtime.tensor(a, device) for a in arrays)).numpy()
    print(f"tvm_mlp: out[0, 0] = {out[0, 0]:.6f}")
    np.testing.assert_allclose(out, reference(*arrays), rtol=1e-4, atol=1e-6)
    print("tvm_mlp: matches NumPy")


if __name__ == "__main__":
    main()
