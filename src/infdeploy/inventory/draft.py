"""Collects the hosts and groups of an inventory while its sources are being read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from infdeploy.documents.text import quoted
from infdeploy.documents.tree import Table
from infdeploy.findings import NOWHERE, BadInput, Findings, Origin
from infdeploy.inventory import addresses

PRIORITY = "ansible_group_priority"


@dataclass
class DraftHost:
    """Holds what the sources read so far say of one host."""

    origin: Origin
    variables: Table


@dataclass
class DraftGroup:
    """Holds what the sources read so far say of one group."""

    origin: Origin
    variables: Table
    hosts: dict[str, None] = field(default_factory=dict)  # an ordered set
    children: dict[str, Origin] = field(default_factory=dict)
    priority: int = 1


class Draft:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.hosts: dict[str, DraftHost] = {}
        self.groups: dict[str, DraftGroup] = {}
        self.add_group("all", NOWHERE)
        self.add_group("ungrouped", NOWHERE)
        self.add_child("all", "ungrouped", NOWHERE)

    def add_group(self, name: str, origin: Origin) -> None:
        if name not in self.groups:
            self.groups[name] = DraftGroup(origin, Table(origin))

    def add_child(self, parent: str, child: str, origin: Origin) -> None:
        self.groups[parent].children.setdefault(child, origin)

    def add_hosts(self, entry: str, group: str, variables: Table, origin: Origin) -> None:
        try:
            names, port = addresses.expand(entry, origin)
        except BadInput as error:
            self.findings.extend(error.findings)
            return
        for name in names:
            host = self.hosts.get(name)
            if host is None:
                host = self._new_host(name, port, origin)
            elif port and port != host.variables.get("ansible_port"):
                message = f"port {port} is ignored, as in Ansible, because {quoted(name)} was first listed without it"
                self.findings.warn(
                    "ignored-port", message, "give each machine its own name, or set ansible_port", origin
                )
            host.variables.overlay(variables)
            self.groups[group].hosts[name] = None

    def set_group_variable(self, group: str, key: str, value: Any, origin: Origin, spelling: str | None) -> None:
        if key != PRIORITY:
            self.groups[group].variables.put(key, value, origin, spelling)
            return
        try:
            self.groups[group].priority = int(value)
        except (TypeError, ValueError, OverflowError):
            self.findings.error("wrong-type", f'"{PRIORITY}" must be a whole number', "write a whole number", origin)

    def _new_host(self, name: str, port: int | None, origin: Origin) -> DraftHost:
        if len(self.hosts) >= addresses.MAX_HOSTS:
            raise addresses.too_many_hosts(origin)
        host = self.hosts[name] = DraftHost(origin, Table(origin))
        if port:
            host.variables.put("ansible_port", port, origin)
        return host
