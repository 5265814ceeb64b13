"""Shares out one host's GPUs among the replicas that have them and those that want them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from infdeploy.planning.facts.host import Deployed, Gpu, HostFacts
from infdeploy.planning.placement.requirements import gpu_objection, host_objection
from infdeploy.planning.release import replica_name
from infdeploy.project.model.host import Host
from infdeploy.project.model.project import Project
from infdeploy.project.model.service import Service

_UNKNOWN_GPUS = tuple(Gpu(index, is_assumed=True) for index in range(1024))
# 0.1 + 0.2 + 0.7 is a little more than 1 in floating point.
WHOLE_GPU = 1 + 1e-9
# A desktop takes some memory, and is no reason to pass a GPU over.
_FREE_WHEN_IDLE = 0.75


@dataclass(frozen=True)
class Spot:
    """Says where on a host one replica is to run."""

    service: Service
    slot: int
    name: str
    gpus: tuple[int, ...]
    # For a rank: all its replica's hosts, in the order of their ranks.
    nodes: tuple[str, ...] = ()
    # The port of slot 0, where the service's usual one was taken.
    spare_port: int | None = None

    @property
    def port(self) -> int:
        return (self.spare_port or self.service.port) + self.slot


class HostPlacement:
    """Holds one host's spots, and the replicas that are to leave it."""

    def __init__(self, host: Host, facts: HostFacts, project: Project) -> None:
        self.host, self.facts = host, facts
        self.spots: dict[str, Spot] = {}
        self.leaving = {
            one.name: one
            for one in facts.replicas
            if one.is_ours(host, project) and (host.absent or one.service not in host.services)
        }
        # Those that leave for want of GPUs, each with its service.
        self.unplaced: dict[str, str] = {}
        # For each service that lacks a replica which could be here, why it is not.
        self.unmet: dict[str, str] = {}
        # Ranks that stop because one of their hosts is in maintenance.
        self.paused: set[str] = set()
        self._running = {one.name for one in facts.replicas if one.running}
        # For each GPU, each replica's share of it: as the host has them now, and as they are placed.
        self._held: dict[int, dict[str, float]] = {}
        self.placed: dict[int, dict[str, float]] = {}
        for release in (release for one in facts.replicas for release in one.installed):
            for index in release.gpus:
                self._held.setdefault(index, {})[release.name] = release.gpu_share or 1

    def deployed(self, name: str) -> list[Deployed]:
        """Lists a service's replicas that are not leaving. The last are the first to go, so those that work lead."""
        staying = (one for one in self.facts.replicas_of(name, self.host) if one.name not in self.leaving)
        return sorted(staying, key=lambda one: (not one.release, not one.is_working, not one.running, one.slot))

    def count(self, name: str) -> int:
        if self.host.in_maintenance:
            return len(self.deployed(name))
        return sum(spot.service.name == name for spot in self.spots.values())

    def keep(self, service: Service, replicas: list[Deployed]) -> None:
        """Places running replicas again. If each now needs more GPUs, the last ones give theirs up."""
        if self.host.in_maintenance:
            return
        waiting = list(replicas)
        while waiting:
            gpus = self.room_for(service, waiting[0].slot, is_new=False)
            if gpus is None:
                self.leaving[waiting[-1].name] = waiting[-1]
                self.unplaced[waiting.pop().name] = service.name
            else:
                self.assign(service, waiting.pop(0).slot, gpus)

    def add(self, service: Service) -> bool:
        used = {spot.slot for spot in self.spots.values() if spot.service.name == service.name}
        slot = next(number for number in itertools.count() if number not in used)
        gpus = self.room_for(service, slot, is_new=True)
        if gpus is not None:
            self.assign(service, slot, gpus)
        return gpus is not None

    def room_for(self, service: Service, slot: int, is_new: bool) -> tuple[int, ...] | None:
        """Returns the GPUs that a replica would get in this slot."""
        name = replica_name(service.name, self.host.namespace, slot)
        existing = next((one for one in self.facts.replicas if one.name == name), None)
        if is_new or not existing or not existing.release:
            return None if self._objection(service) else self._find_gpus(service, existing)
        # A broken driver spares running servers, and says nothing of whether their GPUs suit them.
        is_blind = service.gpu_count and self.facts.gpu_problem
        return tuple(existing.release.gpus) if is_blind else self._find_gpus(service, existing)

    def why_not(self, service: Service) -> str:
        if objection := self._objection(service):
            return objection
        gpus = [gpu for gpu in self._gpus if service.named_gpus is None or gpu.index in service.named_gpus]
        if missing := set(service.named_gpus or ()) - {gpu.index for gpu in gpus}:
            return f"it has no GPU {min(missing)}"
        unsuitable = {gpu.index: why for gpu in gpus if (why := self._unsuitable(gpu, service))}
        free = [gpu.index for gpu in self._available(service, None) if gpu in gpus]
        if len(free) >= service.gpu_count and not service.template.requirements.nvlink:
            return "other replicas hold that room until they have shrunk, so shrink those in a run of its own first"
        if len(free) >= service.gpu_count:
            return f"no {service.gpu_count} of its free GPUs are joined by NVLink"
        busy = [gpu for gpu in gpus if gpu.index not in free and gpu.index not in unsuitable]
        users = [
            name
            for gpu in busy
            for name in self._foreign_users(gpu) or self.placed.get(gpu.index) or self._held[gpu.index]
        ]
        reasons = [f"{len(free)} of {len(gpus)} GPUs are free"]
        reasons += [f"GPU {index} {why}" for index, why in itertools.islice(unsuitable.items(), 1)]
        reasons += [f"in use by {', '.join(dict.fromkeys(users))}"] if users else []
        return ", ".join(reasons)

    @property
    def _gpus(self) -> tuple[Gpu, ...]:
        return _UNKNOWN_GPUS if self.facts.gpus is None else self.facts.gpus

    def _objection(self, service: Service) -> str | None:
        if self.host.in_maintenance:
            return "it is in maintenance"
        is_staged = bool(self.facts.replicas_of(service.name, self.host))
        return host_objection(self.facts, service, is_staged)

    def _unsuitable(self, gpu: Gpu, service: Service) -> str | None:
        return gpu_objection(gpu, self.facts, service, is_ours=gpu.index in self._held)

    def assign(self, service: Service, slot: int, gpus: tuple[int, ...], nodes: tuple[str, ...] = ()) -> None:
        name = replica_name(service.name, self.host.namespace, slot)
        self.leaving.pop(name, None)
        self.spots[name] = Spot(service, slot, name, gpus, nodes)
        for index in gpus:
            self.placed.setdefault(index, {})[name] = service.gpu_share or 1

    def _load(self, index: int, existing: Deployed | None) -> float:
        """Returns the share of a GPU that others will have when this replica starts."""
        shares = dict(self.placed.get(index, {}))
        is_update = existing is not None and existing.release is not None
        for name, share in self._held.get(index, {}).items():
            # What an update frees can go to a new replica, which starts after it. Updates do not wait on each other.
            if name not in self.leaving and (is_update or name not in self.spots):
                shares[name] = max(share, shares.get(name, 0))
        return sum(share for name, share in shares.items() if not existing or name != existing.name)

    def _foreign_users(self, gpu: Gpu) -> Sequence[str]:
        """Lists the unmanaged processes on a GPU.

        Beside a running replica there is no telling, as its processes may be listed under other numbers.
        """
        if not self._running.isdisjoint(self._held.get(gpu.index, ())):
            return ()
        # In a rented container, nvidia-smi may list no process at all.
        is_filled = gpu.free_mib is not None and gpu.memory_mib and gpu.free_mib < gpu.memory_mib * _FREE_WHEN_IDLE
        return gpu.users or (["a process that nvidia-smi does not list"] if is_filled else ())

    def _available(self, service: Service, existing: Deployed | None) -> list[Gpu]:
        def has_room(gpu: Gpu) -> bool:
            # Whoever names a GPU knows what else is on it.
            is_foreign = self._foreign_users(gpu) and service.named_gpus is None
            return not is_foreign and self._load(gpu.index, existing) + (service.gpu_share or 1) <= WHOLE_GPU

        gpus = self._gpus
        if self.facts.gpus is None and service.named_gpus is None:
            # With no limit known, there is no need to look at a thousand.
            gpus = gpus[: max(self.placed, default=0) + 1 + 2 * service.gpu_count]
        return [gpu for gpu in gpus if has_room(gpu) and not self._unsuitable(gpu, service)]

    def _find_gpus(self, service: Service, existing: Deployed | None) -> tuple[int, ...] | None:
        if not service.gpu_count:
            return ()
        free = {gpu.index: gpu for gpu in self._available(service, existing)}
        if service.named_gpus is not None:
            return service.named_gpus if _will_do(service.named_gpus, free, service) else None
        own = [index for index in (existing.release.gpus if existing and existing.release else ()) if index in free]
        if _will_do(kept := tuple(own[: service.gpu_count]), free, service):
            return kept

        def has_twin(index: int) -> bool:
            return any(self.spots[name].service.name == service.name for name in self.placed.get(index, ()))

        # Best first: beside other services that share; stopping nobody; anywhere.
        quiet = [index for index in free if self.leaving.keys().isdisjoint(self._held.get(index, ()))]
        apart = [index for index in quiet if not has_twin(index)]
        shared = [index for index in apart if self._load(index, existing)]
        for pool in (shared, apart, quiet, list(free)):
            sets = [one for one in _candidates(own, pool, free, service.gpu_count) if _will_do(one, free, service)]
            if sets:
                return max(sets, key=lambda one: _are_linked(one, free))
        return None


def _candidates(own: list[int], pool: list[int], gpus: Mapping[int, Gpu], count: int) -> Iterator[tuple[int, ...]]:
    others = [index for index in pool if index not in own]
    # An aligned run of indices is most often on one PCIe switch.
    for start in sorted(index for index in (*own, *others) if index % count == 0):
        if set(own) <= (run := set(range(start, start + count))) <= {*own, *others}:
            yield tuple(sorted(run))
    for first in [own] if own else ([index] for index in others):
        linked = list(first)
        for index in others:
            if len(linked) < count and all(index in gpus[member].nvlinks for member in linked):
                linked.append(index)
        yield tuple(sorted(linked))
    yield tuple(sorted([*own, *others][:count]))


def _are_linked(indices: Iterable[int], gpus: Mapping[int, Gpu]) -> bool:
    return all(other in gpus[one].nvlinks for one, other in itertools.combinations(indices, 2))


def _will_do(indices: tuple[int, ...], free: Mapping[int, Gpu], service: Service) -> bool:
    if len(indices) != service.gpu_count or not free.keys() >= set(indices):
        return False
    # A GPU that is only assumed has no known links.
    is_assumed = free[indices[0]].is_assumed
    return not service.template.requirements.nvlink or is_assumed or _are_linked(indices, free)
