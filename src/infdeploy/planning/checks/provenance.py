"""Keeps a run from changing what another inventory has deployed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from infdeploy.findings import Findings
from infdeploy.host_names import fold
from infdeploy.planning.damage import damage_of
from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.release import qualified
from infdeploy.project.model.host import Host
from infdeploy.project.model.project import Project

_HOSTS_NAMED = 5


def other_inventory(service: str, host: Host, facts: HostFacts, project: Project) -> str | None:
    """Names the inventory that deployed a service to this host, if that is not the run's."""
    noted = facts.provenance.get(qualified(service, host.namespace))
    is_other = noted and project.identity and not project.identity.is_same(noted)
    return ", ".join(noted["paths"]) if noted and is_other else None


def refuse_other_inventories(project: Project, facts: Mapping[str, HostFacts], findings: Findings) -> bool:
    """Reports each service that the run would take from another inventory. Returns whether there is one."""
    hosts: dict[tuple[str, str], list[str]] = {}
    for name, service in _within_reach(project, facts):
        if other := other_inventory(service, project.hosts[name], facts[name], project):
            hosts.setdefault((service, other), []).append(name)
    # A run under --limit leaves an older list of hosts on the rest. One host that knows the old name vouches for all.
    renamed = {
        ", ".join(noted["paths"])
        for seen in facts.values()
        for noted in seen.provenance.values()
        if project.identity and project.identity.is_same(noted)
    }
    refused = {key: names for key, names in hosts.items() if key[1] not in renamed}
    for (service, other), names in refused.items():
        message = f"{service} on {fold(names, _HOSTS_NAMED)} was deployed from {other}, which is another inventory"
        fix = "give this one its own infdeploy_namespace, or pass --take-over to change that deployment"
        findings.error("other-inventory", message, fix)
    return bool(refused)


def services_to_note(host: Host, facts: HostFacts, project: Project) -> list[str]:
    """Lists the services that `up` is about to deploy to a host which does not know them as this inventory's."""
    selected = (
        one for one in {**host.services, **host.gateways} if project.selects(host.name, one) and not host.absent
    )
    names = (qualified(service, host.namespace) for service in selected)
    return [
        name for name in names if project.identity and not project.identity.is_up_to_date(facts.provenance.get(name))
    ]


def _within_reach(project: Project, facts: Mapping[str, HostFacts]) -> Iterator[tuple[str, str]]:
    """Lists each host and service that has something deployed which the run would treat as its own."""
    for name, seen in facts.items():
        host = project.hosts[name]
        for replica in seen.replicas:
            if replica.is_ours(host, project) and project.selects(name, replica.service):
                yield name, replica.service
        for owner in (gateway.owner for gateway in seen.gateways.deployed):
            if owner.is_ours(host, project, host.gateways) and project.needs_gateway(host, owner.service):
                yield name, owner.service
    yield from ((one.host, one.service) for one in damage_of(project, facts) if project.selects(one.host, one.service))
