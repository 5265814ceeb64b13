"""Reads an engine's arguments as settings with their full names. It is the reverse of `engines/wording.py`."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from infdeploy.engines.dialects import Dialect
from infdeploy.engines.flag_tables import Flag, read_flag_table
from infdeploy.engines.wording import as_switch
from infdeploy.formats.template import flag_key
from infdeploy.importing.unknowns import UNKNOWN

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=|$)", re.ASCII)


@dataclass
class Arguments:
    # Each value is a switch, text or a list of texts.
    flags: dict[str, Any] = field(default_factory=dict)
    # The words that are no flag's value.
    operands: list[str] = field(default_factory=list)
    # Flags that were given again with another value, which counts.
    repeated: list[str] = field(default_factory=list)

    def take(self, *names: str | None) -> Any:
        """Removes all of these flags, and returns the value of the first that was there."""
        values = [self.flags.pop(name) for name in names if name and name in self.flags]
        return values[0] if values else None


def is_flag(word: str) -> bool:
    return bool(_FLAG.match(word))


def read_arguments(words: Sequence[str], dialect: Dialect) -> Arguments:
    arguments, waiting = Arguments(), list(words)
    while waiting:
        word = waiting.pop(0)
        if not is_flag(word):
            if word != "--":
                arguments.operands.append(word)
            continue
        written, has_value, attached = word.partition("=")
        if level := re.fullmatch(r"-O(\d?)", written):
            written, has_value, attached = "--optimization-level", level[1] or has_value, level[1] or attached
        name, flag, is_on = _identify(written, dialect)
        values = [attached] if has_value else []
        while waiting and not has_value and _takes(flag, values, waiting[0]):
            values.append(waiting.pop(0))
        _put(arguments, name, flag, _value(flag, values, is_on))
    return arguments


def typed(value: object) -> Any:
    """Turns text into a number or a JSON object, where that changes nothing for the engine."""
    if isinstance(value, list):
        return [item if str(item).startswith("{") else typed(item) for item in value]
    if not isinstance(value, str) or UNKNOWN.search(value):
        return value
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value):
        return int(value)
    if re.fullmatch(r"-?[0-9]\.[0-9]{0,8}[1-9]|[0-9]\.0", value) and repr(float(value)) == value:
        return float(value)
    try:
        parsed = json.loads(value) if value.lstrip().startswith("{") else None
        # Half a surrogate pair, or a NaN, could not be written back.
        json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return value
    return parsed or value


def _identify(written: str, dialect: Dialect) -> tuple[str, Flag | None, bool]:
    """Returns a flag's full name, what the tables say of it, and False for a spelling that switches it off."""
    engine, (head, dot, keys) = dialect.engine, written.partition(".")
    key = engine.aliases.get(flag_key(head), flag_key(head))
    tables = [*filter(None, [dialect.table]), *map(read_flag_table, engine.flag_tables.values())]
    flag = next(filter(None, (table.get(key) for table in tables)), None)
    opposite = next(filter(None, (table.switched_off_by(key) for table in tables)), None)
    if not flag and not opposite and engine.packages and dialect.table and head.startswith("--"):
        # argparse takes any prefix that fits one flag.
        longer = [one for name, one in dialect.table.flags.items() if name.startswith(key)]
        flag = longer[0] if len(longer) == 1 and key not in engine.removed_flags else None
    if known := flag or opposite:
        name = engine.aliases.get(known.name, known.name)
        return (name + dot + keys, Flag(name), True) if dot else (name, known, flag is not None)
    is_short = not head.startswith("--") and key == flag_key(head)
    return (head if is_short else key) + dot + keys, None, True


def _takes(flag: Flag | None, values: Sequence[str], word: str) -> bool:
    if is_flag(word) or (flag and flag.type == "switch"):
        return False
    # After a first value, an unset variable more likely held further flags.
    return not values or ((flag is None or flag.takes == "many") and not UNKNOWN.fullmatch(word))


def _value(flag: Flag | None, values: list[str], is_on: bool) -> Any:
    if flag and flag.type == "switch":
        return is_on == (not values or as_switch(values[0]) is not False)
    # Older builds of llama.cpp had --flash-attn as a switch.
    if not values:
        return "on" if flag and "on" in flag.choices else True
    return values[0] if len(values) == 1 else values


def _put(arguments: Arguments, name: str, flag: Flag | None, value: object) -> None:
    earlier = arguments.flags.get(name, value)
    if name in arguments.flags and flag and flag.takes in ("repeats", "commas"):
        value = [*(earlier if isinstance(earlier, list) else [earlier]), value]
    elif earlier != value:
        arguments.repeated.append(name)
    arguments.flags[name] = value
