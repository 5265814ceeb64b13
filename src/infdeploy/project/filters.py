"""Gives Jinja the common filters and tests of Ansible, under their short and their full names."""

from __future__ import annotations

import base64
import hashlib
import itertools
import json
import operator
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jinja2 import Environment, Undefined

_USES_REGEX = re.compile(r"\bregex_\w+\s*\(|\b(match|search|regex)(\s*\(|['\"]\s*,)")
_COMPARISONS: Mapping[str, Callable[[Any, Any], bool]] = {
    spelling: getattr(operator, spellings[0])
    for spellings in (("eq", "==", "="), ("ne", "!=", "<>"), ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="))
    for spelling in spellings
}


def add_ansible_filters(environment: Environment, plain: Callable[[Any], Any]) -> None:
    """`plain` turns a value into one that JSON can hold, and raises if any part of it is undefined."""
    filters: dict[str, Callable[..., Any]] = {
        "ternary": _ternary,
        "mandatory": lambda value, msg=None: plain(value),
        "bool": lambda value: str(value).lower() in ("true", "yes", "on", "1"),
        "split": lambda text, *arguments: str(text).split(*arguments),
        "quote": lambda value: shlex.quote("" if value is None else str(value)),
        # Paths
        "basename": _of_text(os.path.basename),
        "dirname": _of_text(os.path.dirname),
        "expanduser": _of_text(os.path.expanduser),
        "expandvars": _of_text(os.path.expandvars),
        "normpath": _of_text(os.path.normpath),
        "realpath": _of_text(os.path.realpath),
        "splitext": _of_text(os.path.splitext),
        "path_join": lambda parts: parts if isinstance(parts, str) else os.path.join(*map(str, parts)),
        # Regular expressions
        "regex_replace": _regex_replace,
        "regex_search": _regex_search,
        "regex_findall": lambda value, regex, **flags: _compiled(regex, **flags).findall(str(value)),
        "regex_escape": _of_text(re.escape),
        # Encodings
        "b64encode": lambda value: base64.b64encode(str(value).encode()).decode(),
        "b64decode": lambda value: base64.b64decode(str(value)).decode(),
        "hash": _hash,
        "to_json": lambda value, **options: json.dumps(plain(value), **options),
        "to_nice_json": lambda value, indent=4: json.dumps(plain(value), indent=indent, sort_keys=True),
        "from_json": _of_text(json.loads),
        "from_yaml": _of_text(_from_yaml),
        # Mappings and lists
        "combine": _combine,
        "dict2items": _dict2items,
        "items2dict": _items2dict,
        "extract": _extract,
        "flatten": _flatten,
        "union": lambda first, second: _distinct([*first, *second]),
        "intersect": lambda first, second: _distinct(one for one in first if one in second),
        "difference": lambda first, second: _distinct(one for one in first if one not in second),
        "product": lambda *lists: list(itertools.product(*lists)),
        "zip": lambda *lists: list(zip(*lists, strict=False)),
    }
    tests: dict[str, Callable[..., bool]] = {
        "match": lambda value, pattern, **flags: bool(_compiled(pattern, **flags).match(str(value))),
        "search": _search,
        "regex": _search,
        "version": _version,
        "contains": lambda items, one: one in items,
        "subset": lambda first, second: set(first) <= set(second),
        "superset": lambda first, second: set(first) >= set(second),
    }
    environment.filters.update(filters)
    environment.tests.update(tests)
    environment.filters.update({f"ansible.builtin.{name}": one for name, one in environment.filters.items()})
    environment.tests.update({f"ansible.builtin.{name}": one for name, one in environment.tests.items()})


def with_literal_backslashes(text: str, environment: Environment) -> str:
    """Has a backslash in the strings of `{{ }}` stand for itself, as in Ansible, where `'\\1'` names a group.

    Only a text with a regular expression gets that. In any other, `'\\n'` has always been a line break here.
    """
    if "\\" not in text or not _USES_REGEX.search(text):
        return text
    pieces, is_expression = [], False
    for _, kind, piece in environment.lex(text):
        is_expression = kind == "variable_begin" or (is_expression and kind != "variable_end")
        pieces.append(piece.replace("\\", "\\\\") if is_expression and kind == "string" else piece)
    return "".join(pieces)


def _of_text(function: Callable[[str], Any]) -> Callable[[Any], Any]:
    """Wraps a function so that an undefined argument is reported as that, and not as one of the wrong type."""
    return lambda value: function(str(value))


def _ternary(value: object, true_val: object, false_val: object, none_val: object = None) -> Any:
    if value is None and none_val is not None:
        return none_val
    return true_val if value else false_val


def _compiled(pattern: str, ignorecase: bool = False, multiline: bool = False) -> re.Pattern[str]:
    return re.compile(pattern, (re.IGNORECASE if ignorecase else 0) | (re.MULTILINE if multiline else 0))


def _regex_replace(value: object, pattern: str = "", replacement: str = "", count: int = 0, **flags: bool) -> str:
    return _compiled(pattern, **flags).sub(replacement, str(value), count)


def _regex_search(value: object, regex: str, *references: str, **flags: bool) -> str | list[str] | None:
    found = _compiled(regex, **flags).search(str(value))
    if found and references:
        return [found.expand(reference) for reference in references]
    return found[0] if found else None


def _search(value: object, pattern: str, **flags: bool) -> bool:
    return bool(_compiled(pattern, **flags).search(str(value)))


def _version(value: object, version: object, operator: str = "eq") -> bool:
    def parts(text: object) -> list[int | str]:
        return [int(part) if part.isdigit() else part for part in re.findall(r"\d+|[a-z]+|[^\da-z.]+", str(text))]

    return _COMPARISONS[operator](parts(value), parts(version))


def _hash(value: object, hashtype: str = "sha1") -> str:
    return hashlib.new(hashtype, str(value).encode()).hexdigest()


def _from_yaml(text: str) -> Any:
    import yaml  # PyYAML is slow to import

    return yaml.safe_load(text)


def _combine(*terms: object, recursive: bool = False) -> dict[str, Any]:
    combined: dict[str, Any] = {}
    for mapping in _flatten(terms, levels=1):
        for key, value in mapping.items():
            merges = recursive and isinstance(value, Mapping) and isinstance(combined.get(key), Mapping)
            combined[key] = _combine(combined[key], value, recursive=True) if merges else value
    return combined


def _dict2items(
    mapping: Mapping[str, object], key_name: str = "key", value_name: str = "value"
) -> list[dict[str, Any]]:
    return [{key_name: key, value_name: value} for key, value in mapping.items()]


def _items2dict(items: Iterable[Mapping[str, Any]], key_name: str = "key", value_name: str = "value") -> dict[str, Any]:
    return {item[key_name]: item[value_name] for item in items}


def _extract(key: object, container: Any, morekeys: object = ()) -> Any:
    for step in [key, *(morekeys if isinstance(morekeys, list | tuple) else [morekeys])]:
        container = container[step]
    return container


def _flatten(items: Iterable[object], levels: int | None = None) -> list[Any]:
    flat = []
    for item in items:
        if isinstance(item, list | tuple) and levels != 0:
            flat += _flatten(item, levels and levels - 1)
        elif isinstance(item, Undefined) or item is not None:
            flat.append(item)
    return flat


def _distinct(items: Iterable[object]) -> Sequence[Any]:
    """Keeps the order, which Ansible does not: an order that changed between runs would restart replicas."""
    distinct = []
    for item in items:
        if item not in distinct:
            distinct.append(item)
    return distinct
