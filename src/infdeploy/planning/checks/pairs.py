"""Refuses a change to one side of a prefill and decode pair that cannot be rolled out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from infdeploy.findings import Findings

if TYPE_CHECKING:
    from infdeploy.planning.steps import Step


def check_pairs(steps: Sequence[Step], findings: Findings) -> None:
    for step in steps:
        if step.spec and (change := _what_cannot_roll(step)):
            message = f"{step.service} cannot roll to {change}, as its old and new replicas could not work together"
            fix = "deploy it under new names beside the old, or accept an outage and run `down` on both sides first"
            findings.error("cannot-roll", message, fix, step.spec.origin_of("name"))


def _what_cannot_roll(step: Step) -> str | None:
    assert step.spec
    if not step.deployed or not step.deployed.probe:
        return None
    old, new = step.deployed.probe.get("pairing"), step.spec.probe.pairing
    if not new:
        return "serving alone" if old else None
    if not old or old["side"] != new["side"]:
        return f"being the {new['side']} side of a pair"
    if not step.deployed.running:
        return None
    had_key = bool(step.old_release and step.old_release.api_key)
    if had_key != bool(step.spec.api_key) or "the secret api_key changed" in step.reasons:
        return "another first `api_key`"
    changed = [what for what, value in new["shared"].items() if old["shared"].get(what, value) != value]
    return f"another value of {changed[0]}" if changed else None
