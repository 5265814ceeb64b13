"""Renders every seat's release. A replica's ranks are rendered together, as each depends on the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from infdeploy.planning.group_rendering import Rank, group_id, in_group
from infdeploy.planning.release import Release, replica_name
from infdeploy.planning.rendering import render_release
from infdeploy.planning.role_files import RoleFiles
from infdeploy.planning.seating import HostPlacement, Seat
from infdeploy.project.model import Project


def render_releases(
    placements: Mapping[str, HostPlacement], project: Project, roles: RoleFiles
) -> dict[tuple[str, str], Release]:
    """For each seat on the selected hosts, by host and name."""
    releases: dict[tuple[str, str], Release] = {}
    for name, here in placements.items():
        for seat in here.seats.values() if name in project.selected_hosts else ():
            if not seat.nodes:
                releases[name, seat.name] = render_release(seat, here.host, here.facts, roles)
            elif (name, seat.name) not in releases:
                releases |= _render_group(seat, [placements[host] for host in seat.nodes], project, roles)
    return releases


def _render_group(
    seat: Seat, hosts: Sequence[HostPlacement], project: Project, roles: RoleFiles
) -> dict[tuple[str, str], Release]:
    seats = [one.seats[replica_name(seat.service.name, one.host.namespace, seat.slot)] for one in hosts]
    facts = [one.facts for one in hosts]
    ranks = [
        render_release(seats[number], one.host, one.facts, roles, Rank(number, seats, facts))
        for number, one in enumerate(hosts)
    ]
    identity = group_id(ranks)
    if not project.selected_hosts.issuperset(seat.nodes):
        # Only selected hosts have their pins, so the other ranks are taken to be unchanged.
        kept = (one.release for one in facts[0].replicas if one.name == seats[0].name)
        identity = next((one.group["id"] for one in kept if one and one.group), identity)
    return {(host, one.name): in_group(one, identity) for host, one in zip(seat.nodes, ranks, strict=True)}
