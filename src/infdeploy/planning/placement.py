"""Gives each replica a host, a slot, GPUs and a port. What runs stays where it is, while that suits it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from infdeploy.findings import Findings
from infdeploy.planning.facts import Deployed, Gpu, HostFacts
from infdeploy.planning.release import replica_name
from infdeploy.project.model import Host, Project, Service

_UNKNOWN_GPUS = tuple(Gpu(index) for index in range(1024))
_HOSTS_EXPLAINED = 5


@dataclass(frozen=True)
class Seat:
    service: Service
    slot: int
    name: str
    gpus: tuple[int, ...]

    @property
    def port(self) -> int:
        return self.service.port + self.slot


class HostPlacement:
    """One host's seats, and the replicas that are to leave it."""

    def __init__(self, host: Host, facts: HostFacts, project: Project) -> None:
        self.host, self.facts = host, facts
        self.seats: dict[str, Seat] = {}
        self.leaving = {
            one.name: one
            for one in facts.replicas
            if one.is_ours(host, project) and (host.absent or one.service not in host.services)
        }
        self._holder = {gpu: one.name for one in facts.replicas if one.release for gpu in one.release.gpus}
        self._taken: set[int] = set()

    def deployed(self, name: str) -> list[Deployed]:
        """A service's replicas that are not leaving, those that hold nothing last."""
        found = (one for one in self.facts.replicas if (one.service, one.namespace) == (name, self.host.namespace))
        return sorted(
            (one for one in found if one.name not in self.leaving), key=lambda one: (not one.release, one.slot)
        )

    def count(self, name: str) -> int:
        return sum(seat.service.name == name for seat in self.seats.values())

    def keep(self, service: Service, replicas: list[Deployed]) -> None:
        """Seats running replicas again. If each now needs more GPUs, the last ones give theirs up."""
        while replicas:
            held = sum(len(one.release.gpus) for one in replicas if one.release)
            if len(replicas) * service.gpu_count <= held + len(self._available(service, None)) or len(replicas) == 1:
                break
            self.leaving[replicas[-1].name] = replicas.pop()
        for one in replicas:
            if not self._seat(service, one.slot, one):
                self.leaving[one.name] = one

    def add(self, service: Service) -> bool:
        used = {seat.slot for seat in self.seats.values() if seat.service.name == service.name}
        slot = next(number for number in itertools.count() if number not in used)
        name = replica_name(service.name, self.host.namespace, slot)
        if not self._seat(service, slot, self.leaving.get(name)):
            return False
        self.leaving.pop(name, None)
        return True

    def why_not(self, service: Service) -> str:
        gpus = self._gpus
        if self.facts.gpu_problem or not gpus:
            return self.facts.gpu_problem or "it has no GPU"
        suitable = [gpu for gpu in gpus if _suits(gpu, service)]
        if not suitable:
            return f"its {gpus[0].name} is none of the template's gpu_types ({', '.join(service.template.gpu_types)})"
        if service.named_gpus is not None:
            if missing := set(service.named_gpus) - {gpu.index for gpu in suitable}:
                return f"it has no suitable GPU {min(missing)}"
            suitable = [gpu for gpu in suitable if gpu.index in service.named_gpus]
        seated = {index: seat.name for seat in self.seats.values() for index in seat.gpus}
        free = self._available(service, None)
        users = [
            seated.get(gpu.index) or self._holder.get(gpu.index) or gpu.users[0]
            for gpu in suitable
            if gpu.index not in free
        ]
        held = f"; the rest is held by {', '.join(dict.fromkeys(users))}" if users else ""
        return f"{len(suitable) - len(users)} of {len(suitable)} GPUs are free{held}"

    @property
    def _gpus(self) -> tuple[Gpu, ...]:
        return _UNKNOWN_GPUS if self.facts.gpus is None else self.facts.gpus

    def _seat(self, service: Service, slot: int, existing: Deployed | None) -> bool:
        gpus: tuple[int, ...] | None = ()
        if service.gpu_count:
            free = self._available(service, existing)
            own = existing.release.gpus if existing and existing.release else ()
            idle = [index for index in free if index not in self._holder]
            gpus = _choose(service, [index for index in own if index in free], idle, free)
        if gpus is None:
            return False
        name = replica_name(service.name, self.host.namespace, slot)
        self.seats[name] = Seat(service, slot, name, gpus)
        self._taken.update(gpus)
        return True

    def _available(self, service: Service, existing: Deployed | None) -> list[int]:
        def is_free(gpu: Gpu) -> bool:
            holder = self._holder.get(gpu.index)
            if holder is None:
                # Whoever names a GPU knows what else is on it.
                return not gpu.users or service.named_gpus is not None
            if holder in self.leaving or (existing and holder == existing.name):
                return True
            # What an update frees can go to a new replica, which starts after it. Updates do not wait on each other.
            return holder in self.seats and not (existing and existing.release)

        usable = (
            gpu.index for gpu in self._gpus if gpu.index not in self._taken and _suits(gpu, service) and is_free(gpu)
        )
        # With no limit known, there is no need to list a thousand.
        unlimited = self.facts.gpus is None and service.named_gpus is None
        return list(itertools.islice(usable, 2 * service.gpu_count) if unlimited else usable)


def place(project: Project, facts: Mapping[str, HostFacts], findings: Findings) -> dict[str, HostPlacement]:
    hosts = {name: HostPlacement(host, facts[name], project) for name, host in project.hosts.items() if name in facts}
    services = [_ServicePlacement(name, project, hosts) for name in project.service_names]
    services = [service for service in services if service.hosts]
    for service in services:
        service.let_surplus_go()
    for service in services:
        service.keep_running()
    for service in sorted(services, key=_ServicePlacement.turn):
        service.add_missing(findings)
    return hosts


class _ServicePlacement:
    def __init__(self, name: str, project: Project, placements: Mapping[str, HostPlacement]) -> None:
        self._name, self._project = name, project
        matching = [host for host in project.hosts.values() if name in host.services and not host.absent]
        self.hosts = [placements[host.name] for host in matching if host.name in placements]
        self._replicas = matching[0].services[name].replicas if matching else None
        if isinstance(self._replicas, int):
            # A host that could not be seen is taken to hold its even share, which is not started a second time.
            share, extra = divmod(self._replicas, len(matching))
            self._replicas -= sum(
                share + (at < extra) for at, host in enumerate(matching) if host.name not in placements
            )

    def turn(self) -> int:
        return 0 if self._service(self.hosts[0]).named_gpus is not None else 2 if self._replicas == "max" else 1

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
            staying.sort(key=lambda entry: (not entry[2].running, entry[0]))
            surplus = staying[self._replicas :] if isinstance(self._replicas, int) else []
        for _, host, one in surplus:
            host.leaving[one.name] = one

    def keep_running(self) -> None:
        for host in self.hosts:
            host.keep(self._service(host), host.deployed(self._name))

    def add_missing(self, findings: Findings) -> None:
        if isinstance(self._replicas, int):
            counts = [host.count(self._name) for host in self.hosts]
            missing = self._replicas - sum(counts)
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
        empty = [host for host in self.hosts if not host.count(self._name)]
        # With max, a host that other services fill is as it should be, unless its GPUs are out of order.
        if self._replicas == "max" and len(empty) < len(self.hosts):
            empty = [host for host in empty if host.facts.gpu_problem]
        self._report("a replica", empty, findings)

    def _service(self, host: HostPlacement) -> Service:
        return host.host.services[self._name]

    def _report(self, what: str, hosts: Sequence[HostPlacement], findings: Findings) -> None:
        if not any(self._project.selects(host.host.name, self._name) for host in hosts):
            return
        service = self._service(hosts[0])
        by_reason: dict[str, list[str]] = {}
        for host in hosts:
            by_reason.setdefault(host.why_not(self._service(host)), []).append(host.host.name)
        reasons = "; ".join(f"{_some(names)}: {reason}" for reason, names in by_reason.items())
        message = f"no room for {what} of {self._name} with {service.gpu_count} GPU(s) each. {reasons}"
        fix = "free or add GPUs, ask for fewer, or use --prune to remove services that the files no longer name"
        findings.error("no-room", message, fix, service.origin_of("replicas"))


def _suits(gpu: Gpu, service: Service) -> bool:
    return not service.template.gpu_types or any(map(gpu.is_a, service.template.gpu_types))


def _choose(service: Service, own: list[int], idle: list[int], free: list[int]) -> tuple[int, ...] | None:
    if service.named_gpus is not None:
        return service.named_gpus if set(service.named_gpus) <= set(free) else None
    count = service.gpu_count
    if len(own) >= count:
        return tuple(own[:count])
    for pool in ({*own, *idle}, set(free)):
        # An aligned run of indices is most often on one switch or NVLink island.
        for start in sorted(index for index in pool if index % count == 0):
            if set(own) <= (run := set(range(start, start + count))) <= pool:
                return tuple(sorted(run))
        if len(pool) >= count:
            return tuple(sorted([*own, *sorted(pool.difference(own))][:count]))
    return None


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    more = f" and {len(listed) - _HOSTS_EXPLAINED} more" if len(listed) > _HOSTS_EXPLAINED else ""
    return ", ".join(listed[:_HOSTS_EXPLAINED]) + more
