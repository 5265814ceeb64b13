"""Gives each replica a host, a slot, GPUs and a port. What runs stays where it is, while that suits it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from infdeploy.findings import Findings
from infdeploy.host_names import fold
from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.placement.gpus import HostPlacement
from infdeploy.planning.placement.groups import GroupPlacement
from infdeploy.planning.placement.spare_ports import assign_spare_ports
from infdeploy.project.model.project import Project
from infdeploy.project.model.service import Service

_HOSTS_EXPLAINED = 5


def place(project: Project, facts: Mapping[str, HostFacts], findings: Findings) -> dict[str, HostPlacement]:
    hosts = {name: HostPlacement(host, facts[name], project) for name, host in project.hosts.items() if name in facts}
    spanning = {
        one.name for host in project.hosts.values() for one in host.services.values() if one.nodes and not host.absent
    }
    # A service with damaged records would seem to lack replicas, and take the free GPUs from the others.
    # Those of its replicas that are known still hold theirs.
    services: list[GroupPlacement | _ServicePlacement] = [
        (GroupPlacement if name in spanning else _ServicePlacement)(name, project, hosts)
        for name in project.service_names
        if name not in project.blocked_services
    ]
    services = [service for service in services if service.hosts]
    for service in services:
        service.let_surplus_go()
    for service in services:
        service.keep_running()
    for service in sorted(services, key=lambda one: one.turn()):
        service.add_missing(findings)
    assign_spare_ports(project, hosts)
    return hosts


class _ServicePlacement:
    def __init__(self, name: str, project: Project, placements: Mapping[str, HostPlacement]) -> None:
        self._name, self._project = name, project
        matching = [host for host in project.hosts.values() if name in host.services and not host.absent]
        self.hosts = [placements[host.name] for host in matching if host.name in placements]
        self._replicas = matching[0].services[name].replicas if matching else None
        # A host that could not be seen is taken to hold its even share, which is not started a second time.
        # That is only a guess, so nothing is removed on the strength of it.
        share, extra = divmod(self._replicas, len(matching)) if isinstance(self._replicas, int) else (0, 0)
        self._unseen = sum(share + (at < extra) for at, host in enumerate(matching) if host.name not in placements)

    def turn(self) -> int:
        return 0 if self._service(self.hosts[0]).named_gpus is not None else 4 if self._replicas == "max" else 2

    def let_surplus_go(self) -> None:
        staying = []
        for host in self.hosts:
            replicas = host.deployed(self._name)
            host.leaving.update({one.name: one for one in replicas if not one.release})
            staying += [(rank, host, one) for rank, one in enumerate(replicas) if one.release]
        if self._replicas is None:
            surplus = [entry for entry in staying if entry[0] > 0]
        else:
            # Broken replicas go first, then those on the fullest hosts.
            staying.sort(key=lambda entry: (not entry[2].is_working, not entry[2].running, entry[0]))
            surplus = staying[self._replicas :] if isinstance(self._replicas, int) else []
        for _, host, one in surplus:
            host.leaving[one.name] = one

    def keep_running(self) -> None:
        for host in self.hosts:
            host.keep(self._service(host), host.deployed(self._name))

    def add_missing(self, findings: Findings) -> None:
        if isinstance(self._replicas, int):
            counts = [host.count(self._name) for host in self.hosts]
            missing = self._replicas - self._unseen - sum(counts)
            full: set[int] = set()
            # Level by level, so that the emptiest hosts fill first.
            for level in itertools.count(min(counts)):
                if missing <= 0 or len(full) == len(self.hosts):
                    break
                for index, host in enumerate(self.hosts):
                    if missing > 0 and index not in full and counts[index] == level:
                        if host.add(self._service(host)):
                            counts[index], missing = level + 1, missing - 1
                        else:
                            full.add(index)
            if missing > 0:
                self._report(f"{missing} of {self._replicas} replicas", self.hosts, findings)
            return
        for host in self.hosts:
            fills = self._replicas == "max" and host.facts.gpus is not None
            while (fills or not host.count(self._name)) and host.add(self._service(host)):
                pass
        empty = [host for host in self.hosts if not host.count(self._name) and not host.host.in_maintenance]
        # With max, a host that other services fill is as it should be, unless it is out of order or had replicas.
        if self._replicas == "max" and len(empty) < len(self.hosts):
            empty = [host for host in empty if host.facts.gpu_problem or self._name in host.unplaced.values()]
        self._report("a replica", empty, findings)

    def _service(self, host: HostPlacement) -> Service:
        return host.host.services[self._name]

    def _report(self, what: str, hosts: Sequence[HostPlacement], findings: Findings) -> None:
        if not any(self._project.selects(host.host.name, self._name) for host in hosts):
            return
        service = self._service(hosts[0])
        emptiest = min(hosts, key=lambda host: host.count(self._name))
        for host in [emptiest] if isinstance(self._replicas, int) else hosts:
            host.unmet[self._name] = host.why_not(self._service(host))
        by_reason: dict[str, list[str]] = {}
        for host in hosts:
            by_reason.setdefault(host.why_not(self._service(host)), []).append(host.host.name)
        reasons = "; ".join(f"{fold(names, _HOSTS_EXPLAINED)}: {reason}" for reason, names in by_reason.items())
        message = f"no room for {what} of {self._name} with {service.gpu_count} GPU(s) each. {reasons}"
        fix = "free or add GPUs, ask for fewer, or use --prune to remove services that the files no longer name"
        if service.engine.nodes_flag and all(0 < len(one.facts.gpus or ()) < service.gpu_count for one in hosts):
            fix = "set `nodes` to spread a replica over several hosts, or lower its parallelism"
        findings.error("no-room", message, fix, service.origin_of("replicas"))
