"""Finds an inventory's files and tells their forms apart."""

from __future__ import annotations

import os
import re
from pathlib import Path

from infdeploy.documents.reading import VAULT_HEADER, read_text
from infdeploy.documents.tree import Table
from infdeploy.findings import NOWHERE, BadInput, Origin, bad_input
from infdeploy.inventory.draft import Draft
from infdeploy.inventory.folders import files_under
from infdeploy.inventory.ini_source import SECTION, is_comment, read_ini
from infdeploy.inventory.yaml_source import STATIC_FIX, read_yaml

_IGNORED_NAMES = ("group_vars", "host_vars", "vars_plugins")
_IGNORED_ENDINGS = (".bak", ".cfg", ".md", ".orig", ".pyc", ".pyo", ".retry", ".rpm", ".rst", ".swp", ".txt")
_YAML_OPENING = re.compile(r"---|%YAML|\{|//|/\*|- |[^\s=:]+\s*:(\s|$)")
_HOST_WITH_VARIABLE = re.compile(r"\S*[^\s:]\s+\w+=")


def read_source(source: Path, draft: Draft) -> Path | None:
    """Adds a file, a folder or a list such as `gpu1,gpu2` to the draft. Returns the folder of its variables."""
    if os.path.isdir(source):
        for path in files_under(source, _is_inventory, draft.findings):
            _read_file(path, draft)
        return source
    if "," in source.name and not os.path.exists(source) and len(source.parts) == 1:
        for entry in filter(None, map(str.strip, source.name.split(","))):
            draft.add_hosts(entry, "ungrouped", Table(), NOWHERE)
        return None
    _read_file(source, draft)
    return source.parent


def _is_inventory(path: Path) -> bool:
    return path.name not in _IGNORED_NAMES and not path.name.endswith(_IGNORED_ENDINGS)


def _read_file(path: Path, draft: Draft) -> None:
    try:
        text = read_text(path)
        _refuse_other_forms(text, path)
        read = read_ini if _is_ini(text, path) else read_yaml
        read(text, path, draft)
    except BadInput as error:
        draft.findings.extend(error.findings)


def _refuse_other_forms(text: str, path: Path) -> None:
    # The executable bit alone says little: on a Windows share every file has it.
    if path.suffix in (".py", ".sh") or (text.startswith("#!") and os.access(path, os.X_OK)):
        message = "this is an inventory script, and infdeploy runs none"
        raise bad_input("dynamic-inventory", message, STATIC_FIX, Origin(path, 1))
    if path.suffix == ".toml":
        raise bad_input("unsupported-inventory", "TOML inventories are not read", STATIC_FIX, Origin(path, 1))


def _is_ini(text: str, path: Path) -> bool:
    first = next((line for line in map(str.strip, text.split("\n")) if not is_comment(line)), "")
    suffix = path.suffix.lower()
    if first.startswith(VAULT_HEADER) or suffix == ".json":
        return False
    if suffix in (".yml", ".yaml"):
        return bool(SECTION.fullmatch(first) or _HOST_WITH_VARIABLE.match(first))
    return suffix == ".ini" or not _YAML_OPENING.match(first)
