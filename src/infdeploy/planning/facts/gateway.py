"""Defines a gateway's release, and what a host says of its gateways."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from infdeploy.planning.facts.deviations import Deviation
from infdeploy.planning.facts.ownership import Owner
from infdeploy.planning.stored import from_stored
from infdeploy.project.model.host import Host

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.facts import GatewayNeeds, SeenGateway, SeenGateways
    from infdeploy.hostside.shared.shapes.records import (
        NewMember,
        Pairing,
        StoredDoor,
        StoredGatewayRelease,
        StoredRouter,
    )


@dataclass(frozen=True)
class GatewayRelease:
    """Holds all that one gateway runs, except its secrets and its members."""

    name: str
    service: str
    namespace: str | None
    runtime: str
    image: str | None
    program: str
    bind: str
    port: int
    tls: bool
    checks_key: bool
    paths: Sequence[str]
    timeout: float
    # HAProxy's configuration, with marks that the host fills in; and the unit, stack or program, by path.
    config: str = ""
    files: Mapping[str, str] = field(default_factory=dict)
    id: str = ""
    router: StoredRouter | None = None
    # For a prefill service's list of members: the name of the gateway that it belongs to.
    feeds: str | None = None
    # The origins that browsers may call from.
    cors: Sequence[str] = ()
    # While no replica is ready: the seconds that a request waits, and how many may.
    hold: float = 0
    max_held: int = 0
    metrics_port: int | None = None
    metrics_bind: str | None = None
    affinity: bool = False
    door: StoredDoor | None = None
    is_behind_door: bool = False
    is_inner: bool = False
    # The Lua scripts that the configuration loads, by their file names. A host stores them beside the release.
    scripts: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> StoredGatewayRelease:
        return cast("StoredGatewayRelease", {key: value for key, value in vars(self).items() if key != "scripts"})


@dataclass(frozen=True)
class Member:
    """A replica as a gateway knows it. In facts, `key` is a fingerprint."""

    host: str
    slot: int
    target: str
    port: int
    health: str
    limit: int | None
    key: str | None = field(repr=False)
    pairing: Pairing | None = None

    def to_json(self) -> NewMember:
        return cast("NewMember", vars(self))


@dataclass(frozen=True)
class DeployedGateway:
    """Is one gateway as its host reports it."""

    release: GatewayRelease
    source: str
    running: bool
    intact: bool
    keys: Sequence[str]
    pem: str | None
    members: Mapping[str, Member]
    drained: frozenset[str]
    starts_at_boot: bool = True
    is_masked: bool = False
    # HAProxy may run while the router behind it does not.
    holds_port: bool = False
    deviations: Sequence[Deviation] = ()
    # The members that it sends requests to now.
    routed: frozenset[str] = frozenset()
    # Those that it has taken out for a while, as their answers failed.
    ejected: frozenset[str] = frozenset()
    # Of a front door: a fingerprint of each key's hash, by the key's name.
    key_hashes: Mapping[str, str] = field(default_factory=dict)

    @property
    def owner(self) -> Owner:
        return Owner(self.release.service, self.release.namespace, self.source)

    @property
    def refuses_a_members_key(self) -> bool:
        """Tells whether a service's key has changed in a run that left this gateway out."""
        return bool(self.keys) and any(one.key and one.key not in self.keys for one in self.members.values())

    @classmethod
    def from_json(cls, seen: SeenGateway) -> DeployedGateway:
        return cls(
            release=from_stored(GatewayRelease, seen["release"]),
            source=seen["source"],
            running=seen["running"],
            intact=seen["intact"],
            keys=seen["keys"],
            pem=seen["pem"],
            starts_at_boot=seen["starts_at_boot"],
            is_masked=seen["is_masked"],
            holds_port=seen["holds_port"],
            deviations=[Deviation(**one) for one in seen["deviations"]],
            routed=frozenset(seen["routed"]),
            ejected=frozenset(seen["ejected"]),
            key_hashes=seen["key_hashes"],
            members={name: from_stored(Member, member) for name, member in seen["members"].items()},
            drained=frozenset(name for name, member in seen["members"].items() if member["out"]),
        )


@dataclass(frozen=True)
class GatewayFacts:
    """Holds a host's gateways, and what planning another one there needs to know."""

    deployed: tuple[DeployedGateway, ...] = ()
    # None offline, where every program is taken to be installed.
    programs: Mapping[str, str | None] | None = None
    # The version of the host's own HAProxy, if that is too old.
    old_haproxy: str | None = None
    # Where gateways reach this host, and that as an address which it can listen on.
    address: str | None = None
    own_address: str | None = None
    # Replicas whose `after_ready` hook is still owed.
    withdrawn: Sequence[str] = ()
    # Who holds the ports that gateways are to have: address, port and holder.
    listeners: Sequence[tuple[str, int, str]] = ()

    @classmethod
    def from_json(cls, seen: SeenGateways) -> GatewayFacts:
        return cls(
            deployed=tuple(map(DeployedGateway.from_json, seen["deployed"])),
            programs=seen["programs"],
            old_haproxy=seen["old_haproxy"],
            address=seen["address"],
            own_address=seen["own_address"],
            withdrawn=seen["withdrawn"],
            listeners=seen["listeners"],
        )


def gateway_needs(host: Host, address: str) -> GatewayNeeds:
    gateways = host.gateways.values()
    return {
        "ports": [port for gateway in gateways for port in (gateway.port, gateway.metrics_port) if port],
        "programs": [name for gateway in gateways for name in gateway.programs],
        "address": address,
        "binds_address": any(service.binds_own_address for service in host.services.values()),
    }
