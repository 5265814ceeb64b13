"""Reads the values of `-e` as Ansible does: `NAME=VALUE ...`, a JSON or YAML mapping, or `@FILE`."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from infdeploy.documents.reading import parse_document
from infdeploy.documents.tree import Table
from infdeploy.documents.vault import Vault
from infdeploy.findings import NOWHERE, Findings, bad_input

_PAIR = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


def read_extra_vars(
    given: Mapping[str, object] | Sequence[str], findings: Findings, vault: Vault | None = None
) -> Table:
    extra = Table()
    for text in [json.dumps(dict(given), default=str)] if isinstance(given, Mapping) else given:
        if text.startswith("@"):
            values = (vault or Vault()).read_variables(Path(text[1:]).expanduser(), findings)
        else:
            values = parse_document(text, None, findings) if text.lstrip().startswith("{") else _pairs(text)
        if not isinstance(values, Table) or re.search("[\0\ud800-\udfff]", text):
            raise bad_input("bad-extra-vars", "cannot read a value of -e", "write NAME=VALUE, a mapping or @FILE")
        extra.overlay(values)
    return extra


def _pairs(text: str) -> Table | None:
    whole = _PAIR.fullmatch(text)
    if whole is None:
        return None
    try:
        split = [_PAIR.fullmatch(word) for word in shlex.split(text)]
    except ValueError:
        split = [None]
    # Anything but several pairs, or one in quotes, is one value with its spaces, quotes and backslashes.
    is_list = all(split) and (len(split) > 1 or whole[2][:1] in ("'", '"'))
    pairs = Table()
    for pair in filter(None, split if is_list else [whole]):
        pairs.put(pair[1], pair[2], NOWHERE)
    return pairs
