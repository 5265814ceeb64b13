"""Places replicas that span hosts. A replica's ranks have one slot, and so one name, on all its hosts."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from infdeploy.findings import Findings
from infdeploy.planning.facts.host import Deployed
from infdeploy.planning.placement.gpus import HostPlacement
from infdeploy.planning.release import replica_name
from infdeploy.project.model.project import Project
from infdeploy.project.model.service import Service

_HOSTS_EXPLAINED = 5
# A replica: its hosts in the order of their ranks, and its slot.
_Group = tuple[tuple[str, ...], int]


class GroupPlacement:
    def __init__(self, name: str, project: Project, placements: Mapping[str, HostPlacement]) -> None:
        self._name, self._project = name, project
        self._matching = {one.name: one for one in project.hosts.values() if name in one.services and not one.absent}
        self._seen = {host: placements[host] for host in self._matching if host in placements}
        self.hosts = list(self._seen.values())
        self._service = next(host.services[name] for host in self._matching.values())
        assert self._service.nodes
        self._nodes = self._service.nodes
        self._groups: list[_Group] = []

    def turn(self) -> int:
        """Says when this service is placed: before counts of single hosts, as several must have room at once."""
        return 0 if self._service.named_gpus is not None else 3 if self._service.replicas == "max" else 1

    def let_surplus_go(self) -> None:
        ranks: dict[_Group, list[tuple[HostPlacement, Deployed]]] = {}
        for host in self.hosts:
            for one in host.deployed(self._name):
                ranks.setdefault((one.release.nodes if one.release else (), one.slot), []).append((host, one))
        wanted, names, used = self._service.replicas, set[tuple[str, int]](), set[str]()

        def working_first(group: _Group) -> tuple[bool, bool, int]:
            found = [one for _, one in ranks[group]]
            return not all(one.is_working for one in found), not all(one.running for one in found), group[1]

        for group in sorted(ranks, key=working_first):
            hosts, slot = group
            is_full = len(self._groups) >= wanted if isinstance(wanted, int) else False
            is_second = wanted is None and not self._nodes.sets and not used.isdisjoint(hosts)
            is_second |= wanted is None and any(hosts == other for other, _ in self._groups)
            # After a change of hosts that was cut short, two groups may claim one rank.
            if self._suits(hosts) and not is_full and not is_second and names.isdisjoint((at, slot) for at in hosts):
                self._groups.append(group)
                names.update((at, slot) for at in hosts)
                used.update(hosts)
        for (_, slot), found in ranks.items():
            for host, one in found:
                if (host.host.name, slot) not in names:
                    host.leaving[one.name] = one

    def keep_running(self) -> None:
        for hosts, slot in list(self._groups):
            if any(self._matching[host].in_maintenance for host in hosts):
                for host, one in self._ranks(hosts, slot):
                    host.paused.add(one.name)
            elif all(host in self._seen for host in hosts) and not self._place(hosts, slot, is_new=False):
                self._groups.remove((hosts, slot))
                for host, one in self._ranks(hosts, slot):
                    host.leaving[one.name], host.unplaced[one.name] = one, self._name

    def add_missing(self, findings: Findings) -> None:
        wanted, sets, count = self._service.replicas, self._nodes.sets, self._nodes.count
        used = {host for hosts, _ in self._groups for host in hosts}
        # Hosts that could not be seen are taken to hold replicas, which are not started a second time.
        unseen = len(self._matching.keys() - self._seen.keys() - used) // count
        if isinstance(wanted, int):
            while len(self._groups) + unseen < wanted and self._add():
                pass
            missing = wanted - unseen - len(self._groups)
        elif wanted == "max" and all(host.facts.gpus is not None for host in self.hosts):
            while self._add():
                pass
            missing = not self._groups and not unseen
        else:
            while self._add(only_on_unused=True):
                pass
            missing = sum(map(self._is_open, sets)) if sets else sum(len(one) // count for one in self._unused())
            missing = (missing and wanted != "max") or (not self._groups and self._all_in_service())
        if any(self._project.selects(host, self._name) for host in self._matching):
            self._report(bool(missing and missing > 0), findings)

    def _suits(self, hosts: tuple[str, ...]) -> bool:
        is_listed = hosts in self._nodes.sets or not self._nodes.sets
        return is_listed and len(hosts) == self._nodes.count and self._matching.keys() >= set(hosts)

    def _is_open(self, hosts: tuple[str, ...]) -> bool:
        """Returns whether a listed set of hosts has no replica, and could be given one."""
        is_there = all(host in self._seen and not self._matching[host].in_maintenance for host in hosts)
        return is_there and all(hosts != other for other, _ in self._groups)

    def _all_in_service(self) -> bool:
        return all(name in self._seen and not host.in_maintenance for name, host in self._matching.items())

    def _unused(self) -> list[list[str]]:
        used = {host for hosts, _ in self._groups for host in hosts}
        return self._alike(host for host in self._seen if host not in used)

    def _alike(self, hosts: Iterable[str]) -> list[list[str]]:
        kinds: dict[Hashable, list[str]] = {}
        for host in hosts:
            if not self._matching[host].in_maintenance:
                kinds.setdefault(self._kind(host), []).append(host)
        return list(kinds.values())

    def _kind(self, host: str) -> Hashable:
        facts = self._seen[host].facts
        if facts.network.is_assumed:
            return None
        cards = frozenset(gpu.name for gpu in facts.gpus or () if self._service.gpu_count)
        return facts.machine.architecture, cards

    def _add(self, only_on_unused: bool = False) -> bool:
        """Places one more replica, on the emptiest hosts that have room."""
        if self._nodes.sets:
            held = Counter(hosts for hosts, _ in self._groups)
            listed = sorted(self._nodes.sets, key=held.__getitem__)
            choices = [one for one in listed if self._is_open(one) or (held[one] and not only_on_unused)]
        else:
            load = Counter(host for hosts, _ in self._groups for host in hosts)
            kinds = self._unused() if only_on_unused else self._alike(self._seen)
            # Among equals, those first that have the weights.
            ordered = (sorted(kind, key=lambda host: (load[host], not self._has_run_it(host))) for kind in kinds)
            choices = sorted(filter(None, map(self._pick, ordered)), key=lambda one: sum(load[host] for host in one))
        for hosts in choices:
            if self._seen.keys() >= set(hosts) and self._place(hosts, slot := self._free_slot(hosts), is_new=True):
                self._groups.append((hosts, slot))
                return True
        return False

    def _has_run_it(self, host: str) -> bool:
        return bool(self._seen[host].facts.replicas_of(self._name, self._seen[host].host))

    def _pick(self, hosts: Sequence[str]) -> tuple[str, ...]:
        picked: list[str] = []
        for host in hosts:
            if len(picked) < self._nodes.count:
                room = self._seen[host].room_for(self._rank(host, len(picked)), self._free_slot([host]), is_new=True)
                picked += [] if room is None else [host]
        return tuple(picked) if len(picked) == self._nodes.count else ()

    def _free_slot(self, hosts: Sequence[str]) -> int:
        used = {slot for others, slot in self._groups if not set(others).isdisjoint(hosts)}
        return next(slot for slot in itertools.count() if slot not in used)

    def _place(self, hosts: tuple[str, ...], slot: int, is_new: bool) -> bool:
        services = [self._rank(host, rank) for rank, host in enumerate(hosts)]
        found = [self._seen[host].room_for(one, slot, is_new) for host, one in zip(hosts, services, strict=True)]
        if None in found:
            return False
        for host, service, gpus in zip(hosts, services, found, strict=True):
            self._seen[host].assign(service, slot, gpus or (), hosts)
        return True

    def _rank(self, host: str, rank: int) -> Service:
        service = self._matching[host].services[self._name]
        if not service.template.node_gpus:
            return service
        devices = service.template.node_gpus[rank]
        if service.named_gpus is not None and len(service.named_gpus) == len(devices):
            return service
        # Counting from 0 is what files do without meaning those very GPUs.
        is_any = devices == tuple(range(len(devices)))
        return replace(service, gpu_count=len(devices), named_gpus=None if is_any else devices)

    def _ranks(self, hosts: Sequence[str], slot: int) -> list[tuple[HostPlacement, Deployed]]:
        seen = (self._seen[host] for host in hosts if host in self._seen)
        return [
            (host, one)
            for host in seen
            for one in host.facts.replicas
            if one.name == replica_name(self._name, host.host.namespace, slot)
        ]

    def _report(self, lacks_room: bool, findings: Findings) -> None:
        service, count = self._service, self._nodes.count
        for hosts, _ in self._groups:
            if unseen := [host for host in hosts if host not in self._seen and not self._matching[host].in_maintenance]:
                message = f"the replica of {self._name} on {', '.join(hosts)} is left alone, as {unseen[0]} is not seen"
                findings.warn("group-skipped", message, "run again when it is back, or mark it absent")
            elif len({self._kind(host) for host in hosts if host in self._seen}) > 1:
                message = f"{', '.join(hosts)} have different GPUs or processors, and share a replica of {self._name}"
                findings.warn("unlike-nodes", message, "list like hosts together", service.origin_of("nodes"))
        idle = [host for kind in self._unused() for host in kind]
        if lacks_room:
            reasons = [
                f"{host.host.name}: {host.why_not(rank)}"
                for host in self.hosts
                if host.room_for(rank := self._rank(host.host.name, 0), self._free_slot([host.host.name]), True) is None
            ]
            why = "; ".join(reasons[:_HOSTS_EXPLAINED]) or (
                f"At most {max(map(len, self._alike(self._seen)), default=0)} of its hosts are alike and in service"
            )
            message = f"no room for a replica of {self._name} on {count} like hosts"
            message += f" with {service.gpu_count} GPU(s) each. {why}"
            self._seen[(idle or list(self._seen))[0]].unmet[self._name] = why
            findings.error("no-room", message, "add hosts, or lower `replicas`", service.origin_of("nodes"))
        elif idle and service.replicas is None and not self._nodes.sets and self._all_in_service():
            message = f"{self._name} runs on sets of {count} like hosts, which leaves {', '.join(idle)} without it"
            findings.warn("idle-hosts", message, "add hosts, or set `replicas`", service.origin_of("nodes"))
