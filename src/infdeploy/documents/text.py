"""Has the small text helpers that every reader uses."""

from __future__ import annotations

import json
import re

from infdeploy.documents.tree import Table
from infdeploy.findings import Findings, Origin

# Python can hold half of a surrogate pair, but cannot write it to a file or a terminal.
SURROGATE = re.compile("[\ud800-\udfff]")

_LONGEST_QUOTE = 80


def quoted(text: str) -> str:
    """Quotes text for a message, so that it is on one line, short, and safe to print."""
    short = text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."
    shown = json.dumps(short, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in shown)


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def put_once(table: Table, key: str, value: object, origin: Origin, spelling: str | None, findings: Findings) -> None:
    """Adds an entry to a table, and warns if the key is there already. The last one wins, as in Ansible."""
    if key in table:
        findings.warn(
            "duplicate-key",
            f"key {quoted(key)} is on line {table.origin_of(key).line} and again on line {origin.line}, which wins",
            "remove one of them",
            origin,
        )
    table.put(key, value, origin, spelling)
