"""Gives each replica on a host's own network a range of ports for its processes to meet on."""

from __future__ import annotations

from collections.abc import Iterable

from infdeploy.hostside.shared.layout import INTERNAL_PORTS
from infdeploy.planning.placement.gpus import HostPlacement, Spot
from infdeploy.planning.release import Release

_PORTS_PER_REPLICA = 40
_FIRST_PORTS = INTERNAL_PORTS[::_PORTS_PER_REPLICA]


def usual_range(port: int) -> int:
    """Returns the first port of the range that a replica on this port gets, unless something else is there."""
    return _FIRST_PORTS[port % len(_FIRST_PORTS)]


def assign_ranges(placement: HostPlacement, claimed_ports: Iterable[int]) -> dict[str, int]:
    """Returns the first port of each spot's range, by name. A replica keeps its range while nothing else claims it."""
    held = {one.name: _range_held_by(one.release) for one in placement.facts.replicas if one.release}
    claimed = set(map(_range_around, claimed_ports))
    listening = set(map(_range_around, placement.facts.busy_internal_ports))
    assigned: dict[str, int] = {}
    for name, spot in sorted(placement.spots.items()):
        if not _needs_range(spot):
            continue
        own = held.get(name)
        # Whatever listens in a replica's own range is taken to be the replica.
        taken = claimed | (listening - {own}) | set(assigned.values())
        taken |= {first for other, first in held.items() if other != name and first}
        usual = _FIRST_PORTS.index(usual_range(spot.port))
        candidates = [own, *_FIRST_PORTS[usual:], *_FIRST_PORTS[:usual]]
        assigned[name] = next((first for first in candidates if first and first not in taken), _FIRST_PORTS[usual])
    return assigned


def address_flag(spot: Spot) -> str | None:
    """Returns the flag that tells the engine where its processes meet, if this replica has to be told."""
    service = spot.service
    rule, given = service.engine.internal_address, {word.lstrip("-") for word in service.command.words}
    has_own_network = service.image and not service.probe.pairing
    # Ranks meet at their rendezvous.
    if not rule or has_own_network or spot.nodes:
        return None
    if given.isdisjoint(rule["needed_with"]) or not given.isdisjoint(rule["flags"]):
        return None
    return f"--{rule['flags'][0]}"


def _needs_range(spot: Spot) -> bool:
    return bool(address_flag(spot) or (spot.service.engine.internal_port_env and not spot.service.image))


def _range_held_by(release: Release) -> int | None:
    if release.internal_port:
        return release.internal_port
    # A release of the first edition has its range only in a variable.
    usual = usual_range(release.port)
    return usual if str(usual) in release.env.values() else None


def _range_around(port: int) -> int:
    return port - (port - INTERNAL_PORTS.start) % _PORTS_PER_REPLICA
