"""Sorts hosts into the batches of a `maintain`, and foresees the downtime that no order avoids."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from infdeploy.planning.facts.gateway import DeployedGateway
from infdeploy.planning.facts.host import Deployed, HostFacts
from infdeploy.planning.rollout.availability import Capacity
from infdeploy.planning.rollout.batches import sizes_of
from infdeploy.planning.steps import Action, ReplicaKey, Step
from infdeploy.project.model.project import Project

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.unmanaged import UnmanagedServer


@dataclass(frozen=True)
class Outage:
    service: str
    why: str
    fix: str


@dataclass(frozen=True)
class HostBatch:
    hosts: tuple[str, ...]
    outages: frozenset[Outage]


def steps_for(
    hosts: Iterable[str], action: Action, reason: str, project: Project, facts: Mapping[str, HostFacts]
) -> list[Step]:
    """Returns a step for each replica on these hosts, and for its ranks on any others."""
    steps = {}
    for name in hosts:
        for replica in _own_replicas(name, project, facts):
            for node in facts.keys() & {name, *_nodes(replica)}:
                for rank in _own_replicas(node, project, facts):
                    if (rank.service, rank.slot) == (replica.service, replica.slot):
                        steps[node, rank.name] = Step.for_deployed(node, rank, action, reason)
    return [steps[key] for key in sorted(steps)]


def plan_batches(
    hosts: Sequence[str], serial: int | str, project: Project, facts: Mapping[str, HostFacts], capacity: Capacity
) -> list[HostBatch]:
    """Puts the hosts, which keep their order where they can, in batches that leave each service a way to be served."""
    waiting, size = _going_together(hosts, project, facts), sizes_of([serial], len(hosts))[0]
    fleet, batches = _Fleet(project, facts, capacity), []
    while waiting:
        # Hosts that cost downtime go last, since an earlier host may bring back the replica that spares it.
        chosen = _fill(waiting, size, fleet, allows_downtime=False) or _fill(waiting, size, fleet, allows_downtime=True)
        names = tuple(itertools.chain(*chosen))
        batches.append(HostBatch(names, fleet.outages(names)))
        fleet.note_done(names)
        waiting = [one for one in waiting if one not in chosen]
    return batches


class _Fleet:
    """Knows what serves, as the batches go by."""

    def __init__(self, project: Project, facts: Mapping[str, HostFacts], capacity: Capacity) -> None:
        self._project, self._facts = project, facts
        self._may_serve = {*capacity.serving, *capacity.loading}
        self._working: dict[str, set[ReplicaKey]] = {}
        for key in capacity.working:
            self._working.setdefault(key.service, set()).add(key)

    def outages(self, hosts: Collection[str]) -> frozenset[Outage]:
        of_gateways = gateway_outages(hosts, self._facts)
        return frozenset([*self._of_replicas(hosts), *of_gateways, *self._of_strangers(hosts)])

    def note_done(self, hosts: Collection[str]) -> None:
        for step in steps_for(hosts, "update", "", self._project, self._facts):
            if step.old_release and not step.old_release.is_follower and may_start(step, self._project):
                self._may_serve.add(step.key)
                self._working.setdefault(step.service, set()).add(step.key)

    def _of_replicas(self, hosts: Collection[str]) -> Iterator[Outage]:
        stopping = {step.key for step in steps_for(hosts, "pause", "", self._project, self._facts)}
        for key in stopping & self._may_serve:
            if self._working.get(key.service, set()) <= stopping:
                yield Outage(key.service, f"{key.host} has its last working replica", "add a replica on another host")

    def _of_strangers(self, hosts: Collection[str]) -> Iterator[Outage]:
        for name in hosts:
            for one in self._facts[name].replicas:
                if one.running and not one.is_ours(self._project.hosts[name], self._project):
                    why = f"{name} has {one.name}, which these files did not deploy and cannot drain"
                    yield Outage(one.service, why, "put the host in maintenance in its own inventory first")


def gateway_outages(hosts: Collection[str], facts: Mapping[str, HostFacts]) -> Iterator[Outage]:
    """Lists the gateways and front doors of these hosts for which no other host stands in."""
    for name in hosts:
        for gateway in _ways_in(facts[name]):
            others = (one for host, seen in facts.items() if host not in hosts for one in _ways_in(seen))
            if not any(_stands_in(one, gateway) for one in others):
                kind = "front door" if gateway.release.door else "gateway"
                yield Outage(gateway.release.service, f"{name} has its only {kind}", f"add a second {kind} host")


def unmanaged_outages(host: str, servers: Iterable[UnmanagedServer]) -> Iterator[Outage]:
    """Lists what a reboot costs of the servers that infdeploy can neither drain nor start again."""
    for server in servers:
        place = f" on port {server['port']}" if server["port"] else ""
        why = f"{host} runs it as the {server['kind']} {server['name']}, which infdeploy did not start"
        yield Outage(f"{server['engine']}{place}", why, "take it over with `infdeploy import -i` and `up --adopt`")


def gateway_partners(host: str, facts: Mapping[str, HostFacts]) -> list[str]:
    """Lists the other hosts that run one of this host's gateways or front doors."""
    names = {one.release.name for one in _ways_in(facts[host])}
    return [
        name
        for name, seen in facts.items()
        if name != host and any(one.release.name in names for one in _ways_in(seen))
    ]


def may_start(step: Step, project: Project) -> bool:
    """Tells whether a replica is to run after maintenance: it has run before, and the inventory does not rest it."""
    hosts = (project.hosts[name] for name in (step.host, *step.nodes) if name in project.hosts)
    return bool(step.deployed and step.deployed.probe) and not any(host.in_maintenance for host in hosts)


def _fill(waiting: Sequence[tuple[str, ...]], size: int, fleet: _Fleet, allows_downtime: bool) -> list[tuple[str, ...]]:
    """Chooses up to `size` hosts that cost no more downtime together than each would alone."""
    chosen: list[tuple[str, ...]] = []
    unavoidable: set[str] = set()
    for hosts in waiting:
        taken = list(itertools.chain(*chosen))
        if len(taken) >= size:
            break
        alone = {one.service for one in fleet.outages(hosts)}
        if (chosen and len(taken) + len(hosts) > size) or (alone and not allows_downtime):
            continue
        if {one.service for one in fleet.outages([*taken, *hosts])} <= unavoidable | alone:
            chosen.append(hosts)
            unavoidable |= alone
    return chosen


def _going_together(hosts: Sequence[str], project: Project, facts: Mapping[str, HostFacts]) -> list[tuple[str, ...]]:
    """Joins the hosts that share a replica."""
    sets = {name: {name} for name in hosts}
    for name in hosts:
        for replica in _own_replicas(name, project, facts):
            joined = sets[name].union(*(sets.get(node, ()) for node in _nodes(replica)))
            sets.update(dict.fromkeys(joined, joined))
    order = {name: index for index, name in enumerate(hosts)}
    return list(dict.fromkeys(tuple(sorted(sets[name], key=order.__getitem__)) for name in hosts))


def _own_replicas(host: str, project: Project, facts: Mapping[str, HostFacts]) -> list[Deployed]:
    return [one for one in facts[host].replicas if one.release and one.is_ours(project.hosts[host], project)]


def _nodes(replica: Deployed) -> list[str]:
    return [node for release in replica.installed for node in release.nodes]


def _ways_in(facts: HostFacts) -> list[DeployedGateway]:
    # An inner gateway and a prefill list go with the gateway that they belong to.
    return [one for one in facts.gateways.deployed if one.running and not (one.release.is_inner or one.release.feeds)]


def _stands_in(other: DeployedGateway, gateway: DeployedGateway) -> bool:
    is_serving = bool(other.routed or other.release.door or not gateway.routed)
    return other.release.name == gateway.release.name and is_serving
