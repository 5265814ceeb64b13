"""Reads an inventory written as INI. A bad line is never quoted: it may hold a password."""

from __future__ import annotations

import re
import shlex
from pathlib import Path

from infdeploy.documents.text import put_once, quoted
from infdeploy.documents.tree import Table
from infdeploy.findings import BadInput, Origin, bad_input, did_you_mean
from infdeploy.inventory.draft import Draft
from infdeploy.inventory.ini_values import parse_value

MAX_LINE_LENGTH = 100_000

SECTION = re.compile(r"\[(?P<group>[^\s:\]]+)(?::(?P<kind>\w+))?\]\s*(?:#.*)?")
_CHILD = re.compile(r"(?P<group>[^\s:\]]+)\s*(?:#.*)?")
_CUT_WORD = re.compile(r"""(?>(?:[^#"'\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")*)(?<!\s)#""")
_KINDS = ("hosts", "vars", "children")


def read_ini(text: str, path: Path, draft: Draft) -> None:
    _Reader(draft).read(text, path)


def is_comment(line: str) -> bool:
    return not line or line.startswith(("#", ";"))


class _Reader:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._group = "ungrouped"
        self._kind: str | None = "hosts"  # None below a broken heading
        self._section_variables = Table()
        # A group may be named before the section that declares it.
        self._awaited: dict[str, Origin] = {}
        self._awaiting_parents: dict[str, list[tuple[str, Origin]]] = {}

    def read(self, text: str, path: Path) -> None:
        for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
            if is_comment(line):
                continue
            try:
                self._line(line, Origin(path, number))
            except BadInput as error:
                if error.findings[0].code == "too-large":
                    raise
                self._draft.findings.extend(error.findings)
        declared = [name for name in self._draft.groups if name not in self._awaited]
        for name, origin in self._awaited.items():
            fix = did_you_mean(name, declared, "add a section that lists its hosts or its children")
            self._draft.findings.error("undefined-group", f"group {quoted(name)} is never declared", fix, origin)

    def _line(self, line: str, origin: Origin) -> None:
        if len(line) > MAX_LINE_LENGTH:
            raise bad_input(
                "too-large", f"the line is longer than {MAX_LINE_LENGTH:,} characters", "shorten it", origin
            )
        if section := SECTION.fullmatch(line):
            self._open_section(section["group"], section["kind"] or "hosts", origin)
        elif line.startswith("[") and (line.endswith("]") or "]" not in line):
            self._kind = None
            raise _syntax("a broken section heading", "write [name], [name:vars] or [name:children], no spaces", origin)
        elif self._kind == "hosts":
            self._host(line, origin)
        elif self._kind == "vars":
            self._variable(line, origin)
        elif self._kind == "children":
            self._child(line, origin)

    def _open_section(self, group: str, kind: str, origin: Origin) -> None:
        self._group, self._kind, self._section_variables = group, kind, Table()
        if kind != "vars":
            self._awaited.pop(group, None)
            for parent, place in self._awaiting_parents.pop(group, ()):
                self._draft.add_child(parent, group, place)
        elif group not in self._draft.groups:
            self._awaited.setdefault(group, origin)
        self._draft.add_group(group, origin)
        if kind not in _KINDS:
            raise _syntax(f"unknown kind of section {quoted(kind)}", did_you_mean(kind, _KINDS), origin)

    def _host(self, line: str, origin: Origin) -> None:
        try:
            entry, *assignments = shlex.split(line, comments=True)
        except ValueError:
            raise _syntax("a quote or a backslash is left open", "close the quote, or escape it", origin) from None
        if entry == "---" or (entry.endswith(":") and entry.count(":") == 1):
            self._kind = None
            raise _syntax("this line looks like YAML", "remove the colon, or name a YAML file *.yml", origin)
        if _CUT_WORD.match(line):
            message = 'a "#" inside a word starts a comment, as in Ansible, so the rest of the line is lost'
            self._draft.findings.warn(
                "ambiguous-comment", message, 'quote the value, or put a space before "#"', origin
            )
        variables = Table(origin)
        for assignment in assignments:
            key, equals, text = assignment.partition("=")
            if key and equals:
                value, spelling = parse_value(text, origin)
                put_once(variables, key, value, origin, spelling, self._draft.findings)
            else:
                fix = 'write name=value with no spaces around "=", and quote a value that has spaces'
                self._draft.findings.extend(_syntax("expected name=value after the host", fix, origin).findings)
        self._draft.add_hosts(entry, self._group, variables, origin)

    def _variable(self, line: str, origin: Origin) -> None:
        key, equals, text = map(str.strip, line.partition("="))
        if not (key and equals):
            raise _syntax("expected name=value", "write name=value, or move a host to its group's section", origin)
        value, spelling = parse_value(text, origin)
        if value == text and re.search(r"\s[#;]", text):
            message = f"what looks like a comment is part of the value of {quoted(key)}, as in Ansible"
            fix = "move the comment to its own line, or quote the value"
            self._draft.findings.warn("ambiguous-comment", message, fix, origin)
        put_once(self._section_variables, key, value, origin, spelling, self._draft.findings)
        self._draft.set_group_variable(self._group, key, value, origin, spelling)

    def _child(self, line: str, origin: Origin) -> None:
        found = _CHILD.fullmatch(line)
        if not found:
            raise _syntax("expected the name of a group", "write one group on each line", origin)
        child = found["group"]
        if child in self._draft.groups:
            self._draft.add_child(self._group, child, origin)
        else:
            self._awaited.setdefault(child, origin)
            self._awaiting_parents.setdefault(child, []).append((self._group, origin))


def _syntax(cause: str, fix: str, origin: Origin) -> BadInput:
    return bad_input("syntax", f"invalid INI: {cause}", fix, origin)
