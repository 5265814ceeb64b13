"""A step says what a run does to one replica."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from infdeploy.planning.facts import deviations
from infdeploy.planning.facts.host import Deployed
from infdeploy.planning.release import Release
from infdeploy.project.model import Service

Action = Literal["create", "update", "remove", "none"]


@dataclass(frozen=True, eq=False)
class Step:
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
    # For a removal: it is only stopped, and keeps its releases, GPUs and port.
    is_pause: bool = False
    # It is known to generate nothing, so its requests are not waited for.
    is_broken: bool = False
    # The other ranks that take this turn, once `groups.folded` has made one step of them.
    partners: tuple[Step, ...] = ()

    @property
    def everyone(self) -> tuple[Step, ...]:
        return (self, *self.partners)

    @property
    def nodes(self) -> tuple[str, ...]:
        """If it is a rank, or will be: the hosts of its replica, before and after."""
        return tuple(dict.fromkeys(host for one in (self.release, self.old_release) if one for host in one.nodes))

    @property
    def target(self) -> Release | None:
        return None if self.action == "remove" else self.release or self.old_release

    @property
    def overrides(self) -> tuple[str, ...]:
        return deviations.overrides(self.deployed.deviations) if self.deployed else ()

    @property
    def waits(self) -> bool:
        return any(one.follows for one in self.everyone)

    @property
    def old_release(self) -> Release | None:
        return self.deployed.release if self.deployed else None

    @property
    def was_serving(self) -> bool:
        is_follower = self.old_release and self.old_release.is_follower
        return bool(self.deployed and (self.deployed.running if is_follower else self.deployed.answering))

    @classmethod
    def for_deployed(cls, host: str, replica: Deployed, action: Action, reason: str) -> Step:
        return cls(host, replica.service, replica.slot, replica.name, action, None, None, replica, (reason,))
