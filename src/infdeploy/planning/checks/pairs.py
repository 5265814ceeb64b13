"""What the plan of a prefill and decode pair has to hold to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from infdeploy.findings import Findings
from infdeploy.planning.facts.host import HostFacts

if TYPE_CHECKING:
    from infdeploy.planning.steps import Step


def check_pairs(
    steps: Sequence[Step], by_host: Mapping[str, Mapping[str, Step]], facts: Mapping[str, HostFacts], findings: Findings
) -> None:
    for step in steps:
        if step.spec and step.spec.probe.bootstrap_port:
            port = step.spec.probe.bootstrap_port + step.slot
            _check_bootstrap_port(step, port, by_host[step.host], facts[step.host], findings)
        if step.spec and (change := _what_cannot_roll(step)):
            message = f"{step.service} cannot roll to {change}, as its old and new replicas could not work together"
            fix = "deploy it under new names beside the old, or accept an outage and run `down` on both sides first"
            findings.error("cannot-roll", message, fix, step.spec.origin_of("name"))


def _what_cannot_roll(step: Step) -> str | None:
    assert step.spec
    if not step.deployed or not step.deployed.probe:
        return None
    old, new = step.deployed.probe.get("pairing") or {}, step.spec.probe.pairing or {}
    if old.get("side") != new.get("side"):
        return f"being the {new['side']} side of a pair" if new else "serving alone"
    if not new or not step.deployed.running:
        return None
    had_key = bool(step.old_release and step.old_release.api_key)
    if had_key != bool(step.spec.api_key) or "the secret api_key changed" in step.reasons:
        return "another first `api_key`"
    changed = [what for what, value in new["shared"].items() if old["shared"].get(what, value) != value]
    return f"another value of {changed[0]}" if changed else None


def _check_bootstrap_port(
    step: Step, port: int, planned: Mapping[str, Step], facts: HostFacts, findings: Findings
) -> None:
    assert step.spec
    holders = [
        one.name
        for one in planned.values()
        if one.release and one.spec and one.name != step.name
        if port in (one.release.port, one.spec.probe.bootstrap_port and one.spec.probe.bootstrap_port + one.slot)
    ]
    if not (step.deployed and step.deployed.running):
        holders += [listener.holder for listener in facts.listeners if listener.port == port]
    if holders:
        message = f"{step.host}: {step.name} needs the bootstrap port {port}, and so does {holders[0]}"
        fix = f"set {step.spec.engine.disaggregation['bootstrap_port_flag']} in `args`"
        findings.error("port-overlap", message, fix, step.spec.origin_of("port"))
