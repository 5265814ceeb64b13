"""Asks Linux for its listening TCP sockets alone. Reading /proc/net/tcp walks a table that grows with the RAM."""

from __future__ import annotations

import socket
import struct
import sys
from typing import Iterator

# From linux/netlink.h, sock_diag.h and inet_diag.h.
_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _DONE, _LISTENING = 4, 20, 0x301, 3, 1 << 10
_HEADER, _REQUEST = struct.Struct("=IHHII"), struct.Struct("=BBBxI48x")
_PORT, _ADDRESS, _INODE = 4, 8, 68


def listening() -> Iterator[tuple[bytes, int, int]]:
    """Yields each listening socket's packed address, port and inode.

    Raises OSError where the kernel does not answer this.
    """
    if sys.platform != "linux":
        raise OSError("not Linux")
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.settimeout(5)
        for family, size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
            header = _HEADER.pack(_HEADER.size + _REQUEST.size, _BY_FAMILY, _DUMP_REQUEST, 1, 0)
            kernel.send(header + _REQUEST.pack(family, socket.IPPROTO_TCP, 0, _LISTENING))
            for body in _answers(kernel):
                port, inode = struct.unpack_from("!H", body, _PORT)[0], struct.unpack_from("=I", body, _INODE)[0]
                yield body[_ADDRESS : _ADDRESS + size], port, inode


def _answers(kernel: socket.socket) -> Iterator[bytes]:
    while True:
        data = kernel.recv(1 << 16)
        while data:
            length, kind = _HEADER.unpack_from(data)[:2]
            body, data = data[_HEADER.size : length], data[(length + 3) & ~3 :]
            if kind == _DONE and not any(body[:4]):
                return
            if kind != _BY_FAMILY:
                raise OSError("the kernel does not list its sockets")
            yield body
