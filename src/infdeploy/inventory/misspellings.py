"""Warns of misspellings of our variables. An inventory may hold any variable, so they would pass in silence."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from functools import cache

from infdeploy.documents.schema_files import reference_to, resolve
from infdeploy.documents.text import quoted
from infdeploy.documents.tree import Table
from infdeploy.findings import Findings


def warn_of_misspellings(tables: Iterable[Table], findings: Findings) -> None:
    for table in tables:
        for name in table:
            if meant := _meant_by(name):
                message = f"variable {quoted(name)} means nothing to infdeploy"
                findings.warn("unknown-variable", message, f'did you mean "{meant}"?', table.origin_of(name))


@cache
def _meant_by(name: str) -> str | None:
    known = resolve(reference_to("inventory", "/$defs/variables"))["properties"]
    if name in known:
        return None
    folded = name.lower().replace("-", "_")
    # Ansible has hundreds of variables that resemble each other, so only ours are matched loosely.
    close = difflib.get_close_matches(folded, known, n=1, cutoff=0.9 if folded.startswith("inf") else 1)
    return close[0] if close else None
