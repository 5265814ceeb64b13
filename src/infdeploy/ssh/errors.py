from __future__ import annotations

from collections.abc import Sequence

from infdeploy.findings import Finding, InfdeployError


class HostFailure(InfdeployError):
    """Something went wrong on the way to a host, or on it. `log` has the lines that tell why."""

    def __init__(self, code: str, message: str, fix: str, log: Sequence[str] = ()) -> None:
        super().__init__([Finding("error", code, message, fix, log=tuple(log))])
        self.code, self.message, self.fix, self.log = code, message, fix, tuple(log)

    def at(self, place: str) -> Finding:
        return Finding("error", self.code, f"{place}: {self.message}", self.fix, log=self.log)


class NeedsOpenSsh(HostFailure):
    """Paramiko cannot make this connection, and the `ssh` program may."""
