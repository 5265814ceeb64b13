"""Defines a loaded inventory, with its hosts and groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from infdeploy.documents.text import quoted
from infdeploy.documents.tree import Table
from infdeploy.findings import NOWHERE, Findings, Origin, bad_input
from infdeploy.inventory.listing import listed_variables
from infdeploy.inventory.patterns import Selector


@dataclass(frozen=True)
class Host:
    """Describes one host. `groups` is Ansible's `group_names`: sorted, with ancestors, without `all`."""

    name: str
    groups: tuple[str, ...]
    variables: Table = field(hash=False, repr=False)  # may hold passwords
    origin: Origin


@dataclass(frozen=True)
class Group:
    """Is a group of the inventory, with its hosts, child groups and variables."""

    own_hosts: tuple[str, ...]
    children: tuple[str, ...]
    all_hosts: tuple[str, ...]
    variables: Table = field(hash=False, repr=False)


@dataclass(frozen=True)
class Declaration:
    """Holds a variable as one group or host writes it, and the hosts that it applies to."""

    owner: str
    hosts: tuple[str, ...]
    value: Any = field(hash=False, repr=False)
    origin: Origin


class Inventory:
    def __init__(
        self,
        hosts: Mapping[str, Host],
        groups: Mapping[str, Group],
        written_by_hosts: Mapping[str, Table],
        local_hosts: Mapping[str, Host],
    ) -> None:
        self.hosts: Mapping[str, Host] = {name: hosts[name] for name in groups["all"].all_hosts}
        self.groups: Mapping[str, tuple[str, ...]] = {name: group.all_hosts for name, group in groups.items()}
        self._groups = groups
        self._written_by_hosts = written_by_hosts
        self._selectable = {**local_hosts, **hosts}
        self._selector = Selector(hosts, self.groups, {name: host.name for name, host in local_hosts.items()})

    def select(self, pattern: str | Sequence[str], findings: Findings, origin: Origin = NOWHERE) -> list[Host]:
        """Returns the hosts of a pattern, or none after an error, as a misspelt exclusion would select too many."""
        return [self._selectable[name] for name in self._selector.select(pattern, findings, origin)]

    def declarations(self, name: str) -> list[Declaration]:
        """Returns each place that writes the variable: first the groups, then the hosts."""
        owners = [(owner, group.all_hosts, group.variables) for owner, group in self._groups.items()]
        owners += [(owner, (owner,), self._written_by_hosts[owner]) for owner in self.hosts]
        return [
            Declaration(owner, hosts, written[name], written.origin_of(name))
            for owner, hosts, written in owners
            if name in written
        ]

    def listing(self) -> dict[str, Any]:
        """Returns what `ansible-inventory --list` prints."""
        listing: dict[str, Any] = {}
        for name, group in self._groups.items():
            entry = {"hosts": () if name == "all" else group.own_hosts, "children": group.children}
            if any(entry.values()):
                listing[name] = {key: list(names) for key, names in entry.items() if names}
        hostvars = {
            name: listed
            for name, host in self.hosts.items()
            if (listed := listed_variables(host.variables, mark_unsafe=True))
        }
        return {**listing, "_meta": {"hostvars": hostvars, "profile": "inventory_legacy"}}

    def host_listing(self, name: str) -> dict[str, Any]:
        """Returns what `ansible-inventory --host` prints.

        Raises `BadInput` unless the name selects exactly one host.
        """
        findings = Findings()
        hosts = self.select(name, findings)
        findings.raise_errors()
        if len(hosts) != 1:
            raise bad_input("not-one-host", f"{quoted(name)} matches {len(hosts)} hosts", "name exactly one host")
        return listed_variables(hosts[0].variables, mark_unsafe=False)
