"""Logged-in connections, and keeping them from one run for the next."""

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
        """A host that has lost its power has closed nothing."""
        from paramiko import SSHException

        transport = self.connection.transport
        with contextlib.suppress(OSError, EOFError, SSHException), closed_after(self.target.connect_timeout, transport):
            transport.global_request("keepalive@openssh.com")
            return bool(self.connection.is_connected)
        return False

    def forget_old_channels(self) -> None:
        """Paramiko notes each one for good, which adds up over weeks of watching."""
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
        """These replace those that the run had no use for."""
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
    """Paramiko would wait without end for a server that never confirms a request."""
    watchdog = threading.Timer(seconds, transport.close)
    watchdog.daemon = True
    watchdog.start()
    try:
        yield
    finally:
        watchdog.cancel()
