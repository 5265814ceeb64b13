"""One HTTP exchange with a deadline, over TCP or a Unix socket, and never through a proxy."""

from __future__ import annotations

import contextlib
import http.client
import json
import socket
import time
from typing import Any, Mapping, NamedTuple

_LARGEST_REPLY = 16 << 20


class Reply(NamedTuple):
    status: int
    text: str

    def json(self) -> Any:
        """None if the body is not JSON."""
        try:
            return json.loads(self.text)
        except ValueError:
            return None


def exchange(
    server: tuple[str, int] | str,
    path: str,
    timeout: float,
    body: bytes | None = None,
    headers: Mapping[str, str] | None = None,
) -> Reply:
    """Raises `socket.timeout` when time runs out, and another OSError when there is no proper answer."""
    deadline = time.monotonic() + timeout
    if isinstance(server, str):
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
    else:
        connection = http.client.HTTPConnection(*server, timeout=timeout)
    with contextlib.closing(connection):
        try:
            if isinstance(server, str):
                connection.sock.settimeout(timeout)
                connection.sock.connect(server)
            connection.request("GET" if body is None else "POST", path, body, dict(headers or {}))
            with connection.getresponse() as response:
                received = bytearray()
                for chunk in iter(lambda: response.read1(1 << 16), b""):
                    received += chunk
                    if time.monotonic() > deadline or len(received) > _LARGEST_REPLY:
                        raise socket.timeout("the answer does not end")
                return Reply(response.status, received.decode("utf-8", "replace"))
        except http.client.HTTPException as error:
            raise ConnectionError(f"not an HTTP answer: {type(error).__name__}") from None
