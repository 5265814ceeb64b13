"""Stands for a rank whose processes rank 0 starts over SSH. Its file holds the GPUs for them."""

from __future__ import annotations

import os

from ..system import network, processes
from ..system.threads import comes_true
from .base import Runner, Status

_LEAVING_TIMEOUT = 120


class Claim(Runner):
    """Watches the workers of such a rank. They rename themselves, so they are known by their connection to rank 0."""

    def status(self) -> Status:
        is_claimed = os.path.exists(self.layout.claim(self.name))
        return Status(running=is_claimed and bool(self._connections()), starts_at_boot=is_claimed)

    def start(self) -> None:
        """Does nothing, as rank 0 starts the workers."""

    def stop(self) -> None:
        """Waits for the workers to end. They end with rank 0, which is being stopped meanwhile."""
        comes_true(lambda: not self._connections(), _LEAVING_TIMEOUT)

    def forget(self) -> None:
        """Does nothing, as the claim's file was all that there was."""

    def log_command(self, lines: int, since: float, follow: bool = False) -> list[str]:
        """Returns a command that prints nothing, as workers write to the log of rank 0."""
        return ["sleep", "3600" if follow else "0"]

    def pids(self, status: Status) -> list[int]:
        held = processes.sockets_of(processes.table())
        return [held[one] for one in self._connections() if one in held]

    def owns_port(self, status: Status) -> bool:
        return False

    def _connections(self) -> list[str]:
        release = self.release
        assert "group" in release
        group = release["group"]
        assert group
        return network.connections_to(group["head"], group["port"])


RUNNER = Claim
