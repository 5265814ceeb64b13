"""HTTP with a deadline, over TCP or a Unix socket, and never through a proxy.

Importing `http.client` takes a host longer than all else that it does in a run with nothing to change.
"""

from __future__ import annotations

import contextlib
import json
import re
import socket
import time
from typing import Any, BinaryIO, Iterator, Mapping, NamedTuple

from ..shared.addresses import authority

# The kinds of TLS. This host's own gateway has a certificate for the name that clients use, and is not held to it.
VERIFIED, OWN = "verified", "own"
_LARGEST_REPLY, _LONGEST_LINE = 16 << 20, 1 << 16


class NotHttp(ConnectionError):
    """The server answers in another protocol."""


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
    tls: str | None = None,
) -> Reply:
    """Raises `socket.timeout` when time runs out, and another OSError when there is no proper answer."""
    with streaming(server, path, timeout, body, headers, tls) as (status, pieces):
        return Reply(status, b"".join(pieces).decode("utf-8", "replace"))


@contextlib.contextmanager
def streaming(
    server: tuple[str, int] | str,
    path: str,
    timeout: float,
    body: bytes | None = None,
    headers: Mapping[str, str] | None = None,
    tls: str | None = None,
) -> Iterator[tuple[int, Iterator[bytes]]]:
    """The status, and the body as it arrives."""
    deadline, request = time.monotonic() + timeout, _request(server, path, body, headers or {})

    def pieces(fields: Mapping[bytes, bytes]) -> Iterator[bytes]:
        size = 0
        for piece in _body(stream, fields):
            size += len(piece)
            if time.monotonic() > deadline or size > _LARGEST_REPLY:
                raise socket.timeout("the answer does not end")
            yield piece

    with connect(server, timeout, tls) as connection, connection.makefile("rb") as stream:
        connection.sendall(request)
        status, fields = _head(stream, deadline)
        yield status, iter(()) if status in (204, 304) else pieces(fields)


def lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    unfinished = b""
    for piece in pieces:
        *whole, unfinished = (unfinished + piece).split(b"\n")
        yield from whole
    yield unfinished


def _request(server: tuple[str, int] | str, path: str, body: bytes | None, headers: Mapping[str, str]) -> bytes:
    name, port = ("localhost", 80) if isinstance(server, str) else server
    fields = {"Host": authority(name, port), "Connection": "close", **headers}
    if body is not None:
        fields["Content-Length"] = str(len(body))
    if re.search(r"[^!-~]", path) or re.search(r"[^\t -~]", "".join(fields.values())):
        raise ConnectionError("the path or a header has a character that HTTP cannot carry")
    head = [
        f"{'GET' if body is None else 'POST'} {path} HTTP/1.1",
        *(f"{key}: {text}" for key, text in fields.items()),
    ]
    return "".join(f"{line}\r\n" for line in (*head, "")).encode() + (body or b"")


def connect(server: tuple[str, int] | str, timeout: float, tls: str | None = None) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        if isinstance(server, str):
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(timeout)
            connection.connect(server)
        else:
            # As bytes, or the codec for international names would be imported.
            address: Any = server[0].encode(), server[1]
            connection = on_failure.enter_context(socket.create_connection(address, timeout))
        if tls:
            import ssl

            context = ssl.create_default_context() if tls == VERIFIED else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if tls == OWN:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = context.wrap_socket(connection, server_hostname=server[0])
        on_failure.pop_all()
    return connection


def _head(stream: BinaryIO, deadline: float) -> tuple[int, dict[bytes, bytes]]:
    status, fields = 0, {}
    while status < 200:
        first = stream.readline(_LONGEST_LINE)
        if not first:
            raise ConnectionError("the connection was closed without an answer")
        if not first.startswith(b"HTTP/"):
            raise NotHttp("not an HTTP answer")
        status = _number(first[len("HTTP/1.1 ") :][:3], 10)
        while line := stream.readline(_LONGEST_LINE).strip():
            name, _, value = line.lower().partition(b":")
            fields[name] = value.strip()
            if time.monotonic() > deadline:
                raise socket.timeout("the answer does not end")
    return status, fields


def _body(stream: Any, fields: Mapping[bytes, bytes]) -> Iterator[bytes]:
    if b"chunked" in fields.get(b"transfer-encoding", b""):
        while size := _number(stream.readline(_LONGEST_LINE).partition(b";")[0], 16):
            yield from _exactly(stream, size)
            stream.readline(_LONGEST_LINE)
    elif b"content-length" in fields:
        yield from _exactly(stream, _number(fields[b"content-length"], 10))
    else:
        yield from iter(lambda: stream.read1(1 << 16), b"")


def _number(text: bytes, base: int) -> int:
    try:
        return int(text, base)
    except ValueError:
        raise ConnectionError("not a whole HTTP answer") from None


def _exactly(stream: Any, size: int) -> Iterator[bytes]:
    while size > 0:
        piece = stream.read1(min(size, 1 << 16))
        if not piece:
            raise ConnectionError("the answer was cut short")
        size -= len(piece)
        yield piece
