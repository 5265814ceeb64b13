"""Turns steps, and what came of them, into a report."""

from __future__ import annotations

import ipaddress
import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

from infdeploy.hostside.layout import Layout
from infdeploy.hostside.probe import ROUTES, request_body
from infdeploy.operations.reports import Replica, Report
from infdeploy.operations.rollout import Rollout, Turn
from infdeploy.operations.session import Session
from infdeploy.planning import changes
from infdeploy.planning.plan import Step
from infdeploy.project.model import Service

_PROMPT, _MAX_TOKENS = "What is the capital of France?", 64


def of_plan(session: Session, steps: Sequence[Step]) -> Report:
    replicas = tuple(replace(_replica(step), diff=changes.diff(step.old_release, step.release)) for step in steps)
    return Report(tuple(session.findings), session.project.source, replicas)


def of_rollout(session: Session, rollout: Rollout) -> Report:
    turns = rollout.turns.values()
    started = (turn.step for turn in turns if turn.result == "done")
    supervised = {step.host for step in started if step.release and step.release.runtime == "supervisor"}
    return Report(
        findings=tuple(session.findings),
        source=session.project.source,
        replicas=tuple(_outcome(session, turn) for turn in turns),
        run=session.run["run"],
        boot_commands={
            host: shlex.quote(Layout(session.facts[host].root).supervisor_boot_script) for host in sorted(supervised)
        },
    )


def _replica(step: Step) -> Replica:
    release = step.release or step.old_release
    port, gpus, release_id = (release.port, tuple(release.gpus), release.id) if release else (None, (), None)
    return Replica(step.service, step.host, step.slot, step.name, step.action, port, gpus, release_id, step.reasons)


def _outcome(session: Session, turn: Turn) -> Replica:
    step = turn.step
    replica = replace(_replica(step), result=turn.result, answers=tuple(turn.answers))
    if turn.result != "done" or not step.spec or not step.release:
        return replica
    host, target = session.project.hosts[step.host], session.targets.get(step.host)
    bind = ipaddress.ip_address(step.release.bind)
    address = str(bind)
    if bind.is_unspecified:
        address = host.address or (target.hostname if target else "127.0.0.1")
    endpoint = f"http://{f'[{address}]' if ':' in address else address}:{step.release.port}"
    is_behind_ssh = target and (bind.is_loopback or target.jump or target.proxy_command)
    ssh = ["ssh", *target.ssh_arguments] if target and is_behind_ssh else []
    return replace(replica, endpoint=endpoint, curl=_curl(endpoint, step.spec, turn.model or step.spec.model, ssh))


def _curl(endpoint: str, service: Service, model: str, ssh: list[str]) -> str:
    task = service.probe.task
    words = ["curl", "-sS", endpoint + ROUTES.get(task, service.probe.health_endpoint)]
    if service.api_key:
        words += ["-H", "@-"]
    if task in ROUTES:
        body = json.dumps(request_body(task, model, _PROMPT, _MAX_TOKENS))
        words += ["-H", "Content-Type: application/json", "-d", body]
    line = shlex.join(words)
    if ssh:
        # Double quotes read better here, but leave `!` to an interactive shell.
        quoted = shlex.quote(line) if "!" in line else '"' + re.sub(r'(["\\$`])', r"\\\1", line) + '"'
        line = f"{shlex.join(ssh)} {quoted}"
    if service.api_key:
        # Through standard input, so that the key is in no argument list.
        line = f"printf 'Authorization: Bearer %s' {service.api_key.shell_expression()} | {line}"
    return line
