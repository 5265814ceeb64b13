"""Turns steps, and what came of them, into a report."""

from __future__ import annotations

import ipaddress
import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace

from infdeploy.hostside.shared.addresses import authority
from infdeploy.hostside.shared.inference import ROUTES, request_body
from infdeploy.hostside.shared.layout import Layout
from infdeploy.operations.reports.results import Gateway, Replica, Report, Result, Served
from infdeploy.operations.rollout.foresight import RolloutPlan
from infdeploy.operations.rollout.outcomes import StepOutcome
from infdeploy.operations.rollout.rollout import Rollout
from infdeploy.operations.session.session import Session
from infdeploy.planning import changes
from infdeploy.planning.gateways.steps import GatewayStep
from infdeploy.planning.steps import Step
from infdeploy.project.model.service import Service

_PROMPT, _MAX_TOKENS = "What is the capital of France?", 64


def of_plan(session: Session, plan: RolloutPlan) -> Report:
    steps = plan.steps
    numbers = {move.step: number for turn, number in plan.forecast.batches.items() for move in turn.moves}
    replicas = tuple(
        replace(_replica(step), diff=changes.diff(step.old_release, step.release), batch=numbers.get(step))
        for step in steps
    )
    for step in steps:
        if step.action == "none" and step.name in session.facts[step.host].gateways.withdrawn:
            message = f"{step.host}: {step.name} has not had its after_ready hook"
            session.findings.warn("hook-owed", message, "`infdeploy up` runs it")
    gateways = tuple(
        replace(
            _gateway(step), diff=changes.diff_gateway(step.deployed.release if step.deployed else None, step.release)
        )
        if step.release
        else _gateway(step)
        for step in session.gateways
    )
    return Report(tuple(session.findings), session.project.source, replicas, gateways=gateways or None)


def of_nothing(session: Session) -> Report:
    """Reports a run that ended before it had a plan."""
    return Report(tuple(session.findings), session.project.source, replicas=())


def of_rollout(session: Session, rollout: Rollout) -> Report:
    outcomes, results = rollout.outcomes.by_replica.values(), rollout.gateways.results
    started: list[Step | GatewayStep] = [one.step for one in outcomes if one.result == "done"]
    started += [step for step, result in results.items() if result == "done"]
    supervised = {step.host for step in started if step.release and step.release.runtime == "supervisor"}
    models = {one.step.service: one.model for one in outcomes if one.model}
    # Only a step knows the task that was worked out from the model.
    specs = {one.step.service: one.step.spec for one in outcomes if one.step.spec}
    gateways = [
        _gateway_outcome(session, step, result, models, specs, (*_gateway(step).services, step.service)[0])
        for step, result in results.items()
    ]
    fronts = {gateway.service: gateway for gateway in reversed(gateways) if gateway.endpoint}
    for step in (step for step in results if step.is_door):
        for service in _gateway(step).services:
            through = _gateway_outcome(session, step, results[step], models, specs, service)
            fronts = {service: through, **fronts} if through.endpoint else fronts
    canaries = {move.step.key for turns in rollout.probation.held.values() for turn in turns for move in turn.moves}
    replicas = (
        replace(_outcome(session, one, fronts.get(one.step.service)), canary=one.step.key in canaries)
        for one in outcomes
    )
    figures = {service: lookout.figures for service, lookout in rollout.probation.lookouts.items()}
    return Report(
        traffic=tuple(Served(service, **one) for service, one in figures.items() if any(one.values())) or None,
        findings=tuple(session.findings),
        source=session.project.source,
        replicas=tuple(replicas),
        gateways=tuple(gateways) or None,
        run=session.run["run"],
        boot_commands={
            host: shlex.quote(Layout(session.facts[host].root).supervisor_boot_script) for host in sorted(supervised)
        },
    )


def _replica(step: Step) -> Replica:
    release = step.release or step.old_release
    port, gpus, release_id = (release.port, tuple(release.gpus), release.id) if release else (None, (), None)
    # The released reports call a pause a removal.
    action = "remove" if step.action == "pause" else step.action
    replica = Replica(step.service, step.host, step.slot, step.name, action, port, gpus, release_id, step.reasons)
    replica = replace(replica, canary=bool(step.deployed and step.deployed.canary))
    if not release or not release.group:
        return replica
    return replace(replica, rank=release.group["rank"], nodes=release.nodes, port=None if release.is_follower else port)


def _outcome(session: Session, outcome: StepOutcome, front: Gateway | None) -> Replica:
    step, speed = outcome.step, tuple(outcome.speed) if outcome.speed else None
    replica = replace(_replica(step), result=outcome.result, answers=tuple(outcome.answers), speed=speed)
    ahead = session.stopwatch(step.host, step.service).read() if step.action in ("create", "update") else {}
    phases = {name: round(seconds, 2) for name, seconds in {**ahead, **outcome.phases}.items()}
    replica = replace(replica, comparison=outcome.comparison, phases=phases)
    if outcome.result != "done" or not step.spec or not step.release or step.release.is_follower:
        return replica
    if front:
        return replace(replica, endpoint=front.endpoint, curl=front.curl)
    scheme = "https" if step.spec.probe.tls else "http"
    endpoint, ssh = _reach(session, step.host, scheme, step.release.bind, step.release.port)
    return replace(replica, endpoint=endpoint, curl=_curl(endpoint, step.spec, outcome.model or step.spec.model, ssh))


def _gateway(step: GatewayStep) -> Gateway:
    release = step.release or (step.deployed and step.deployed.release)
    assert release
    reasons = (*step.reasons, *step.repairs) if step.deployed else ()
    behind = tuple(release.door["models"]) if release.door else ()
    return Gateway(step.service, step.host, step.name, step.action, release.port, reasons, services=behind)


def _gateway_outcome(
    session: Session,
    step: GatewayStep,
    result: Result,
    models: Mapping[str, str],
    specs: Mapping[str, Service],
    example: str,
) -> Gateway:
    """Reports a gateway, with a request for the service `example`."""
    gateway, release = replace(_gateway(step), result=result), step.release or (step.deployed and step.deployed.release)
    in_the_files = (host.services[example] for host in session.project.hosts.values() if example in host.services)
    service = specs.get(example) or next(in_the_files, None)
    if result != "done" or step.is_leaving or not release or release.is_inner or not service:
        return gateway
    endpoint, ssh = _reach(session, step.host, "https" if release.tls else "http", release.bind, release.port)
    outside = replace(service, probe=replace(service.probe, health_endpoint="/health"))
    if (spec := session.project.hosts[step.host].gateways.get(step.service)) and spec.door:
        outside = replace(outside, api_keys=tuple(key.secret for key in spec.door.keys if example in key.services))
    return replace(gateway, endpoint=endpoint, curl=_curl(endpoint, outside, models.get(example, service.model), ssh))


def _reach(session: Session, host: str, scheme: str, listen: str, port: int) -> tuple[str, list[str]]:
    """The URL, and the ssh command that it takes to get there."""
    bind, target = ipaddress.ip_address(listen), session.targets.get(host)
    address = session.address_of(host) if bind.is_unspecified else str(bind)
    is_behind_ssh = target and (bind.is_loopback or target.jump or target.proxy_command)
    ssh = ["ssh", *target.ssh_arguments] if target and is_behind_ssh else []
    return f"{scheme}://{authority(address, port)}", ssh


def _curl(endpoint: str, service: Service, model: str, ssh: list[str]) -> str:
    task = service.probe.pairing["probe"]["task"] if service.probe.pairing else service.probe.task
    route = service.probe.prefix + ROUTES[task] if task in ROUTES else service.probe.health_endpoint
    words = ["curl", "-sS", endpoint + route]
    if service.probe.tls:
        # The certificate is for the name that clients use, and this is the address that the server binds.
        words.append("--insecure")
    if service.api_keys:
        words += ["-H", "@-"]
    if task == "transcription":
        words += ["--form-string", f"model={model}", "-F", "file=@speech.wav"]
    elif task in ROUTES:
        body = json.dumps(request_body(task, model, _PROMPT, _MAX_TOKENS))
        words += ["-H", "Content-Type: application/json", "-d", body]
    line = shlex.join(words)
    if ssh:
        # Double quotes read better here, but leave `!` to an interactive shell.
        quoted = shlex.quote(line) if "!" in line else '"' + re.sub(r'(["\\$`])', r"\\\1", line) + '"'
        line = f"{shlex.join(ssh)} {quoted}"
    if service.api_keys:
        # Through standard input, so that the key is in no argument list.
        line = f"printf 'Authorization: Bearer %s' {service.api_keys[0].shell_expression()} | {line}"
    return line
