"""`down`, `restart` and `logs`. They act on what the hosts have, and need no secrets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from infdeploy.findings import Findings
from infdeploy.operations import summary
from infdeploy.operations.parallel import in_parallel
from infdeploy.operations.reports import LogLine, OnEvent, Report, ignore
from infdeploy.operations.rollout import Rollout
from infdeploy.operations.session import Session
from infdeploy.planning.batches import warn_of_downtime
from infdeploy.planning.gateways import GatewayStep, deployed_gateways
from infdeploy.planning.groups import whole_groups, with_partners
from infdeploy.planning.plan import Action, Step, warn_of_orphans
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import load_project
from infdeploy.ssh.errors import HostFailure


def down(fleet: Fleet, *, prune: bool = False, on_event: OnEvent = ignore) -> Report:
    """Drains, stops and removes the replicas. Weights, images and environments stay."""
    with open_session(fleet, "down", on_event, prune) as session:
        if not observe(session, lock=True):
            return roll(session, [])
        selects, chosen = session.project.selects, session.project.selected_services
        for service in sorted(chosen or ()):
            for partner in session.project.with_partner(service) - set(chosen or ()):
                message = f"{partner} can answer no request without {service}"
                session.findings.warn("downtime", message, "bring it back with `infdeploy up`")
        session.gateways = [replace(one, is_leaving=selects(one.host, one.service)) for one in session.gateways]
        return roll(session, deployed_steps(session, "remove"))


def restart(fleet: Fleet, *, on_event: OnEvent = ignore) -> Report:
    """Restarts the releases that the hosts have, batch by batch. Changes to the files wait for `up`."""
    with open_session(fleet, "restart", on_event) as session:
        steps = deployed_steps(session, "update", "restarted") if observe(session, lock=True) else []
        return roll(session, [step for step in steps if step.old_release])


def revive(session: Session, reasons: Mapping[tuple[str, str], str], is_due: Callable[[str, str], bool]) -> Report:
    """Restarts replicas that generate nothing, by host and name. They take their turns at once, as none serves."""
    if not observe(session, lock=True):
        return roll(session, [])
    for host, facts in session.facts.items():
        # A hung server's health route may answer all the same.
        seen = (replace(one, answering=False) if (host, one.name) in reasons else one for one in facts.replicas)
        session.facts[host] = replace(facts, replicas=tuple(seen))
    steps = [
        replace(step, reasons=(f"healed: {reasons[step.host, step.name]}",), is_broken=True)
        for step in deployed_steps(session, "update")
        if (step.host, step.name) in reasons and step.old_release and is_due(step.host, step.name)
    ]
    return roll(session, steps)


def logs(
    fleet: Fleet, *, lines: int = 100, follow: bool = False, on_line: Callable[[LogLine], None] | None = None
) -> Report:
    """The end of each replica's log, redacted. The lines go to `on_line` if given, else into the report."""
    if follow and on_line is None:
        raise ValueError("following a log never returns, so it needs on_line")

    def read(step: Step | GatewayStep) -> list[LogLine]:
        kept: list[LogLine] = []
        deliver = on_line if on_line and follow else kept.append

        def on_event(event: dict[str, Any]) -> None:
            for text in event["lines"]:
                deliver(LogLine(step.host, step.service, step.slot if isinstance(step, Step) else None, text))

        try:
            session.channel(step.host).call("stream", on_event, name=step.name, lines=lines, follow=follow)
        except HostFailure as failure:
            session.findings.extend([failure.at(f"{step.host}: {step.name}")])
        return kept

    # One host that is down is no reason to hide the others' logs.
    with open_session(replace(fleet, skip_unreachable=True), "logs") as session:
        observe(session, lock=False)
        gateways = [one for one in session.gateways if session.project.selects(one.host, one.service)]
        gateways = [one for one in gateways if one.deployed and not one.deployed.release.feeds]
        routers = ((one, one.deployed and one.deployed.release.router) for one in list(gateways))
        gateways += [replace(one, name=router["name"]) for one, router in routers if router]
        sources: list[Step | GatewayStep] = [*deployed_steps(session, "none"), *gateways]
        found = [line for kept in in_parallel(read, sources) for line in kept]
        if on_line:
            for line in found:
                on_line(line)
        return Report(tuple(session.findings), session.project.source, lines=None if on_line else tuple(found))


def open_session(fleet: Fleet, command: str, on_event: OnEvent = ignore, prune: bool = False) -> Session:
    findings = Findings()
    return Session(fleet, load_project(fleet, findings, prune), findings, on_event, command)


def observe(session: Session, lock: bool) -> bool:
    project = session.project
    if not session.observe([host.name for host in project.hosts.values() if project.concerns(host)], lock):
        return False
    session.gateways = deployed_gateways(project, session.facts)
    return True


def deployed_steps(session: Session, action: Action, reason: str = "asked for") -> list[Step]:
    project = session.project
    steps = [
        Step.for_deployed(host.name, replica, action, reason)
        for host in project.hosts.values()
        # What maintenance has stopped is not to be started again.
        if host.name in session.facts and not (host.in_maintenance and action == "update")
        for replica in session.facts[host.name].replicas
        if project.selects(host.name, replica.service) and replica.is_ours(host, project)
    ]
    for name in project.selected_hosts & session.facts.keys():
        warn_of_orphans(project.hosts[name], session.facts[name], project, session.findings)
    if not steps and not session.gateways and session.facts:
        session.findings.warn("nothing-deployed", "the hosts have no such replica", "deploy with `infdeploy up`")
    return sorted(steps, key=lambda step: step.service)


def roll(session: Session, steps: list[Step]) -> Report:
    steps = whole_groups(session.project, with_partners(session.project, session.facts, steps), session.findings)
    warn_of_downtime(session.project, session.facts, steps, session.findings)
    rollout = Rollout(session, steps, {})
    rollout.run()
    return summary.of_rollout(session, rollout)
