"""Lists the forms that a schema lets a value take, with its references and alternatives laid flat."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from infdeploy.documents.schema_files import Schema, resolve

# In the order that messages list them. bool precedes int, of which it is a subclass.
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
JSON_TYPES = (*_TYPE_NAMES.values(), "null")


def json_type(value: object) -> str | None:
    if value is None:
        return "null"
    return next((name for kind, name in _TYPE_NAMES.items() if isinstance(value, kind)), None)


@dataclass(frozen=True)
class Form:
    """Is one choice among a schema's alternatives. Its nodes all apply to the value."""

    nodes: tuple[Schema, ...] = ()

    @cached_property
    def types(self) -> set[str]:
        allowed = set(JSON_TYPES)
        for node in self.nodes:
            if "type" in node:
                named = {node["type"]} if isinstance(node["type"], str) else set(node["type"])
                allowed &= named | ({"integer"} if "number" in named else set())
        if self.choices is not None:
            allowed &= {json_type(choice) for choice in self.choices}
        return allowed

    @cached_property
    def choices(self) -> list[Any] | None:
        listed = [[node["const"]] if "const" in node else node.get("enum") for node in self.nodes]
        return next((choices for choices in listed if choices is not None), None)

    def keyword(self, name: str) -> Any:
        return next((node[name] for node in self.nodes if name in node), None)

    def suits(self, scalar: object) -> bool:
        """Returns whether this is the kind of scalar that the form is for. Ranges are left to the validator."""
        if json_type(scalar) not in self.types or (self.choices is not None and scalar not in self.choices):
            return False
        return not isinstance(scalar, str) or all(re.search(node.get("pattern", ""), scalar) for node in self.nodes)

    def likeness(self, mapping: Mapping[object, object]) -> int:
        """Scores how well the keys of a mapping fit, in order to choose among several forms of mapping."""
        score = 0
        for node in self.nodes:
            score -= sum(key not in mapping for key in node.get("required", ()))
            for key, schema in node.get("properties", {}).items():
                if key in mapping:
                    choices = forms_of([schema])[0].choices
                    chosen = choices is None or str(mapping[key]).lower() in [str(each).lower() for each in choices]
                    score += 1 if chosen else -2
        return score

    def schemas_of_key(self, key: str) -> list[Any]:
        schemas = []
        for node in self.nodes:
            own = [schema for pattern, schema in node.get("patternProperties", {}).items() if re.search(pattern, key)]
            if key in node.get("properties", {}):
                own.append(node["properties"][key])
            schemas += own or [node.get("additionalProperties")]
        return schemas

    def schemas_of_item(self, index: int) -> list[Any]:
        return [
            node["prefixItems"][index] if index < len(node.get("prefixItems", ())) else node.get("items")
            for node in self.nodes
        ]


def forms_of(schemas: Iterable[object]) -> list[Form]:
    """Returns the forms of a value that must satisfy all of `schemas`. There is always at least one."""
    forms = [Form()]
    for schema in schemas:
        if isinstance(schema, dict):
            forms = _combined(forms, [Form((schema,))])
            if "$ref" in schema:
                forms = _combined(forms, forms_of([resolve(schema["$ref"])]))
            if "allOf" in schema:
                forms = _combined(forms, forms_of(schema["allOf"]))
            for keyword in ("anyOf", "oneOf"):
                if keyword in schema:
                    forms = _combined(forms, [form for branch in schema[keyword] for form in forms_of([branch])])
    return forms


def _combined(firsts: list[Form], seconds: list[Form]) -> list[Form]:
    return [Form(first.nodes + second.nodes) for first in firsts for second in seconds]
