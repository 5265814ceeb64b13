"""Makes HTTP requests with one deadline for the whole of each, over TCP or a Unix socket, and never through a proxy."""

from __future__ import annotations

import contextlib
import http.client
import io
import json
import re
import socket
import ssl
import time
from typing import TYPE_CHECKING, Any, Iterator, Mapping, NamedTuple, cast

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# The kinds of TLS. This host's own gateway has a certificate for the name that clients use, and is not held to it.
VERIFIED, OWN = "verified", "own"
_LARGEST_REPLY, _LARGEST_PIECE = 16 << 20, 1 << 16


class NotHttp(ConnectionError):
    """The server answers in another protocol."""


class Reply(NamedTuple):
    status: int
    text: str

    def json(self) -> Any:
        """Parses the body, or returns None if it is not JSON."""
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
    """Makes a request.

    Raises `socket.timeout` when time runs out, and another OSError when there is no proper answer.
    """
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
    """Makes a request, and gives its status and its body as that arrives. It is a POST if it has a body."""
    deadline = time.monotonic() + timeout
    fields = {"Connection": "close", **(headers or {})}
    name, port = ("localhost", 80) if isinstance(server, str) else server
    # http.client's own refusal would quote the header, which may hold a key.
    if re.search(r"[^!-~]", path + name) or re.search(r"[^\t -~]", "".join(fields.values())):
        raise ConnectionError("the path or a header has a character that HTTP cannot carry")
    with connect(server, timeout, tls) as connection:
        client = http.client.HTTPConnection(name, port)
        client.sock = connection
        client.request("GET" if body is None else "POST", path, body, fields)
        with http.client.HTTPResponse(cast("socket.socket", _Incoming(connection, deadline))) as response:
            with _as_connection_errors():
                response.begin()
            yield response.status, _pieces(response)


def lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    unfinished = b""
    for piece in pieces:
        *whole, unfinished = (unfinished + piece).split(b"\n")
        yield from whole
    yield unfinished


def connect(server: tuple[str, int] | str, timeout: float, tls: str | None = None) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        if isinstance(server, str):
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(timeout)
            connection.connect(server)
        else:
            # As bytes, or the codec for international names would be imported.
            address = cast("tuple[str, int]", (server[0].encode(), server[1]))
            connection = on_failure.enter_context(socket.create_connection(address, timeout))
        if tls:
            context = ssl.create_default_context() if tls == VERIFIED else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if tls == OWN:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = context.wrap_socket(connection, server_hostname=server[0])
        on_failure.pop_all()
    return connection


class _Incoming(io.RawIOBase):
    """Reads a socket until a deadline. A socket's own timeout starts again with every byte that arrives."""

    def __init__(self, connection: socket.socket, deadline: float) -> None:
        self._connection, self._deadline = connection, deadline

    def makefile(self, mode: str) -> io.BufferedReader:
        """Returns the reader, which is all that `HTTPResponse` asks of a socket."""
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise socket.timeout("the answer does not end")
        self._connection.settimeout(left)
        return self._connection.recv_into(buffer)


def _pieces(response: http.client.HTTPResponse) -> Iterator[bytes]:
    size = 0
    with _as_connection_errors():
        while piece := response.read1(_LARGEST_PIECE):
            size += len(piece)
            if size > _LARGEST_REPLY:
                raise socket.timeout("the answer does not end")
            yield piece
    # `read1` takes an early end for the end, whatever Content-Length said.
    if response.length:
        raise ConnectionError("the answer was cut short")


@contextlib.contextmanager
def _as_connection_errors() -> Iterator[None]:
    """Turns http.client's errors into OSErrors that quote nothing of the answer."""
    try:
        yield
    except http.client.RemoteDisconnected:
        raise ConnectionError("the connection was closed without an answer") from None
    except http.client.IncompleteRead:
        raise ConnectionError("the answer was cut short") from None
    except (http.client.HTTPException, ValueError) as error:
        if isinstance(error, http.client.BadStatusLine) and not error.args[0].startswith("HTTP/"):
            raise NotHttp("not an HTTP answer") from None
        raise ConnectionError("not a whole HTTP answer") from None
