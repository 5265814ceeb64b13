"""Parses JSON as people write it, with comments and trailing commas. The standard parser keeps no line numbers."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from infdeploy.documents import limits
from infdeploy.documents.text import SURROGATE, put_once, quoted
from infdeploy.documents.tree import Items, Table, Unsafe, Vaulted
from infdeploy.findings import BadInput, Findings, Origin, bad_input

_BLANK = re.compile(r"(?>(?:\s+|(?://|\#)[^\n]*|/\*.*?\*/)*)", re.DOTALL)
_STRING = re.compile(r'"(?>(?:[^"\\\n]+|\\.)*)"')
_LITERAL = re.compile(r"(?:true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)(?![\w.])")
_WORDS = {"true": True, "false": False, "null": None}
_DECODER = json.JSONDecoder(strict=False)  # lets a tab stand inside a string


def opens_like_json(text: str) -> bool:
    return text.lstrip().startswith(("//", "/*")) or text.startswith(("{", "["), _end_of_blank(text, 0))


def parse_json(text: str, path: Path | None, findings: Findings) -> Any:
    return _Parser(text, path, findings).document()


def _end_of_blank(text: str, position: int) -> int:
    blank = _BLANK.match(text, position)
    return blank.end() if blank else position


class _Parser:
    def __init__(self, text: str, path: Path | None, findings: Findings) -> None:
        self._text = text
        self._findings = findings
        self._position = 0
        self._origin = Origin(path, 1)
        self._values = 0

    def document(self) -> Any:
        if not self._peek():
            return None
        value, _ = self._value(0)
        if self._peek():
            raise self._error("more text follows the end of the document", "remove it, or match up the brackets")
        return value

    def _peek(self) -> str:
        """Moves past blanks and comments, and gives the next character, or "" at the end."""
        end = _end_of_blank(self._text, self._position)
        if newlines := self._text.count("\n", self._position, end):
            self._origin = Origin(self._origin.file, (self._origin.line or 1) + newlines)
        self._position = end
        if self._text.startswith("/*", end):
            raise self._error("a comment is never closed", 'end it with "*/"')
        return self._text[end : end + 1]

    def _value(self, depth: int) -> tuple[Any, str | None]:
        first = self._peek()
        self._values += 1
        if self._values > limits.MAX_VALUES:
            raise limits.too_many_values(self._origin)
        if first in ("{", "["):
            if depth >= limits.MAX_DEPTH:
                raise limits.too_deep(self._origin)
            return (self._object(depth + 1) if first == "{" else self._array(depth + 1)), None
        if first == '"':
            return self._string(), None
        return self._literal()

    def _object(self, depth: int) -> Any:
        table = Table(self._origin)
        self._position += 1
        while not self._closes("}", table.origin):
            origin = self._origin
            if self._peek() != '"':
                raise self._error("expected a key", 'put keys in straight double quotes ("), with one comma between')
            key = self._string()
            if self._peek() != ":":
                raise self._error(f"expected a colon after {quoted(key)}", 'write "key": value')
            self._position += 1
            value, spelling = self._value(depth)
            put_once(table, key, value, origin, spelling, self._findings)
            self._separator("}")
        return _ansible_marker(table)

    def _array(self, depth: int) -> Items:
        items = Items(self._origin)
        self._position += 1
        while not self._closes("]", items.origin):
            origin = self._origin
            value, spelling = self._value(depth)
            items.add(value, origin, spelling)
            self._separator("]")
        return items

    def _closes(self, bracket: str, opened: Origin) -> bool:
        following = self._peek()
        if not following:
            raise self._error("the bracket opened here is never closed", f'add the missing "{bracket}"', opened)
        if following == bracket:
            self._position += 1
        return following == bracket

    def _separator(self, bracket: str) -> None:
        end_of_value = self._origin
        following = self._peek()
        if following == ",":
            self._position += 1
        elif following in ("}", "]") and following != bracket:
            raise self._error(f'expected "{bracket}" but found "{following}"', "match up the brackets")
        elif following not in (bracket, ""):
            fix = 'add the comma; a quote inside a string is written \\"'
            raise self._error(f'expected a comma or "{bracket}" after the value', fix, end_of_value)

    def _string(self) -> str:
        found = _STRING.match(self._text, self._position)
        if not found:
            raise self._error("a string is not closed on its line", "add the closing quote; write a line break as \\n")
        try:
            text: str = _DECODER.decode(found.group())
        except ValueError:
            raise self._error("a string has an unknown escape", "write a backslash as \\\\") from None
        if SURROGATE.search(text):
            raise self._error("a \\u escape is half of a character", "write the character itself")
        self._position = found.end()
        return text

    def _literal(self) -> tuple[Any, str | None]:
        found = _LITERAL.match(self._text, self._position)
        if not found:
            fix = 'put text in straight double quotes ("); only plain numbers, true, false and null go without'
            raise self._error("expected a value", fix)
        self._position = found.end()
        spelling = found.group()
        if spelling in _WORDS:
            return _WORDS[spelling], None if spelling == "null" else spelling
        if len(spelling) > limits.MAX_NUMBER_LENGTH:
            return spelling, None
        return (int(spelling) if spelling.lstrip("-").isdigit() else float(spelling)), spelling

    def _error(self, cause: str, fix: str, origin: Origin | None = None) -> BadInput:
        return bad_input("syntax", f"invalid JSON: {cause}", fix, origin or self._origin)


def _ansible_marker(table: Table) -> Any:
    """Turns a table that stands for a tagged value into that value.

    JSON has no tags, so Ansible writes `!unsafe` and `!vault` as objects with one special key.
    """
    if len(table) == 1:
        [(key, value)] = table.items()
        if key == "__ansible_unsafe" and isinstance(value, str):
            return Unsafe(value)
        if key == "__ansible_vault" and isinstance(value, str):
            return Vaulted(value)
    return table
