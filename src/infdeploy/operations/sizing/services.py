"""Finds a service's servers as the playbook has them, from the files alone or on the GPUs that a plan gives them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from infdeploy.findings import Finding, Findings, InfdeployError, Origin, bad_input
from infdeploy.operations.reports.results import OnEvent
from infdeploy.operations.rollout.planning import plan_steps
from infdeploy.operations.session.opening import hosts_to_observe, load, read_secrets
from infdeploy.operations.session.session import Session
from infdeploy.operations.sizing.server import Server
from infdeploy.operations.staging import fitting
from infdeploy.operations.staging.preflight import Supplies, find_models
from infdeploy.operations.staging.upstream import Upstream
from infdeploy.planning.steps import Step
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import load_project
from infdeploy.project.model.project import Project
from infdeploy.project.model.service import Service
from infdeploy.ssh.errors import HostFailure


def from_files(fleet: Fleet, on_card: Callable[[Service, Origin], Service]) -> list[Server]:
    """Returns a server for each way in which the hosts' variables fill the service in. It touches no host."""
    services = _selected(load_project(fleet, Findings()))
    distinct = {service.command.words: service for service in services}.values()
    return [_server(on_card(service, service.origin_of("template"))) for service in distinct]


def from_hosts(fleet: Fleet, describes: bool, on_event: OnEvent) -> list[Server]:
    """Returns a server for each command and kind of card in the plan. It changes nothing, and takes no lock."""
    findings = Findings()
    project, roles = load(fleet, findings)
    _selected(project)
    secrets = read_secrets(project, findings, required=False)
    with Session(fleet, project, findings, on_event) as session:
        if not session.observe(hosts_to_observe(project)):
            raise InfdeployError(_errors(findings))
        session.set_damage_aside()
        upstream = Upstream(session, secrets)
        steps, _ = plan_steps(session, roles, secrets, upstream, refresh=False, finds_sick=False)
        servers = [_on_host(session, upstream, one, describes) for one in _distinct(session, steps)]
    if not servers:
        findings.error("no-gpus", "no replica of the service would get a GPU", "name one with --gpu")
        raise InfdeployError(_errors(findings))
    return servers


def _errors(findings: Findings) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def _selected(project: Project) -> list[Service]:
    services = [
        service
        for host in project.hosts.values()
        for service in host.services.values()
        if project.selects(host.name, service.name)
    ]
    names = sorted({service.name for service in services})
    if len(names) != 1:
        fix = "name one with -s: " + ", ".join(names) if names else "name one that has hosts and a template"
        raise bad_input("usage", f"fit sizes one service, and {len(names)} are selected", fix)
    return services


def _server(service: Service) -> Server:
    return replace(Server.of(service, service.origin_of("template")), service=service.name)


def _distinct(session: Session, steps: Iterable[Step]) -> list[Supplies]:
    distinct: dict[tuple[object, ...], Supplies] = {}
    for step in steps:
        if step.spec and step.release and not step.is_leaving and not step.release.is_claim:
            card = fitting.card_of(session.facts[step.host], step.release)
            if card and session.project.selects(step.host, step.service):
                distinct.setdefault((step.spec.command.words, card), Supplies(step, step.spec, step.release))
    return list(distinct.values())


def _on_host(session: Session, upstream: Upstream, supplies: Supplies, describes: bool) -> Server:
    host, service, release = supplies.step.host, supplies.service, supplies.release
    card = fitting.card_of(session.facts[host], release)
    assert card
    server = replace(_server(service), host=host, card=card, gpus=fitting.gpus_of(release))
    if not describes:
        return server
    try:
        is_there = find_models(session, upstream, supplies)
    except HostFailure as failure:
        raise InfdeployError([failure.at(f"{host}: {service.name}")]) from None
    if not is_there:
        raise InfdeployError(_errors(session.findings))
    measurements = fitting.measurements(fitting.logged_starts(session.all_facts), service, release, card)
    return replace(server, description=supplies.description, measurements=measurements)
