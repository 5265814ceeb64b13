"""Has urllib use its connections again. Otherwise each range of a file would pay for a handshake and a slow start."""

from __future__ import annotations

import contextlib
import http.client
import threading
import urllib.request
from typing import Any, NamedTuple


class _Used(NamedTuple):
    # The kind of connection, the server or proxy, and the server behind that proxy.
    way: tuple[object, str, str | None]
    connection: http.client.HTTPConnection
    response: http.client.HTTPResponse


class KeptConnections(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Opens HTTP and HTTPS requests, on a connection whose last answer was read to its end if there is one."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._used: list[_Used] = []
        self._taking = threading.Lock()

    def do_open(self, http_class: Any, req: urllib.request.Request, **settings: object) -> http.client.HTTPResponse:
        headers = {name.title(): value for name, value in req.header_items()}
        # This is where urllib's own proxy handler leaves it.
        tunnel: str | None = req._tunnel_host  # type: ignore[attr-defined]
        for_proxy = {name: headers.pop(name) for name in ["Proxy-Authorization"] if tunnel and name in headers}
        way = http_class, req.host, tunnel
        if idle := self._take(way):
            # The server may have closed it meanwhile.
            with contextlib.suppress(ConnectionError):
                idle.sock.settimeout(req.timeout)
                return self._ask(way, idle, req, headers)
        connection = http_class(req.host, timeout=req.timeout, **settings)
        if tunnel:
            connection.set_tunnel(tunnel, headers=for_proxy)
        return self._ask(way, connection, req, headers)

    def _ask(
        self,
        way: tuple[object, str, str | None],
        connection: http.client.HTTPConnection,
        request: urllib.request.Request,
        headers: dict[str, str],
    ) -> http.client.HTTPResponse:
        try:
            connection.request(request.get_method(), request.selector, headers=headers)
            response = connection.getresponse()
        except BaseException:
            connection.close()
            raise
        # urllib's other handlers expect these two.
        response.url, response.msg = request.full_url, response.reason  # type: ignore[assignment]
        with self._taking:
            self._used.append(_Used(way, connection, response))
        return response

    def _take(self, way: tuple[object, str, str | None]) -> http.client.HTTPConnection | None:
        with self._taking:
            for used in [used for used in self._used if used.response.closed]:
                if used.response.length != 0 or not used.connection.sock:
                    self._used.remove(used)
                    used.connection.close()
                elif used.way == way:
                    self._used.remove(used)
                    return used.connection
        return None
