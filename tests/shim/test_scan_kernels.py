"""The kernels that count NaNs on the GPU, against NumPy. On the mock, this is their code for one thread."""

import hashlib
from pathlib import Path

from harness import script

SOURCES = Path(__file__).resolve().parents[2] / "src"
PTX = SOURCES / "shim/probes/scan.ptx"

SCANS = """
import site; site.main()  # For NumPy.
import numpy

start()
module = make("cuModuleLoadData", Path(sys.argv[1]).read_bytes())
kernel = make("cuModuleGetFunction", module, b"kspy_scan")
# Width, and the least magnitudes that are not finite and that are NaN.
FORMATS = [(1, 0x7F, 0x7F), (1, 0x7C, 0x7D), (2, 0x7C00, 0x7C01), (2, 0x7F80, 0x7F81)]
FORMATS += [(4, 0x7F800000, 0x7F800001), (8, 0x7FF << 52, (0x7FF << 52) + 1)]
REGION, FILTER, ALL = 64, 512, 2**64 - 1
memory, job = allocate(1 << 22), allocate(1 << 20)
random = numpy.random.default_rng(7)

def fill(width, least_bad, least_nan, count):
    sign, bits = 1 << 8 * width - 1, f"u{width}"
    data = random.integers(0, least_bad, count, bits)
    bad = random.random(count) < random.choice([0, 0.001, 0.3])
    data[bad] = random.choice(numpy.array([least_bad, least_nan, sign - 1], bits), bad.sum())
    return data | random.integers(0, 2, count, bits) * sign

def scan(data, is_after):
    upload(data.tobytes(), memory)
    values = pointers([job, bytes(8), 0, is_after])
    call("cuLaunchKernel", kernel, int(random.choice([1, 3, 400])), 1, 1, 256, 1, 1, 0, None, values, None)
    words = (c_uint64 * 15)()
    call("cuMemcpyDtoH_v2", words, c_uint64(job.value + REGION + 96 + 120 * is_after), c_size_t(120))
    return list(words)

def expected(data, before, places, width, least_bad, least_nan):
    def sorts(values):
        magnitudes = values[places] & ((1 << 8 * width - 1) - 1)
        return magnitudes >= least_nan, (magnitudes >= least_bad) & (magnitudes < least_nan)
    (nans, infinities), (old_nans, _) = sorts(data), sorts(before)
    top = data[places].astype("u8") << 64 - 8 * width
    order = numpy.where(top >> 63 == 1, ~top, top | 1 << 63)[~nans & ~infinities] >> 64 - 8 * width
    offsets = (places - places[0]) * width
    def first(chosen): return ALL - int(offsets[chosen].min()) if chosen.any() else 0
    computed = (1 << 8 * width - 1) - 1
    replaced = nans & old_nans & ((data[places] == computed) != (before[places] == computed))
    new = [nans & ~old_nans, infinities & (data[places] != before[places])]
    counts = [int(each.sum()) for each in (nans, infinities, infinities & (top >> 63 == 1), *new, replaced)]
    extremes = [int(order.max()), (1 << 8 * width) - 1 - int(order.min())] if order.size else [0, 0]
    end = int(offsets[nans | infinities].max(initial=-width)) + width
    return [*counts, *extremes, *map(first, (nans, infinities, new[0] | replaced, new[1])), end]

for case in range(120):
    width, least_bad, least_nan = form = FORMATS[case % len(FORMATS)]
    row = int(random.choice([1, 5, 8, 33, 64] if case % 5 else [1000, 70_001, 300_000]))
    sizes = [int(size) for size in random.integers(1, 5, 4)] if case % 5 else [1] * 4
    strides, extent = [], row
    for size in sizes:
        strides.append(extent + int(random.choice([0, 1, 8])))
        extent += strides[-1] * (size - 1)
    lead = int(random.choice([0, 1, 7]))
    axes = zip([*sizes[::-1], row], [*strides[::-1], 1])
    places = lead + sum(numpy.ix_(*(numpy.arange(size) * stride for size, stride in axes))).ravel()
    before, after = (fill(*form, lead + extent + 16) for _ in range(2))
    if case % 7 == 0: after[places] = before[places]
    header = struct.pack("2I40x4I", 0, 1, 0, 1, 0, 0)
    region = struct.pack("6Q4I2Q4B2I", memory.value + lead * width, row * width,
        *(each * width for each in strides), *sizes,
        least_bad << 64 - 8 * width, least_nan << 64 - 8 * width, width, 1, 1, 0, FILTER, 1 << 21)
    upload((header + region[:96].ljust(96, b"\\0")).ljust(FILTER + (1 << 18), b"\\0"), job)
    tallies = [scan(before, 0), scan(after, 1)]
    for tally, data in zip(tallies, (before, after)):
        found = [*tally[2:8], *(each >> 64 - 8 * width for each in tally[8:10]), *tally[10:]]
        assert found == (wanted := expected(data, before, places, *form)), (case, found, wanted)
    assert (tallies[0][0] == tallies[1][0]) == (before[places] == after[places]).all(), case
print("agree")
"""


def test_random_views_of_each_format(driver):
    assert driver.untraced(script(SCANS, PTX), {"MOCK_MAY_WAIT": "1"}).stdout == "agree\n"


def test_the_ptx_is_made_from_the_present_sources():
    sources = b"".join(
        (SOURCES / name).read_bytes()
        for name in ("wire/scan.h", "shim/probes/tally.h", "shim/probes/scan.cu")
    )
    assert hashlib.sha256(sources).hexdigest() in PTX.read_text()[:200], "run scripts/compile-scans.sh"
