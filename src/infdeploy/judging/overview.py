"""Says from the hosts' facts what runs where, under which name and at which address. It judges no replica's health."""

from __future__ import annotations

import ipaddress
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Literal, TypeVar

from infdeploy.engines.model_names import model_names
from infdeploy.hostside.shared.addresses import authority
from infdeploy.judging.deployed_engines import DeployedEngine, DeployedEngines
from infdeploy.planning.facts.gateway import DeployedGateway
from infdeploy.planning.facts.host import Deployed, HostFacts
from infdeploy.planning.facts.ownership import Owner
from infdeploy.planning.gateways.members import member_name
from infdeploy.project.model.project import Project

Value = TypeVar("Value")
# "answering" is said of a health route, and "running" of a rank, which has none.
State = Literal["answering", "running", "not answering", "stopped", "maintenance", "unreachable"]


@dataclass(frozen=True)
class ReplicaOverview:
    """Describes a replica, or a host that could not be asked about its replicas. What is not known is None."""

    host: str
    state: State
    slot: int | None = None
    port: int | None = None
    gpus: tuple[int, ...] = ()
    release: str | None = None
    model: str | None = None
    engine_version: str | None = None
    running: bool | None = None
    # Whether every gateway that runs sends it requests. None without one, and for a rank that takes no requests.
    routed: bool | None = None
    rank: int | None = None
    # What is held or unfinished.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class GatewayOverview:
    host: str
    kind: Literal["gateway", "front door"]
    state: Literal["running", "stopped", "maintenance", "unreachable"]
    endpoint: str | None = None
    needs_key: bool | None = None


@dataclass(frozen=True)
class ServiceOverview:
    """Describes a service as most of its replicas run it or, where it has none, as the files have it."""

    name: str
    model: str | None
    served_as: tuple[str, ...]
    engine: str | None
    engine_version: str | None
    endpoints: tuple[str, ...]
    replicas: tuple[ReplicaOverview, ...]
    gateways: tuple[GatewayOverview, ...]


class Overview:
    def __init__(
        self,
        project: Project,
        facts: Mapping[str, HostFacts],
        address_of: Callable[[str], str],
        behind: Set[tuple[str, str]],
    ) -> None:
        """`behind` has the host and the name of each replica that the files would give another release."""
        self._project, self._facts, self._address_of, self._behind = project, facts, address_of, behind
        self._engines = DeployedEngines(project)
        self._replicas: dict[str, list[tuple[str, Deployed]]] = {}
        self._gateways: list[tuple[str, DeployedGateway]] = []
        # In the inventory's order, since the facts are in the order in which the hosts answered.
        for name, seen in ((name, facts[name]) for name in project.hosts if name in facts):
            for one in seen.replicas:
                if project.selects(name, one.service) and self._is_listed(name, one.owner):
                    self._replicas.setdefault(one.service, []).append((name, one))
            self._gateways += [(name, one) for one in seen.gateways.deployed if self._is_listed(name, one.owner)]

    def services(self) -> list[ServiceOverview]:
        project = self._project
        named = {one for name, host in project.hosts.items() for one in host.services if project.selects(name, one)}
        names = dict.fromkeys([*filter(named.__contains__, project.service_names), *self._replicas])
        return list(map(self._service, names))

    def _service(self, name: str) -> ServiceOverview:
        found = self._replicas.get(name, [])
        engines = [self._engines.of(host, one, self._facts[host]) for host, one in found]
        replicas = [self._replica(*place, engine) for place, engine in zip(found, engines, strict=True)]
        for host in self._project.hosts.values():
            if name in host.services and self._project.selects(host.name, name) and self._is_unseen(host.name):
                replicas.append(ReplicaOverview(host.name, "maintenance" if host.in_maintenance else "unreachable"))
        usual = _commonest(filter(None, engines)) or self._engines.in_the_files(name)
        takers = [(host, one, one.release) for host, one in found if one.release and not one.release.is_follower]
        names = (named for _, one, release in takers for named in model_names(release.argv, one.model))
        gateways = list(self._fronts(name))
        direct = [self._url(host, one.speaks_tls, release.bind, release.port) for host, one, release in takers]
        order = {host: index for index, host in enumerate(self._project.hosts)}
        return ServiceOverview(
            name=name,
            model=usual.model if usual else None,
            served_as=tuple(dict.fromkeys(names)),
            engine=usual.name if usual else None,
            engine_version=usual.version if usual else None,
            endpoints=tuple(dict.fromkeys([one.endpoint for one in gateways if one.endpoint] if gateways else direct)),
            replicas=tuple(sorted(replicas, key=lambda one: (order[one.host], one.slot or 0))),
            gateways=tuple(gateways),
        )

    def _replica(self, host: str, replica: Deployed, engine: DeployedEngine | None) -> ReplicaOverview:
        release, member = replica.release, member_name(host, replica.slot)
        takes_requests = release is not None and not release.is_follower
        fronts = [one for _, one in self._gateways if one.release.service == replica.service and takes_requests]
        fronts = [one for one in fronts if one.running] or fronts
        return ReplicaOverview(
            host=host,
            state=self._state(host, replica),
            slot=replica.slot,
            port=release.port if release and takes_requests else None,
            gpus=tuple(release.gpus) if release else (),
            release=release.id if release else None,
            model=engine.model if engine else None,
            engine_version=engine.version if engine else None,
            running=replica.running,
            routed=all(member in one.routed for one in fronts) if fronts else None,
            rank=release.group["rank"] if release and release.group else None,
            notes=tuple(self._notes(host, replica, fronts)),
        )

    def _state(self, host: str, replica: Deployed) -> State:
        if not replica.running:
            return "maintenance" if self._project.hosts[host].in_maintenance else "stopped"
        if replica.release and replica.release.is_follower:
            return "running"
        return "answering" if replica.answering else "not answering"

    def _notes(self, host: str, replica: Deployed, fronts: list[DeployedGateway]) -> Iterator[str]:
        member = member_name(host, replica.slot)
        if replica.canary:
            yield f"canary of run {replica.canary.note['run']}"
        if replica.unfinished:
            yield "its switch is unfinished"
        elif not replica.release:
            yield "its first start failed"
        if any(member in one.drained for one in fronts):
            yield "drained at its gateway"
        elif any(member in one.ejected for one in fronts):
            yield "ejected by its gateway, as its answers fail"
        elif replica.answering and any(member not in one.routed for one in fronts):
            yield "not routed"
        if replica.name in self._facts[host].gateways.withdrawn:
            yield "its after_ready hook is owed"
        if (host, replica.name) in self._behind:
            yield "the files give another release"
        if replica.service not in self._project.hosts[host].services:
            yield "the files no longer put it here"

    def _fronts(self, service: str) -> Iterator[GatewayOverview]:
        """Lists the front doors that lead to a service, and then its own gateways."""
        # A door answers 503 for a service that has no gateway on its host.
        fronted = {host for host, one in self._gateways if one.release.service == service}
        for host, gateway in sorted(self._gateways, key=lambda place: not place[1].release.door):
            release = gateway.release
            leads_there = service in release.door["models"] if release.door else release.service == service
            if leads_there and host in fronted and not release.is_inner:
                endpoint = self._url(host, release.tls, release.bind, release.port)
                needs_key = bool(release.door["keys"]) if release.door else release.checks_key
                kind: Literal["gateway", "front door"] = "front door" if release.door else "gateway"
                yield GatewayOverview(host, kind, "running" if gateway.running else "stopped", endpoint, needs_key)
        for name, unseen in self._project.hosts.items():
            for one in unseen.gateways.values() if self._is_unseen(name) else ():
                if not one.is_inner and service in (one.door.models if one.door else [one.service]):
                    kind = "front door" if one.door else "gateway"
                    yield GatewayOverview(name, kind, "maintenance" if unseen.in_maintenance else "unreachable")

    def _is_listed(self, name: str, owner: Owner) -> bool:
        host, project = self._project.hosts[name], self._project
        return owner.is_ours(host, project, {*host.services, *host.gateways}) or owner.is_orphan(host, project)

    def _is_unseen(self, name: str) -> bool:
        return name not in self._facts and not self._project.hosts[name].absent

    def _url(self, host: str, tls: bool | None, bind: str, port: int) -> str:
        address = self._address_of(host) if ipaddress.ip_address(bind).is_unspecified else bind
        return f"{'https' if tls else 'http'}://{authority(address, port)}"


def _commonest(values: Iterable[Value]) -> Value | None:
    return next((value for value, _ in Counter(values).most_common(1)), None)
