"""Makes a real PyTorch's CPU operators look like a GPU's: each launches a kernel on the mock driver."""

import contextlib
import ctypes
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

from cuda_driver import during_launch, launch, library, load

# Collecting what PyTorch's import leaves, then and at exit, would be a quarter of a test's time.
gc.disable()
import torch  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

gc.freeze()
gc.enable()

POINTERS = 12
REPORT_MEMORY = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
PARAMS = ", ".join(f".param .u64 p{index}" for index in range(POINTERS))
operate = load(
    "operate", f".version 8.0\n.target sm_75\n.address_size 64\n.entry operate({PARAMS}) {{ ret; }}".encode()
)
report_memory = ctypes.CDLL(None if "libkspy" in os.environ.get("LD_PRELOAD", "") else "libc10.so")[
    REPORT_MEMORY
]
report_memory.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_uint]
CUDA = 1
storages = set()


def release(address, size):
    storages.discard(address)
    report_memory(address, -size, 0, 0, CUDA)


def on_gpu(tensor):
    """Reports the tensor's storage as the caching allocator would."""
    storage = tensor.untyped_storage()
    address, size = storage.data_ptr(), storage.nbytes()
    if size > 0 and address not in storages:
        storages.add(address)
        report_memory(address, size, 0, 0, CUDA)
        weakref.finalize(storage, release, address, size)
    return tensor


def launch_on(*tensors, **keywords):
    """Launches a kernel with their addresses."""
    addresses = [on_gpu(tensor).data_ptr() for tensor in tensors] + [0] * POINTERS
    assert launch(operate, *map(ctypes.c_void_p, addresses[:POINTERS]), **keywords) == 0


def model_on_gpu(model):
    for tensor in [*model.parameters(), *model.buffers()]:
        on_gpu(tensor)
    return model


def tensors_in(values):
    leaves = [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
    return [
        on_gpu(each) for each in leaves if each.layout == torch.strided and each.is_cpu and each.numel() > 0
    ]


def contents_of(tensors):
    storages = [each.untyped_storage() for each in tensors]
    return {each.data_ptr(): ctypes.string_at(each.data_ptr(), each.nbytes()) for each in storages}


def restore(contents):
    for address, data in contents.items():
        ctypes.memmove(address, data, len(data))


@contextlib.contextmanager
def launching(is_faithful=False, **keywords):
    """Each operator that computes something launches one kernel, with its inputs and then its outputs.
    If `is_faithful`, its results appear only within the launch.
    Yields a list of what PyTorch says of those tensors, for each launch."""
    # A TorchDispatchMode would open an operator of its own. This key is free, and comes after autograd.
    name = "CustomRNGKeyId"
    key = torch._C._dispatch_key_parse(name)
    launched = []

    def kernel(operator, *args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            inputs = tensors_in((args, kwargs))
            before = contents_of(inputs) if is_faithful else {}
            result = operator(*args, **kwargs)
            outputs = tensors_in(result)
            is_idle = operator.is_view or "empty" in operator.__name__ or "view" in operator.__name__
            if (outputs or operator._schema.is_mutable) and not is_idle:
                if is_faithful:
                    after = contents_of([*inputs, *outputs])
                    restore({address: bytes(len(data)) for address, data in after.items()} | before)
                    during_launch(lambda: restore(after))
                launch_on(*inputs, *outputs, **keywords)
                if is_faithful:
                    library.mock_during_launch(None)
                launched.append([describe(each) for each in [*inputs, *outputs][:POINTERS]])
        return result

    with torch.library._scoped_library("_", "IMPL") as kernels, torch._C._IncludeDispatchKeyGuard(key):
        kernels.fallback(kernel, name)
        yield launched


def describe(tensor):
    return {
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(tensor.shape),
        "strides": list(tensor.stride()),
    }


def replayable(tensor):
    """A copy on the GPU, made in another thread: the main one's heap can lie too low for a replay."""
    with ThreadPoolExecutor(1) as other:
        return on_gpu(other.submit(tensor.clone).result())
