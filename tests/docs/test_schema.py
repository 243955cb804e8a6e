"""docs/records.schema.json, against the pages that explain it, the column lists and the format's samples."""

import re
import runpy
from collections import defaultdict

import pytest

from doc_pages import DOCS
from harness import KSPY, TESTS, read_log
from record_schema import SCHEMA, jsonschema_rs, record_types, resolve, validate

REFERENCE = (DOCS / "records.md").read_text()


def fields(node=SCHEMA):
    """Each name and its schema, however deep."""
    yield from node.get("properties", {}).items()
    for child in (*node.get("properties", {}).values(), *node.get("definitions", {}).values()):
        yield from fields(child)


def quoted(text):
    return set(re.findall(r"[`\"](\w+)[`\"]", text))


def sample():
    return read_log(TESTS / "data/format1.jsonl")[1]


def test_it_is_a_json_schema():
    jsonschema_rs.meta.validate(SCHEMA)


def test_a_key_has_one_type():
    def shape(node):
        node = resolve(node)
        types = set(node["type"]) - {"null"} if isinstance(node["type"], list) else {node["type"]}
        return (*sorted(types), shape(node["items"]) if "items" in node else None)

    shapes = defaultdict(set)
    for name, node in fields():
        shapes[name].add(shape(node))
    assert {name for name in shapes if len(shapes[name]) > 1} == {"value"}


def test_the_docs_name_every_type_and_field():
    assert {*dict(fields()), *record_types()} - quoted(REFERENCE) == set()


def test_what_is_generated_is_up_to_date():
    generated = runpy.run_path(TESTS.parent / "scripts/describe_records.py")["generated_files"](KSPY)
    stale = [path.name for path, text in generated.items() if path.read_text() != text]
    assert stale == [], "run scripts/describe_records.py"


@pytest.mark.parametrize("log", ["format1.jsonl", "format1-origins.jsonl", "capture1/log.jsonl"])
def test_the_formats_samples_are_valid(log):
    records = read_log(TESTS / "data" / log)
    assert len(records) > 5
    for record in records:
        jsonschema_rs.validate(SCHEMA, record)


@pytest.mark.parametrize(
    "news",
    [
        {"type": "weather"},
        {"colour": "red"},
        {"fault": "cosmic ray"},
        {"args": [{"offset": 0, "size": 8, "fields": [{"offset": 0, "size": 8, "colour": "red"}]}]},
    ],
)
def test_readers_accept_what_is_new_and_the_tests_do_not(news):
    record = sample() | news
    jsonschema_rs.validate(SCHEMA, record)
    with pytest.raises((AssertionError, ValueError), match=r"weather|colour|cosmic"):
        validate([record])


@pytest.mark.parametrize(
    "damage",
    [
        {"seq": "4"},
        {"grid": [1, 1]},
        {"time_us": 2**53 + 1},
        {"label": "x" * 61},
        {"type": "end"},
        {"args": [{"offset": 0, "size": 4, "value": "12"}]},
        {"args": [{"offset": 0, "size": 8, "fields": [{"offset": 0, "size": 8, "buffer": {"id": 1}}]}]},
    ],
)
def test_nobody_accepts_what_is_wrong(damage):
    record = sample() | damage
    assert not jsonschema_rs.is_valid(SCHEMA, record)
    with pytest.raises(ValueError):
        validate([record])


def test_only_a_graph_node_lacks_seq_and_only_a_pending_lacks_status():
    def types_that_can_lack(field):
        record = {name: value for name, value in sample().items() if name != field}
        kinds = ("launch", "graph_node", "pending")
        return [kind for kind in kinds if jsonschema_rs.is_valid(SCHEMA, record | {"type": kind})]

    assert types_that_can_lack("seq") == ["graph_node"]
    assert types_that_can_lack("status") == ["pending"]
