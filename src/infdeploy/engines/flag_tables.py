"""Reads which flags one version of an engine accepts.

`scripts/flag_tables.py` writes these tables, as a role's `flags/VERSION.json`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from infdeploy.documents.reading import read_text
from infdeploy.findings import Origin, bad_input
from infdeploy.formats.template import flag_key


@dataclass(frozen=True)
class Flag:
    """Describes one flag that an engine accepts."""

    name: str
    # switch, integer, number, size (32k), json or text.
    type: str = "text"
    # How it takes a list: many, repeats or commas. Or optional, if its one value can be left out.
    takes: str | None = None
    choices: Sequence[str] = ()
    aliases: Sequence[str] = ()
    # The spellings that switch it off.
    off: Sequence[str] = ()
    # Accepted, though the engine's help leaves it out.
    unlisted: bool = False
    deprecated: bool = False
    successor: str | None = None
    # The only keys that its JSON may have, with a dot for those of a mapping inside it. Empty: any.
    keys: Sequence[str] = ()


class FlagTable:
    def __init__(self, flags: Mapping[str, Flag]) -> None:
        self.flags = flags
        self._opposites = {flag_key(name): flag for flag in flags.values() for name in flag.off}
        self._by_key = {flag_key(name): flag for flag in flags.values() for name in flag.aliases}
        self._by_key |= {flag_key(name): flag for name, flag in flags.items()}

    def get(self, key: str) -> Flag | None:
        return self._by_key.get(key)

    def switched_off_by(self, key: str) -> Flag | None:
        return None if key in self._by_key else self._opposites.get(key)


@cache
def read_flag_table(path: Path) -> FlagTable:
    try:
        return FlagTable({name: Flag(name, **entry) for name, entry in json.loads(read_text(path)).items()})
    except (ValueError, TypeError, AttributeError) as error:
        fix = 'write {"FLAG": {"type": "integer"}, ...}, as the built-in roles do'
        raise bad_input("bad-role-file", f"this is no flag table: {error}", fix, Origin(path)) from None
