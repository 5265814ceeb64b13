"""Defines a gateway as the files ask for it, which may have a router or be a front door."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from infdeploy.findings import Origin
from infdeploy.project.model.service import (
    Runtime,
)
from infdeploy.project.secrets import SecretSource

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import Install


@dataclass(frozen=True)
class Router:
    """Describes SGLang's router, which stands between a gateway and its replicas."""

    executable: str | None
    install: Install | None
    args: Mapping[str, object]
    port: int
    metrics_port: int
    health_endpoint: str
    prefill: str | None


@dataclass(frozen=True)
class DoorKey:
    """Is a named key of a front door, with its services and limits."""

    name: str
    secret: SecretSource
    services: tuple[str, ...]
    requests_per_minute: int | None
    max_concurrent: int | None


@dataclass(frozen=True)
class Door:
    """Makes a gateway a front door, which leads to other services' gateways on its host instead of to replicas."""

    # Each service, with the names that the files give its model and adapters.
    models: Mapping[str, tuple[str, ...]]
    keys: tuple[DoorKey, ...]
    max_body: int
    # The longest that one of those gateways holds a request.
    longest_hold: float


@dataclass(frozen=True)
class Gateway:
    """Describes one service's gateway on one host, or a front door, whose own name is then the `service`."""

    service: str
    origin: Origin
    port: int
    bind: str
    paths: tuple[str, ...]
    timeout: float
    runtime: Runtime
    # False if the runtime is only the host's, in which case the host's own HAProxy comes before an image.
    must_use_runtime: bool
    image: str | None
    executable: str | None
    api_keys: tuple[SecretSource, ...]
    # The certificate, and its key unless that is in the same file.
    tls: tuple[SecretSource, ...]
    router: Router | None = None
    # For a prefill service, whose gateway is really this decode service's.
    feeds: str | None = None
    # The origins that browsers may call from, or only "*".
    cors: tuple[str, ...] = ()
    # While no replica is ready: the seconds that a request waits, and how many may.
    hold: float = 0
    max_held: int = 1000
    metrics_port: int | None = None
    metrics_bind: str = "127.0.0.1"
    affinity: bool = False
    door: Door | None = None
    # A front door on its host sends it requests. An inner gateway is there only for that, and listens on loopback.
    is_behind_door: bool = False
    is_inner: bool = False

    @property
    def client_keys(self) -> tuple[SecretSource, ...]:
        """Lists the keys that clients may send."""
        return tuple(key.secret for key in self.door.keys) if self.door else self.api_keys

    @property
    def ports(self) -> list[int]:
        of_router = (self.router.port, self.router.metrics_port) if self.router else ()
        return [port for port in (self.port, self.metrics_port, *of_router) if port]

    @property
    def programs(self) -> list[str]:
        """Lists the programs that the gateway's host has to look up."""
        of_router = [self.router.executable or "sglang-router", "python3"] if self.router else []
        return [self.executable or "haproxy", "docker", *of_router]
