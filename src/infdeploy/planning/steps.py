"""A step says what a run does to one replica."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from infdeploy.planning.facts import deviations
from infdeploy.planning.facts.host import Deployed
from infdeploy.planning.release import Release
from infdeploy.project.model.service import Service

# A replica that pauses is only stopped, and keeps its releases, GPUs and port.
Action = Literal["create", "update", "pause", "remove", "none"]


class ReplicaKey(NamedTuple):
    """Names one replica in the whole fleet, or one rank of it."""

    service: str
    host: str
    slot: int
    name: str


@dataclass(frozen=True, eq=False)
class Step:
    """Says what a run does to one replica."""

    host: str
    service: str
    slot: int
    name: str
    action: Action
    # Both are None for a replica that goes.
    spec: Service | None
    release: Release | None
    deployed: Deployed | None
    reasons: tuple[str, ...] = ()
    # Replicas on this host that hold its GPUs or port: those that are going, and those whose update frees them.
    displaces: tuple[str, ...] = ()
    follows: tuple[str, ...] = ()
    # The files give another release than the one that it runs, even under the choices that that was rendered with.
    has_other_files: bool = False

    @property
    def key(self) -> ReplicaKey:
        return ReplicaKey(self.service, self.host, self.slot, self.name)

    @property
    def is_leaving(self) -> bool:
        return self.action in ("pause", "remove")

    @property
    def nodes(self) -> tuple[str, ...]:
        """Lists the hosts of its replica, before and after, if it is a rank or will be."""
        return tuple(dict.fromkeys(host for one in (self.release, self.old_release) if one for host in one.nodes))

    @property
    def target(self) -> Release | None:
        return None if self.is_leaving else self.release or self.old_release

    @property
    def overrides(self) -> tuple[str, ...]:
        return deviations.overrides(self.deployed.deviations) if self.deployed else ()

    @property
    def old_release(self) -> Release | None:
        return self.deployed.release if self.deployed else None

    @property
    def is_sick(self) -> bool:
        return self.deployed is not None and self.deployed.generation == "sick"

    @property
    def was_serving(self) -> bool:
        return self.deployed is not None and self.deployed.is_working

    @classmethod
    def for_deployed(cls, host: str, replica: Deployed, action: Action, reason: str) -> Step:
        return cls(host, replica.service, replica.slot, replica.name, action, None, None, replica, (reason,))
