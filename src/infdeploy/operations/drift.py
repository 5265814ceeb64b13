"""`drift` reports where the hosts differ from the files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from infdeploy.findings import BadInput, Findings
from infdeploy.hostside import calls
from infdeploy.judging import drift as differences
from infdeploy.judging.hosts import list_gpus
from infdeploy.judging.model import Drift, HostStatus, Placed
from infdeploy.operations.reports.judgements import DriftReport
from infdeploy.operations.reports.results import OnEvent, ignore
from infdeploy.operations.rollout import planning
from infdeploy.operations.session.opening import hosts_to_observe, load, read_secrets
from infdeploy.operations.session.provenance import is_own_fleet
from infdeploy.operations.session.session import Session
from infdeploy.operations.staging.pinning import choose_pins
from infdeploy.operations.staging.upstream import Upstream
from infdeploy.operations.unattended.watchdog import Watchdogs
from infdeploy.planning.damage import blocking, report_damage
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.planning.rollout.canaries import warn_of_canaries
from infdeploy.planning.steps import Step
from infdeploy.project.fleet import Fleet
from infdeploy.project.model.host import Host
from infdeploy.project.model.project import Project

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.unmanaged import UnmanagedServer


# The planner's words for what has a row here, or matters only to a rollout.
_SAID_OTHERWISE = ("wrong-gpus", "gpu-problem", "no-room", "orphan", "drop-in", "downtime", "reload-risk")


def drift(fleet: Fleet, *, refresh: bool = False, on_event: OnEvent = ignore) -> DriftReport:
    """Compares the files, the recorded releases and what runs. Changes nothing, takes no lock, needs no secret.

    With `refresh`, it also asks whether tags and model revisions have moved upstream.
    """
    findings = Findings()
    project, roles = _load(fleet, findings)
    findings.accept(project.acceptance.covers)
    secrets = read_secrets(project, findings, required=False)
    with Session(fleet, project, Findings(), on_event, "drift") as session:
        unmanaged = session.observe_with(
            hosts_to_observe(project),
            lambda host, needs: session.call(host.name, "", calls.observe_with_unmanaged, needs, session.nonce),
        )
        is_own_fleet(session)
        report_damage(project, session.facts, findings)
        warn_of_canaries(project, session.facts, findings)
        session.project = blocking(session.project, session.facts)
        upstream = Upstream(session, secrets)
        steps, _ = planning.plan_steps(session, roles, secrets, upstream, refresh=False, finds_sick=False)
        # What would stop an `up` is worth a word, and is no failure of this command.
        findings.extend(replace(one, severity="warning") for one in session.findings if one.code not in _SAID_OTHERWISE)
        for name in [name for name in session.failures if project.hosts[name].is_unnamed]:
            failure = session.failures.pop(name)
            findings.warn(
                "not-checked", f"{name}, which no service names: {failure.message}", "leave it out with --limit"
            )
        findings.extend(session.faults())
        prints = planning.fingerprints(session, secrets)
        rows = [
            row for step in steps for row in differences.of_replica(step, project, session.facts[step.host], prints)
        ]
        rows += differences.of_watchdog(Watchdogs(session, steps, secrets).steps)
        rows += _of_the_rest(session, unmanaged)
        if refresh:
            rows += _moved_upstream(session, upstream, findings)
    drifted = {row.host for row in rows}
    hosts = [_host(session, host, host.name in drifted) for host in project.hosts.values() if project.concerns(host)]
    return DriftReport(tuple(findings), project.source, tuple(hosts), drift=tuple(rows), replicas=_placed(steps, rows))


def _load(fleet: Fleet, findings: Findings) -> tuple[Project, RoleFiles]:
    """Loads the project, with the hosts that no service names if their variables allow.

    A replica may have been left behind on one of those.
    """
    with contextlib.suppress(BadInput):
        found = Findings()
        project, roles = load(fleet, found, prune=True)
        if set(fleet.services) <= set(project.service_names):
            findings.extend(found)
            return replace(project, prune=False), roles
    return load(fleet, findings)


def _of_the_rest(session: Session, unmanaged: Mapping[str, Sequence[UnmanagedServer]]) -> Iterator[Drift]:
    project, facts = session.project, session.facts
    if any(finding.code == "no-room" for finding in session.findings):
        yield from differences.of_unplaced(project, facts)
    for step in session.gateways:
        yield from differences.of_gateway(step, project, facts)
    for host in project.hosts.values():
        if host.name in unmanaged and project.concerns(host):
            yield from differences.of_host(host, facts[host.name], project, unmanaged[host.name])


def _moved_upstream(session: Session, upstream: Upstream, findings: Findings) -> Iterator[Drift]:
    """Yields the pins that have moved upstream.

    An upstream that cannot be asked is an error, as a clean report would say that nothing has moved.
    """
    kept = {name: facts.pins for name, facts in session.facts.items()}
    session.findings = findings
    choose_pins(session, upstream, refresh=True)
    for host, by_service in kept.items():
        for service, pins in by_service.items():
            yield from differences.of_pins(host, service, pins, session.facts[host].pins[service])


def _host(session: Session, host: Host, has_drifted: bool) -> HostStatus:
    facts = session.facts.get(host.name)
    if has_drifted:
        state = "drifted"
    elif host.in_maintenance:
        state = "maintenance"
    else:
        state = "clean" if facts else "unreachable"
    return HostStatus(host.name, state, driver=facts.driver_version if facts else None, gpus=list_gpus(host, facts))


def _placed(steps: Sequence[Step], rows: Sequence[Drift]) -> tuple[Placed, ...]:
    drifted = {(row.host, row.name or row.service) for row in rows}
    return tuple(
        Placed(
            *(step.service, step.host, step.slot, step.name),
            "clean" if drifted.isdisjoint({(step.host, step.name), (step.host, step.service)}) else "drifted",
            tuple(release.gpus) if (release := step.old_release or step.release) else (),
        )
        for step in steps
    )
