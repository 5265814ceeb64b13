"""Holds logged-in connections, and keeps them from one run for the next."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

if TYPE_CHECKING:
    import fabric
    import paramiko

    from infdeploy.ssh.target import Target

_CHANNELS_REMEMBERED = 1000


class Link(NamedTuple):
    target: Target
    connection: fabric.Connection
    # Closes the connection, and ends its ProxyCommand.
    parts: contextlib.ExitStack

    def answers(self) -> bool:
        """Tells whether the host still answers. One that has lost its power leaves the connection open."""
        from paramiko import SSHException

        transport = self.connection.transport
        with contextlib.suppress(OSError, EOFError, SSHException), closed_after(self.target.connect_timeout, transport):
            transport.global_request("keepalive@openssh.com")
            return bool(self.connection.is_connected)
        return False

    def forget_old_channels(self) -> None:
        """Trims Paramiko's record of past channels, which would grow without end over weeks of watching."""
        seen = self.connection.transport.channels_seen
        for number in list(seen)[:-_CHANNELS_REMEMBERED]:
            del seen[number]


class Connections:
    """Lets runs that follow one another log in once, which a bastion with a second factor needs."""

    def __init__(self) -> None:
        self._idle: dict[Target, list[Link]] = {}
        self._taking = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.keep(())

    def take(self, target: Target) -> Link | None:
        with self._taking:
            link = self._idle[target].pop() if self._idle.get(target) else None
        if link and not link.answers():
            link.parts.close()
            return None
        return link

    def keep(self, links: Sequence[Link]) -> None:
        """Keeps these links for the next run, and closes those that this run had no use for."""
        close_all([link for unused in self._idle.values() for link in unused])
        self._idle = {}
        for link in links:
            link.forget_old_channels()
            self._idle.setdefault(link.target, []).append(link)


def close_all(links: Sequence[Link]) -> None:
    # A jump host comes before the hosts behind it.
    for link in reversed(links):
        link.parts.close()


@contextlib.contextmanager
def closed_after(seconds: float, transport: paramiko.Transport) -> Iterator[None]:
    """Closes the transport if the block outlasts `seconds`, as Paramiko waits for a confirmation without end."""
    watchdog = threading.Timer(seconds, transport.close)
    watchdog.daemon = True
    watchdog.start()
    try:
        yield
    finally:
        watchdog.cancel()
