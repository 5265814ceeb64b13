"""An engine's command line, from its role, a template and a service's `args`."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from infdeploy.documents.tree import Items, Table
from infdeploy.engines.roles import Engine
from infdeploy.findings import Findings
from infdeploy.formats.placeholders import HOST_MARK, PORT_MARK, fill_address
from infdeploy.formats.template import Setting, Template, flag_key


@dataclass(frozen=True)
class Command:
    """What to run, but for the address, which each replica fills in."""

    words: tuple[str, ...]
    # The flag that names the private file with the API key, if the engine takes it that way.
    key_file_flag: str | None
    gpus: int
    # The name that requests must carry, if the role can tell.
    served_name: str | None

    def argv(self, host: str, port: int, key_file: str | None = None) -> list[str]:
        key = [self.key_file_flag, key_file] if self.key_file_flag and key_file else []
        return [*(fill_address(word, host, port) for word in self.words), *key]


def build_command(
    engine: Engine, template: Template, model: str, args: Table, executable: str | None, findings: Findings
) -> Command:
    layers = [_from_table(engine.args, findings), template.settings, _from_table(args, findings)]
    settings = _overlay(engine, layers)
    _refuse_reserved_flags(engine, template, settings, findings)
    by_key = {setting.key: setting for setting in settings}

    program = list(template.command or engine.command)
    if executable:
        is_python = PurePosixPath(executable).name.startswith("python")
        program = [executable, *(engine.python_command if is_python and engine.python_command else program)[1:]]
    if template.command:
        head = [*filter(None, [template.model_flag]), model]
    else:
        address = [_dashed(engine.host_flag), HOST_MARK, _dashed(engine.port_flag), PORT_MARK]
        head = [*([_dashed(engine.model_flag)] if engine.model_flag else []), model, *address]

    renamed = by_key.get(engine.served_name_flag or "")
    return Command(
        words=(*program, *head, *(word for setting in settings for word in _words(engine, setting))),
        key_file_flag=_dashed(engine.api_key["config_flag"]) if "config_flag" in engine.api_key else None,
        gpus=_gpus(engine, by_key, findings) if engine.parallelism else int(bool(template.gpu_types)),
        served_name=(_words(engine, renamed)[1:] or [model])[0]
        if renamed
        else model
        if engine.served_name_flag
        else None,
    )


def _from_table(args: Table, findings: Findings) -> list[Setting]:
    settings = []
    for flag, value in args.items():
        spelling, origin = args.spellings.get(flag), args.origin_of(flag)
        if isinstance(value, bool) and spelling and spelling.lower() in ("on", "off"):
            message = f"YAML reads `{spelling}` as {str(value).lower()}, which makes {flag} a switch"
            findings.warn("yaml-boolean", message, f'write {str(value).lower()}, or "{spelling}" for the word', origin)
        settings.append(Setting(_dashed(flag), value, origin, spelling))
    return settings


def _overlay(engine: Engine, layers: Iterable[Iterable[Setting]]) -> list[Setting]:
    """A later layer's flag takes the place of every earlier use of it."""
    merged: dict[str, list[Setting]] = {}
    for layer in layers:
        own: dict[str, list[Setting]] = {}
        for setting in layer:
            if engine.command:
                setting = replace(setting, flag=_dashed(engine.aliases.get(setting.key, _hyphenated(setting.flag))))
            elif setting.key in merged:
                # A custom engine's template knows how the flag is spelt.
                setting = replace(setting, flag=merged[setting.key][0].flag)
            own.setdefault(setting.key, []).append(setting)
        merged.update(own)
    return [setting for group in merged.values() for setting in group if setting.value is not None]


def _refuse_reserved_flags(engine: Engine, template: Template, settings: list[Setting], findings: Findings) -> None:
    owners = {"api-key": "api_key", "hf-token": "secrets"}
    if not template.command:
        owners |= {engine.host_flag: "bind", engine.port_flag: "port", engine.model_flag or "model": "model"}
    for setting in settings:
        if setting.key in owners:
            secret = owners[setting.key] in ("api_key", "secrets")
            why = "would show a secret to every user of the host" if secret else "is set by infdeploy"
            fix = f"use the service's `{owners[setting.key]}`"
            findings.error("reserved-flag", f"--{setting.key} {why}", fix, setting.origin)


def _words(engine: Engine, setting: Setting) -> list[str]:
    if setting.words is not None:
        return list(setting.words)
    flag, value = setting.flag, setting.value
    if value is True:
        return [flag]
    if value is False:
        return [f"--{engine.negation_prefix}{setting.key}"] if engine.negation_prefix else []
    if isinstance(value, list):
        spellings = value.spellings if isinstance(value, Items) else {}
        texts = [_text(item, spellings.get(index)) for index, item in enumerate(value)]
        if engine.command:
            return [flag, *texts] if texts else []
        return [word for text in texts for word in (flag, text)]
    return [flag, _text(value, setting.spelling)]


def _text(value: Any, spelling: str | None) -> str:
    if isinstance(value, str):
        return value
    return spelling or json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def _gpus(engine: Engine, settings: dict[str, Setting], findings: Findings) -> int:
    sizes = []
    for key in engine.parallelism:
        switch = settings.get(engine.shared_parallelism.get(key, ""))
        if key not in settings or (switch and switch.value):
            continue
        text = str(settings[key].value)
        if text.isascii() and text.isdigit() and 0 < int(text[:5]) <= 1024:
            sizes.append(int(text))
        else:
            findings.error("bad-flag", f"--{key} is {text}", "give it a number from 1 to 1024", settings[key].origin)
    return math.prod(sizes)


def _dashed(flag: str) -> str:
    return flag if flag.startswith("-") else f"-{flag}" if len(flag) == 1 else f"--{flag}"


def _hyphenated(flag: str) -> str:
    """What follows a dot is a key of the flag's JSON value, and keeps its underscores."""
    name, dot, rest = flag.partition(".")
    return name[: len(name) - len(name.lstrip("-"))] + flag_key(name) + dot + rest
