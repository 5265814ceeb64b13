"""Reads TOML with the line of each key, and writes it back."""

from __future__ import annotations

import datetime
import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from infdeploy.documents import limits
from infdeploy.documents.text import line_at
from infdeploy.documents.tree import Items, Table
from infdeploy.findings import Origin, bad_input

_PART = r"""(?:[A-Za-z0-9_-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
_KEY = rf"{_PART}(?:[ \t]*\.[ \t]*{_PART})*"
_STATEMENT = re.compile(rf"[ \t]*(?:(?P<brackets>\[\[?)[ \t]*(?P<table>{_KEY})[ \t]*\]|(?P<key>{_KEY})[ \t]*=)")
_LONG_STRING = re.compile(r'"""(?:[^\\]|\\.)*?"""|\'\'\'.*?\'\'\'', re.DOTALL)
_PLACE = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")
# tomllib takes quadratic time over the parts of one dotted key.
_TOO_MANY_PARTS = re.compile(rf"^[ \t\[]*(?:{_PART}[ \t]*\.[ \t]*){{{limits.MAX_DEPTH}}}", re.MULTILINE)

KeyPath = tuple[str | int, ...]


class TomlTable(Table):
    """Holds a whole TOML file. Its values have the types that their writer chose."""


def opens_like_toml(text: str) -> bool:
    """Returns whether the first line that says anything is a `[table]` or a `key = value`, and not a JSON list."""
    first = re.search(r"^[ \t]*[^#\s].*", text, re.MULTILINE)
    return bool(first and _STATEMENT.match(first[0]) and not first[0].lstrip("[ \t").startswith(('"', "'")))


def parse_toml(text: str, path: Path | None) -> TomlTable:
    if deep := _TOO_MANY_PARTS.search(text):
        raise limits.too_deep(Origin(path, line_at(text, deep.start())))
    try:
        plain = tomllib.loads(text)
    except RecursionError:
        raise limits.too_deep(Origin(path)) from None
    except ValueError as error:
        place = _PLACE.search(str(error))
        line = int(place[1]) if place and place[1] else text.rstrip("\n").count("\n") + 1
        problem = _PLACE.sub("", str(error))
        is_repeat = "overwrite" in problem or "twice" in problem
        fix = "TOML takes each key and table once" if is_repeat else "write `key = value`, with text in quotes"
        if "\xa0" in text.split("\n")[line - 1]:
            fix = "replace the line's no-break spaces, which come with pasted text"
        raise bad_input("syntax", f"this is not valid TOML: {problem}", fix, Origin(path, line)) from None
    origins = {keys: Origin(path, line) for keys, line in reversed(list(_lines(text)))}
    document = TomlTable(Origin(path, 1))
    document.overlay(_located(plain, (), document.origin, origins))
    return document


def _lines(text: str) -> Iterator[tuple[KeyPath, int]]:
    table: KeyPath = ()
    entries: Counter[KeyPath] = Counter()
    without_prose = _LONG_STRING.sub(lambda found: "\n" * found[0].count("\n"), text)
    for number, line in enumerate(without_prose.split("\n"), 1):
        found = _STATEMENT.match(line)
        if not found:
            continue
        keys = () if found["table"] else table
        parts = re.findall(_PART, found["table"] or found["key"])
        for position, part in enumerate(parts, 1):
            keys += (part.strip("\"'"),)
            yield keys, number
            if found["brackets"] == "[[" and position == len(parts):
                entries[keys] += 1
            if keys in entries:
                keys += (entries[keys] - 1,)
                yield keys, number
        if found["table"]:
            table = keys


def _located(value: object, keys: KeyPath, origin: Origin, origins: Mapping[KeyPath, Origin]) -> Any:
    if not isinstance(value, dict | list):
        return value
    if len(keys) >= limits.MAX_DEPTH:
        raise limits.too_deep(origin)
    table, items = Table(origin), Items(origin)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        own = origins.get((*keys, key), origin)
        located = _located(item, (*keys, key), own, origins)
        if isinstance(value, dict):
            table.put(str(key), located, own)
        else:
            items.add(located, own)
    return table if isinstance(value, dict) else items


def toml_text(table: Mapping[str, object], heading: tuple[str, ...] = ()) -> str:
    """Writes a mapping as TOML. Every table gets a `[heading]` of its own, even an empty one."""
    text = "".join(f"{_key(key)} = {_value(value)}\n" for key, value in table.items() if not isinstance(value, dict))
    for key, value in table.items():
        if isinstance(value, dict):
            text += f"\n[{'.'.join(map(_key, (*heading, key)))}]\n{toml_text(value, (*heading, key))}"
    return text


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_key(key)} = {_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_value, value)) + "]"
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")
