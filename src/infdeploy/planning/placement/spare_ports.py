"""Finds another port for a service that sets none, where something else of ours has its usual one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from infdeploy.planning.placement.gpus import HostPlacement
from infdeploy.project.model.project import Project

# A spare port leaves room for this many replicas, so that the service can grow without moving.
_ROOM = 16


def assign_spare_ports(project: Project, placements: Mapping[str, HostPlacement]) -> None:
    """Moves the spots of each such service. What runs keeps its port, and the rest choose in the playbook's order."""
    everywhere = [
        _OnHost(placement, name)
        for name in project.service_names
        for placement in placements.values()
        if any(spot.service.name == name and spot.service.may_move_port for spot in placement.spots.values())
    ]
    undecided = {(one.placement.host.name, one.name) for one in everywhere if not one.keep()}
    for name in project.service_names:
        own = [one for one in everywhere if one.name == name]
        waiting = [one for one in own if (one.placement.host.name, name) in undecided]
        if not waiting:
            continue
        # Clients find a service most easily at the same port on all its hosts.
        in_use = Counter(one.first_port for one in own if one not in waiting)
        is_spare_needed = any(not one.is_free(one.service.port, undecided) for one in waiting)
        shared = _first_free(waiting[0].service.spare_ports, waiting, undecided) if is_spare_needed else None
        for one in waiting:
            usual, spares = one.service.port, one.service.spare_ports
            if one.deployed_port:
                # It ran where an earlier `port` said.
                choices = [usual, one.deployed_port]
            else:
                known = [port for port, _ in in_use.most_common() if port == usual or port in spares]
                choices = [*known, shared or usual, *spares]
            one.move_to(_first_free(choices, [one], undecided) or usual)
        undecided -= {(one.placement.host.name, name) for one in waiting}


class _OnHost:
    """Holds one service's spots on one host."""

    def __init__(self, placement: HostPlacement, name: str) -> None:
        self.placement, self.name = placement, name
        self._spots = [spot for spot in placement.spots.values() if spot.service.name == name]
        self.service = self._spots[0].service
        self.first_port = self.service.port
        self._release = next(
            (one.release for one in placement.facts.replicas_of(name, placement.host) if one.release), None
        )
        self.deployed_port = self._release.port - self._release.slot if self._release else None

    def keep(self) -> bool:
        """Stays on the port that it runs on, if that is its usual one or was chosen in its place."""
        if not self._release or not self.deployed_port:
            return False
        if self.service.port not in (self.deployed_port, self._release.usual_port):
            return False
        self.move_to(self.deployed_port)
        return True

    def move_to(self, port: int) -> None:
        self.first_port = port
        for spot in self._spots:
            self.placement.spots[spot.name] = replace(spot, spare_port=None if port == self.service.port else port)

    def is_free(self, port: int, undecided: set[tuple[str, str]]) -> bool:
        placement, facts, slots = self.placement, self.placement.facts, [spot.slot for spot in self._spots]
        others = (spot for spot in placement.spots.values() if spot.service.name != self.name)
        taken = {spot.port for spot in others if (placement.host.name, spot.service.name) not in undecided}
        taken |= {port for gateway in placement.host.gateways.values() for port in gateway.ports}
        if port in (self.service.port, self.deployed_port):
            # A hand-run server there is for --adopt, and a replica that leaves or moves makes way.
            changing = {*placement.spots, *placement.leaving}
            taken |= {held.port for one in facts.replicas if one.name not in changing for held in one.installed}
            return taken.isdisjoint(port + slot for slot in slots)
        taken |= {held.port for one in facts.replicas for held in one.installed}
        taken |= {one.release.port for one in facts.gateways.deployed} | {one.port for one in facts.listeners}
        return taken.isdisjoint(range(port, port + max(_ROOM, max(slots) + 1)))


def _first_free(ports: Iterable[int], hosts: list[_OnHost], undecided: set[tuple[str, str]]) -> int | None:
    return next((port for port in ports if all(one.is_free(port, undecided) for one in hosts)), None)
