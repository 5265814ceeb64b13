"""Applies a role's rules for flags: who may set them, which go together, and how many GPUs they add up to."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from infdeploy.engines.roles import Engine
from infdeploy.findings import Findings, Origin
from infdeploy.formats.template import Setting, Template


@dataclass(frozen=True)
class Given:
    """Is a flag that is on the command line."""

    values: tuple[str, ...]
    origin: Origin


def without_reserved_flags(
    engine: Engine, template: Template, settings: Iterable[Setting], findings: Findings
) -> list[Setting]:
    owners: dict[str | None, str] = {"api-key": "api_key", "admin-api-key": "secrets", "hf-token": "secrets"}
    if not template.command:
        owners |= {"host": "bind", engine.host_flag: "bind", engine.port_flag: "port"}
        owners |= dict.fromkeys(("model", engine.model_flag, engine.hub_model_flag), "model")
    if template.config is not None:
        owners[engine.api_key.get("config_flag")] = "config"
    kept = []
    for setting in settings:
        owner = owners.get(setting.key)
        if owner is None:
            kept.append(setting)
            continue
        why = (
            "would show a secret to every user of the host"
            if owner in ("api_key", "secrets")
            else "is set by infdeploy"
        )
        findings.error("reserved-flag", f"--{setting.key} {why}", f"use the service's `{owner}`", setting.origin)
    return kept


def check_together(engine: Engine, given: Mapping[str, Given], findings: Findings) -> None:
    for switch, needed in engine.requires.items():
        if switch in given and needed not in given:
            findings.error("bad-flag", f"--{switch} needs --{needed}", "add it", given[switch].origin)
    for key in given.keys() & set(engine.fractions):
        text = " ".join(given[key].values)
        if not _is_fraction(text):
            fix = "give it a fraction above 0 and up to 1, such as 0.9"
            findings.error("bad-flag", f"--{key} is {text}", fix, given[key].origin)
    shared = {key: engine.parallelism[0] for key, switch in engine.shared_parallelism.items() if switch in given}
    for key, other in {**engine.divisors, **shared}.items():
        part, whole = _size(key, given, findings), _size(other, given, findings)
        if whole % part:
            message = f"--{key} {part} splits the GPUs of --{other} {whole}, and does not divide them"
            findings.error("bad-flag", message, f"make --{other} a multiple of it", given[key].origin)


def count_gpus(engine: Engine, template: Template, given: Mapping[str, Given], findings: Findings) -> int:
    """Counts the GPUs that one replica needs on one host."""
    keys = [key for key in engine.parallelism if key in given and engine.shared_parallelism.get(key) not in given]
    total = math.prod(_size(key, given, findings) for key in keys)
    if template.gpus is not None:
        return template.gpus if isinstance(template.gpus, int) else len(template.gpus)
    if engine.uses_every_gpu and not keys and template.requirements.gpus:
        return template.requirements.gpus
    if not engine.parallelism:
        return int(bool(template.gpu_types))
    nodes = _size(engine.nodes_flag or "", given, findings)
    if nodes > 1:
        origin = given[engine.nodes_flag or ""].origin
        if total % nodes:
            message = f"the engine's parallelism uses {total} GPU(s), which {nodes} nodes cannot share evenly"
            findings.error("bad-flag", message, f"make --{engine.parallelism[0]} count the GPUs of all nodes", origin)
        for key in engine.shared_parallelism.keys() & keys:
            if _size(key, given, findings) > 1:
                fix = f"use `replicas`, or add --{engine.shared_parallelism[key]}"
                findings.error("bad-flag", f"--{key} by itself cannot span nodes", fix, origin)
    return math.ceil(total / nodes)


def _size(key: str, given: Mapping[str, Given], findings: Findings) -> int:
    text = " ".join(given[key].values) if key in given else "1"
    if text.isascii() and text.isdigit() and len(text) < 5 and 0 < int(text) <= 1024:
        return int(text)
    findings.error("bad-flag", f"--{key} is {text}", "give it a number from 1 to 1024", given[key].origin)
    return 1


def _is_fraction(text: str) -> bool:
    try:
        return 0 < float(text) <= 1
    except ValueError:
        return False
