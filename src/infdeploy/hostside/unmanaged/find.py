"""Finds the inference servers on a host that infdeploy does not manage. Nothing here changes anything."""

from __future__ import annotations

import contextlib
import json
import os
import pwd
import re
from typing import TYPE_CHECKING, Iterator, Mapping, Sequence

from ..shared.layout import Layout
from ..shared.server_commands import Command, is_python, option, recognise
from ..shared.wire import Call, HostError
from ..state.store import Store
from ..system import commands, processes

if TYPE_CHECKING:
    from ..shared.shapes.docker import Container
    from ..shared.shapes.unmanaged import ContainerId, UnitName, UnmanagedServer


_OURS = "infdeploy-"
_CONTAINER = re.compile(r"(?:(docker|libpod)[-/])?([0-9a-f]{64})")
# What may stand between a unit and its server. Anything else, such as cron or tmux, has a life of its own.
_WRAPPERS = re.compile(r"(ba|da|z)?sh|env|sudo|su|runuser|uvx?|conda|(micro)?mamba|poetry|pixi|timeout|flock|tini")


def list_unmanaged(call: Call, store: Store) -> list[UnmanagedServer]:
    """Tells the operator of the unmanaged servers."""
    return servers(store)


def servers(store: Layout) -> list[UnmanagedServer]:
    """Lists the unmanaged servers. The workers of a server are no servers of their own."""
    table = _Table()
    found = {pid: command for pid, argv in table.argv.items() if (command := recognise(argv))}
    heads = [pid for pid in sorted(found) if found.keys().isdisjoint(table.ancestors(pid))]
    entries = [entry for pid in heads if (entry := _entry(table, pid, found[pid]))]
    # Stopping a unit that runs several servers would take all of them down.
    units = [entry["unit"] for entry in entries]
    for entry in entries:
        if entry["unit"] and units.count(entry["unit"]) > 1:
            entry["shared_unit"], entry["unit"] = entry["unit"]["name"], None
        if entry["unit"] and not entry["container"]:
            entry["kind"], entry["name"] = "unit", entry["unit"]["name"]
    return entries


def argv_of(pid: int) -> list[str]:
    return [os.fsdecode(word) for word in _read(pid, "cmdline").split(b"\0")[:-1]]


def environment_of(pid: int) -> dict[str, str]:
    """Returns a process's variables. They are empty for another account's process, unless this is root."""
    pairs = (os.fsdecode(entry).partition("=") for entry in _read(pid, "environ").split(b"\0"))
    return {name: value for name, has_value, value in pairs if has_value}


def inspect_container(container: ContainerId) -> Container | None:
    """Returns a container's settings, or None if its engine is not one that this account can ask."""
    from ..containers import docker

    with contextlib.suppress(HostError, ValueError, LookupError):
        if container["tool"] == "docker":
            return docker.container(container["id"])
        if container["tool"] == "podman":
            found: Container = json.loads("\n".join(commands.must(["podman", "inspect", container["id"]])))[0]
            return found
    return None


def systemctl(unit: UnitName) -> list[str]:
    """Returns the command that reaches a unit's manager, which is the system's or an account's own."""
    if unit["uid"] is None:
        return ["systemctl"]
    become = [] if unit["uid"] == os.geteuid() else ["runuser", "-u", pwd.getpwuid(unit["uid"]).pw_name, "--"]
    return [*become, "env", f"XDG_RUNTIME_DIR=/run/user/{unit['uid']}", "systemctl", "--user"]


def show_unit(unit: UnitName, properties: str) -> dict[str, str]:
    return commands.unit_properties(unit["name"], properties, systemctl(unit))


def published(settings: Container, port: int) -> tuple[str, int] | None:
    """Returns the host's address and port for a container's port. On the host's network, the address is left empty."""
    if settings["HostConfig"].get("NetworkMode") == "host":
        return "", port
    bindings = (settings["NetworkSettings"].get("Ports") or {}).get(f"{port}/tcp")
    return (bindings[0]["HostIp"] or "0.0.0.0", int(bindings[0]["HostPort"])) if bindings else None


class _Table:
    def __init__(self) -> None:
        self.parents = {pid: parent for pid, (parent, _) in processes.table().items()}
        if processes.HAS_PROC:
            self.argv = {pid: argv_of(pid) for pid in self.parents}
        else:
            rows = map(str.split, commands.must(["ps", "-A", "-ww", "-o", "pid=", "-o", "args="]))
            self.argv = {int(pid): argv for pid, *argv in rows}

    def ancestors(self, pid: int) -> Iterator[int]:
        seen = {pid}
        while (pid := self.parents.get(pid, 0)) and pid not in seen:
            seen.add(pid)
            yield pid


def _entry(table: _Table, pid: int, command: Command) -> UnmanagedServer | None:
    groups = _groups(pid)
    if f"/{_OURS}" in groups or any(_is_our_supervisor(table.argv.get(one, ())) for one in table.ancestors(pid)):
        return None
    container = _container(groups)
    # What runs inside a system container is that system's business.
    if _depth(pid) - _depth(os.getpid()) > (1 if container else 0):
        return None
    argv = table.argv[pid]
    program = command.module or os.path.basename(argv[command.program])
    port = _port(pid, argv, command)
    entry: UnmanagedServer = {
        "engine": command.engine,
        "kind": "container" if container else "process",
        "name": container["id"][:12] if container else program,
        "pid": pid,
        "port": port,
        "own_port": port,
        "unit": None if container else _unit(table, pid),
        "container": container,
        "shared_unit": None,
    }
    if not container:
        return entry
    if settings := inspect_container(container):
        name, place = settings["Name"].lstrip("/"), published(settings, port)
        if name.startswith(_OURS):
            return None
        entry["name"], entry["port"] = name, place[1] if place else None
        entry["unit"] = _container_unit(table, name, settings)
    return entry


def _is_our_supervisor(argv: Sequence[str]) -> bool:
    return any(word.endswith("/supervisor/lib") for word in argv) and argv[-1].endswith("/supervisor/supervisord.conf")


def _container(groups: str) -> ContainerId | None:
    # On a rented machine, the host itself may be a container.
    found = [match for match in _CONTAINER.finditer(groups) if match[2] not in _groups(os.getpid())]
    if not found:
        return None
    tool = {"docker": "docker", "libpod": "podman"}.get(found[-1][1])
    # Asking the system's Docker about a rootless container would only wake it.
    return {"id": found[-1][2], "tool": None if tool == "docker" and "/user@" in groups else tool}


def _unit(table: _Table, pid: int) -> UnitName | None:
    """Returns the unit that exists to run this process. What was started from a login may be in sshd's, by accident."""
    found = re.search(r"(?:/user@(\d+)\.service\S*)?/([^/\n]+\.service)$", _groups(pid), re.MULTILINE)
    if not found:
        return None
    unit: UnitName = {"name": found[2], "uid": int(found[1]) if found[1] else None}
    main = 0
    with contextlib.suppress(HostError, LookupError, ValueError):
        main = int(show_unit(unit, "MainPID")["MainPID"])
    for one in (pid, *table.ancestors(pid)):
        if one != pid and not is_wrapper(table.argv.get(one) or [""]):
            break
        if one == main:
            return unit
    return None


def is_wrapper(argv: Sequence[str]) -> bool:
    program = argv[1] if len(argv) > 1 and is_python(argv[0]) else argv[0]
    return bool(_WRAPPERS.fullmatch(os.path.basename(program)))


def _container_unit(table: _Table, name: str, settings: Container) -> UnitName | None:
    """Returns a unit whose `docker run` or `docker start` waits for the container, and would start it again."""
    labels: Mapping[str, str] = settings["Config"].get("Labels") or {}
    if "PODMAN_SYSTEMD_UNIT" in labels:
        return {"name": labels["PODMAN_SYSTEMD_UNIT"], "uid": None}
    clients = {pid: argv for pid, argv in table.argv.items() if argv and os.path.basename(argv[0]) == "docker"}
    for pid, argv in clients.items():
        unnamed = "run" in argv and not option(argv, "--name") and settings["Config"]["Image"] in argv
        command = settings["Config"].get("Cmd") or []
        is_client = option(argv, "--name") == name or ("start" in argv and name in argv)
        if is_client or (unnamed and argv[len(argv) - len(command) :] == command):
            return _unit(table, pid)
    return None


def _port(pid: int, argv: Sequence[str], command: Command) -> int:
    """Works out the port that a server takes requests on.

    An engine listens on ports of its own too, and on none while it loads.
    """
    held = processes.sockets_of(processes.family(pid))
    listening = sorted({found.port for found in processes.listeners(pid) if found.socket in held})
    variable = {"llama.cpp": "LLAMA_ARG_PORT", "tgi": "PORT"}.get(command.engine)
    given = option(argv, "--port", "--server-port") or (variable and environment_of(pid).get(variable)) or ""
    if given.isascii() and given.isdigit() and int(given):
        return int(given)
    return command.default_port if command.default_port in listening or not listening else listening[0]


def _groups(pid: int) -> str:
    return _read(pid, "cgroup").decode("utf-8", "replace")


def _depth(pid: int) -> int:
    """Returns how many process namespaces down a process is."""
    found = re.search(rb"^NSpid:(.*)", _read(pid, "status"), re.MULTILINE)
    return len(found[1].split()) if found else 0


def _read(pid: int, file: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{file}", "rb") as stream:
            return stream.read()
    except OSError:
        return b""
