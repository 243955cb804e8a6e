"""Scripts that launch the kernels of tests/programs/captured.cu, and their captures."""

import textwrap

from harness import script

START = """
start()
module, stream = make("cuModuleLoadData", image(CODE)), make("cuStreamCreate", 1)
scale, add_rows, read_clock, takes_texture = (
    make("cuModuleGetFunction", module, name)
    for name in (b"scale_and_count", b"add_rows", b"read_clock", b"takes_texture")
)
def variable(name):
    address = c_void_p()
    call("cuModuleGetGlobal_v2", byref(address), byref(c_size_t()), module, name)
    return address
def at(buffer, offset):
    return c_void_p(buffer.value + offset)
def show(buffer, count=4):
    data = (ctypes.c_float * count)()
    IS_MOCK or call("cuCtxSynchronize")
    call("cuMemcpyDtoH_v2", data, buffer, c_size_t(4 * count))
    print(list(data))
upload(floats(3), variable(b"factor"))
a, b, size = upload(floats(1, 2, 3, 4)), upload(bytes(4096)), c_size_t
"""


def program(source, code="captured.fatbin"):
    return script(f"CODE = {code!r}" + START + textwrap.dedent(source))


def capture(tracer, source, options=None, code="captured.fatbin", status=0):
    tracer.log = tracer.folder / "cap/log.jsonl"
    options = {"output": None, "capture": "cap"} | (options or {})
    return tracer.trace(program(source, code), options, {"MOCK_MAY_WAIT": "1"}, status)


def replay(tracer, *options, status=0):
    return tracer.kspy("replay", "cap", *options, status=status)
