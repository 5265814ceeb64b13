"""A gateway's step says what a run does to one gateway."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from infdeploy.planning.facts.gateway import DeployedGateway, GatewayRelease
from infdeploy.project.model.gateway import Gateway


@dataclass(frozen=True, eq=False)
class GatewayStep:
    """Says what a run does to one gateway."""

    host: str
    service: str
    name: str
    # Both are None for one that goes, or whose settings this run leaves alone.
    spec: Gateway | None
    release: GatewayRelease | None
    deployed: DeployedGateway | None
    is_leaving: bool = False
    # Why its settings have to be applied, and what is amiss with its members.
    reasons: tuple[str, ...] = ()
    repairs: tuple[str, ...] = ()
    # Serving replicas to add or return, as host and name; and members that are no more.
    joining: tuple[tuple[str, str], ...] = ()
    gone: tuple[str, ...] = ()
    changed_secrets: tuple[str, ...] = ()
    # It has to wait for a gateway that goes to give up the port.
    is_late: bool = False

    @property
    def action(self) -> Literal["create", "update", "remove", "none"]:
        if self.is_leaving:
            return "remove"
        return "create" if not self.deployed else "update" if self.reasons or self.repairs else "none"

    @property
    def is_door(self) -> bool:
        release = self.release or (self.deployed.release if self.deployed else None)
        return release is not None and release.door is not None

    @property
    def changes_settings(self) -> bool:
        return bool(self.release and (self.reasons or not self.deployed))
