"""Parses YAML 1.1, as Ansible reads it.

Values are built from the parser's events, so that the limits apply before anything deep or large exists:
libyaml's own composer overflows the C stack on deep nesting.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from infdeploy.documents import limits
from infdeploy.documents.text import SURROGATE, put_once
from infdeploy.documents.tree import Items, Table, Unsafe, Vaulted
from infdeploy.documents.yaml_errors import QUOTE_JINJA, USE_PLAIN_SPACES, explain_yaml_error
from infdeploy.findings import BadInput, Findings, Origin, bad_input

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STANDARD = "tag:yaml.org,2002:"
_RESOLVER: Any = yaml.resolver.Resolver()
_CONSTRUCTOR: Any = yaml.constructor.SafeConstructor()
_CONSTRUCT: dict[str, Callable[[yaml.ScalarNode], Any]] = {
    _STANDARD + kind: getattr(_CONSTRUCTOR, f"construct_yaml_{kind}")
    for kind in ("null", "bool", "int", "float", "timestamp")
}


class _Built(NamedTuple):
    value: Any
    spelling: str | None = None
    height: int = 0


class _Anchor(NamedTuple):
    built: _Built
    values: int
    characters: int


def parse_yaml(text: str, path: Path | None, findings: Findings) -> Any:
    try:
        return _Builder(yaml.parse(text, _LOADER), path, findings).document()
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise explain_yaml_error(error, text, path) from None


class _Builder:
    def __init__(self, events: Iterator[yaml.Event], path: Path | None, findings: Findings) -> None:
        self._events = events
        self._path = path
        self._findings = findings
        self._anchors: dict[str, _Anchor] = {}
        self._values = 0
        self._characters = 0

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._node(next(self._events), 0).value
                if found is None:
                    found = value
                elif value is not None:
                    raise self._error(event, "a second document starts here", 'remove the "---", or split the file')
        return found

    def _node(self, event: yaml.Event, depth: int) -> _Built:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        values, characters = self._values, self._characters
        if isinstance(event, yaml.ScalarEvent):
            self._count(event, 1, len(event.value))
            built = self._scalar(event)
        else:
            assert isinstance(event, yaml.CollectionStartEvent)
            self._count(event, 1, 0)
            built = self._collection(event, depth + 1)
        if event.tag == "!unsafe":
            built = built._replace(value=_unsafe(built.value))
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(built, self._values - values, self._characters - characters)
        return built

    def _alias(self, event: yaml.AliasEvent, depth: int) -> _Built:
        anchor = self._anchors.get(str(event.anchor))
        if anchor is None:
            fix = 'quote a value that starts with "*", or define the anchor earlier and outside this value'
            raise self._error(event, "an alias names no anchor", fix)
        if depth + anchor.built.height > limits.MAX_DEPTH:
            raise limits.too_deep(self._origin(event))
        self._count(event, anchor.values, anchor.characters)
        return anchor.built

    def _scalar(self, event: yaml.ScalarEvent) -> _Built:
        text, tag = event.value, event.tag
        if SURROGATE.search(text):
            raise self._error(event, "a \\u escape is half of a character", "write the character itself")
        if tag in ("!vault", "!vault-encrypted"):
            return _Built(Vaulted(text))
        if tag in (None, "!unsafe"):
            implied = None if event.style else _RESOLVER.resolve(yaml.ScalarNode, text, (True, False))
            return _typed(implied, text) or _Built(text)
        if tag in ("!", _STANDARD + "str"):
            return _Built(text)
        if tag not in _CONSTRUCT:
            raise self._unknown_tag(event)
        built = _typed(tag, text)
        if built is None:
            raise self._error(event, f"the value is not a valid !!{tag.removeprefix(_STANDARD)}", "remove the tag")
        return built

    def _collection(self, event: yaml.CollectionStartEvent, depth: int) -> _Built:
        if depth > limits.MAX_DEPTH:
            raise limits.too_deep(self._origin(event))
        is_mapping = isinstance(event, yaml.MappingStartEvent)
        if event.tag not in (None, "!", "!unsafe", _STANDARD + ("map" if is_mapping else "seq")):
            raise self._unknown_tag(event)
        return self._mapping(event, depth) if is_mapping else self._sequence(event, depth)

    def _sequence(self, start: yaml.Event, depth: int) -> _Built:
        items, height = Items(self._origin(start)), 0
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            item = self._node(event, depth)
            items.add(item.value, self._origin(event), item.spelling)
            height = max(height, item.height)
        return _Built(items, height=height + 1)

    def _mapping(self, start: yaml.Event, depth: int) -> _Built:
        table, merged, height = Table(self._origin(start)), Table(self._origin(start)), 0
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._key(event, depth)
            entry = self._node(next(self._events), depth)
            height = max(height, entry.height)
            if key == "<<" and not getattr(event, "style", None):
                self._merge(merged, entry.value, event)
            else:
                put_once(table, key, entry.value, self._origin(event), entry.spelling, self._findings)
        if merged:
            merged.overlay(table)
        return _Built(merged or table, height=height + 1)

    def _key(self, event: yaml.Event, depth: int) -> str:
        if isinstance(event, yaml.MappingStartEvent) and event.flow_style:
            raise self._error(event, 'a value starts with "{{" and has no quotes', QUOTE_JINJA)
        if isinstance(event, yaml.ScalarEvent) and not event.style and event.value.startswith("\u00a0"):
            raise self._error(event, "the line is indented with non-breaking spaces", USE_PLAIN_SPACES)
        key = self._node(event, depth)
        if isinstance(key.value, Table | Items | Vaulted):
            raise self._error(event, "a key is not plain text", 'quote a key that starts with "[" or "{"')
        return str(event.value if isinstance(event, yaml.ScalarEvent) else key.spelling or key.value)

    def _merge(self, merged: Table, value: object, event: yaml.Event) -> None:
        # Among several merged mappings, the first one wins.
        for source in reversed(value) if isinstance(value, Items) else [value]:
            if not isinstance(source, Table):
                raise self._error(event, '"<<" can only merge mappings', 'write "<<: *name" with a mapping\'s anchor')
            merged.overlay(source)

    def _count(self, event: yaml.Event, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > limits.MAX_VALUES or self._characters > limits.MAX_CHARACTERS:
            raise limits.too_many_values(self._origin(event))

    def _origin(self, event: yaml.Event) -> Origin:
        assert event.start_mark
        return Origin(self._path, event.start_mark.line + 1)

    def _error(self, event: yaml.Event, cause: str, fix: str) -> BadInput:
        return bad_input("syntax", f"invalid YAML: {cause}", fix, self._origin(event))

    def _unknown_tag(self, event: yaml.Event) -> BadInput:
        # The tag is not shown: it may be a password that starts with "!".
        fix = 'quote a value that starts with "!"; the known tags are !unsafe, and !vault on text'
        return bad_input("unknown-tag", "this YAML tag is not supported", fix, self._origin(event))


def _typed(tag: str | None, text: str) -> _Built | None:
    """Builds the typed value of a scalar.

    Returns None for text, and for what only looks like a number or a date, such as `0x_` or `2025-13-45`.
    """
    if tag not in _CONSTRUCT or len(text) > limits.MAX_NUMBER_LENGTH:
        return None
    try:
        value = _CONSTRUCT[tag](yaml.ScalarNode(tag, text))
    except (ValueError, LookupError, AttributeError, OverflowError):
        return None
    return _Built(value, None if value is None else text)


def _unsafe(value: object) -> Any:
    """Returns a copy with all its text tagged `!unsafe`.

    It copies because an alias inside the value is shared with places that are not tagged.
    """
    if isinstance(value, Table):
        table = Table(value.origin)
        for key, entry in value.items():
            table.put(key, _unsafe(entry), value.origin_of(key), value.spellings.get(key))
        return table
    if isinstance(value, Items):
        items = Items(value.origin)
        for index, item in enumerate(value):
            items.add(_unsafe(item), value.origin_of(index), value.spellings.get(index))
        return items
    return Unsafe(value) if isinstance(value, str) else value
