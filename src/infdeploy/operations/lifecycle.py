"""`down`, `restart` and `logs`. They act on what the hosts have, and need no secrets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from infdeploy.findings import Findings
from infdeploy.operations import summary
from infdeploy.operations.parallel import in_parallel
from infdeploy.operations.reports import LogLine, OnEvent, Report, ignore
from infdeploy.operations.rollout import Rollout
from infdeploy.operations.session import Session
from infdeploy.planning.plan import Action, Step
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import load_project
from infdeploy.ssh.errors import HostFailure


def down(fleet: Fleet, *, prune: bool = False, on_event: OnEvent = ignore) -> Report:
    """Drains, stops and removes the replicas. Weights, images and environments stay."""
    with _session(fleet, prune, on_event) as session:
        return _roll(session, _steps(session, "remove") if _observe(session, lock=True) else [])


def restart(fleet: Fleet, *, on_event: OnEvent = ignore) -> Report:
    """Restarts the releases that the hosts have, batch by batch. Changes to the files wait for `up`."""
    with _session(fleet, False, on_event) as session:
        steps = _steps(session, "update") if _observe(session, lock=True) else []
        return _roll(session, [step for step in steps if step.old_release])


def logs(
    fleet: Fleet, *, lines: int = 100, follow: bool = False, on_line: Callable[[LogLine], None] | None = None
) -> Report:
    """The end of each replica's log, redacted. The lines go to `on_line` if given, else into the report."""
    if follow and on_line is None:
        raise ValueError("following a log never returns, so it needs on_line")

    def read(step: Step) -> list[LogLine]:
        kept: list[LogLine] = []
        deliver = on_line if on_line and follow else kept.append

        def on_event(event: dict[str, Any]) -> None:
            for text in event["lines"]:
                deliver(LogLine(step.host, step.service, step.slot, text))

        try:
            session.channel(step.host).call("stream", on_event, name=step.name, lines=lines, follow=follow)
        except HostFailure as failure:
            session.findings.extend([failure.at(f"{step.host}: {step.name}")])
        return kept

    # One host that is down is no reason to hide the others' logs.
    with _session(replace(fleet, skip_unreachable=True), False, ignore) as session:
        _observe(session, lock=False)
        found = [line for kept in in_parallel(read, _steps(session, "none")) for line in kept]
        if on_line:
            for line in found:
                on_line(line)
        return Report(tuple(session.findings), session.project.source, lines=None if on_line else tuple(found))


def _session(fleet: Fleet, prune: bool, on_event: OnEvent) -> Session:
    findings = Findings()
    return Session(fleet, load_project(fleet, findings, prune), findings, on_event)


def _observe(session: Session, lock: bool) -> bool:
    project = session.project
    return session.observe([host.name for host in project.hosts.values() if project.concerns(host)], lock)


def _steps(session: Session, action: Action) -> list[Step]:
    project = session.project
    steps = [
        Step.for_deployed(host.name, replica, action, "asked for")
        for host in project.hosts.values()
        if host.name in session.facts
        for replica in session.facts[host.name].replicas
        if project.selects(host.name, replica.service) and replica.is_ours(host, project)
    ]
    if not steps and session.facts:
        session.findings.warn("nothing-deployed", "the hosts have no such replica", "deploy with `infdeploy up`")
    return sorted(steps, key=lambda step: step.service)


def _roll(session: Session, steps: list[Step]) -> Report:
    rollout = Rollout(session, steps, {})
    rollout.run()
    return summary.of_rollout(session, rollout)
