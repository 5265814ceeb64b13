"""Loads the schema files and resolves the references between them, without the network."""

from __future__ import annotations

import json
import re
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from infdeploy.resources import data_folder

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

Schema = dict[str, Any]

_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs")
_HOLD_DATA = ("const", "enum", "default", "examples", "dependentRequired")


def reference_to(schema_name: str, pointer: str) -> str:
    return f"{schema_name}.schema.json#{pointer}"


@cache
def resolve(reference: str) -> Schema:
    file_name, _, pointer = reference.partition("#")
    node: Any = _load(file_name)
    for step in unquote(pointer).split("/")[1:]:
        node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    return node if isinstance(node, dict) else {}


@cache
def validator_for(reference: str) -> Validator:
    from jsonschema import Draft202012Validator  # slow to import
    from referencing import Registry
    from referencing.jsonschema import DRAFT202012

    files = [reference.partition("#")[0]]
    for file_name in files:
        files += sorted(_files_named_in(_load(file_name)).difference(files))
    registry: Registry[Any] = Registry().with_resources(
        (name, DRAFT202012.create_resource(_load(name))) for name in files
    )
    return Draft202012Validator(resolve(reference), registry=registry)


@cache
def _load(file_name: str) -> Schema:
    schema: Schema = _prepared(json.loads((data_folder("schemas") / file_name).read_bytes()), file_name)
    # An $id serves editors; here it would send references to its address.
    schema.pop("$id", None)
    return schema


def _files_named_in(schema: Schema) -> set[str]:
    return set(re.findall(r'"\$ref": "([^"#]+)', json.dumps(schema)))


def _prepared(node: object, file_name: str) -> Any:
    if isinstance(node, list):
        return [_prepared(item, file_name) for item in node]
    if not isinstance(node, dict):
        return node
    return {keyword: _prepared_keyword(keyword, value, file_name) for keyword, value in node.items()}


def _prepared_keyword(keyword: str, value: Any, file_name: str) -> Any:
    if keyword == "$ref":
        # With its file spelt out, a reference means the same wherever it is followed from.
        return file_name + value if value.startswith("#") else value.removeprefix("./")
    if keyword == "pattern":
        # In Python, unlike JSON Schema, "$" also matches before a final newline.
        return re.sub(r"(?<!\\)\$(?=$|[|)])", r"\\Z", value)
    if keyword in _HOLD_NAMED_SCHEMAS:
        # jsonschema reports a `false` schema without the key that it is for.
        return {name: {"not": {}} if node is False else _prepared(node, file_name) for name, node in value.items()}
    return value if keyword in _HOLD_DATA else _prepared(value, file_name)
