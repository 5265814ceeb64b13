"""Judges a replica that spans hosts, which is only as healthy as its ranks together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from infdeploy.judging.model import ReplicaHealth, Trouble
from infdeploy.planning.facts.host import HostFacts
from infdeploy.project.model.host import Host

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.health import HostHealth


_FIXES = {"down": "restart all the ranks with `infdeploy health --heal`", "unreachable": "bring that host back"}


def with_restarted_ranks(
    replicas: Sequence[ReplicaHealth], facts: Mapping[str, HostFacts], probed: Mapping[str, HostHealth]
) -> list[ReplicaHealth]:
    """Marks a replica as down if one of its ranks started again alone.

    That rank waits for a rendezvous that is over, and rank 0's health route may not show it.
    """

    def restarted(first: ReplicaHealth) -> Iterator[Trouble]:
        found = probed[first.host]["replicas"][first.name]
        release = next(one.release for one in facts[first.host].replicas if one.name == first.name)
        # A token settles it, and a launcher's workers rejoin. If rank 0 has started again too, they met anew.
        if first.ttft_ms is not None or (release and release.group and release.group["has_launcher"]):
            return
        if found["condition"] or (found["uptime_s"] or 0) < found["settled_s"]:
            return
        for rank, host in enumerate(first.nodes[1:], 1):
            other = probed[host]["replicas"].get(first.name) if host in probed else None
            # An uptime of zero is one that could not be read.
            if other and other["uptime_s"] and other["uptime_s"] < min(other["settled_s"], found["settled_s"]):
                yield Trouble("rank-restarted", f"rank {rank} on {host} was started again alone", _FIXES["down"])

    def judged(one: ReplicaHealth) -> ReplicaHealth:
        troubles = tuple(restarted(one)) if one.rank == 0 else ()
        return replace(one, state="down", troubles=(*one.troubles, *troubles)) if troubles else one

    return [judged(one) for one in replicas]


def with_their_ranks(
    replicas: Sequence[ReplicaHealth], hosts: Mapping[str, Host], facts: Mapping[str, HostFacts]
) -> list[ReplicaHealth]:
    """Adds to each rank the troubles of the other ranks that are down or unreachable."""
    judged = {(one.host, one.service, one.slot): one for one in replicas}

    def lost_ranks(one: ReplicaHealth) -> Iterator[tuple[int, str, str]]:
        for rank, host in enumerate(one.nodes):
            state: str
            if other := judged.get((host, one.service, one.slot)):
                state = _allowing_for_start(other, judged, facts).state
            elif host not in facts:
                state = "unreachable"
            else:
                # --limit kept it from being probed.
                ranks = (seen for seen in facts[host].replicas_of(one.service, hosts[host]) if seen.slot == one.slot)
                state = "healthy" if any(seen.running for seen in ranks) else "down"
            if host != one.host and state in _FIXES:
                yield rank, host, state

    def joined(one: ReplicaHealth) -> ReplicaHealth:
        one, lost = _allowing_for_start(one, judged, facts), list(lost_ranks(one))
        troubles = [
            Trouble("rank-down", f"rank {rank} on {host} is {state}", _FIXES[state]) for rank, host, state in lost
        ]
        # One that is down by itself has its own trouble to tell, unless it is the one that requests go to.
        if not lost or (one.state == "down" and one.rank):
            return one
        is_down = one.state == "down" or any(rank == 0 and state == "down" for rank, _, state in lost)
        return replace(one, state="down" if is_down else "degraded", troubles=(*troubles, *one.troubles))

    return [joined(one) if one.nodes else one for one in replicas]


def _allowing_for_start(
    one: ReplicaHealth, judged: Mapping[tuple[str, str, int], ReplicaHealth], facts: Mapping[str, HostFacts]
) -> ReplicaHealth:
    """Marks a rank as loading instead of down, if rank 0 starts its processes and is still loading."""
    first = judged.get((one.nodes[0], one.service, one.slot)) if one.rank and one.state == "down" else None
    loading = [trouble for trouble in first.troubles if trouble.condition == "loading"] if first else []
    releases = (seen.release for seen in facts[one.host].replicas if seen.name == one.name) if loading else ()
    is_claim = any(release and release.is_claim for release in releases)
    return replace(one, state="degraded", troubles=tuple(loading)) if is_claim else one
