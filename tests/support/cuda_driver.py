"""The driver API through ctypes, for the scripts that the tests trace. It runs on the mock and on a GPU."""

import ctypes
import os
import struct
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

PROGRAMS = Path(os.environ["TEST_PROGRAMS"])
library = ctypes.CDLL("libcuda.so.1")
IS_MOCK = hasattr(library, "mock_during_launch")
DIVIDE, TAKES_POINTERS = "_Z6dividePKfPfif", "_Z14takes_pointersPKvP13__nv_bfloat166Opaque7Aligned"
CLUSTER, COOPERATIVE, PRIORITY = 4, 2, 8


class Config(ctypes.Structure):
    _fields_ = (("shape", c_uint * 7), ("stream", c_void_p), ("attributes", c_char_p), ("count", c_uint))


class NodeParams(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("shape", c_uint * 7),
        ("params", POINTER(c_void_p)),
        ("extra", c_void_p),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


def call(name, *arguments):
    status = library[name](*arguments)
    assert status == 0, f"{name} returned {status}"


def make(name, *arguments):
    """Calls a function whose first argument receives a handle."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def as_function(address):
    return ctypes.CFUNCTYPE(c_int)(address)


def resolve(name, route="dlsym", per_thread=False, version=12000):
    """Gets hold of a driver function in one of the ways that programs do."""
    symbol = name + "_ptsz" * per_thread
    if route == "dlsym":
        return library[symbol]
    if route == "default":
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
        return ctypes.CDLL(None)[symbol]
    if route == "linked":
        linked_address = ctypes.CDLL(str(PROGRAMS / "liblinked_driver.so")).linked_address
        linked_address.restype = c_void_p
        return as_function(linked_address(symbol.encode()))
    resolver = {
        "v1": lambda: library.cuGetProcAddress,
        "v2": lambda: library.cuGetProcAddress_v2,
        "linked v2": lambda: resolve("cuGetProcAddress_v2", "linked"),
        "v1 by itself": lambda: resolve("cuGetProcAddress", "v1", version=11030),
        "v2 by itself": lambda: resolve("cuGetProcAddress", "v2"),
    }[route]()
    address = c_void_p()
    assert resolver(name.encode(), byref(address), version, c_uint64(2 * per_thread), None) == 0
    return as_function(address.value)


def start():
    call("cuInit", 0)
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))


def image(name="kernels.fatbin"):
    return (PROGRAMS / name).read_bytes()


def load(name="tagged", code=None):
    """Starts CUDA, and returns a kernel's CUfunction."""
    start()
    return make("cuModuleGetFunction", make("cuModuleLoadData", code or image()), name.encode())


def load_kernel(name="tagged"):
    """The same for a CUkernel."""
    start()
    owner = make("cuLibraryLoadData", image(), None, None, 0, None, None, 0)
    return make("cuLibraryGetKernel", owner, name.encode())


def pointers(values):
    """kernelParams for values that are bytes, or ints."""
    packed = [struct.pack("i", value) if isinstance(value, int) else bytes(value) for value in values]
    buffers = [ctypes.create_string_buffer(value) for value in packed]
    array = (c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
    array.buffers = buffers
    return array


def offsets(function, count):
    offset, size = c_size_t(), c_size_t()
    for index in range(count):
        call("cuFuncGetParamInfo", function, c_size_t(index), byref(offset), byref(size))
        yield offset.value


def pack(function, values):
    """The buffer for `extra`, with no padding at its end."""
    buffer = b""
    for offset, value in zip(offsets(function, len(values)), values, strict=True):
        buffer = buffer.ljust(offset, b"\xee") + bytes(value)
    return buffer


def extra_at(address, size):
    length = c_size_t(size)
    array = (c_void_p * 5)(1, address, 2, ctypes.addressof(length), 0)
    array.length = length
    return array


def extra_for(buffer):
    copy = ctypes.create_string_buffer(buffer)
    array = extra_at(ctypes.addressof(copy), len(buffer))
    array.copy = copy
    return array


def launch(function, *values, grid=1, stream=None, extra=None, entry=library.cuLaunchKernel):
    return entry(function, grid, 1, 1, 1, 1, 1, 0, stream, pointers(values) if values else None, extra)


def launch_ex(function, *values, attributes=(), grid=1, stream=None, entry=library.cuLaunchKernelEx):
    packed = b"".join(
        struct.pack(f"q{len(value)}i", key, *value).ljust(72, b"\0") for key, value in attributes
    )
    config = Config((grid, 1, 1, 1, 1, 1, 0), stream, packed, len(attributes))
    return entry(byref(config), function, pointers(values), None)


def launch_tags(count):
    function = load()
    for tag in range(count):
        launch(function, tag)
    return function


def node_params(function, *values, grid=1):
    return byref(NodeParams(function, (grid, 1, 1, 1, 1, 1, 0), pointers(values)))


def add_node(kind, graph, after, *arguments):
    return make(
        kind, graph, (c_void_p * len(after))(*after) if after else None, c_size_t(len(after)), *arguments
    )


def capture(stream, launches):
    graph = c_void_p()
    call("cuStreamBeginCapture_v2", stream, 0)
    launches()
    call("cuStreamEndCapture", stream, byref(graph))
    return graph


def instantiate(graph):
    return make("cuGraphInstantiateWithFlags", graph, c_uint64(0))


class Tags:
    """The list that the `append` kernel fills. On the mock, where nothing runs, it is a null pointer."""

    def __init__(self):
        self.address = c_void_p() if IS_MOCK else allocate(4096)
        if not IS_MOCK:
            call("cuMemsetD32_v2", self.address, 0, c_size_t(1024))
            call("cuCtxSynchronize")

    def read(self):
        words = (c_int * 1024)()
        call("cuCtxSynchronize")
        call("cuMemcpyDtoH_v2", words, self.address, c_size_t(4096))
        return list(words)

    def print(self):
        if not IS_MOCK:
            length, *tags = self.read()
            print(tags[:length])


def allocate(size):
    return make("cuMemAlloc_v2", c_size_t(size))


def floats(*values):
    return struct.pack(f"{len(values)}f", *values)


def upload(data, address=None):
    address = address or allocate(len(data))
    call("cuMemcpyHtoD_v2", address, data, c_size_t(len(data)))
    return address


def launch_divide(function, source, target, count, by, stream=None):
    """The `divide` kernel. The mock's memory is the host's, so there this does its work."""

    def work():
        values = (ctypes.c_float * count).from_address(source.value)
        infinity = float("inf")
        upload(floats(*(value / by if by else value * infinity for value in values)), target)

    if IS_MOCK:
        during_launch(work)
    assert launch(function, source, target, count, floats(by), stream=stream) == 0
    if IS_MOCK:
        library.mock_during_launch(None)


def during_launch(function):
    """Has the mock call `function` inside every launch."""
    during_launch.callback = ctypes.CFUNCTYPE(None)(function)
    library.mock_during_launch(during_launch.callback)


def wait_for_test():
    """Tells the test that this point is reached, and waits for its word."""
    print("ready", flush=True)
    sys.stdin.readline()


def fatbin_in(name):
    """Loads a library, and returns the address of its last fatbin."""
    path = str(PROGRAMS / name)
    ctypes.CDLL(path)
    maps = Path("/proc/self/maps").read_text().splitlines()
    base = next(int(line.split("-")[0], 16) for line in maps if path in line)
    return c_void_p(base + Path(path).read_bytes().rindex(struct.pack("<IH", 0xBA55ED50, 1)))
