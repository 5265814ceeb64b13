"""Defines the shapes of what a host says of unmanaged servers. Import these under `TYPE_CHECKING` only."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Mapping, Sequence, TypedDict

if TYPE_CHECKING:
    from .docker import DeviceRequest


class UnitName(TypedDict):
    name: str
    # The account whose own systemd has it. None is the system's.
    uid: int | None


class ContainerId(TypedDict):
    id: str
    # "docker" or "podman". None is an engine that cannot be asked.
    tool: str | None


class UnmanagedServer(TypedDict):
    """Names a server that infdeploy does not manage. It holds no arguments or environment, which may be secret."""

    engine: str
    kind: Literal["unit", "container", "process"]
    name: str
    pid: int
    # The host's port for it, if there is one, and the port that it listens on itself.
    port: int | None
    own_port: int
    # What keeps it running, if anything does.
    unit: UnitName | None
    container: ContainerId | None
    # The name of a unit that runs other servers too. `unit` is then None.
    shared_unit: str | None


class ContainerSettings(TypedDict):
    image: str
    # Source, destination, and whether it is read-only.
    mounts: Sequence[tuple[str, str, bool]]
    # The host's address and port, and the container's port.
    ports: Sequence[tuple[str, str, str]]
    on_host_network: bool
    gpu_requests: Sequence[DeviceRequest]
    path: str | None
    compose_service: str | None


class ReadableServer(UnmanagedServer):
    """Says how a server was started, secrets included."""

    access: Literal["readable"]
    # Why it could not be stopped, or not be started again.
    obstacle: str | None
    # None if that cannot be told.
    gpus: Sequence[int] | None
    argv: Sequence[str]
    env: Mapping[str, str]
    workdir: str
    program: str | None
    user: str | None
    # The text of its `--config` file.
    config: str | None
    relative_paths: Sequence[str]
    unit_sets_path: bool
    # What its unit or container sets that a service has no key for.
    further_settings: Sequence[str]
    inside: ContainerSettings | None


class UnreadableServer(UnmanagedServer):
    access: Literal["unreadable"]
    reason: str


class AdoptedUnit(UnitName):
    is_enabled: bool


class AdoptedContainer(TypedDict):
    name: str
    tool: str | None
    # The body for Docker's `/containers/create`, and its restart policy.
    settings: Mapping[str, object]
    restart: str


class AdoptedProcess(TypedDict):
    pid: int
    identity: str | None
    program: str
    argv: Sequence[str]
    env: Mapping[str, str]
    workdir: str
    uid: int
    gid: int
    groups: Sequence[int]
    log: str
    limits: Sequence[tuple[int, tuple[int, int]]]


class AdoptedServer(TypedDict):
    """Is a replica's `by-hand.json`. It has a unit, a container, both, or else a process."""

    unit: AdoptedUnit | None
    container: AdoptedContainer | None
    process: AdoptedProcess | None
