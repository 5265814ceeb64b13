"""Defines the failures of reaching a host and of calling it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from infdeploy.findings import Finding, InfdeployError

if TYPE_CHECKING:
    from infdeploy.hostside.shared.messages import Failure

CONNECTION_LOST = "connection-lost"


class HostFailure(InfdeployError):
    """Says that something went wrong on the way to a host, or on it. `log` has the lines that tell why."""

    def __init__(self, code: str, message: str, fix: str, log: Sequence[str] = ()) -> None:
        super().__init__([Finding("error", code, message, fix, log=tuple(log))])
        self.code, self.message, self.fix, self.log = code, message, fix, tuple(log)

    def at(self, place: str) -> Finding:
        return Finding("error", self.code, f"{place}: {self.message}", self.fix, log=self.log)

    def to_json(self) -> Failure:
        return {"code": self.code, "message": self.message, "fix": self.fix, "log": self.log}


class NeedsOpenSsh(HostFailure):
    """Says that Paramiko cannot make this connection, and that the `ssh` program may."""
