"""Input at and past the limits that the docs state, under a cap on memory and on processor time."""

import json
import os
import resource
import struct
import subprocess

import pytest
from written_logs import launch, process, save

from harness import PROGRAMS, TESTS, script

MIB = 1 << 20
READERS = [["print", "--all"], ["export", "--format=perfetto"], ["export", "--format=plan"]]


def caps(megabytes):
    def apply():
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
        if "ASAN_OPTIONS" not in os.environ:  # ASan reserves terabytes.
            resource.setrlimit(resource.RLIMIT_DATA, (megabytes * MIB,) * 2)
        else:  # It also gives each local of an inlined function a place of its own.
            resource.setrlimit(resource.RLIMIT_STACK, (256 * MIB,) * 2)

    return apply


def capped(tracer, *arguments, megabytes=400, **keywords):
    return tracer.kspy(*arguments, preexec_fn=caps(megabytes), **keywords)


def compressed(data):
    return subprocess.check_output(["zstd", "-q1"], input=data)


@pytest.mark.parametrize(
    ("start", "part", "cause"),
    [(b"", b"x", "the line is longer"), (b"{\n", b'"' + b"x" * 1021 + b'"\n', "the record is longer")],
    ids=["line", "indented"],
)
def test_a_record_of_16_gib(tracer, start, part, cause):
    tracer.log.write_bytes(compressed(start) + compressed(part * (MIB // len(part))) * 16384)
    assert f"{cause} than 64 MiB" in capped(tracer, "print", tracer.log, status=2).stderr


@pytest.mark.parametrize(("field", "element", "count"), [("args", "{}", 5 * MIB), ("ranges", '""', 9 * MIB)])
def test_a_record_of_millions_of_empty_elements(tracer, field, element, count):
    save(tracer.log, process([launch(**{field: "LIST"})]))
    tracer.log.write_text(tracer.log.read_text().replace('"LIST"', f"[{','.join([element] * count)}]"))
    assert "more than 256 MiB" in capped(tracer, "print", tracer.log, megabytes=1000, status=2).stderr


def write_nested(path, levels):
    """A launch is one level, and each list of entries two. Python's json cannot write so many."""
    entries = (
        '[{"name":"in","offset":0,"size":4,"fields":' * (levels // 2 - 1) + "[]" + "}]" * (levels // 2 - 1)
    )
    save(path, process([launch(args="ARGS")]))
    path.write_text(path.read_text().replace('"ARGS"', entries))


@pytest.mark.parametrize("command", READERS, ids=" ".join)
def test_a_record_may_have_1024_levels(tracer, command):
    write_nested(tracer.log, 1024)
    assert "damaged" not in capped(tracer, *command, tracer.log, errors="replace").stderr
    write_nested(tracer.log, 1026)
    assert "damaged at line 2" in capped(tracer, *command, tracer.log, status=None, errors="replace").stderr


def types(*entries):
    return json.dumps({"types": entries})


def variants(**where):
    return {"type": "A<$N>", "where": where, "fields": []}


BAD_LAYOUTS = {
    "larger than 4 MiB": lambda: "{}".ljust(4 * MIB + 1),
    "deeper than 8 levels": lambda: "[" * 4 * MIB,
    "more than 256 variants": lambda: types(variants(**{f"N{at}": [1, 2] for at in range(64)})),
    "more than 16 MiB": lambda: types(variants(N=["x" * MIB]) | {"type": "$N," * 100_000}),
    "types[0]: the variants": lambda: types(*[variants(N=[*range(256)]) | {"type": "x" * 70_000}] * 50),
    '"shape" has more than 8': lambda: types({"type": "A", "as": {"type": "int*", "shape": [1] * 9}}),
    '"type" is missing': lambda: types(*[{}] * 300_000),
    '"align" is 8.0': lambda: types({"type": "A", "fields": [], "align": 8.0}),
    "found 3.0": lambda: types({"type": "A", "as": {"type": "int", "count": 3.0}}),
}


@pytest.mark.parametrize("cause", BAD_LAYOUTS)
def test_a_layouts_file(tracer, cause):
    (tracer.folder / "my.json").write_text(BAD_LAYOUTS[cause]())
    assert cause in capped(tracer, "run", "--layouts", "my.json", "true", status=125).stderr


def test_a_layouts_file_that_never_ends_or_is_from_powershell(tracer):
    assert "larger than 4 MiB" in capped(tracer, "run", "--layouts", "/dev/zero", "true", status=125).stderr
    (tracer.folder / "my.json").write_text("{}", encoding="utf-16")
    assert "Save it as UTF-8" in capped(tracer, "run", "--layouts", "my.json", "true", status=125).stderr


def span_as(*fields):
    return {"type": "Span", "fields": fields}


def chain(depth):
    links = [{"type": f"T{at}", "as": f"T{at + 1}" if at + 1 < depth else "int"} for at in range(1, depth)]
    return [span_as({"type": "T1"}, {"type": "float*"}), *links]


def formula(size):
    return [span_as({"name": "n", "type": "int"}, {"type": "float*", "shape": ["n".ljust(size)]})]


def growing():
    member = {"type": f"T<P<{','.join(['$X'] * 2000)}>>"}
    return [span_as({"type": "T<int>"}), {"type": "T<$X>", "fields": [member] * 4}]


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        (chain(16), None),
        (chain(18), "nest more than 16 deep"),
        (formula(100), None),
        (formula(101), "is no formula"),
        (growing(), "too large"),
        ([span_as({"type": "Span"}, {"type": "Span"})] * 2, "contains itself"),
    ],
    ids=["deep", "too deep", "long", "too long", "exploding", "circular"],
)
def test_layouts_as_they_are_applied(mock, entries, problem):
    (mock.folder / "my.json").write_text(types(*entries))
    command = script("from stream_work import *; run('produce_span', first, span(data))")
    run = mock.trace(command, {"layouts": "my.json"}, preexec_fn=caps(1000))
    assert len(run.launches) == 1
    assert problem in run.stderr if problem else run.messages == []


def fatbin(body):
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def packed_cubin(stored, size):
    payload = stored + bytes(-len(stored) % 8)
    return struct.pack("<H2xIQI8xI8xQ8xQ", 2, 64, len(payload), len(stored), 90, 0x8000, size) + payload


def with_members(count):
    whole = (TESTS / "data/concat.fatbin").read_bytes()
    return whole[:80] + struct.pack("<I", count) + whole[84:]


BAD_CODE = {
    "the limit is 512 MiB": lambda: fatbin(packed_cubin(bytes(MIB), 512 * MIB + 1)),
    "cannot inflate to": lambda: fatbin(packed_cubin(bytes(100), 512 * MIB)),
    "more than 256 members": lambda: with_members(257),
    "up to 32,764": lambda: b".version 8.0\n.target sm_90\n.entry k(.param .b8 p[4000000000]) { ret; }",
}


@pytest.mark.parametrize("cause", BAD_CODE)
def test_code(tracer, cause):
    (tracer.folder / "code").write_bytes(BAD_CODE[cause]())
    assert cause in capped(tracer, "kernels", "code", megabytes=100, status=2).stderr


def test_a_file_full_of_damaged_images(tracer):
    (tracer.folder / "code").write_bytes(b"junk" + fatbin(bytes(64)) * 100_000)
    assert "100 images" in capped(tracer, "kernels", "code", megabytes=100, status=2).stderr


def test_a_listing_holds_little_of_its_inflated_code(tracer):
    cubin = (PROGRAMS / "code/shown.cubin").read_bytes()
    stored = compressed(cubin.ljust(MIB, b"\0")) + compressed(bytes(MIB)) * 199
    (tracer.folder / "code").write_bytes(fatbin(packed_cubin(stored, 200 * MIB)) * 3)
    assert "axpy<float>" in capped(tracer, "kernels", "code", megabytes=384).stdout


def test_a_name_of_over_1_mib_stays_mangled(tracer):
    symbol = f"_Z{MIB}{'k' * MIB}v"
    (tracer.folder / "code").write_text(f".version 8.0\n.target sm_90\n.entry {symbol}() {{ ret; }}")
    assert json.loads(capped(tracer, "kernels", "--json", "code").stdout)["demangled"] == symbol


@pytest.mark.parametrize(
    ("path", "cause"), [("a" * 4097, "4,096 bytes"), ("big.cu", "64 MiB")], ids=["path", "file"]
)
def test_the_source_of_a_kernel(tracer, path, cause):
    with open(tracer.folder / "big.cu", "wb") as source:
        source.truncate(64 * MIB + 1)
    ptx = f'.version 8.0\n.target sm_90\n.address_size 64\n.file 1 "{path}"\n'
    ptx += ".entry k() {\n.loc 1 1 1\nret;\n}"
    (tracer.folder / "k.ptx").write_text(ptx)
    tracer.untraced(["ptxas", "-arch=sm_90", "-lineinfo", "k.ptx", "-o", "k.cubin"])
    assert cause in capped(tracer, "show", "k.cubin", "k", "--source", megabytes=50, status=2).stderr


def test_an_image_of_over_1_gib_costs_only_the_arguments(mock):
    source = """
        import mmap
        code = mmap.mmap(-1, 2 << 30)
        code.write(image()[:8] + struct.pack('Q', 1 << 30) + image()[16:])
        launch(load(code=byref(ctypes.c_char.from_buffer(code))), 1)
        """
    (only,) = mock.trace(script(source), preexec_fn=caps(1000)).launches
    assert only["args"] is None and "could not be read" in only["args_error"]
