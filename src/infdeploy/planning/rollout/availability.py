"""States the one rule for when a replica may be stopped, and foresees the plans that cannot keep to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal

from infdeploy.findings import Findings
from infdeploy.planning.facts.host import Deployed, HostFacts
from infdeploy.planning.gateways.members import member_name
from infdeploy.planning.gateways.steps import GatewayStep
from infdeploy.planning.rollout.batches import Queue
from infdeploy.planning.rollout.turns import Turn
from infdeploy.planning.steps import ReplicaKey
from infdeploy.project.model.project import Project

Grounds = Literal["announced", "another serves", "serves nobody"]


@dataclass(frozen=True)
class Sighting:
    """Holds what has just been seen of one service."""

    # For each way that clients come in, the replicas that it leads to: one for each gateway, or the replicas' ports.
    ways_in: Sequence[Set[ReplicaKey]] = ()
    generating: Set[ReplicaKey] = frozenset()
    # Those that were asked to generate and did not. One that could not be asked is in neither set.
    mute: Set[ReplicaKey] = frozenset()


def grounds_to_stop(stopping: Set[ReplicaKey], seen: Sighting, is_announced: bool) -> Grounds | None:
    """Is the rule. It returns why these replicas may be drained and stopped, or None if they may not."""
    if is_announced:
        return "announced"
    needing_them = [routed for routed in seen.ways_in if (routed & stopping) - seen.mute]
    if not needing_them:
        return "serves nobody"
    if all((routed & seen.generating) - stopping for routed in needing_them):
        return "another serves"
    return None


@dataclass(frozen=True)
class Capacity:
    """Sorts the replicas that take requests by how they were found before a rollout."""

    # They generated, and get their service's requests.
    working: frozenset[ReplicaKey] = frozenset()
    # They may be serving clients, but cannot show it.
    unsure: frozenset[ReplicaKey] = frozenset()
    # They run and do not answer, and may be serving by the time of their turn.
    loading: frozenset[ReplicaKey] = frozenset()

    @property
    def serving(self) -> frozenset[ReplicaKey]:
        return self.working | self.unsure


@dataclass
class Forecast:
    """Says how a rollout goes if nothing fails."""

    # The batch of each turn that starts a release, counted from 1 in each service.
    batches: dict[Turn, int] = field(default_factory=dict)
    # The services that are left with no replica that is known to serve, each with the turn that does it.
    outages: dict[str, Turn] = field(default_factory=dict)


def takers_of_requests(project: Project, facts: Mapping[str, HostFacts]) -> Iterator[tuple[ReplicaKey, Deployed]]:
    """Lists the project's replicas on these hosts, without the ranks that take no requests."""
    for host, seen in facts.items():
        for one in seen.replicas:
            if one.is_ours(project.hosts[host], project) and any(not held.is_follower for held in one.installed):
                yield ReplicaKey(one.service, host, one.slot, one.name), one


def capacity_of(project: Project, facts: Mapping[str, HostFacts], gateways: Sequence[GatewayStep]) -> Capacity:
    """Sorts the replicas. Where a service has gateways, only what they all route, or are about to, counts."""
    fronts: dict[str, list[GatewayStep]] = {}
    for gateway in gateways:
        if gateway.deployed and gateway.deployed.running and not gateway.is_leaving:
            fronts.setdefault(gateway.service, []).append(gateway)
    working, unsure, loading = set(), set(), set()
    for key, replica in takers_of_requests(project, facts):
        routed = [_will_route(gateway, key) for gateway in fronts.get(key.service, ())] or [True]
        is_withdrawn = key.name in facts[key.host].gateways.withdrawn
        if replica.running and not replica.answering:
            loading.add(key)
        elif replica.is_working and all(routed) and replica.generation != "unsure" and not is_withdrawn:
            working.add(key)
        elif replica.is_working and any(routed):
            unsure.add(key)
    return Capacity(frozenset(working), frozenset(unsure), frozenset(loading))


def forecast(turns: Sequence[Turn], sizes: Mapping[str, Sequence[int]], capacity: Capacity) -> Forecast:
    """Plays a rollout through, once as if what is loading never came up, and once as if it did at once."""
    foreseen = _play(turns, sizes, capacity.working, capacity.serving)
    if capacity.loading:
        hopeful = _play(turns, sizes, capacity.working | capacity.loading, capacity.serving | capacity.loading)
        foreseen.outages = hopeful.outages | foreseen.outages
    return foreseen


def warn_of_downtime(foreseen: Forecast, gateways: Sequence[GatewayStep], findings: Findings) -> None:
    for service, turn in foreseen.outages.items():
        if turn.service != service:
            why, fix = f"from when {turn.service} takes its place", "give that other GPUs and ports to have both up"
        elif turn.goal == "run":
            why, fix = _while_it_loads([one for one in gateways if one.service == service and not one.is_leaving])
        elif turn.goal == "pause":
            why, fix = f"while {turn.lead.host} is in maintenance", "add a replica on another host first"
        else:
            why, fix = "once its last working replica has been removed", "move its clients first"
        findings.warn("downtime", f"{service} will be down {why}", fix)


def _while_it_loads(gateways: Sequence[GatewayStep]) -> tuple[str, str]:
    """Says what clients meet while a service's only replica loads, and what would be better."""
    releases = [one.release or (one.deployed.release if one.deployed else None) for one in gateways]
    why, fix = "while the new release loads", "add a replica to avoid that"
    if hold := min((one.hold for one in releases if one), default=0):
        return f"{why}; its gateway holds requests for up to {hold:g} s", f"keep `hold` above the load time, or {fix}"
    if any(one and (one.router or one.feeds) for one in releases):
        return why, fix
    return why, f"{fix}, or have requests wait for it with `gateway: {{hold: 10m}}`"


def _play(
    turns: Sequence[Turn], sizes: Mapping[str, Sequence[int]], working: Set[ReplicaKey], serving: Set[ReplicaKey]
) -> Forecast:
    foreseen, counts = Forecast(), dict.fromkeys(sizes, 0)
    # A replica that is kept has been waited for and put back, or restarted, before the first batch.
    kept = {key for turn in turns if turn.goal == "keep" for key in turn.starts} - serving
    working, serving = set(working) | kept, set(serving) | kept
    running = [turn for turn in turns if turn.goal == "run"]
    queues = [
        Queue(tuple(turn for turn in running if not turn.follows), sizes),
        Queue.at_once(turn for turn in running if turn.follows),
        Queue.at_once(turn for turn in turns if turn.goal in ("pause", "remove")),
    ]
    for queue in queues:
        while queue.waiting:
            batch, queue = queue.next_batch(serving)
            stopped = {key: turn for turn in batch for key in turn.stops_with_displaced if key in serving}
            working -= stopped.keys()
            serving -= stopped.keys()
            covered = {key.service for key in working}
            for key, turn in stopped.items():
                if key.service not in covered:
                    foreseen.outages.setdefault(key.service, turn)
            starting = [turn for turn in batch if turn.goal == "run"]
            for service in {turn.service for turn in starting}:
                counts[service] += 1
            for turn in starting:
                foreseen.batches[turn] = counts[turn.service]
                working |= turn.starts
                serving |= turn.starts
    return foreseen


def _will_route(gateway: GatewayStep, key: ReplicaKey) -> bool:
    is_routed = gateway.deployed is not None and member_name(key.host, key.slot) in gateway.deployed.routed
    return is_routed or (key.host, key.name) in gateway.joining
