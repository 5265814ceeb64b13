"""Warns of an edit that takes away a name which clients send as `model`."""

from __future__ import annotations

import json
from collections.abc import Sequence

from infdeploy.findings import Findings
from infdeploy.planning.pins import flag_values
from infdeploy.planning.release import Release
from infdeploy.planning.steps import Step

# Engines differ in what they call these, and an edit may change the engine too.
NAME_FLAGS = ("served-model-name", "alias")
_ADAPTER_FLAGS = ("lora-modules", "lora-paths")


def warn_of_renames(steps: Sequence[Step], findings: Findings) -> None:
    """Compares the names that each service answers to now with those of its next release."""
    old_names: dict[str, list[str]] = {}
    for step in steps:
        if step.deployed and step.old_release and not step.old_release.is_follower:
            names = _names(
                step.old_release, step.deployed.model if step.deployed.probe.get("model_is_certain") else None
            )
            old_names.setdefault(step.service, []).extend(names)
    for step in steps:
        if step.action == "none" or not step.spec or not step.release or step.release.is_follower:
            continue
        new_names = _names(step.release, step.spec.command.served_name)
        flag = step.spec.engine.served_name_flag
        lost = [name for name in dict.fromkeys(old_names.get(step.service, ())) if name not in new_names]
        if not lost or not new_names:
            continue
        message = f'{step.service} will no longer answer to "{lost[0]}" as `model`; its name will be "{new_names[0]}"'
        fix = "move its clients first"
        if step.old_release and lost[0] in _adapters(step.old_release):
            fix = f"keep that adapter, or {fix}"
        elif flag:
            fix = f"keep the old name with `args: {{{flag}: {json.dumps(lost[0])}}}`, or {fix}"
        findings.warn("model-renamed", message, fix, step.spec.origin_of("model"))


def _names(release: Release, default: str | None) -> list[str]:
    """Lists the model's names, then its adapters'. `default` is its name when no flag gives one, if that is known."""
    given = [name for flag in NAME_FLAGS for value in flag_values(release.argv, flag) for name in value.split(",")]
    if not given and not default:
        return []
    return [*(given or [default or ""]), *_adapters(release)]


def _adapters(release: Release) -> list[str]:
    values = (value for flag in _ADAPTER_FLAGS for value in flag_values(release.argv, flag))
    return [value.partition("=")[0] for value in values if "=" in value and not value.startswith("{")]
