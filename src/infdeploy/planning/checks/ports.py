"""Keeps the ledger of who claims which port on a host, and reports a port that is claimed twice."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from infdeploy.findings import Findings
from infdeploy.hostside.shared.addresses import addresses_clash
from infdeploy.planning.facts.gateway import GatewayRelease
from infdeploy.planning.facts.host import HostFacts, Listener
from infdeploy.planning.placement.gpus import HostPlacement
from infdeploy.planning.release import Release
from infdeploy.planning.steps import Action, Step
from infdeploy.project.model.service import Service

# SGLang takes a port above the rendezvous for each data-parallel rank, and a few more.
PORTS_PER_GROUP = 64
_LAST_PORT = 65535

# "requests" is the port that a replica or a gateway serves on. A "router" has one for requests and one for metrics,
# and a gateway may have one for its own "metrics".
Purpose = Literal["requests", "bootstrap", "rendezvous", "router", "metrics"]
# "planned" is what the owner is to have. The others are what it has now, and say what this run does with that owner.
Standing = Literal["planned", "untouched", "replaced", "leaving"]


@dataclass(frozen=True)
class Claim:
    """Says that a replica or a gateway has some ports, or is to have them."""

    owner: str
    purpose: Purpose
    ports: range
    standing: Standing
    is_gateway: bool = False


class Planned(Protocol):
    """Is a step, for a replica or for a gateway."""

    @property
    def name(self) -> str: ...

    @property
    def action(self) -> Action: ...

    @property
    def release(self) -> Release | GatewayRelease | None: ...


class PortLedger:
    """Lists every claim to a port on one host: those of what is deployed, and those of the steps that are given."""

    def __init__(self, facts: HostFacts, steps: Iterable[Planned] = ()) -> None:
        self._claims: list[Claim] = []
        standings: dict[str, Standing] = {}
        for step in steps:
            if step.action in ("pause", "remove"):
                standings[step.name] = "leaving"
            elif step.release:
                standings[step.name] = "replaced"
                self._claims += _claims_of(step.release, "planned")
                if isinstance(step, Step) and step.spec:
                    self._claims += _bootstrap_claims(step.name, step.spec, step.slot)
        releases = [release for one in facts.replicas for release in one.installed]
        deployed: list[Release | GatewayRelease] = [*releases, *(one.release for one in facts.gateways.deployed)]
        for release in deployed:
            self._claims += _claims_of(release, standings.get(release.name, "untouched"))
        # The host leaves its replicas out of the first list of listeners, but not out of the one for gateways' ports.
        of_replicas = {release.port for release in releases}
        self._listeners = list(facts.listeners)
        self._listeners += [Listener(*one) for one in facts.gateways.listeners if one[1] not in of_replicas]

    def rivals(self, owner: str, ports: range, *purposes: Purpose) -> list[Claim]:
        """Returns the claims that other owners have to any of these ports, for one of these purposes."""
        return [
            claim
            for claim in self._claims
            if claim.owner != owner and claim.purpose in purposes
            if claim.ports.start < ports.stop and ports.start < claim.ports.stop
        ]

    def holders(self, owner: str, port: int) -> set[str]:
        """Returns the names of the others that are deployed to take requests on this port."""
        return {claim.owner for claim in self.rivals(owner, only(port), "requests") if claim.standing != "planned"}

    def foreign_holder(self, port: int, bind: str = "0.0.0.0") -> str | None:
        """Describes the process that listens where this address and port would, if the host named one."""
        for listener in self._listeners:
            if listener.port == port and addresses_clash(listener.address, bind):
                return listener.holder
        return None


def claimed_before_rendering(placement: HostPlacement) -> Iterator[int]:
    """Lists the ports that the files give out on a host, and those that it takes requests on now."""
    for spot in placement.spots.values():
        yield spot.port
        for claim in _bootstrap_claims(spot.name, spot.service, spot.slot):
            yield from claim.ports
        if first := named_rendezvous(spot.service, spot.slot):
            yield from _rendezvous_from(first)
    for gateway in placement.host.gateways.values():
        yield from gateway.ports
    for claim in PortLedger(placement.facts).rivals("", range(_LAST_PORT + 1), "requests"):
        yield from claim.ports


def named_rendezvous(service: Service, slot: int) -> int | None:
    """Returns the first of the ports where a replica's ranks meet, if the service sets `rendezvous_port`."""
    if service.nodes and service.nodes.rendezvous_port:
        return service.nodes.rendezvous_port + slot * PORTS_PER_GROUP
    return None


def check_replica_ports(step: Step, selected: Sequence[Step], ledger: PortLedger, findings: Findings) -> None:
    """Reports each port of a replica that something else is to have too. `selected` are the host's steps that run."""
    assert step.release and step.spec
    port, origin = step.release.port, step.spec.origin_of("port")
    if port > _LAST_PORT:
        findings.error("bad-port", f"{step.host}: {step.name} would get port {port}", "lower `port`", origin)
    if step.action != "none" and (holder := ledger.foreign_holder(port, step.release.bind)):
        message = f"{step.host}: {step.name} needs port {port}, which {holder} holds"
        findings.error("port-taken", message, "stop it, or set `port`; --adopt replaces an inference server", origin)
    checked = {one.name for one in selected}
    for rival in ledger.rivals(step.name, only(port), "requests"):
        # Of two replicas that are both checked, the later by name reports it.
        if rival.standing == "planned" and (rival.owner < step.name or rival.owner not in checked):
            message = f"{step.host}: {step.name} and {rival.owner} both need port {port}"
            findings.error("port-overlap", message, "give each service its own `port`", origin)
    for rival in ledger.rivals(step.name, only(port), "metrics"):
        # A gateway that this run plans reports it itself.
        if rival.standing == "untouched":
            message = f"{step.host}: {step.name} needs port {port}, which has the metrics of {rival.owner}"
            findings.error("port-overlap", message, "give the service another `port`", origin)
    _check_bootstrap_port(step, ledger, findings)
    _check_rendezvous_ports(step, checked, ledger, findings)


def _check_bootstrap_port(step: Step, ledger: PortLedger, findings: Findings) -> None:
    assert step.spec
    for own in _bootstrap_claims(step.name, step.spec, step.slot):
        rivals = ledger.rivals(step.name, own.ports, "requests", "bootstrap")
        holder = next((one.owner for one in rivals if one.standing == "planned"), None)
        if not holder and not (step.deployed and step.deployed.running):
            holder = ledger.foreign_holder(own.ports.start)
        if holder:
            assert step.spec.engine.disaggregation
            message = f"{step.host}: {step.name} needs the bootstrap port {own.ports.start}, and so does {holder}"
            fix = f"set {step.spec.engine.disaggregation['bootstrap_port_flag']} in `args`"
            findings.error("port-overlap", message, fix, step.spec.origin_of("port"))


def _check_rendezvous_ports(step: Step, checked: set[str], ledger: PortLedger, findings: Findings) -> None:
    assert step.release and step.spec
    if not step.release.group or step.release.is_follower:
        return
    ports = _rendezvous_from(step.release.group["port"])
    for rival in ledger.rivals(step.name, ports, "requests", "rendezvous"):
        # A replica that this run acts on counts as it will be, and any other as it is.
        if not rival.is_gateway and (rival.standing == "planned") == (rival.owner in checked):
            message = f"{step.host}: {step.name} and {rival.owner} both need ports from {ports.start} on"
            findings.error("port-overlap", message, "set another `rendezvous_port`", step.spec.origin_of("nodes"))


def _claims_of(release: Release | GatewayRelease, standing: Standing) -> Iterator[Claim]:
    if isinstance(release, Release):
        yield Claim(release.name, "requests", only(release.port), standing)
        if release.group and not release.is_follower:
            yield Claim(release.name, "rendezvous", _rendezvous_from(release.group["port"]), standing)
    elif not release.feeds:
        yield Claim(release.name, "requests", only(release.port), standing, is_gateway=True)
        for port in router_ports(release):
            yield Claim(release.name, "router", only(port), standing, is_gateway=True)
        if release.metrics_port:
            yield Claim(release.name, "metrics", only(release.metrics_port), standing, is_gateway=True)


def _bootstrap_claims(name: str, service: Service, slot: int) -> Iterator[Claim]:
    if service.probe.bootstrap_port:
        yield Claim(name, "bootstrap", only(service.probe.bootstrap_port + slot), "planned")


def router_ports(release: GatewayRelease) -> list[int]:
    return [release.router["port"], release.router["metrics_port"]] if release.router else []


def _rendezvous_from(first: int) -> range:
    return range(first, first + PORTS_PER_GROUP)


def only(port: int) -> range:
    """Returns the range that has this one port."""
    return range(port, port + 1)
