"""Reads templates. Every format yields the same `Template`, and nothing after this knows which it was."""

from __future__ import annotations

from typing import Any

from infdeploy.documents.tree import Table
from infdeploy.findings import Findings, Origin
from infdeploy.formats.json_template import read_json_template
from infdeploy.formats.placeholders import Lookup, Placeholders
from infdeploy.formats.template import Setting, Template

__all__ = ["Setting", "Template", "read_template"]


def read_template(document: Any, origin: Origin, lookup: Lookup, findings: Findings) -> Template | None:
    """None if it has errors. `lookup` gives the text for `${NAME}`."""
    if not isinstance(document, Table):
        findings.error("not-a-template", "a template is a mapping", 'start from {"engine": ..., "model": ...}', origin)
        return None
    errors_before = findings.errors_reported
    template = read_json_template(document, Placeholders(lookup, findings), findings)
    return template if findings.errors_reported == errors_before else None
