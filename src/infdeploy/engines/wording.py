"""Writes a setting as the words of a command line, in the form that its flag takes."""

from __future__ import annotations

import json
import math
import re

from infdeploy.documents.text import quoted
from infdeploy.documents.tree import Items, Located, Table
from infdeploy.engines.dialects import Dialect
from infdeploy.engines.flag_tables import Flag
from infdeploy.engines.roles import Engine
from infdeploy.findings import Findings
from infdeploy.formats.placeholders import PORT_MARK
from infdeploy.formats.template import Setting

_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)
_SIZE = re.compile(r"\d+(\.\d+)?[kmgtKMGT]i?|auto", re.ASCII)
_WANTED = {"integer": "a whole number", "number": "a number", "size": "a whole number, or one like 32k", "json": "JSON"}


class _Misfit(Exception):
    """Says that a value does not suit its flag. Its message is what the flag takes."""


def as_switch(value: object) -> bool | None:
    """Reads a value as true or false, or returns None. Variables and quotes turn a switch into text."""
    return value if isinstance(value, bool) else _SWITCH_WORDS.get(value.lower()) if isinstance(value, str) else None


def text_of(value: object, spelling: str | None) -> str:
    if isinstance(value, str):
        return value
    return spelling or json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def words_of(dialect: Dialect, setting: Setting, findings: Findings) -> list[str]:
    if setting.words is not None:
        return list(setting.words)
    _warn_of_traps_in_json(setting, setting.value, findings)
    if flag := dialect.table and dialect.table.get(setting.key):
        try:
            return _by_table(flag, setting)
        except _Misfit as misfit:
            if _suits(dialect.other_flag(setting.key), setting):
                return _by_habit(dialect.engine, setting)
            report = findings.error if dialect.is_exact else findings.warn
            message = f"{setting.flag} takes {misfit}, not {quoted(text_of(setting.value, setting.spelling))}"
            report("bad-flag", message, "correct the value; null removes a flag", setting.origin)
    if isinstance(setting.value, bool) and (setting.spelling or "true").lower() in ("on", "off"):
        message = f"YAML reads `{setting.spelling}` as {str(setting.value).lower()}, which makes {setting.key} a switch"
        fix = f'write {str(setting.value).lower()}, or "{setting.spelling}" for the word'
        findings.warn("yaml-boolean", message, fix, setting.origin)
    return _by_habit(dialect.engine, setting)


def _suits(flag: Flag | None, setting: Setting) -> bool:
    try:
        return flag is not None and _by_table(flag, setting) is not None
    except _Misfit:
        return False


def _items(setting: Setting) -> list[str]:
    spellings = setting.value.spellings if isinstance(setting.value, Items) else {}
    return [text_of(item, spellings.get(index)) for index, item in enumerate(setting.value)]


def _by_habit(engine: Engine, setting: Setting) -> list[str]:
    """Writes a flag that no table describes, in the way that the engine's flags usually go."""
    flag, value = setting.flag, setting.value
    if isinstance(value, bool) and (setting.key in engine.boolean_values or "." in setting.key):
        return [flag, str(value).lower()]
    if isinstance(value, bool):
        return [flag] if value else [f"--{engine.negation_prefix}{setting.key}"] if engine.negation_prefix else []
    if not isinstance(value, list):
        return [flag, text_of(value, setting.spelling)]
    if engine.command:
        return [flag, *_items(setting)] if value else []
    return [word for text in _items(setting) for word in (flag, text)]


def _by_table(flag: Flag, setting: Setting) -> list[str]:
    name, value = setting.flag, setting.value
    if flag.type == "switch":
        if as_switch(value) is None:
            raise _Misfit("true or false")
        return [name] if as_switch(value) else list(flag.off[:1])
    if isinstance(value, bool):
        return _for_boolean(flag, setting)
    if not isinstance(value, list) or (flag.type == "json" and not flag.takes):
        return [name, _typed(flag, text_of(value, setting.spelling))]
    texts = [_typed(flag, text) for text in _items(setting)]
    if flag.takes == "repeats":
        return [word for text in texts for word in (name, text)]
    if flag.takes not in ("many", "commas") and len(texts) > 1:
        raise _Misfit("one value")
    return [name, *([",".join(texts)] if flag.takes == "commas" else texts)] if texts else []


def _for_boolean(flag: Flag, setting: Setting) -> list[str]:
    """Writes a boolean for a flag that wants a word. YAML makes a boolean of `off` and `no`."""
    words = [word for word in flag.choices if as_switch(word) is setting.value]
    if words:
        return [setting.flag, words[0]]
    if flag.takes == "optional":
        return [setting.flag] if setting.value else []
    if flag.type == "text" and not flag.choices and (setting.spelling or "true").lower() not in ("true", "false"):
        return [setting.flag, str(setting.spelling)]
    raise _Misfit(_WANTED.get(flag.type, "a value"))


def _typed(flag: Flag, text: str) -> str:
    """Checks a value against its flag's type, and writes each number in one way: `010`, `"10"` and `1e1` are all 10."""
    if flag.type not in _WANTED or PORT_MARK in text or (flag.type == "size" and _SIZE.fullmatch(text)):
        return text
    if flag.type == "json":
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            raise _Misfit("a mapping, or JSON as text") from None
        return text
    number = float(text) if len(text) < 100 and _NUMBER.fullmatch(text.strip()) else math.nan
    if number.is_integer():
        return str(int(text) if text.lstrip("+-").isdigit() else int(number))
    if flag.type != "number" or not math.isfinite(number):
        raise _Misfit(_WANTED[flag.type])
    return repr(number)


def _warn_of_traps_in_json(setting: Setting, value: object, findings: Findings) -> None:
    """Warns of values in a mapping that YAML may have misread.

    Nothing says which type is meant, so YAML's reading stands.
    """
    if not isinstance(value, Located) or (value is setting.value and isinstance(value, Items)):
        return
    for key, item in (
        value.items() if isinstance(value, Table) else enumerate(value if isinstance(value, Items) else ())
    ):
        spelling = value.spellings.get(key, "")
        if re.fullmatch(r"0\d+|[\d:]+:\d+|yes|no|on|off", spelling, re.IGNORECASE):
            message = f"YAML reads `{spelling}` in {setting.flag} as {text_of(item, None)}"
            findings.warn("yaml-reading", message, "write it that way, or put it in quotes", value.origin_of(key))
        _warn_of_traps_in_json(setting, item, findings)
