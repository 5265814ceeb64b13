"""Copies a value, giving each scalar the type that its schema wants: `1.10` as a tag, `"4"` as a count."""

from __future__ import annotations

import datetime
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from infdeploy.documents import limits
from infdeploy.documents.forms import Form, forms_of
from infdeploy.documents.schema_files import Schema
from infdeploy.documents.text import SURROGATE, quoted
from infdeploy.documents.tree import Items, Located, Table
from infdeploy.findings import NOWHERE, Finding, Origin

KeyPath = tuple[str | int, ...]

_INTEGER = re.compile(r"[-+]?[0-9]+")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass
class Place:
    """Holds what a message needs to know about one value."""

    path: KeyPath
    value: Any
    origin: Origin
    spelling: str | None
    forms: list[Form]
    secret: bool

    @property
    def name(self) -> str:
        steps = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        # The line says which entry of a top-level list this is.
        steps = re.sub(r"^(\[\d+\])?\.", "", steps)
        if len(self.path) == 1 and isinstance(self.path[0], int):
            return f"entry {self.path[0] + 1}"
        return quoted(steps) if self.path else "the value"


class Normaliser:
    def __init__(self, skip: Callable[[Any], bool]) -> None:
        self._skip = skip
        self.places: dict[KeyPath, Place] = {}
        self.errors: list[Finding] = []

    def copy(self, value: object, schema: Schema, origin: Origin) -> Any:
        if origin == NOWHERE and isinstance(value, Located):
            origin = value.origin
        return self._visit(Place((), value, origin, None, forms_of([schema]), secret=False)).value

    def _visit(self, place: Place) -> Place:
        self.places[place.path] = place
        place.secret = place.secret or any(form.keyword("x-secret") for form in place.forms)
        if not isinstance(place.value, Mapping | list | tuple):
            if not self._skip(place.value):
                self._convert(place)
        elif len(place.path) >= limits.MAX_DEPTH:
            self.errors += limits.too_deep(place.origin).findings
            place.value = None
        elif isinstance(place.value, Mapping):
            place.value = self._table(place, place.value)
        else:
            place.value = self._items(place, place.value)
        return place

    def _table(self, place: Place, mapping: Mapping[object, object]) -> Table:
        form = max(
            place.forms, key=lambda form: ("object" in form.types, len(place.forms) > 1 and form.likeness(mapping))
        )
        table = Table(_own_origin(place))
        for key, value in mapping.items():
            entry = self._child(place, str(key), value, form.schemas_of_key(str(key)))
            self._check_text(str(key), entry)
            table.put(str(key), entry.value, entry.origin, entry.spelling)
        return table

    def _items(self, place: Place, values: Sequence[object]) -> Items:
        forms = [form for form in place.forms if "array" in form.types] or place.forms
        items = Items(_own_origin(place))
        for index, value in enumerate(values):
            # With several forms of list, an item may be what any of them wants.
            branches = [{"allOf": form.schemas_of_item(index)} for form in forms]
            item = self._child(place, index, value, [{"anyOf": branches}])
            items.add(item.value, item.origin, item.spelling)
        return items

    def _child(self, parent: Place, key: str | int, value: object, schemas: list[Any]) -> Place:
        origin, spelling = parent.origin, None
        if isinstance(parent.value, Located):
            spelling = parent.value.spellings.get(key)
            if parent.value.origin_of(key) != NOWHERE or key in parent.value.origins:
                origin = parent.value.origin_of(key)
        return self._visit(Place((*parent.path, key), value, origin, spelling, forms_of(schemas), parent.secret))

    def _convert(self, place: Place) -> None:
        value = place.value
        if isinstance(value, str):
            self._check_text(value, place)
        elif not isinstance(value, int | float | datetime.date):
            return
        types = {name for form in place.forms for name in form.types}
        wants_number = "integer" in types or "number" in types
        doubt = _doubt_about(place)
        suitable = (each for each in _readings(place, doubt) if any(form.suits(each) for form in place.forms))
        reading = next(suitable, None)
        if reading is None and doubt and wants_number:
            self.errors.append(Finding("error", "ambiguous-number", *doubt, place.origin))
        elif reading is None and "string" in types and not wants_number:
            reading = _as_text(place)
        if reading is not None and reading is not value:
            place.value, place.spelling = reading, None

    def _check_text(self, text: str, place: Place) -> None:
        if "\0" in text:
            message = f"{place.name} contains a NUL character, which no program can be given"
            self.errors.append(Finding("error", "bad-text", message, "remove it", place.origin))
        elif SURROGATE.search(text):
            message = f"{place.name} is not valid UTF-8"
            self.errors.append(Finding("error", "bad-text", message, "write it as UTF-8", place.origin))


def _own_origin(place: Place) -> Origin:
    own = place.value.origin if isinstance(place.value, Located) else NOWHERE
    return place.origin if own == NOWHERE else own


def _readings(place: Place, doubt: tuple[str, str] | None) -> Iterator[Any]:
    """Yields what a scalar could mean, the most literal first."""
    value = place.value
    if not doubt and not isinstance(value, datetime.date):
        yield value
        if isinstance(value, float) and value.is_integer():
            yield int(value)
    text = _as_text(place)
    yield text
    word = text.strip().lower()
    for form in place.forms:
        yield from (choice for choice in form.choices or () if isinstance(choice, str) and choice.lower() == word)
    if not isinstance(value, str) or len(word) > limits.MAX_NUMBER_LENGTH:
        return
    if word in _BOOLEANS:
        yield _BOOLEANS[word]
    elif _INTEGER.fullmatch(word):
        yield int(word)
    elif _NUMBER.fullmatch(word) and math.isfinite(number := float(word)):
        yield number
        if number.is_integer():
            yield int(number)


def _as_text(place: Place) -> str:
    if isinstance(place.value, str):
        return place.value
    return place.spelling or (str(place.value).lower() if isinstance(place.value, bool) else str(place.value))


def _doubt_about(place: Place) -> tuple[str, str] | None:
    """Returns the message and fix for a number that is probably not the one its writer meant."""
    value, spelling = place.value, place.spelling or ""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return f"{place.name} is not a finite number", "write an ordinary number"
    digits = spelling.replace("_", "")
    if ":" in spelling:
        base, meant = "base 60", "the number that you mean"
    elif _INTEGER.fullmatch(digits) and int(digits) != value:
        base, meant = "octal", f"{int(digits)}, or {value} if you mean that"
    else:
        return None
    if place.secret:
        return f"YAML reads {place.name} as a number in {base}", "write it in plain decimal digits"
    return f"{place.name} is {spelling}, which YAML reads in {base} as {value}", f"write {meant}"
