"""Defines the keys that infdeploy reads in the answers of Docker's API. `podman inspect` has the same ones.

Docker writes an empty list or mapping as null. Import these under `TYPE_CHECKING` only.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Mapping, Sequence, TypedDict

if TYPE_CHECKING:
    from typing_extensions import NotRequired


class IndexConfig(TypedDict):
    Secure: bool


class RegistryConfig(TypedDict, total=False):
    Mirrors: Sequence[str] | None
    IndexConfigs: Mapping[str, IndexConfig] | None
    InsecureRegistryCIDRs: Sequence[str] | None


class ContainerdInfo(TypedDict, total=False):
    Address: str


class EngineInfo(TypedDict, total=False):
    """Is the answer to `/info`."""

    DockerRootDir: str
    CgroupDriver: str
    DriverStatus: Sequence[Sequence[str]] | None
    SecurityOptions: Sequence[str] | None
    Runtimes: Mapping[str, object] | None
    CDISpecDirs: Sequence[str] | None
    Containerd: ContainerdInfo | None
    RegistryConfig: RegistryConfig | None
    HttpProxy: str
    HttpsProxy: str
    NoProxy: str


class Config(TypedDict, total=False):
    """Says what a container runs, or what an image runs by default."""

    Image: str
    Cmd: Sequence[str] | None
    Env: Sequence[str] | None
    User: str
    Labels: Mapping[str, str] | None


class RootFilesystem(TypedDict, total=False):
    Layers: list[str] | None


class Image(TypedDict):
    """Is the answer to `/images/NAME/json`."""

    Id: str
    Architecture: str
    Size: int
    Config: Config | None
    RepoTags: Sequence[str] | None
    RepoDigests: Sequence[str] | None
    RootFS: NotRequired[RootFilesystem]
    # Only containerd's store has it.
    Identity: NotRequired[Mapping[str, object] | None]


class ContainerState(TypedDict):
    Status: str
    Running: bool
    OOMKilled: bool
    Pid: int
    ExitCode: int
    StartedAt: str


class PortBinding(TypedDict):
    HostIp: str
    HostPort: str


class RestartPolicy(TypedDict):
    Name: str
    MaximumRetryCount: NotRequired[int]


class DeviceRequest(TypedDict):
    # -1 is all of them.
    Count: int
    DeviceIDs: NotRequired[Sequence[str] | None]


class HostConfig(TypedDict):
    NetworkMode: str
    AutoRemove: bool
    RestartPolicy: RestartPolicy
    # By the container's port, as in "8000/tcp".
    PortBindings: Mapping[str, Sequence[PortBinding]] | None
    DeviceRequests: NotRequired[Sequence[DeviceRequest] | None]


class NetworkSettings(TypedDict):
    Ports: Mapping[str, Sequence[PortBinding] | None] | None


class Mount(TypedDict):
    # Only a volume has a name.
    Name: NotRequired[str]
    Source: str
    Destination: str
    RW: bool


class Container(TypedDict):
    """Is the answer to `/containers/NAME/json`."""

    Id: str
    Name: str
    # Its image's id.
    Image: str
    Path: str
    Args: Sequence[str]
    RestartCount: int
    State: ContainerState
    Config: Config
    HostConfig: HostConfig
    NetworkSettings: NetworkSettings
    Mounts: NotRequired[Sequence[Mount] | None]
    # Only Podman has it.
    ImageName: NotRequired[str]
