"""Turns what a host says of a running server into a launch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from infdeploy.findings import NOWHERE
from infdeploy.hostside.shared.server_commands import recognise
from infdeploy.importing.launch import Container, Devices, Launch, Mount, Published
from infdeploy.importing.readers.containers import ROLE_FIX, devices_in

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.docker import DeviceRequest
    from infdeploy.hostside.shared.shapes.unmanaged import ReadableServer


# What a login, a shell, systemd or Docker gives every process.
_AMBIENT = re.compile(
    r"_|_.*|(OLD)?PWD|SHLVL|SHELL|HOME|USER|LOGNAME|MAIL|HOSTNAME|TERM.*|COLORTERM|LANG|LANGUAGE|LC_.*|LS_COLORS|LESS.*|"
    r"(SSH|XDG|SUDO|DBUS|TMUX|CONDA|MAMBA|NVM|VSCODE|SYSTEMD|LISTEN|WATCHDOG|SUPERVISOR|BASH|MEMORY_PRESSURE)(_.*)?|"
    r"DISPLAY|EDITOR|VISUAL|PAGER|MOTD_SHOWN|HIST.*|PS[1-4]|PROMPT_COMMAND|STY|WINDOW|LINES|COLUMNS|MANPATH|"
    r"VIRTUAL_ENV.*|INVOCATION_ID|JOURNAL_STREAM|NOTIFY_SOCKET|MANAGERPID|(RUNTIME|STATE|CACHE|LOGS)_DIRECTORY|container"
)


def as_launch(host: str, seen: ReadableServer) -> Launch:
    argv, inside = list(seen["argv"]), seen["inside"]
    command = recognise(argv)
    assert command
    argv[command.program] = seen["program"] or argv[command.program]
    env = {name: value for name, value in seen["env"].items() if not _AMBIENT.fullmatch(name)}
    # A login's PATH has whatever its owner ever installed.
    if seen["kind"] == "process" or (seen["kind"] == "unit" and not seen["unit_sets_path"]):
        env.pop("PATH", None)
    launch = Launch(
        NOWHERE,
        tuple(argv),
        command,
        env,
        seen["env"],
        seen["workdir"],
        seen["user"],
        name={"unit": seen["name"].removesuffix(".service"), "container": seen["name"]}.get(seen["kind"]),
        host=host,
        gpus=None if seen["gpus"] is None else tuple(seen["gpus"]),
        config=seen["config"],
        relative_paths=frozenset(seen["relative_paths"]),
    )
    for setting in seen["further_settings"]:
        launch = launch.leaving(f"{seen['name']} has {setting}, which has no key in a service", ROLE_FIX)
    if not inside:
        return launch
    container = Container(
        inside["image"],
        tuple(Mount(*mount) for mount in inside["mounts"]),
        tuple(Published(*port) for port in inside["ports"]),
        inside["on_host_network"],
        _devices(inside["gpu_requests"]),
        inside["path"],
    )
    name, runtime = inside["compose_service"] or launch.name, "compose" if inside["compose_service"] else None
    return replace(launch, container=container, name=name, runtime=runtime)


def _devices(requests: Sequence[DeviceRequest]) -> Devices | None:
    for request in requests:
        if named := request.get("DeviceIDs"):
            return devices_in(named)
        return request["Count"] if request["Count"] > 0 else "all"
    return None
