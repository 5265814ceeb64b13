"""Reads an inventory written as YAML or JSON."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from infdeploy.documents.reading import parse_document
from infdeploy.documents.schema import check
from infdeploy.documents.tree import Items, Table
from infdeploy.findings import Origin, bad_input
from infdeploy.inventory.draft import Draft

DYNAMIC_FIX = "pass --dynamic to have your ansible-inventory read it, or list its hosts in a YAML or INI inventory"


def read_yaml(text: str, path: Path, draft: Draft) -> None:
    document = parse_document(text, path, draft.findings)
    if document is None:
        return
    if isinstance(document, Table) and isinstance(document.get("plugin"), str):
        message = "this configures an inventory plugin"
        raise bad_input("dynamic-inventory", message, DYNAMIC_FIX, document.origin_of("plugin"))
    if isinstance(document, Table) and isinstance(document.get("_meta"), Table) and "hostvars" in document["_meta"]:
        message = "this is the JSON of a dynamic inventory, not an inventory file"
        fix = "name the script that prints it, with --dynamic, or list its hosts in a YAML or INI inventory"
        raise bad_input("dynamic-inventory", message, fix, document.origin_of("_meta"))
    check(_outline_of_groups(document), "inventory", draft.findings, origin=Origin(path, 1))
    # What the schema refused is passed over, so that the problems in the rest are still found.
    if isinstance(document, Table):
        for name, body in document.items():
            _read_group(name, body, document.origin_of(name), draft)


def _read_group(name: str, body: object, origin: Origin, draft: Draft) -> None:
    draft.add_group(name, origin)
    if not isinstance(body, Table):
        return
    for section in body:
        entries = _entries(body, section)
        for key, value in entries.items():
            place = entries.origin_of(key)
            if section == "vars":
                draft.set_group_variable(name, key, value, place, entries.spellings.get(key))
            elif section == "hosts":
                draft.add_hosts(key, name, value if isinstance(value, Table) else Table(), place)
            elif section == "children":
                _read_group(key, value, place, draft)
                draft.add_child(name, key, place)


def _entries(body: Table, section: str) -> Table:
    """Returns the entries of a group's section. A single name may stand for a mapping with that one key."""
    value = body[section]
    if isinstance(value, Table):
        return value
    entries = Table()
    name = value if isinstance(value, str) else body.spellings.get(section)
    if name is not None:
        entries.put(str(name), None, body.origin_of(section))
    return entries


def _outline_of_groups(groups: object) -> Any:
    """Returns the groups without their variables, which are not checked until something uses them."""
    if not isinstance(groups, Table):
        return _emptied(groups)
    outline = Table(groups.origin)
    for name, body in groups.items():
        outline.put(name, _outline_of_group(body), groups.origin_of(name), groups.spellings.get(name))
    return outline


def _outline_of_group(body: object) -> Any:
    if not isinstance(body, Table):
        return _emptied(body)
    outline = Table(body.origin)
    for section, value in body.items():
        part = _outline_of_groups(value) if section == "children" else _emptied(value)
        if section == "hosts" and isinstance(value, Table):
            for host, variables in value.items():
                part.put(host, _emptied(variables), value.origin_of(host))
        outline.put(section, part, body.origin_of(section), body.spellings.get(section))
    return outline


def _emptied(value: object) -> Any:
    return type(value)(value.origin) if isinstance(value, Table | Items) else value
