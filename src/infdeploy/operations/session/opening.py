"""Reads a run's files and secrets, and opens its session."""

from __future__ import annotations

from dataclasses import replace

from infdeploy.findings import BadInput, Findings
from infdeploy.operations.reports.results import OnEvent, ignore
from infdeploy.operations.session.provenance import is_own_fleet
from infdeploy.operations.session.session import Session
from infdeploy.planning.gateways.plan import deployed_gateways
from infdeploy.planning.offline import plan_offline
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import load_project
from infdeploy.project.model.project import Project
from infdeploy.project.secrets import SecretSource


def load(fleet: Fleet, findings: Findings, prune: bool = False, force: bool = False) -> tuple[Project, RoleFiles]:
    project = replace(load_project(fleet, findings, prune), force=force)
    roles = RoleFiles(project.folders)
    # What cannot work even on ideal hosts is bad input, and is found without touching one.
    offline = Findings()
    plan_offline(project, roles, offline)
    findings.extend(finding for finding in offline if finding.severity == "error")
    findings.raise_errors()
    return project, roles


def read_secrets(project: Project, findings: Findings, required: bool) -> dict[SecretSource, str]:
    services = [
        service
        for host in project.hosts.values()
        for service in host.services.values()
        if project.selects(host.name, service.name) and not host.absent
    ]
    gateways = [
        gateway
        for host in project.hosts.values()
        for gateway in host.gateways.values()
        if project.selects(host.name, gateway.service) and not host.absent
    ]
    keys = {key for service in services for key in service.api_keys} | {
        key for one in gateways for key in one.client_keys
    }
    sources = [source for service in services for source in service.every_secret()]
    sources += [source for gateway in gateways for source in (*gateway.client_keys, *gateway.tls)]
    webhooks = [service.notify for service in services if service.notify]
    secrets = {}
    for source in dict.fromkeys([*sources, *webhooks]):
        try:
            if source in webhooks:
                secrets[source] = source.read_url(project.vault)
            else:
                secrets[source] = source.read(project.vault, as_header=source in keys)
        except BadInput as error:
            if required:
                findings.extend(error.findings)
            else:
                message = f"{error.findings[0].message}, so a change to it cannot be seen"
                findings.warn("secret-unavailable", message, error.findings[0].fix, source.origin)
    findings.raise_errors()
    return secrets


def hosts_to_observe(project: Project) -> list[str]:
    """A count of replicas is spread over all its hosts, so `--limit` cannot hide any of them."""
    hosts = project.hosts.values()
    counted = {
        service.name
        for host in hosts
        for service in host.services.values()
        if isinstance(service.replicas, int) and host.name in project.selected_hosts
    }
    return [host.name for host in hosts if project.concerns(host) or not counted.isdisjoint(host.services)]


def open_session(fleet: Fleet, command: str, on_event: OnEvent = ignore, prune: bool = False) -> Session:
    findings = Findings()
    return Session(fleet, load_project(fleet, findings, prune), findings, on_event, command)


def observe(session: Session, lock: bool) -> bool:
    project = session.project
    if not session.observe([host.name for host in project.hosts.values() if project.concerns(host)], lock):
        return False
    if lock and not is_own_fleet(session):
        return False
    session.set_damage_aside()
    session.gateways = deployed_gateways(session.project, session.facts)
    return True
