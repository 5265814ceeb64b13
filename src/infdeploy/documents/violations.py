"""Says in plain words what a schema violation is, and how to fix it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from infdeploy.documents.forms import JSON_TYPES, Form, forms_of, json_type
from infdeploy.documents.normalising import KeyPath, Place
from infdeploy.documents.text import quoted
from infdeploy.documents.tree import Vaulted
from infdeploy.findings import Finding, did_you_mean

if TYPE_CHECKING:
    from jsonschema import ValidationError

_TYPE_WORDS = {
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "array": "a list",
    "object": "a mapping",
    "null": "empty",
}
_BOUNDS = {
    "minimum": "at least",
    "maximum": "at most",
    "exclusiveMinimum": "more than",
    "exclusiveMaximum": "less than",
    "multipleOf": "a multiple of",
}
_SIZE_UNITS = {"Length": "character", "Items": "item", "Properties": "key"}


class Explainer:
    def __init__(self, places: Mapping[KeyPath, Place], skip: Callable[[Any], bool]) -> None:
        self._places = places
        self._skip = skip

    def explain(self, errors: Iterable[ValidationError]) -> list[Finding]:
        return list(dict.fromkeys(finding for error in errors for finding in self._explain_one(error)))

    def _explain_one(self, error: ValidationError) -> list[Finding]:
        if self._skip(error.instance):
            return []
        place = self._places[tuple(error.absolute_path)]
        if isinstance(place.value, dict) and isinstance(error.instance, str):
            return [self._bad_key(error, place)]
        if error.context:
            return self._no_branch_matches(error, place)
        if error.validator in ("additionalProperties", "unevaluatedProperties"):
            return self._unknown_keys(error, place)
        if error.validator in ("required", "dependentRequired"):
            return _missing_keys(error, place)
        return [_bad_value(error, place)]

    def _no_branch_matches(self, error: ValidationError, place: Place) -> list[Finding]:
        branches: dict[Any, list[ValidationError]] = {}
        for cause in error.context or ():
            branches.setdefault(cause.relative_schema_path[0], []).append(cause)
        schemas: Any = error.validator_value
        forms = {index: forms_of([schemas[index]]) for index in branches}
        kind = json_type(place.value)
        matching = [index for index in branches if any(kind in form.types for form in forms[index])]
        if not matching:
            return [_wrong_type(error, place, [form for each in forms.values() for form in each])]

        explained = {index: self.explain(branches[index]) for index in matching}
        if len(matching) > 1 and all(each.validator == "required" for index in matching for each in branches[index]):
            keys = dict.fromkeys(quoted(key) for index in matching for key in _absent(branches[index][0], place))
            message = f"missing key {' or '.join(keys)}{_inside(place)}"
            return [_error("missing-key", message, _own_fix(error, place) or "add one of them", place)]

        def distance(index: int) -> tuple[bool, int, int, int]:
            found = explained[index]
            likeness = max(form.likeness(place.value) for form in forms[index]) if kind == "object" else 0
            return bool(found), -likeness, len(found), -sum(each.fix.startswith("did you mean") for each in found)

        return explained[min(matching, key=distance)]

    def _bad_key(self, error: ValidationError, place: Place) -> Finding:
        key = str(error.instance)
        schema = _schema_of(error)
        fix = schema.get("x-fix") or _own_fix(error, place)
        if "enum" in schema:
            fix = did_you_mean(key, schema["enum"], fix)
        elif "pattern" in schema:
            fix = fix or f"use a name that matches {_pattern(schema['pattern'])}"
        message = f"{'a key' if place.secret else 'key ' + quoted(key)} is not a valid name{_inside(place)}"
        return _error("bad-key", message, fix or "rename it", self._places[(*place.path, key)])

    def _unknown_keys(self, error: ValidationError, place: Place) -> list[Finding]:
        schema = _schema_of(error)
        nodes = [schema]
        if error.validator == "unevaluatedProperties":
            nodes = [node for form in forms_of(nodes) for node in form.nodes]
        known = [key for node in nodes for key in node.get("properties", ())]
        patterns = [pattern for node in nodes for pattern in node.get("patternProperties", ())]
        found = []
        for key in place.value:
            if key in known or any(re.search(pattern, key) for pattern in patterns):
                continue
            fix = did_you_mean(key, known, _own_fix(error, place) or (None if known else "remove it"))
            # Under a secret, a stray key may be the secret itself.
            shown = "" if place.secret and not fix.startswith("did you mean") else " " + quoted(key)
            message = f"unknown key{shown}{_inside(place)}"
            found.append(_error("unknown-key", message, fix, self._places[(*place.path, key)]))
        return found or [_bad_value(error, place)]


def _missing_keys(error: ValidationError, place: Place) -> list[Finding]:
    found = []
    for key in _absent(error, place):
        key_forms = forms_of(Form((_schema_of(error),)).schemas_of_key(key))
        fix = key_forms[0].keyword("x-fix") or _own_fix(error, place) or f"add {quoted(key)}"
        found.append(_error("missing-key", f"missing key {quoted(key)}{_inside(place)}", fix, place))
    return found


def _absent(error: ValidationError, place: Place) -> list[str]:
    wanted: Any = error.validator_value
    if error.validator == "dependentRequired":
        wanted = [key for present, keys in wanted.items() if present in place.value for key in keys]
    return [key for key in wanted if key not in place.value]


def _bad_value(error: ValidationError, place: Place) -> Finding:
    keyword = str(error.validator)
    wanted: Any = error.validator_value
    fix = _own_fix(error, place)
    if keyword == "type" or isinstance(place.value, Vaulted):
        return _wrong_type(error, place, forms_of([error.schema]))
    if keyword in ("enum", "const"):
        return _not_a_choice(error, place)
    if keyword in _BOUNDS:
        bound = f"{_BOUNDS[keyword]} {wanted}"
        return _error("out-of-range", f"{place.name} must be {bound}{_but(place)}", fix or f"make it {bound}", place)
    if keyword[3:] in _SIZE_UNITS:
        size = f"{_BOUNDS[keyword[:3] + 'imum']} {wanted} {_SIZE_UNITS[keyword[3:]]}{'' if wanted == 1 else 's'}"
        if wanted == 1 and keyword.startswith("min"):
            return _error("wrong-size", f"{place.name} is empty", fix or "fill it in, or leave it out", place)
        return _error("wrong-size", f"{place.name} must have {size}", fix or f"give it {size}", place)
    if keyword == "pattern":
        message = f"{place.name} is not in the expected form" + ("" if place.secret else f": {_shown(place)}")
        return _error("bad-format", message, fix or f"make it match {_pattern(wanted)}", place)
    if keyword == "uniqueItems":
        return _error("duplicate-item", f"{place.name} lists an item twice", fix or "remove the repeat", place)
    if keyword in ("oneOf", "not") and (keys := _conflicting_keys(wanted, place)):
        message = f"{' and '.join(keys)} cannot be used {'together' if len(keys) > 1 else 'here'}{_inside(place)}"
        return _error("conflict", message, fix or ("keep one of them" if len(keys) > 1 else "remove it"), place)
    return _error("invalid-value", f"{place.name} is not allowed as it is", fix or "change or remove it", place)


def _conflicting_keys(schemas: object, place: Place) -> list[str]:
    if not isinstance(place.value, dict):
        return []
    forms = forms_of([{"anyOf": schemas if isinstance(schemas, list) else [schemas]}])
    required = {key for form in forms for node in form.nodes for key in node.get("required", ())}
    return [quoted(key) for key in place.value if key in required]


def _wrong_type(error: ValidationError, place: Place, forms: list[Form]) -> Finding:
    if isinstance(place.value, Vaulted):
        message = f"{place.name} is encrypted with Ansible Vault, which is for secrets and logins"
        return _error("vault-encrypted", message, "give the value without !vault", place)
    if any(form.choices is not None for form in forms):
        return _not_a_choice(error, replace(place, forms=forms))
    wanted = _expected(forms)
    message = f"{place.name} must be {wanted}{_but(place)}"
    return _error("wrong-type", message, _own_fix(error, place) or f"write {wanted}", place)


def _not_a_choice(error: ValidationError, place: Place) -> Finding:
    forms = forms_of([error.schema])
    # The alternatives belong in the message, unless it is a condition elsewhere that narrows the choice.
    if any(node is error.schema for form in place.forms for node in form.nodes):
        forms = place.forms
    wanted = _expected(forms)
    fix = _own_fix(error, place) or f"write {wanted}"
    if isinstance(place.value, str) and not place.secret:
        words = [choice for form in forms for choice in form.choices or () if isinstance(choice, str)]
        fix = did_you_mean(place.value, words, fix)
    return _error("unknown-value", f"{place.name} must be {wanted}{_but(place)}", fix, place)


def _expected(forms: list[Form]) -> str:
    types = {name for form in forms if form.choices is None for name in form.types}
    if "number" in types:
        types.discard("integer")
    words = [_TYPE_WORDS[name] for name in JSON_TYPES if name in types]
    words += dict.fromkeys(json.dumps(choice) for form in forms for choice in form.choices or ())
    return " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _own_fix(error: ValidationError, place: Place) -> str | None:
    """Returns the `x-fix` of the failing node, or of a node that leads to it for the same value."""
    forms = [form for form in place.forms if any(node is error.schema for node in form.nodes)]
    if forms and error.context:
        # When no alternative fits, the fix of any one of them would mislead.
        outer = next(index for index, node in enumerate(forms[0].nodes) if node is error.schema)
        forms = [Form(forms[0].nodes[: outer + 1])]
    fix: str | None = _schema_of(error).get("x-fix") or (forms[0].keyword("x-fix") if forms else None)
    if fix is None and error.parent is not None and not error.relative_path:
        return _schema_of(error.parent).get("x-fix")
    return fix


def _schema_of(error: Any) -> dict[str, Any]:
    return error.schema if isinstance(error.schema, dict) else {}


def _shown(place: Place) -> str:
    value = place.value
    if isinstance(value, str):
        return quoted(value)
    if value is None or isinstance(value, list | dict):
        return _TYPE_WORDS[str(json_type(value))]
    return place.spelling or (json.dumps(value) if isinstance(value, bool) else str(value))


def _but(place: Place) -> str:
    return "" if place.secret else f", not {_shown(place)}"


def _inside(place: Place) -> str:
    return f" in {place.name}" if any(isinstance(step, str) for step in place.path) else ""


def _pattern(pattern: str) -> str:
    return pattern.replace(r"\Z", "$")


def _error(code: str, message: str, fix: str, place: Place) -> Finding:
    return Finding("error", code, message, fix, place.origin)
