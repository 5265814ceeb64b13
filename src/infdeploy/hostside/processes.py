"""Which processes there are, and which ports they listen on. Without /proc, `ps` and `lsof` tell."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import struct
import time
from typing import Iterable, NamedTuple

from . import commands

HAS_PROC = os.path.exists("/proc/net/tcp")
_LISTENING = "0A"


class Listener(NamedTuple):
    address: str
    port: int
    socket: str


def addresses_clash(one: str, other: str) -> bool:
    return one == other or not {one, other}.isdisjoint({"0.0.0.0", "::"})


def can_bind(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
            trial.bind((address, 0))
    except OSError:
        return False
    return True


def listeners(as_seen_by: int | str = "self") -> list[Listener]:
    """The listening TCP sockets in one process's network namespace."""
    if not HAS_PROC:
        return [listener for listener, _ in _lsof()]
    found = []
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/{as_seen_by}/net/{table}") as rows:
            for fields in map(str.split, rows):
                if fields[3] == _LISTENING:
                    address, port = fields[1].split(":")
                    found.append(Listener(_decode_address(address), int(port, 16), f"socket:[{fields[9]}]"))
    return found


def listeners_on(address: str, port: int) -> list[Listener]:
    return [found for found in listeners() if found.port == port and addresses_clash(found.address, address)]


def sockets_of(pids: Iterable[int]) -> dict[str, int]:
    """The open sockets of these processes, each with one process that holds it."""
    if not HAS_PROC:
        wanted = set(pids)
        return {listener.socket: pid for listener, pid in _lsof() if pid in wanted}
    held = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    held[os.readlink(f"/proc/{pid}/fd/{descriptor}")] = pid
    return held


def table() -> dict[int, tuple[int, str]]:
    """Each process's parent and name."""
    if not HAS_PROC:
        rows = (line.split(None, 2) for line in commands.must(["ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "comm="]))
        return {int(pid): (int(parent), name) for pid, parent, name in rows}
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", errors="replace") as stream:
            head, _, tail = stream.read().rpartition(")")
            found[int(pid)] = int(tail.split()[1]), head.partition("(")[2]
    return found


def family(pid: int) -> list[int]:
    """A process and all its descendants."""
    children: dict[int, list[int]] = {}
    for child, (parent, _) in table().items():
        children.setdefault(parent, []).append(child)
    members = [pid] if pid else []
    for member in members:
        members.extend(children.pop(member, ()))
    return members


def age(pid: int) -> float:
    """Seconds since a process started, or zero if that cannot be told."""
    try:
        with open(f"/proc/{pid}/stat", errors="replace") as stream:
            started = int(stream.read().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
        return max(time.clock_gettime(time.CLOCK_BOOTTIME) - started, 0)
    except OSError:
        return 0


def describe_holders(found: Iterable[Listener]) -> dict[Listener, str]:
    processes = table()
    held = sockets_of(processes)
    return {
        listener: f"{processes[held[listener.socket]][1]} (process {held[listener.socket]})"
        if listener.socket in held
        else "another process"
        for listener in found
    }


def _decode_address(hexadecimal: str) -> str:
    words = [int(hexadecimal[start : start + 8], 16) for start in range(0, len(hexadecimal), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return str(getattr(address, "ipv4_mapped", None) or address)


def _lsof() -> list[tuple[Listener, int]]:
    found, pid = [], 0
    for line in commands.run(["lsof", "-w", "-nP", "-iTCP", "-sTCP:LISTEN", "-Fpn"])[1]:
        if line.startswith("p"):
            pid = int(line[1:])
        elif line.startswith("n"):
            address, _, port = line[1:].rpartition(":")
            found.append((Listener(address.strip("[]").replace("*", "0.0.0.0"), int(port), line), pid))
    return found
