"""Settles how each server is probed, and refuses those that no probe could reach. No release changes here."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from infdeploy.engines import serving
from infdeploy.engines.tasks import task_of
from infdeploy.findings import Findings
from infdeploy.hostside.shared.inference import GENERATING
from infdeploy.planning.facts.host import Deployed
from infdeploy.planning.steps import Step
from infdeploy.project.model.service import Service
from infdeploy.sizing.flags import CannotSize, Flags

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.supplies import ModelDescription


def check_reachable(steps: Sequence[Step], findings: Findings) -> None:
    """Refuses a server that would start well, and then be waited for in vain."""
    for service in (step.spec for step in steps if step.spec):
        engine, flags, origin = service.engine, service.flags, service.origin_of("args")
        for condition, effect in engine.listening.get("refused", {}).items():
            if serving.holds(condition, flags):
                message = f"with --{condition} {service.name} {effect}, so nothing could show that it serves"
                findings.error("cannot-probe", message, "remove that flag", origin)
        if not service.probe.has_gateway:
            continue
        if service.probe.tls:
            flag = serving.tls_flag(engine, flags)
            message = f"with {f'--{flag}' if flag else '`readiness.tls`'} {service.name} speaks HTTPS"
            message += ", and its gateway speaks plain HTTP to replicas"
            findings.error("cannot-probe", message, "remove it, and give the certificate to `gateway.tls`", origin)
        # With no task, the gateway's `paths` and `health_endpoint` can both carry the prefix.
        if service.probe.prefix and service.probe.task != "none":
            message = f"--{engine.listening['prefix_flag']} moves the routes that the gateway of {service.name} passes"
            findings.error("cannot-probe", message, "remove that flag", origin)


def with_tasks(
    steps: Sequence[Step], descriptions: Mapping[tuple[str, str], ModelDescription | None], findings: Findings
) -> list[Step]:
    """Gives each step its task, where the files set none. `descriptions` are of models, by host and service."""
    proven = {step.service: step.deployed for step in steps if _has_proven_task(step.deployed)}
    settled = []
    for step in steps:
        if not step.spec or not step.spec.derives_task:
            settled.append(step)
            continue
        # A new replica has to do what those beside it do.
        earlier = step.deployed if _has_proven_task(step.deployed) else proven.get(step.service)
        task = _task(step.spec, descriptions.get((step.host, step.service)), earlier, findings)
        probe = replace(step.spec.probe, task=task, has_no_known_task=task == "none")
        settled.append(replace(step, spec=replace(step.spec, probe=probe)))
    return settled


def _has_proven_task(replica: Deployed | None) -> bool:
    if not replica or not replica.probe or not replica.release or replica.release.runtime == "by_hand":
        return False
    # Whoever has removed `task: none` from the files wants requests to be made.
    return replica.probe["task"] != "none" or bool(replica.probe.get("has_no_known_task"))


def _task(service: Service, description: ModelDescription | None, earlier: Deployed | None, findings: Findings) -> str:
    found = task_of(service.engine, service.flags, service.model, description and _overridden(description, service))
    if service.probe.needs_text and found not in GENERATING:
        if found and description and not earlier:
            message = f"`checks` and `max_slowdown` need generated text, and {service.name} looks made for {found}"
            findings.warn("bad-check", message, "remove them, or set `readiness.task`", service.origin_of("checks"))
        found = None
    if earlier is None:
        if found == "none":
            message = f"no request is known that would prove {service.name}, so its health route alone is asked"
            findings.warn("task-unknown", message, "set `readiness.task`", service.origin_of("model"))
        return found or "chat"
    assert earlier.probe
    held = earlier.probe["task"]
    if service.probe.needs_text and held not in GENERATING:
        return found or "chat"
    if found in (None, held) or _runs_alike(service, earlier):
        return held
    assert found
    # Nothing is lost by these: a chat model completes text too.
    if held == "none" or (held, found) == ("completion", "chat"):
        return found
    message = f"{service.name} serves {held} requests, and its new release looks made for {found}"
    message += f"; it will be taken back unless it answers a {held} request"
    fix = f"if the change is meant, set `readiness.task: {found}`"
    findings.warn("task-changed", message, fix, service.origin_of("model"))
    return held


def _runs_alike(service: Service, earlier: Deployed) -> bool:
    """Tells whether the model, and the flags that choose a task, are those that were proven."""
    assert earlier.release
    words, engine = earlier.release.argv, service.engine
    is_same_model = any(word.endswith(service.model.removeprefix("~")) for word in words)
    old_flags = serving.flags_in(engine, words, earlier.release.env)
    return is_same_model and task_of(engine, old_flags, "") == task_of(engine, service.flags, "")


def _overridden(description: ModelDescription, service: Service) -> ModelDescription:
    overrides: dict[str, object] = {}
    with contextlib.suppress(CannotSize):
        overrides = Flags(service.command.words).mapping(service.engine.tasks.get("overrides_flag", ""))
    return {**description, "config": {**description["config"], **overrides}}
