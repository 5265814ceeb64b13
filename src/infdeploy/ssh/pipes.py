"""Gives access to a running program's three streams, over SSH or on this machine."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import paramiko

_CHUNK = 1 << 16


class Pipe(Protocol):
    def send(self, data: bytes) -> None: ...

    def receive(self) -> bytes:
        """Returns the next bytes of the program's output, or none at its end."""

    def receive_errors(self) -> bytes: ...

    def close(self) -> None: ...


class SshPipe:
    """Uses Paramiko's own channel, because Fabric's runner sends input at a hundred bytes a second."""

    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel = channel

    def send(self, data: bytes) -> None:
        self._channel.sendall(memoryview(data))  # type: ignore[arg-type]

    def receive(self) -> bytes:
        return self._channel.recv(_CHUNK)

    def receive_errors(self) -> bytes:
        return self._channel.recv_stderr(_CHUNK)

    def close(self) -> None:
        with contextlib.suppress(OSError, EOFError):
            self._channel.close()


class LocalPipe:
    def __init__(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        # A socket, because shutting it down also frees a thread that is blocked on it.
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, so that Ctrl-C does not cut a switch short.
            self._process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                env=env,
                start_new_session=True,
            )

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def receive(self) -> bytes:
        return self._socket.recv(_CHUNK)

    def receive_errors(self) -> bytes:
        assert self._process.stderr
        data = os.read(self._process.stderr.fileno(), _CHUNK)
        if not data:
            self._process.stderr.close()
        return data

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        # So that its lock is free for the next call of the API. One that is in a switch goes on by itself.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._socket.close()
