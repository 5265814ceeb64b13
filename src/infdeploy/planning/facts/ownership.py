"""Decides whether a replica or a gateway that a host has is this project's.

Several projects may share a host, each in its own namespace, and may give their services the same names.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from infdeploy.project.model.host import Host
from infdeploy.project.model.project import Project


def is_own_namespace(host: Host, namespace: str | None) -> bool:
    """Returns whether something that the host keeps under this namespace is this project's to look at."""
    return namespace == host.namespace


@dataclass(frozen=True)
class Owner:
    """Says for which service something was deployed, in which namespace, and from which file."""

    service: str
    namespace: str | None
    source: str

    def is_ours(self, host: Host, project: Project, wanted: Container[str]) -> bool:
        """Returns whether this run answers for it. `wanted` has the services that the files put on the host."""
        if not is_own_namespace(host, self.namespace):
            return False
        may_take_away = project.prune or host.absent or self.service in project.service_names
        return self.service in wanted or (self.source == project.source and may_take_away)

    def is_orphan(self, host: Host, project: Project) -> bool:
        """Returns whether it came from this project's file, which no longer names its service."""
        is_from_here = is_own_namespace(host, self.namespace) and self.source == project.source
        return is_from_here and self.service not in project.service_names
