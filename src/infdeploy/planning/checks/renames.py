"""Warns of an edit that takes away a name which clients send as `model`."""

from __future__ import annotations

import json
from collections.abc import Sequence

from infdeploy.engines.model_names import adapter_names, model_names
from infdeploy.findings import Findings
from infdeploy.planning.steps import Step


def present_names(steps: Sequence[Step]) -> dict[str, list[str]]:
    """Returns the names that each service's replicas answer to now."""
    old_names: dict[str, list[str]] = {}
    for step in steps:
        if step.deployed and step.old_release and not step.old_release.is_follower:
            is_certain = step.deployed.probe and step.deployed.probe["model_is_certain"]
            names = model_names(step.old_release.argv, step.deployed.model if is_certain else None)
            old_names.setdefault(step.service, []).extend(names)
    return old_names


def warn_of_renames(steps: Sequence[Step], findings: Findings) -> None:
    """Compares the names that each service answers to now with those of its next release."""
    old_names = present_names(steps)
    for step in steps:
        if step.action == "none" or not step.spec or not step.release or step.release.is_follower:
            continue
        new_names = model_names(step.release.argv, step.spec.command.served_name)
        flag = step.spec.engine.served_name_flag
        lost = [name for name in dict.fromkeys(old_names.get(step.service, ())) if name not in new_names]
        if not lost or not new_names:
            continue
        message = f'{step.service} will no longer answer to "{lost[0]}" as `model`; its name will be "{new_names[0]}"'
        fix = "move its clients first"
        if step.old_release and lost[0] in adapter_names(step.old_release.argv):
            fix = f"keep that adapter, or {fix}"
        elif flag:
            fix = f"keep the old name with `args: {{{flag}: {json.dumps(lost[0])}}}`, or {fix}"
        findings.warn("model-renamed", message, fix, step.spec.origin_of("model"))
