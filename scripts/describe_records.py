#!/usr/bin/env python3
"""Rewrites the schema, the column lists and the field tables in docs/ from the structs in src/record.

Run it after a build. A table follows a line such as `<!-- fields: launch -->` or `<!-- types: gap end -->`.
"""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
CAPTURE_TYPES = {"capture", "region", "contents", "step", "obstacle", "capture_end", "capture_cut"}
DUCKDB = {"string": "VARCHAR", "json": "JSON", "array": "{}[]", "struct": "STRUCT({})", "member": '"{}" {}'}
SPARK = {
    "string": "STRING",
    "json": "STRING",
    "array": "ARRAY<{}>",
    "struct": "STRUCT<{}>",
    "member": "{}: {}",
}

Node = dict[str, Any]
# A JSON type's name, [element], {field: type}, or "json" where a struct would contain itself.
Column = str | list["Column"] | dict[str, "Column"]


def resolve(schema: Node, node: Node) -> Node:
    found: Node = schema["definitions"][node["$ref"].split("/")[-1]] if "$ref" in node else node
    return found


def common_type(types: set[str]) -> str:
    """A column has one type. Only text holds both a pointer and a number."""
    if len(types) == 1:
        return types.pop()
    return "number" if types == {"number", "string"} else "string"


def column_type(schema: Node, node: Node, enclosing: tuple[Node, ...] = ()) -> Column:
    node = resolve(schema, node)
    types = set(node["type"]) - {"null"} if isinstance(node["type"], list) else {node["type"]}
    if types == {"object"}:
        return {
            name: column_type(schema, each, (*enclosing, node)) for name, each in node["properties"].items()
        }
    if types != {"array"}:
        return common_type(types)
    return (
        "json"
        if resolve(schema, node["items"]) in enclosing
        else [column_type(schema, node["items"], enclosing)]
    )


def columns(schema: Node) -> dict[str, Column]:
    """The fields of all records that are not a capture's own."""
    types = [rule["if"]["properties"]["type"]["enum"][0] for rule in schema["allOf"]]
    found: dict[str, Column] = {}
    for owner in [schema, *(schema["definitions"][name] for name in types if name not in CAPTURE_TYPES)]:
        for name, node in owner["properties"].items():
            kind = column_type(schema, node)
            found[name] = (
                kind if found.get(name, kind) == kind else common_type({str(found[name]), str(kind)})
            )
    return found


def in_sql(kind: Column, spellings: dict[str, str]) -> str:
    if isinstance(kind, str):
        return ({"integer": "BIGINT", "number": "DOUBLE", "boolean": "BOOLEAN"} | spellings)[kind]
    if isinstance(kind, list):
        return spellings["array"].format(in_sql(kind[0], spellings))
    members = (spellings["member"].format(name, in_sql(each, spellings)) for name, each in kind.items())
    return spellings["struct"].format(", ".join(members))


def column_lists(found: dict[str, Column]) -> dict[str, str]:
    duckdb = ",\n".join(f"  '{name}': '{in_sql(kind, DUCKDB)}'" for name, kind in found.items())
    dtypes = {"integer": "Int64", "boolean": "boolean", "string": "string"}
    pandas = {name: dtypes[kind] if isinstance(kind, str) else "object" for name, kind in found.items()}
    return {
        "duckdb.sql": "CREATE OR REPLACE MACRO read_kspy(logs) AS TABLE\n"
        f"FROM read_json(logs, format = 'newline_delimited', columns = {{\n{duckdb}\n}});\n",
        "spark.ddl": ",\n".join(f"{name} {in_sql(kind, SPARK)}" for name, kind in found.items()) + "\n",
        "pandas.json": json.dumps(pandas | {"value": "object"}, indent=2) + "\n",
    }


def rows(nodes: Node) -> Iterator[tuple[str, Node]]:
    """A name with no description shares the row of the next."""
    names = []
    for name, node in nodes.items():
        names.append(f"`{name}`")
        if node.get("description"):
            yield ", ".join(names), node
            names = []
    assert not names, f"{names} have no meaning"


def table(schema: Node, kind: str, names: list[str]) -> str:
    nodes = {name: schema if name == "record" else schema["definitions"][name] for name in names}
    if kind == "types":
        lines = ["Type | When", *(f"{cell} | {node['description']}" for cell, node in rows(nodes))]
    else:
        owners = {name: f"`{name}` | " if len(names) > 1 else "" for name in names}
        lines = ["Of | " * (len(names) > 1) + "Field | Meaning"]
        for name, node in nodes.items():
            is_like_launch = name != "launch" and "api" in node["properties"] and "grid" in node["properties"]
            shared = schema["definitions"]["launch"]["properties"] if is_like_launch else {}
            own = {key: each for key, each in node["properties"].items() if key not in shared}
            for cell, field in rows(own):
                lines.append(f"{owners[name]}{cell} | {field['description']}")
                owners[name] = owners[name] and "| "
    heading, *body = (f"| {line} |\n" for line in lines)
    return heading + "|---" * (heading.count("|") - 1) + "|\n" + "".join(body)


def generated_files(kspy: Path) -> dict[Path, str]:
    text = subprocess.check_output([kspy, "schema"], text=True)
    schema = json.loads(text)
    files = {ROOT / "docs/columns" / name: each for name, each in column_lists(columns(schema)).items()}
    for page in (ROOT / "docs").glob("*.md"):
        files[page] = re.sub(
            r"(?m)^(<!-- (fields|types): (.*) -->\n)(\|.*\n)*",
            lambda found: found[1] + table(schema, found[2], found[3].split()),
            page.read_text(),
        )
    return files | {ROOT / "docs/records.schema.json": text}


if __name__ == "__main__":
    for path, contents in generated_files(ROOT / "build/bin/kspy").items():
        path.write_text(contents)
