"""Fills in `${NAME}` in a template."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from infdeploy.documents.tree import Items, Table
from infdeploy.findings import Findings, Origin

Lookup = Callable[[str], str | None]

_PLACEHOLDER = re.compile(r"\$\$\{|\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
# These two wait for a replica to be placed. No file can hold the marks, since readers refuse lone surrogates.
HOST_MARK, PORT_MARK = "\udc01", "\udc02"
# Folders on the host: the login user's home, the shipped files, and one that the server can write to.
HOME_MARK, FILES_MARK, STATE_MARK = "\udc03", "\udc04", "\udc05"


class Placeholders:
    def __init__(self, lookup: Lookup, findings: Findings) -> None:
        self._lookup, self._findings = lookup, findings

    def fill_text(self, text: str, origin: Origin) -> str:
        def replacement(found: re.Match[str]) -> str:
            name = found[1]
            if name is None:
                return "${"
            value = {"HOST": HOST_MARK, "PORT": PORT_MARK}.get(name) or self._lookup(name)
            if value is None:
                fix = f"pass -e {name}=..., set it in the inventory, or write $${{ for a literal ${{"
                self._findings.error("unfilled-placeholder", f"nothing fills ${{{name}}}", fix, origin)
                return found[0]
            return value

        return _PLACEHOLDER.sub(replacement, text)

    def fill(self, value: object, origin: Origin, leave: Callable[[Table, str], bool]) -> Any:
        """Returns a filled copy, but for the entries that `leave` picks."""
        if isinstance(value, Table):
            table = Table(value.origin)
            for key, item in value.items():
                filled = item if leave(value, key) else self.fill(item, value.origin_of(key), leave)
                table.put(key, filled, value.origin_of(key), value.spellings.get(key))
            return table
        if isinstance(value, Items):
            items = Items(value.origin)
            for index, item in enumerate(value):
                items.add(
                    self.fill(item, value.origin_of(index), leave), value.origin_of(index), value.spellings.get(index)
                )
            return items
        return self.fill_text(value, origin) if isinstance(value, str) else value


def fill_address(text: str, host: str, port: int) -> str:
    return text.replace(HOST_MARK, host).replace(PORT_MARK, str(port))


def mark_home(path: str) -> str:
    """Replaces a leading `~` with the mark for the home folder, as no shell will be there to expand it."""
    return HOME_MARK + path[1:] if path.startswith("~/") else path


def fill_folders(text: str, home: str, files: str, state: str) -> str:
    return text.replace(HOME_MARK, home).replace(FILES_MARK, files).replace(STATE_MARK, state)
