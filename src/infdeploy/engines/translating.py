"""Translates a template's settings into one version's flags. Nothing is changed or dropped without a warning."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from infdeploy.documents.text import quoted
from infdeploy.engines.dialects import Dialect
from infdeploy.engines.flag_tables import Flag, read_flag_table
from infdeploy.engines.json_keys import unknown_keys
from infdeploy.engines.role_parts import RemovedFlag
from infdeploy.engines.wording import as_switch, text_of
from infdeploy.findings import Findings, did_you_mean
from infdeploy.formats.template import Setting, flag_key


def translate(dialect: Dialect, layers: Iterable[Iterable[Setting]], findings: Findings) -> list[Setting]:
    """Merges layers of settings into the flags of one version.

    A later layer's flag takes the place of an earlier one's, by whichever name.
    """
    translation = _Translation(dialect, findings)
    for rank, layer in enumerate(layers):
        for setting in layer:
            translation.add(setting, rank)
    return translation.finish()


class _Translation:
    def __init__(self, dialect: Dialect, findings: Findings) -> None:
        self._dialect, self._engine, self._findings = dialect, dialect.engine, findings
        # With a table of another version, the engine has the last word.
        self._object = findings.error if dialect.is_exact else findings.warn
        self._settings: dict[str, Setting] = {}
        self._ranks: dict[str, int] = {}

    def add(self, setting: Setting, rank: int) -> None:
        setting = self._by_full_name(setting)
        earlier = self._settings.get(setting.key)
        if earlier and self._ranks[setting.key] == rank and earlier.value != setting.value:
            message = f"{setting.flag} is set twice, under two names, and this one wins"
            self._findings.warn(
                "duplicate-flag", message, f"remove one; the other is at {earlier.origin}", setting.origin
            )
        self._put(setting, rank)

    def finish(self) -> list[Setting]:
        for key in [key for key in self._settings if key in self._engine.removed_flags]:
            self._replace_removed_flag(self._settings[key], self._engine.removed_flags[key])
        for key in [key for key in self._settings if "." in key]:
            self._fold_into_json(self._settings[key])
        for setting in list(self._settings.values()):
            if setting.value is not None and self._dialect.table:
                self._check(setting)
        return [setting for setting in self._settings.values() if setting.value is not None]

    def _put(self, setting: Setting, rank: int) -> None:
        if rank >= self._ranks.get(setting.key, 0):
            self._settings[setting.key], self._ranks[setting.key] = setting, rank

    def _take(self, setting: Setting) -> int:
        del self._settings[setting.key]
        return self._ranks.pop(setting.key)

    def _flag(self, key: str) -> Flag | None:
        return self._dialect.table.get(key) if self._dialect.table else None

    def _by_full_name(self, setting: Setting) -> Setting:
        # What follows a dot is a key of the flag's JSON, and keeps its underscores.
        written, dot, keys = setting.flag.partition(".")
        key = self._engine.aliases.get(flag_key(written), flag_key(written))
        table, switch = self._dialect.table, as_switch(setting.value)
        opposite = table and table.switched_off_by(key)
        if opposite and (switch is not None or setting.value is None):
            return Setting(f"--{opposite.name}", None if switch is None else not switch, setting.origin)
        if flag := self._flag(key):
            # A role's own name for a flag stays the same from version to version.
            preferred = self._engine.aliases.get(flag.name, flag.name)
            key = preferred if self._flag(preferred) is flag else flag.name
        is_short = not flag and (len(key) == 1 or written == f"-{key}")
        return replace(setting, flag=f"{'-' if is_short else '--'}{key}{dot}{keys}")

    def _is_gone(self, key: str, rule: RemovedFlag) -> bool:
        by_version = self._dialect.is_at_least(rule["since"]) if "since" in rule else None
        if by_version is None or self._dialect.is_exact:
            return self._dialect.table is not None and not self._flag(key)
        return by_version

    def _replace_removed_flag(self, setting: Setting, rule: RemovedFlag) -> None:
        if setting.value is None or not self._is_gone(setting.key, rule):
            return
        gone = f"{self._engine.title} {self._dialect.version or self._dialect.table_version} has no {setting.flag}"
        if "fix" in rule:
            if "since" in rule or not self._dialect.other_flag(setting.key):
                self._object("removed-flag", gone, rule["fix"], setting.origin)
            return
        rank = self._take(setting)
        targets = [replace(setting, flag=f"--{name}") for name in rule.get("to", ())]
        if "into" in rule:
            name = rule["into"].partition(".")[0]
            self._settings.setdefault(name, Setting(f"--{name}", {}, setting.origin))
            self._ranks.setdefault(name, rank)
            targets.append(replace(setting, flag=f"--{rule['into']}"))
        for old, new in rule.get("moves", {}).items() if as_switch(setting.value) else ():
            if old in self._settings and self._settings[old].value is not None:
                targets.append(replace(self._settings[old], flag=f"--{new}"))
                gone += f" to go with --{old}"
                rank = max(rank, self._take(self._settings[old]))
        for target in targets:
            self._put(target, rank)
        if targets:
            message = f"{gone}, so it is given {' and '.join(target.flag for target in targets)}"
            self._findings.warn("flag-translated", message, "the meaning is the same", setting.origin)
        elif setting.value is not False:
            why = rule.get("drop") or f"it did nothing without --{' or --'.join(rule.get('moves', ()))}"
            self._findings.warn("flag-dropped", f"{gone}, so it is left out: {why}", self._after_drop(), setting.origin)

    def _after_drop(self) -> str:
        return "remove it" if self._dialect.is_exact else "the server does the same without it"

    def _fold_into_json(self, setting: Setting) -> None:
        """Moves a `--flag.key value` into the JSON of `--flag`, all of which it would otherwise replace."""
        name, *keys = setting.flag.lstrip("-").split(".")
        whole = self._settings.get(name)
        value = _as_mapping(whole.value) if whole else None
        if whole and value is not None:
            self._take(setting)
            self._settings[name] = replace(whole, value=_with_entry(value, keys, setting.value))

    def _check(self, setting: Setting) -> None:
        flag = self._flag(setting.key) or self._flag(setting.key.partition(".")[0])
        other = self._dialect.other_flag(setting.key.partition(".")[0])
        if flag is None:
            if setting.key not in self._engine.removed_flags and not other:
                self._object(
                    "unknown-flag", f"{self._dialect} has no {setting.flag}", self._hint(setting), setting.origin
                )
            return
        if flag.deprecated:
            fix = f"use {flag.successor}" if flag.successor else "a later version may refuse it"
            self._findings.warn(
                "deprecated-flag", f"{setting.flag} is deprecated in {self._dialect}", fix, setting.origin
            )
        self._check_keys(setting, flag, other)
        plugin = self._settings.get(self._engine.plugin_flags.get(setting.key, ""))
        if flag.choices and not (plugin and plugin.value) and not isinstance(setting.value, bool):
            for item in setting.value if isinstance(setting.value, list) else [setting.value]:
                word = text_of(item, setting.spelling)
                if word not in flag.choices:
                    self._replace_value(setting, flag, word)

    def _check_keys(self, setting: Setting, flag: Flag, other: Flag | None) -> None:
        dotted = setting.flag.split(".")[1:]
        value = _with_entry({}, dotted, setting.value) if dotted else _as_mapping(setting.value)
        if other and not other.keys:
            return
        known = {*flag.keys, *(other.keys if other else ())} if flag.keys else set()
        for path, siblings, origin in unknown_keys(known, value, setting.origin):
            fix = self._removal(f"{flag.name}.{path}")
            if close := did_you_mean(path.rpartition(".")[2], siblings, ""):
                fix = f"{close} If not, {fix}"
            self._object("unknown-flag-key", f"{self._dialect} has no key {quoted(path)} in --{flag.name}", fix, origin)

    def _removal(self, key: str) -> str:
        """Advises removing a setting only where the version surely lacks it."""
        if self._dialect.is_exact:
            return f"remove it, as with `{key}: null` in `args`"
        return "check it against the manual of the version that runs"

    def _hint(self, setting: Setting) -> str:
        assert self._dialect.table
        names = self._dialect.table.flags
        others = [
            version for version, path in self._engine.flag_tables.items() if read_flag_table(path).get(setting.key)
        ]
        if not self._dialect.is_exact:
            having = f"; it is in {', '.join(sorted(others))}" if others else ""
            return did_you_mean(setting.key, () if others else names, self._removal(setting.key) + having)
        if others:
            return f"remove it, or run a version that has it ({', '.join(sorted(others))})"
        if longer := [f"--{name}" for name in names if name.startswith(setting.key)]:
            return f"write the whole name: {', '.join(longer[:6])}"
        return did_you_mean(setting.key, names, f"remove it; {self._for_own_build()}")

    def _for_own_build(self) -> str:
        return f'for a fork or a plug-in, set the service\'s engine_version to "{self._dialect.table_version}+custom"'

    def _replace_value(self, setting: Setting, flag: Flag, word: str) -> None:
        lacks = f"{self._dialect} has no {setting.flag} {quoted(word)}"
        respelt = next((choice for choice in flag.choices if flag_key(choice).lower() == flag_key(word).lower()), None)
        rule = {"to": respelt} if respelt else self._engine.removed_values.get(setting.key, {}).get(word.lower(), {})
        target = Setting(f"--{rule.get('flag', setting.key)}", rule.get("to"), setting.origin)
        accepting = self._flag(target.key)
        other = self._dialect.other_flag(setting.key)
        may_have = other is not None and (not other.choices or word in other.choices)
        if isinstance(setting.value, list) or not ("drop" in rule or (accepting and target.value in accepting.choices)):
            if may_have:
                return
            fix = rule.get("fix") or f"{did_you_mean(word, flag.choices)} ({self._for_own_build()})"
            self._object("bad-flag-value", lacks, fix, setting.origin)
        elif "drop" in rule or (target.key != setting.key and target.key in self._settings):
            self._take(setting)
            why = rule.get("drop") or f"{target.flag} says that"
            self._findings.warn(
                "flag-dropped", f"{lacks}, so it is left out: {why}", self._after_drop(), setting.origin
            )
        else:
            self._put(target, self._ranks[setting.key] if target.key == setting.key else self._take(setting))
            # Another case is no news.
            if target.key != setting.key or target.value.lower() != word.lower():
                message = f"{lacks}, so it is given {target.flag} {target.value}"
                self._findings.warn("flag-translated", message, "the meaning is the same", setting.origin)


def _as_mapping(value: object) -> Mapping[str, Any] | None:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _with_entry(mapping: Mapping[str, object], keys: list[str], value: object) -> dict[str, Any]:
    key, *deeper = keys
    entry = _with_entry(_as_mapping(mapping.get(key)) or {}, deeper, value) if deeper else value
    return {name: item for name, item in {**mapping, key: entry}.items() if name != key or item is not None}
