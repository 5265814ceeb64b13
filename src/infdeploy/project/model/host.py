"""Defines a host as the inventory gives it, with the services and gateways that it is to run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from infdeploy.findings import Origin
from infdeploy.hostside.shared.layout import SYSTEM_ROOT
from infdeploy.project.model.gateway import Gateway
from infdeploy.project.model.service import (
    Runtime,
    Service,
)
from infdeploy.project.secrets import Password

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class Login:
    """Holds what the inventory says of reaching a host. The SSH configuration has the rest."""

    address: str
    local: bool = False
    port: int | None = None
    user: str | None = None
    key_file: Path | None = None
    ssh_arguments: tuple[str, ...] = ()
    password: Password = field(default_factory=Password)
    # None: use sudo when the runtime needs root.
    become: bool | None = None
    become_user: str = "root"
    become_password: Password = field(default_factory=Password)
    python: tuple[str, ...] = ("python3",)


@dataclass(frozen=True)
class DeclaredGpus:
    """Holds what the inventory says of a host's GPUs."""

    type: str | None = None
    count: int | None = None
    memory_gb: float | None = None


@dataclass(frozen=True)
class Transfers:
    """Says how a host gets weights and images."""

    # The name of its group of peers. None leaves that to its subnet.
    peers: str | None = None
    port: int = 0
    # In bytes a second.
    rate: float | None = None

    @property
    def has_peers(self) -> bool:
        return self.peers != "none"


@dataclass(frozen=True)
class Host:
    """Is a host of the inventory, with what it is to run."""

    name: str
    origin: Origin
    login: Login
    runtime: Runtime = "systemd"
    address: str | None = None
    gpus: DeclaredGpus | None = None
    root: str | None = None
    model_cache: str | None = None
    namespace: str | None = None
    absent: bool = False
    in_maintenance: bool = False
    transfers: Transfers = Transfers()
    services: Mapping[str, Service] = field(default_factory=dict)
    gateways: Mapping[str, Gateway] = field(default_factory=dict)
    # The login without what `ansible.cfg` and the vault give, if that is another. The first release deployed with it.
    former_login: Login | None = None

    def is_same_machine(self, other: Host) -> bool:
        return self.name == other.name or (self.login.local and other.login.local)

    @property
    def is_unnamed(self) -> bool:
        """Tells whether no service names this host, so that only a run which prunes goes there."""
        return not self.services and not self.gateways and not self.absent

    @property
    def needs_root(self) -> bool:
        runtimes = [*(one.runtime for one in self.services.values()), *(one.runtime for one in self.gateways.values())]
        return any(runtime != "supervisor" for runtime in runtimes or [self.runtime])

    @property
    def uses_sudo(self) -> bool:
        return self.needs_root if self.login.become is None else self.login.become

    @property
    def state_folder(self) -> str | None:
        """Returns the host's state folder. None is the login user's XDG state folder, which only the host knows."""
        return self.root or (SYSTEM_ROOT if self.needs_root or self.uses_sudo else None)
