"""Finds the servers that run on an inventory's hosts without infdeploy."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from infdeploy.findings import Findings
from infdeploy.hostside import calls
from infdeploy.importing.launch import Launch
from infdeploy.importing.readers.live import as_launch
from infdeploy.operations.reports.results import OnEvent
from infdeploy.operations.session.parallel import by_item
from infdeploy.operations.session.session import Session
from infdeploy.project.ansible.repository import Repository
from infdeploy.project.fleet import Fleet
from infdeploy.project.model.project import Project
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.unmanaged import ReadableServer, UnmanagedServer, UnreadableServer


def running_on(fleet: Fleet, findings: Findings, on_event: OnEvent) -> list[Launch] | None:
    """Returns a launch for each unmanaged server, or None if a host is unreachable and may not be skipped."""
    with Session(fleet, _hosts_alone(fleet, findings), findings, on_event, "import") as session:
        if not session.observe(session.project.hosts):
            return None
        names = [name for name in session.project.hosts if name in session.facts]
        launches = []
        for name, servers in by_item(lambda one: describe_servers(session, one), names, fleet.forks).items():
            for seen in servers:
                if seen["access"] == "unreadable":
                    message = f"{name}: {title_of(seen)} is left out: {seen['reason']}"
                    findings.warn("not-carried", message, "import the file that starts it, or allow sudo")
                else:
                    launches.append(_for_host(session, as_launch(name, seen)))
        return launches


def describe_servers(session: Session, host: str) -> list[ReadableServer | UnreadableServer]:
    try:
        return list(session.call(host, "", calls.describe_servers))
    except HostFailure as failure:
        session.findings.extend([failure.at(host)])
        return []


def title_of(seen: UnmanagedServer) -> str:
    return f"the {seen['kind']} {seen['name']}"


def _for_host(session: Session, launch: Launch) -> Launch:
    assert launch.host
    runtime, facts = session.project.hosts[launch.host].runtime, session.facts[launch.host]
    if launch.container:
        return replace(launch, runtime="compose") if runtime == "supervisor" or not facts.systemd else launch
    if runtime == "supervisor":
        return replace(launch, user=None) if launch.user == facts.login_user else launch
    if not facts.systemd:
        return replace(launch, runtime="supervisor")
    return replace(launch, runtime="systemd" if runtime == "compose" else None)


def _hosts_alone(fleet: Fleet, findings: Findings) -> Project:
    """Loads a project that has hosts and no services, since there may be no playbook yet."""
    repository = Repository(fleet, findings)
    inventory = repository.load_inventory()
    entries = inventory.select(fleet.limit, findings) if fleet.limit else list(inventory.hosts.values())
    read = (repository.read_host(one, repository.variables_of(one, inventory)) for one in entries)
    hosts = {host.name: host for host in read if host and not host.absent}
    if not hosts and not findings.errors_reported:
        findings.error("no-hosts", "there is no host to look at", "add hosts to the inventory, or correct --limit")
    findings.raise_errors()
    return Project("", (), (), hosts, frozenset(hosts), None)
