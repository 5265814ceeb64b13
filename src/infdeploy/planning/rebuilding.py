"""Works out what the files can add to a host's own remains, when its records are rebuilt."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from infdeploy.engines.tasks import task_of
from infdeploy.findings import Findings
from infdeploy.hostside.shared.inference import ROUTES
from infdeploy.hostside.shared.layout import INTERNAL_PORTS, LOOKALIKE
from infdeploy.planning.damage import Damage, damage_of
from infdeploy.planning.facts.gateway import GatewayRelease
from infdeploy.planning.facts.host import Deployed, HostFacts
from infdeploy.planning.pins import Pins
from infdeploy.planning.placement.fleet import place
from infdeploy.planning.release import NEWEST_EDITION, Choices, Release
from infdeploy.planning.rendering.fleet import render_releases
from infdeploy.planning.rendering.gateway import DEFAULT_IMAGE, render_gateway
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.planning.rendering.router import PROGRAM
from infdeploy.project.model.gateway import Gateway
from infdeploy.project.model.host import Host
from infdeploy.project.model.project import Project
from infdeploy.project.model.service import Service
from infdeploy.project.secrets import SecretSource

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.rebuilding import Hints
    from infdeploy.hostside.shared.shapes.records import Group


def hints_for(
    damage: Damage, project: Project, facts: Mapping[str, HostFacts], secrets: Mapping[SecretSource, str]
) -> Hints | None:
    """Returns what the files say of a damaged replica, or None if they have its service on no host."""
    # A host that the service has left is described by another, so that its replica can be removed in its turn.
    hosts = (project.hosts[damage.host], *project.hosts.values())
    service = next((host.services[damage.service] for host in hosts if damage.service in host.services), None)
    if service is None or damage.slot is None:
        return None
    tasks = _tasks(service)
    return {
        "source": project.source,
        "port": service.port + damage.slot,
        "bind": service.bind,
        "gpu_share": service.gpu_share,
        "key_route": service.engine.api_key or None,
        "group": _group(damage, project, facts),
        "probe": replace(service.probe, task=tasks[0]).to_json(),
        "tasks": tasks,
        "secrets": {name: secrets[source] for name, source in service.server_secrets().items() if source in secrets},
    }


def lost_release(
    host: str,
    replica: Deployed,
    pins: Iterable[Pins],
    project: Project,
    facts: Mapping[str, HostFacts],
    roles: RoleFiles,
) -> Release | None:
    """Renders the release that a replica's lookalike stands for, if the files still give it with one of these pins."""
    lookalike, service = replica.release, project.hosts[host].services[replica.service]
    assert lookalike
    only_here = replace(project, selected_hosts=frozenset([host]))
    for pinned, choices in itertools.product(pins, _choices(lookalike, service)):
        supposed = replace(replica, release=replace(lookalike, **vars(choices)))
        replicas = tuple(supposed if one.name == replica.name else one for one in facts[host].replicas)
        here = replace(facts[host], replicas=replicas, pins={**facts[host].pins, service.name: pinned})
        placements = place(project, {**facts, host: here}, Findings())
        rendered = render_releases(placements, only_here, roles).get((host, replica.name))
        if rendered and LOOKALIKE + rendered.with_deployed_choices.id == lookalike.id:
            return rendered.with_deployed_choices
    return None


def gateway_candidates(gateway: Gateway, host: Host, facts: HostFacts, roles: RoleFiles) -> list[GatewayRelease]:
    """Renders a gateway as it is today, and as it would be had it come before the host's own HAProxy or router."""
    programs = facts.gateways.programs or {}
    without_router = replace(facts, gateways=replace(facts.gateways, programs={**programs, PROGRAM: None}))
    today = render_gateway(gateway, host, facts, None, roles)
    olds = (None, replace(today, image=DEFAULT_IMAGE, router=None))
    rendered = (render_gateway(gateway, host, seen, old, roles) for seen in (facts, without_router) for old in olds)
    return list({one.id: one for one in rendered}.values())


def unseen_replica_hosts(project: Project, facts: Mapping[str, HostFacts], service: str) -> list[str]:
    """Lists the hosts that may have replicas of the service which this run knows nothing of."""
    damaged = {one.host for one in damage_of(project, facts) if one.service == service and one.slot is not None}
    in_service = (one for one in project.hosts.values() if not one.absent and not one.in_maintenance)
    return [
        one.name for one in in_service if service in one.services and (one.name not in facts or one.name in damaged)
    ]


def _tasks(service: Service) -> list[str]:
    """Lists the tasks that a replica of the service may serve, the likeliest first."""
    likeliest = service.probe.task
    if service.derives_task:
        likeliest = task_of(service.engine, service.flags, service.model) or "chat"
    return list(dict.fromkeys([likeliest, *ROUTES]))


def _group(damage: Damage, project: Project, facts: Mapping[str, HostFacts]) -> Group | None:
    for name, seen in facts.items():
        for peer in seen.replicas_of(damage.service, project.hosts[name]):
            group = peer.release.group if peer.release and peer.slot == damage.slot else None
            if group and damage.host in group["hosts"]:
                address = facts[damage.host].network.address or damage.host
                return {**group, "rank": list(group["hosts"]).index(damage.host), "address": address}
    return None


def _choices(lookalike: Release, service: Service) -> Iterator[Choices]:
    """Lists the choices that the lost release may have been rendered with. Its files have the numbers among them."""
    numbers = dict.fromkeys(int(one) for text in lookalike.files.values() for one in re.findall(r"\b\d{1,6}\b", text))
    named = [number for number in numbers if number in INTERNAL_PORTS]
    # With no port chosen, such an engine is given its usual one, so the id alone would not tell the two apart.
    ports = [*named, None] if service.engine.internal_port_env and not service.image else [None, *named]
    variable, seconds = service.engine.load_timeout_env, None
    if variable:
        found = re.search(rf"{re.escape(variable)}\D{{1,4}}(\d+)", "".join(lookalike.files.values()))
        seconds = int(found[1]) if found else math.ceil(service.probe.timeout)
    for edition, port in itertools.product(range(NEWEST_EDITION, 1, -1), ports):
        yield Choices(edition, port, seconds)
    yield Choices(1, None, None)
