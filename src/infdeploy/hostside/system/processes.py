"""Finds out which processes there are, and which ports they listen on. Without /proc, `ps` and `lsof` tell."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import time
from typing import Iterable, NamedTuple

from ..shared.addresses import addresses_clash
from . import commands, socket_diagnostics

HAS_PROC = os.path.exists("/proc/net/tcp")
_LISTENING, ESTABLISHED = "0A", "01"
_MAPPED_IPV4 = bytes(10) + b"\xff\xff"


class Listener(NamedTuple):
    address: str
    port: int
    socket: str


def can_bind(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
            trial.bind((address, 0))
    except OSError:
        return False
    return True


def listeners(as_seen_by: int | str = "self") -> list[Listener]:
    """Returns the listening TCP sockets in one process's network namespace."""
    if not HAS_PROC:
        return [listener for listener, _ in _lsof()]
    if as_seen_by == "self":
        with contextlib.suppress(OSError):
            found = socket_diagnostics.listening()
            return [Listener(_as_text(address), port, f"socket:[{inode}]") for address, port, inode in found]
    places = ((*row[1].split(":"), row[9]) for row in tcp_sockets(_LISTENING, as_seen_by))
    return [Listener(decode_address(address), int(port, 16), f"socket:[{inode}]") for address, port, inode in places]


def has_clients(pid: int, port: int) -> bool:
    return any(row[1].endswith(f":{port:04X}") for row in tcp_sockets(ESTABLISHED, pid))


def tcp_sockets(state: str, as_seen_by: int | str = "self") -> list[list[str]]:
    found = []
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/{as_seen_by}/net/{table}") as rows:
            found += [fields for fields in map(str.split, rows) if fields[3] == state]
    return found


def listeners_on(address: str, port: int) -> list[Listener]:
    return [found for found in listeners() if found.port == port and addresses_clash(found.address, address)]


def sockets_of(pids: Iterable[int]) -> dict[str, int]:
    """Returns the open sockets of these processes, each with one process that holds it."""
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
    """Returns each process's parent and name."""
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
    """Returns a process and all its descendants."""
    children: dict[int, list[int]] = {}
    for child, (parent, _) in table().items():
        children.setdefault(parent, []).append(child)
    members = [pid] if pid else []
    for member in members:
        members.extend(children.pop(member, ()))
    return members


def identity(pid: int) -> str | None:
    """Returns text that tells a live process from any other that has had its number, or None if it is gone or there is
    no /proc.
    """
    with contextlib.suppress(OSError, IndexError):
        state, *_, started = _status_fields(pid)[:20]
        return None if state in "ZX" else f"{pid}/{started}"
    return None


def parent(pid: int) -> int:
    return int(_status_fields(pid)[1])


def _status_fields(pid: int) -> list[str]:
    with open(f"/proc/{pid}/stat", errors="replace") as stream:
        return stream.read().rpartition(")")[2].split()


def age(pid: int) -> float:
    """Returns the seconds since a process started, or zero if that cannot be told."""
    try:
        started = int(_status_fields(pid)[19]) / os.sysconf("SC_CLK_TCK")
        return max(time.clock_gettime(time.CLOCK_BOOTTIME) - started, 0)
    except OSError:
        return 0


class Work(NamedTuple):
    cpu_seconds: float
    waits_for_disk: bool


def work_of(pids: Iterable[int]) -> Work:
    """Returns the processor time that these processes and their ended children have used, and whether any waits."""
    ticks, waits = 0, False
    for pid in pids:
        with contextlib.suppress(OSError):
            fields = _status_fields(pid)
            ticks, waits = ticks + sum(map(int, fields[11:15])), waits or fields[0] == "D"
    return Work(ticks / os.sysconf("SC_CLK_TCK"), waits)


def describe_holders(found: Iterable[Listener]) -> dict[Listener, str]:
    processes = table()
    held = sockets_of(processes)
    return {
        listener: f"{processes[held[listener.socket]][1]} (process {held[listener.socket]})"
        if listener.socket in held
        else "another process"
        for listener in found
    }


def decode_address(hexadecimal: str) -> str:
    words = [int(hexadecimal[start : start + 8], 16) for start in range(0, len(hexadecimal), 8)]
    return _as_text(struct.pack(f"={len(words)}I", *words))


def _as_text(packed: bytes) -> str:
    is_ipv4 = len(packed) == 4 or packed.startswith(_MAPPED_IPV4)
    return socket.inet_ntoa(packed[-4:]) if is_ipv4 else socket.inet_ntop(socket.AF_INET6, packed)


def _lsof() -> list[tuple[Listener, int]]:
    found, pid = [], 0
    for line in commands.run(["lsof", "-w", "-nP", "-iTCP", "-sTCP:LISTEN", "-Fpn"])[1]:
        if line.startswith("p"):
            pid = int(line[1:])
        elif line.startswith("n"):
            address, _, port = line[1:].rpartition(":")
            found.append((Listener(address.strip("[]").replace("*", "0.0.0.0"), int(port), line), pid))
    return found
