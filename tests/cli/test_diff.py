"""`kspy diff`, on logs that are written here and on runs of a program."""

import itertools
import json
import subprocess

import pytest

from harness import TESTS, parse, script

SAMPLE = TESTS / "data/format1.jsonl"
ADDRESSES = itertools.count(0x7F0000000000, 1 << 21)


def scalar(value, **more):
    return {"type": "int", "size": 4, "value": value} | more


def pointer(offset=0, kind="tensor", **more):
    """Each has an address, an id and a size of its own."""
    address = next(ADDRESSES)
    buffer = {"id": address >> 21, "kind": kind, "offset": offset, "size": address >> 20}
    return {"type": "float*", "size": 8, "value": hex(address + offset), "buffer": buffer} | more


def launch(label="k", *args, **more):
    entries = [{"offset": 64 * index} | entry for index, entry in enumerate(args)]
    shape = {"grid": [4, 1, 1], "block": [256, 1, 1], "shared_bytes": 0}
    return {"type": "launch", "tid": 1, "status": "ok", "label": label, **shape, "args": entries} | more


def series(labels, **more):
    return [launch(label, **more) for label in labels]


def process(launches, rank=0, end=()):
    """`end` is None for a log that is cut short."""
    pid = next(ADDRESSES) >> 21
    common = {"process": f"p{pid}", "pid": pid, "rank": rank}
    numbered = [{"seq": seq, "time_us": pid + seq} | each for seq, each in enumerate(launches)]
    ending = [] if end is None else [{"type": "end", "complete": True, "filtered": 0} | dict(end)]
    return [record | common for record in [{"type": "process", "format": 1}, *numbered, *ending]]


@pytest.fixture
def save(tracer):
    def write(a, b):
        for name, records in {"a": a, "b": b}.items():
            records = records if records[0]["type"] == "process" else process(records)
            (tracer.folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return "a", "b"

    return write


@pytest.fixture
def diff(tracer, save):
    def run(a, b, *options):
        result = tracer.kspy("diff", "--json", *options, *save(a, b), status=None)
        (report,) = parse(result.stdout)
        assert result.status == {"same": 0, "different": 1, "unknown": 3}[report["verdict"]]
        return report

    return run


def counts(report):
    return {kind: count for kind, count in report["counts"].items() if count}


def changes(report):
    return [tuple(change.values()) for change in report["first"]["changes"]]


def test_the_first_difference_for_people(tracer, save):
    def run(rate, *more):
        step = launch("adam", {"name": "f", "size": 4, "fields": [scalar(rate, name="lr", offset=0)]})
        return [launch("forward"), step, *more, step]

    assert tracer.kspy("diff", *save(run(0.1), run(0.25, launch("new"))), status=1).stdout.splitlines() == [
        "First difference: another argument",
        "  A  a  seq 1: adam",
        "  B  b  seq 1: adam",
        "  f.lr",
        "    A  0.1",
        "    B  0.25",
        "",
        "3 differences: 2 in arguments, 1 only in B. A has 3 launches, and B has 4.",
        "Not compared: output (run --hash), the code of 3 kernels.",
    ]
    assert tracer.kspy("diff", "a", "a").stdout.startswith("No difference in 3 launches.\n")


def array(values, **more):
    return {"type": "int[40]", "size": 160, "values": values} | more


def gemm(**more):
    return {"id": next(ADDRESSES), "m": 2, "n": 3, "k": 4, "a": {"value": hex(next(ADDRESSES))}} | more


TENSOR = pointer()
DIFFERENCES = {
    "signature": ("kernel", launch(demangled="f(int)"), launch(demangled="f(long)"), "f(int)", "f(long)"),
    "grid": ("shape", launch(), launch(grid=[4, 2, 1]), "(4, 1, 1)", "(4, 2, 1)"),
    "cluster": ("shape", launch(), launch(cluster=[2, 1, 1]), "none", "(2, 1, 1)"),
    "cooperative": ("shape", launch(cooperative=True), launch(), "true", "none"),
    "launch_attributes": (
        "shape",
        launch(),
        launch(launch_attributes={"preferred_cluster": [4, 1, 1]}),
        "none",
        "(preferred_cluster 4 1 1)",
    ),
    "status": ("status", launch(), launch(status="unfinished"), "ok", "unfinished"),
    "gemm.k": ("argument", launch(gemm=gemm()), launch(gemm=gemm(k=5)), "4", "5"),
    "args[0]": ("argument", launch("k", scalar("NaN")), launch("k", scalar(1)), "NaN", "1"),
    "args[0][1]": (
        "argument",
        launch("k", array([1, 2])),
        launch("k", array([1, 3], truncated=True)),
        "2",
        "3",
    ),
    "args[0][2]": ("argument", launch("k", array([1, 2])), launch("k", array([1, 2, 3])), "none", "3"),
    "bias": (
        "argument",
        launch("k", pointer(name="bias")),
        launch("k", scalar("0x0", size=8)),
        "an address",
        "null",
    ),
    "args[0], offset in its buffer": (
        "argument",
        launch("k", TENSOR),
        launch("k", TENSOR | {"buffer": TENSOR["buffer"] | {"offset": 16}}),
        "0",
        "16",
    ),
}


@pytest.mark.parametrize("path", DIFFERENCES)
def test_how_a_launch_differs(diff, path):
    kind, a, b, in_a, in_b = DIFFERENCES[path]
    report = diff([a, a, a], [a, b, a])
    assert counts(report) == {kind: 1} and changes(report) == [(path, in_a, in_b)]
    assert report["first"]["a"]["seq"] == report["first"]["b"]["seq"] == 1


def opaque(rest):
    """A struct with a pointer in it."""
    field = pointer(inferred=True) | {"offset": 0}
    return {"size": 16, "fields": [field], "hex": int(field["value"], 16).to_bytes(8, "little").hex() + rest}


NOISE = {
    "stale bytes": (opaque("00" * 8), opaque("ab" * 8)),
    "a guess whose type flips": (
        scalar(1, inferred=True, hex="01000000"),
        scalar(0.5, type="float", inferred=True, hex="0000003f"),
    ),
    "an address in an integer": (scalar(0x7F12_0000_0000, size=8), scalar(0x7E34_0000_0000, size=8)),
}


@pytest.mark.parametrize("noise", NOISE)
def test_what_the_code_does_not_read_counts_only_under_strict(diff, noise):
    a, b = ([launch("k", entry, undecoded=[])] for entry in NOISE[noise])
    assert diff(a, b)["same"] and counts(diff(a, b, "--strict")) == {"argument": 1}


def test_another_place_in_an_allocation_may_be_a_pools_choice(diff):
    a, b = ([launch("k", pointer(offset, "allocation"))] for offset in (256, 4096))
    assert diff(a, b)["verdict"] == "unknown" and counts(diff(a, b, "--strict")) == {"argument": 1}


WORDS = {
    "two addresses": ("loaded", 0x7FB5_CEBF_D8F0, 0x7F9A_01EF_28F0, "same"),
    "two addresses in one region": ("loaded", 0x7FB5_CEBF_D8F0, 0x7FB5_01EF_28F0, "same"),
    "two pairs of sizes": ("loaded", 0xC400_0000_C400, 0x6200_0000_6200, "different"),
    "a float beside a size": ("loaded", 0x1000_3FC0_0000, 0x1000_4020_0000, "different"),
    "a float beside what may be a size": ("loaded", 0x7D00_3FC0_0000, 0x7D00_4020_0000, "unknown"),
    "a number and its padding": ("reachable", 0x7F97_0003_1000, 0x7FB5_0003_1000, "same"),
    "0.1 and 0.2 beside 4096": ("loaded", 0x1000_3DCC_CCCD, 0x1000_3E4C_CCCD, "different"),
    "0.1 and 0.2 beside 32000": ("loaded", 0x7D00_3DCC_CCCD, 0x7D00_3E4C_CCCD, "different"),
    "a size beside 1e-5": ("loaded", 0x1000_3727_C5AC, 0x2000_3727_C5AC, "different"),
    "what may be a size beside 1e-5": ("loaded", 0x6000_3727_C5AC, 0x7D00_3727_C5AC, "unknown"),
    "an indexed float beside a size": ("reachable", 0x1000_3FC0_0000, 0x1000_40E8_0000, "different"),
    "the same beside what may be one": ("reachable", 0x7D00_3FC0_0000, 0x7D00_40E8_0000, "unknown"),
    "addresses with more random bits": ("loaded", 0x5DB5_CEBF_D8F0, 0x639A_01EF_28F0, "same"),
    "round numbers among those": ("loaded", 10**14, 2 * 10**14, "unknown"),
    "millions, or a low heap": ("reachable", 5_000_000, 6_000_000, "unknown"),
    "a flag and its padding": ("reachable", 0x35F5_F501, 0x1B00_6C01, "unknown"),
    "two addresses on the stack": ("reachable", 0x7FFF_85FE_FDE0, 0x7FFC_3B91_2A40, "same"),
    "the same, less than 4 GiB apart": ("reachable", 0x7FFF_45FE_FDE0, 0x7FFF_3B91_2A40, "same"),
    "the same without randomisation": ("reachable", 0x7FFF_FFFF_D1E0, 0x7FFF_FFFF_D240, "same"),
    "a float beside 32767": ("loaded", 0x7FFF_3FC0_0000, 0x7FFF_4020_0000, "unknown"),
    "any float beside 32767": ("loaded", 0x7FFF_45FE_FDE0, 0x7FFF_3B91_2A40, "unknown"),
    "1.5 and infinity beside 32767": ("loaded", 0x7FFF_3FC0_0000, 0x7FFF_7F80_0000, "unknown"),
    "a doubled float beside 32512": ("loaded", 0x7F00_3DB5_04F8, 0x7F00_3E35_04F8, "unknown"),
    "an indexed float beside 32767": ("reachable", 0x7FFF_3FC0_0000, 0x7FFF_4020_0000, "unknown"),
    "the same, doubled": ("reachable", 0x7FFF_3DB5_04F8, 0x7FFF_3E35_04F8, "unknown"),
    "an indexed float beside 22016": ("reachable", 0x5600_3DCC_CCCD, 0x5600_BDCC_CCCD, "unknown"),
    "an indexed int beside a float": ("reachable", 0x7D00_3FC0_0000, 0x7918_3FC0_0000, "unknown"),
    "too small a move": ("reachable", 0x7F12_3456_7000, 0x7F12_3456_8000, "unknown"),
    "the same where the stack is": ("reachable", 0x7FFC_1234_5670, 0x7FFC_1234_9AB0, "unknown"),
    "an address or a number": ("reachable", 0x7F97_C3C0_1000, 5, "unknown"),
    "two numbers": ("reachable", 0x4_0000_0003, 0x4_0000_0005, "different"),
    "anything, if the code is unknown": ("unknown", 0x4_0000_0003, 0x4_0000_0005, "unknown"),
}


def with_words(use, *words):
    digits = b"".join(word.to_bytes(8, "little") for word in words).hex()
    stretch = {"offset": 0, "use": use, "hex": digits}
    return [launch("k", {"size": 8 * len(words), "hex": digits}, undecoded=[stretch])]


@pytest.mark.parametrize("case", WORDS)
def test_numbers_are_told_from_addresses(diff, case):
    use, a, b, verdict = WORDS[case]
    assert diff(with_words(use, a), with_words(use, b))["verdict"] == verdict


def with_half_loaded(word, in_buffer):
    """`in_buffer` is how far the whole word points into one, or None."""
    digits = word.to_bytes(8, "little").hex()
    entry = {"size": 68, "hex": digits + "00" * 24}
    if in_buffer is not None:
        entry["fields"] = [pointer(in_buffer, inferred=True) | {"offset": 0, "value": hex(word)}]
    return [launch("k", entry, undecoded=[{"offset": 0, "use": "loaded", "hex": digits[:8]}])]


HALVES = {
    "cuDNN's stride and its padding": ((0x7F97_0000_0040, None), (0x7FB5_0000_0040, 0x20_0040), "same"),
    "a float and its padding": ((0x7F97_3F80_0000, 0x80_0000), (0x7FB5_3F80_0000, 0x20_0000), "same"),
    "another stride": ((0x7F97_0000_0040, None), (0x7FB5_0000_0080, 0x20_0080), "different"),
    "two strides that both point somewhere": ((0x7F97_0000_0040, 0x40), (0x7FB5_0000_0080, 0x80), "unknown"),
    "a pointer whose alignment is tested": ((0x7F97_C3C0_0010, 0x10), (0x7FB5_1880_0010, 0x10), "same"),
}


@pytest.mark.parametrize("case", HALVES)
def test_half_of_a_word_that_points_into_a_buffer(diff, case):
    a, b, verdict = HALVES[case]
    report = diff(with_half_loaded(*a), with_half_loaded(*b))
    assert report["verdict"] == diff(with_half_loaded(*b), with_half_loaded(*a))["verdict"] == verdict
    if verdict == "different":
        assert changes(report) == [("args[0], bytes from 0", "40000000 (64)", "80000000 (128)")]


@pytest.mark.parametrize(
    "a, b, verdict",
    [
        (0x7FB5_CEBF_D8F0, 0x7F9A_01EF_28F0, "same"),
        (0x35F6_0A40, 0x1B00_8190, "unknown"),
        (7_000_000, 8_000_000, "unknown"),
    ],
)
def test_a_low_heap_needs_other_stale_memory_beside_it(diff, a, b, verdict):
    report = diff(with_words("reachable", 0x35F5_F520, a), with_words("reachable", 0x1B00_6C70, b))
    assert report["verdict"] == verdict


@pytest.mark.parametrize("use", ["loaded", "reachable"])
@pytest.mark.parametrize("moved_to, verdict", [(0x7FED_9455_1230, "same"), (0x7F91_9455_1230, "unknown")])
def test_an_address_moves_with_the_gpus_memory(diff, use, moved_to, verdict):
    def run(word, address):
        (table,) = with_words(use, word, word + 0x1040)
        return [table | {"args": [*table["args"], TENSOR | {"offset": 64, "value": hex(address)}]}]

    a, b = run(0x7F44_9C12_3450, 0x7F44_1880_0000), run(moved_to, 0x7FED_9080_0000)
    assert diff(a, b)["verdict"] == diff(b, a)["verdict"] == verdict


def buffer(number, offset=0):
    place = {"id": number, "kind": "allocation", "offset": offset, "size": 4096}
    return pointer() | {"buffer": place}


def test_a_place_in_pinned_memory_counts_but_not_which_buffer(diff):
    def run(number, offset):
        return [launch("k", buffer(number, offset))]

    pinned = 10**12
    assert diff(run(pinned + 1, 16), run(pinned + 2, 16))["same"]
    for other in run(pinned + 1, 32), run(1, 16):
        assert diff(run(pinned + 1, 16), other)["first_unchecked"]["reason"] == "buffers"


@pytest.mark.parametrize(
    "inputs, first_output, doubts",
    [([1, 2, 3, 4], 10, 0), ([1, 2, 3, 5], 10, 1), ([2, 3, 4, 5], 10, 4), ([2, 3, 4, 5], 11, 0)],
)
def test_other_ids_are_another_input_unless_all_later_ones_shift(diff, inputs, first_output, doubts):
    def run(numbers, output):
        return [launch("k", buffer(number), buffer(output + step)) for step, number in enumerate(numbers)]

    report = diff(run([1, 2, 3, 4], 10), run(inputs, first_output))
    assert (report["equal"], report["differences"], report["same"]) == (4 - doubts, 0, doubts == 0)


def test_threads_that_look_alike_may_take_each_others_buffers(diff):
    a, b = ([launch("k", buffer(number), tid=number) for number in order] for order in ((1, 2), (2, 1)))
    assert diff(a, b)["same"]


@pytest.mark.parametrize("seeds", [(2**45, 2**45 + 8), (20250101120000, 20260101120000)])
def test_a_large_seed_is_no_address(diff, seeds):
    a, b = ([launch("k", scalar(seed, type="unsigned long", size=8), pointer())] for seed in seeds)
    assert changes(diff(a, b)) == [("args[0]", *map(str, seeds))]


def test_an_unlimited_stack_moves_all_addresses(diff):
    a, b = (
        [launch("k", scalar(base + 0x1238, size=8), TENSOR | {"value": hex(base)})]
        for base in (0x14B4_C600_0000, 0x1531_7A00_0000)
    )
    assert diff(a, b)["same"]


def test_code_that_cannot_be_compared_is_named(diff):
    def run(target):
        return [launch(code_hash=f"{target}:{'0' * 16}")]

    assert diff(run("sm_90"), run("sm_90"))["not_compared"] == ["contents"]
    for other in run("sm_80"), [launch()]:
        report = diff(run("sm_90"), other)
        assert report["same"] and report["not_compared"] == ["contents", "code"]


def test_a_buffer_keeps_its_partner(diff):
    x, y, p, q = (pointer() for _ in range(4))
    a = [launch("make", x), launch("make", y), launch("use", x), launch("use", y)]
    report = diff(a, [launch("make", q), launch("make", p), launch("use", q), launch("use", q)])
    assert counts(report) == {"argument": 1} and changes(report)[0][0] == "args[0], its buffer"
    replayed = [launch(each["label"], p, graph={"id": 1}) for each in a]
    assert diff(a, replayed)["same"]


def test_addresses_and_shifted_ids_do_not_count(diff):
    def run(number):
        graph = {"graph": {"id": number, "replay": 0, "node": 0}, "api": f"api{number}"}
        ids = {"stream": number, "tid": number, "kernel_id": number, "mangled": f"_GLOBAL__N__{number}"}
        more = {"demangled": "k()", **graph, **ids}
        return [launch("k", opaque("00" * 8), pointer(8), gemm=gemm(), **more) for _ in range(4)]

    assert diff(run(1), run(2), "--strict")["same"]


def test_a_large_double_is_no_address(diff):
    a, b = ([launch("k", scalar(value, type="double", size=8))] for value in (1e14, 2e14))
    assert counts(diff(a, b)) == {"argument": 1}


@pytest.mark.parametrize(
    "b, expected, seq",
    [
        ("abcXabc", {"only_b": 1}, 3),
        ("Xabcabc", {"only_b": 1}, 0),
        ("abcabcabc", {"only_b": 3}, 6),
        ("abXabc", {"kernel": 1}, 2),
        ("aXYcabZc", {"kernel": 1, "only_b": 2}, 1),
    ],
)
def test_insertions_and_replacements(diff, b, expected, seq):
    report = diff(series("abcabc"), series(b))
    assert counts(report) == expected and report["first"]["b"]["seq"] == seq
    assert diff(series(b), series("abcabc"))["counts"]["only_a"] == report["counts"]["only_b"]


def threads(order, tids):
    """Capitals are one thread's launches, and small letters another's."""
    return [launch(label, tid=tids[label.isupper()]) for label in order]


def test_threads_may_interleave_but_not_reorder(diff):
    a = threads("abcABC", (10, 11))
    assert diff(a, threads("AaBbCc", (21, 20)))["same"]
    assert not diff(a, threads("AaCbBc", (21, 20)))["same"]
    inserted = diff(a, threads("AaBbxCc", (21, 20)))
    assert counts(inserted) == {"only_b": 1} and inserted["first"]["b"]["label"] == "x"


def test_a_pool_may_hand_the_work_to_other_threads(diff):
    a, b = (
        [launch(*each[:1], tid=int(each[1])) for each in zip("abcd", tids, strict=True)]
        for tids in ("1122", "3453")
    )
    assert diff(a, b)["same"]


def test_the_earliest_of_all_threads_comes_first(diff):
    assert diff(threads("aABb", (1, 2)), threads("aAXy", (1, 2)))["first"]["b"]["label"] == "X"


def test_a_slow_calls_late_line(diff):
    late = process(series("abc"))
    late[1], late[3] = late[3], late[1]
    assert diff(series("abc"), late)["same"]


def test_ranks_are_compared_with_their_like(diff):
    a = process(series("abc"), rank=0) + process(series("abd"), rank=1)
    assert diff(a, process(series("abd"), rank=1) + process(series("abc"), rank=0))["same"]
    assert counts(diff(a, process(series("abd"), rank=0) + process(series("abc"), rank=1))) == {"kernel": 2}
    assert diff(a, process(series("abX"), rank=0) + process(series("aXd"), rank=1))["first"]["a"]["rank"] == 1
    assert counts(diff(a, process(series("abc"), rank=0))) == {"only_a": 3}
    assert diff(process(series("abc"), rank=0), process(series("abc"), rank=5))["same"]


def test_processes_may_start_in_another_order(diff):
    a = process(series("abc")) + process([]) + process(series("xyz"))
    assert counts(diff(a, process(series("xyzz")) + process(series("abc")))) == {"only_b": 1}


def test_processes_that_differ_only_in_undecoded_bytes_may_too(diff):
    one, two, three = (process(with_words("loaded", number)) for number in (1, 2, 3))
    assert diff(one + two + three, three + one + two)["same"]
    assert counts(diff(one + two, three + one)) == {"argument": 1}


def test_logs_made_with_other_options(diff):
    full = [launch("k", array(list(range(40)), rest_hash="1"), pointer(hash="1"), writes=[])]
    bare = {key: value for key, value in launch().items() if key != "args"}
    short = diff(full, [launch("k", array(list(range(16)), truncated=True, rest_hash="1"), pointer())])
    assert short["same"] and short["not_compared"] == ["contents", "code"]
    assert diff(full, [bare])["not_compared"] == ["arguments", "contents", "code"]
    assert counts(diff(full * 3, [bare, bare | {"grid": [1, 1, 1]}, bare, bare])) == {"only_b": 1}


def test_a_selection_is_compared_with_the_same_launches(diff):
    whole = [launch("k", scalar(seq % 2)) for seq in range(10)]

    def selection(value):
        return process([launch("k", scalar(value), seq=7)], end={"filtered": 9})

    assert diff(whole, selection(1))["same"]
    assert diff(selection(0), whole)["first"]["b"]["seq"] == 7


def wrote(after, *stretches, **more):
    """A launch that leaves `after` as its buffer's hash, which None stands for a buffer too large for."""
    writes = [
        {"param": 0, "hash": stretch} | ({"buffer_hash": after} if after else {}) for stretch in stretches
    ]
    output = pointer(name="out", **({"hash": after} if after else {}))
    return launch("k", output, pointer(hash=hex(next(ADDRESSES))), writes=writes, **more)


def graph_wrote(*stretches):
    return launch(writes=[{"hash": stretch} for stretch in stretches], writes_of="graph")


CONTENTS = {
    "stale memory beside the write": (wrote("1", "w"), wrote("2", "w"), None),
    "stale memory under a part of it": (wrote("1", "v"), wrote("1", "w"), None),
    "stale memory under all of it": (wrote("1", "w"), wrote("1"), None),
    "unwritten workspace": (wrote("1"), wrote("2"), None),
    "a pool that held a stretch already": (wrote(None, "v", "w"), wrote(None, "w"), None),
    "a stale pointer is nearer": (
        wrote("1", "w"),
        wrote("2") | {"writes": [{"param": 8, "hash": "w"}]},
        None,
    ),
    "a graph's in another order": (graph_wrote("v", "w", "x"), graph_wrote("w", "v"), None),
    "both hashes": (wrote("1", "v"), wrote("2", "w"), ("contents of out", "v", "w")),
    "a second stretch": (wrote("1", "v", "w"), wrote("2", "v"), ("contents of out", "w", "unchanged")),
    "in a pool": (wrote(None, "v"), wrote(None, "w"), ("contents of out", "v", "w")),
    "one side's write": (wrote("1", "w"), wrote("2"), ("contents of out", "1", "2")),
    "a graph's": (graph_wrote("v", "w"), graph_wrote("v", "x"), ("what the graph wrote", "w", "x")),
}


@pytest.mark.parametrize("case", CONTENTS)
def test_contents(diff, case):
    a, b, change = CONTENTS[case]
    forwards, backwards = diff([a], [b]), diff([b], [a])
    assert counts(forwards) == counts(backwards) == ({"contents": 1} if change else {})
    if change:
        path, in_a, in_b = change
        assert changes(forwards) + changes(backwards) == [change, (path, in_b, in_a)]


def test_output_tells_which_of_equal_calls_was_inserted(diff):
    a, b = ([wrote(each, each) for each in hashes] for hashes in ("1234", "12x34"))
    report = diff(a, b)
    assert counts(report) == {"only_b": 1} and report["first"]["b"]["seq"] == 2


def test_a_logs_text_stays_text(tracer, save, diff):
    hostile = '\x1b[2J"\n{}'
    a, b = ([launch(hostile, scalar(hostile + value, name=hostile))] for value in "12")
    assert changes(diff(a, b)) == [(hostile, hostile + "1", hostile + "2")]
    assert "\x1b" not in tracer.kspy("diff", *save(a, b), status=1).stdout


@pytest.mark.parametrize(
    "command", ["jq -S .", "jq -c 'select(.grid) | del(.seq)'", "zstd", r"sed 's/$/\r\n/'"]
)
def test_a_log_as_users_save_it(tracer, command):
    tracer.log.write_bytes(subprocess.check_output(command, shell=True, input=SAMPLE.read_bytes()))
    run = tracer.kspy("diff", "--strict", SAMPLE, tracer.log)
    assert run.stdout.startswith("No difference in 4 launches") and run.stderr == ""


def test_either_side_from_stdin(tracer):
    changed = SAMPLE.read_text().replace("2.5", "3.5")
    assert "A  2.5\n    B  3.5" in tracer.kspy("diff", SAMPLE, "-", stdin=changed, status=1).stdout
    assert "A  3.5\n    B  2.5" in tracer.kspy("diff", "-", SAMPLE, stdin=changed, status=1).stdout
    assert "only one" in tracer.kspy("diff", "-", "-", status=2).stderr


@pytest.mark.parametrize(
    "key, cause",
    [('"grid"', 'no valid "grid"'), ('"label"', 'no valid "label"')],
)
def test_bad_input_names_its_cause(tracer, key, cause):
    tracer.log.write_text(SAMPLE.read_text().replace(key, '"other"'))
    run = tracer.kspy("diff", SAMPLE, tracer.log, status=2)
    assert cause in run.stderr and run.stdout == ""


def test_a_missing_file_and_a_full_disk_are_errors(tracer):
    assert "No such file" in tracer.kspy("diff", "absent", SAMPLE, status=2).stderr
    assert "diff needs B" in tracer.kspy("diff", SAMPLE, status=2, stdin="").stderr
    with open("/dev/full", "w") as full:
        assert "No space" in tracer.kspy("diff", SAMPLE, SAMPLE, status=2, stdout=full).stderr


def trace_each(driver, source, options, arguments):
    logs = [driver.folder / f"{index}.jsonl.zst" for index in range(len(arguments))]
    for log, argument in zip(logs, arguments, strict=True):
        driver.trace(script(source, argument), options | {"output": log}, {"MOCK_MAY_WAIT": "1"})
    return logs


def test_runs_with_threads_and_graph_replays(driver):
    source = """
        function, stream, context = load(), make("cuStreamCreate", 1), make("cuCtxGetCurrent")
        def work(first):
            call("cuCtxSetCurrent", context)
            for tag in range(first, first + 300):
                launch(function, tag)
                time.sleep(0)
        workers = [threading.Thread(target=work, args=[1000 * index]) for index in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, workers))
        tags = [1, int(sys.argv[1]), 3]
        graph = instantiate(capture(stream, lambda: [launch(function, tag, stream=stream) for tag in tags]))
        for _ in range(2):
            call("cuGraphLaunch", graph, stream)
        """
    a, rerun, other = trace_each(driver, source, {}, [2, 2, 9])
    assert driver.kspy("diff", "--strict", a, rerun).stdout.startswith("No difference in 1206 launches")
    (report,) = parse(driver.kspy("diff", "--json", a, other, status=1).stdout)
    assert counts(report) == {"argument": 2} and report["first"]["b"]["seq"] == 1201


# Each buffer ends in stale memory.
SCALING = """
    start()
    module, factor = make("cuModuleLoadData", image("captured.fatbin")), c_void_p()
    scale = make("cuModuleGetFunction", module, b"scale_and_count")
    call("cuModuleGetGlobal_v2", byref(factor), byref(c_size_t()), module, b"factor")
    upload(floats(2), factor)
    other, changed = (upload(floats(1, 2, third, 4) + os.urandom(4080)) for third in (3, int(sys.argv[1])))
    for data in other, other, changed, other, changed:
        launch(scale, data, 4)
    """


def test_a_changed_input_shows_in_the_first_kernel_to_read_it(driver):
    a, rerun, other = trace_each(driver, SCALING, {"hash": True}, [3, 3, 5])
    assert driver.kspy("diff", a, rerun).stdout.startswith("No difference in 5 launches")
    (report,) = parse(driver.kspy("diff", "--json", a, other, status=1).stdout)
    assert counts(report) == {"contents": 2} and report["first"]["a"]["seq"] == 2
    assert changes(report)[0][0] == "contents of args[0]"


def test_a_capture_is_a_log(driver):
    same, other = trace_each(driver, SCALING, {"hash": True}, [3, 5])
    driver.trace(script(SCALING, 3), {"output": None, "capture": "saved"}, {"MOCK_MAY_WAIT": "1"})
    driver.kspy("diff", "saved", same)
    assert "other output" in driver.kspy("diff", other, "saved", status=1).stdout


def test_times_and_origins_are_shown_but_not_compared(tracer, diff):
    def run(n, value):
        origin = {"caller": f"train.py:{n}", "stack_id": n, "op": f"aten::op{n}", "ranges": [f"step {n}"]}
        times = {"gpu_start_us": n, "gpu_delay_ns": n, "gpu_duration_ns": n}
        return [launch("k", scalar(0), caller="other.py:1"), launch("k", scalar(value), **origin, **times)]

    assert diff(run(1, 5), run(2, 5), "--strict")["same"]
    first = diff(run(1, 5), run(2, 6))["first"]
    assert (first["a"]["caller"], first["b"]["op"]) == ("train.py:1", "aten::op2")
    assert "seq 1: k in aten::op2 at train.py:2" in tracer.kspy("diff", "a", "b", status=1).stdout
