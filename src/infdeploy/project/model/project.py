"""Defines a project, which is all the hosts of one run, and says which of them the run may act on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from infdeploy.documents.vault import Vault
from infdeploy.project.acceptance import Acceptance
from infdeploy.project.lock_file import Lock
from infdeploy.project.model.host import Host
from infdeploy.project.model.service import (
    Rollout,
)
from infdeploy.project.provenance import InventoryIdentity

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class Project:
    """Holds all the hosts of one run, and says which of them the run may act on."""

    # The file that the services came from, as hosts record it.
    source: str
    # The folders whose `roles/` and `templates/` come before the built-in ones.
    folders: tuple[Path, ...]
    service_names: tuple[str, ...]
    hosts: Mapping[str, Host]
    # What `--limit` and `--service` leave to act on.
    selected_hosts: frozenset[str]
    selected_services: frozenset[str] | None
    # Whether what this source once deployed, and no longer names, is to go.
    prune: bool = False
    lock: Lock | None = None
    # Whether files that override ours are to be set aside.
    force: bool = False
    # Services with a damaged record on some host. Nothing is planned for them.
    blocked_services: frozenset[str] = frozenset()
    # For secrets that are encrypted files.
    vault: Vault = field(default_factory=Vault)
    # None where there are only hosts, and no services.
    identity: InventoryIdentity | None = None
    acceptance: Acceptance = field(default_factory=Acceptance)

    def concerns(self, host: Host) -> bool:
        """Tells whether the run may act on this host. One that has no service is here to be cleared."""
        wanted, own = self.selected_services, {*host.services, *host.gateways}
        may_have_one = wanted is None or not own or not wanted.isdisjoint(own)
        return host.name in self.selected_hosts and (may_have_one or self.prune)

    def may_be_peer(self, host: Host) -> bool:
        """Tells whether the host may have a rank of a selected replica, which counts even outside `--limit`."""
        return not self._selected_groups.isdisjoint(host.services)

    @cached_property
    def _selected_groups(self) -> set[str]:
        services = ((name, one) for name, host in self.hosts.items() for one in host.services.values())
        return {one.name for name, one in services if one.nodes and self.selects(name, one.name)}

    def needs_gateway(self, host: Host, service: str) -> bool:
        """Tells whether the run needs this host's gateway, which takes part in turns even outside `--limit`."""
        replica_hosts = (other.name for other in self.hosts.values() if service in other.services)
        return self.selects(host.name, service) or (
            service in host.gateways and any(self.selects(name, service) for name in replica_hosts)
        )

    def with_partner(self, service: str) -> set[str]:
        """Returns the service and the other side of its pair, if it has one. The two fail and go back together."""
        pairs = (
            {one.service, one.feeds} for host in self.hosts.values() for one in host.gateways.values() if one.feeds
        )
        return next((pair for pair in pairs if service in pair), {service})

    def rollout_of(self, service: str) -> Rollout:
        specs = (host.services[service] for host in self.hosts.values() if service in host.services)
        return next((spec.rollout for spec in specs), Rollout())

    def selects(self, host: str, service: str) -> bool:
        is_named = self.selected_services is None or service in self.selected_services
        return host in self.selected_hosts and is_named and service not in self.blocked_services
