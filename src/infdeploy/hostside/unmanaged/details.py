"""Reads how each unmanaged server was started, secrets included. Nothing here changes anything."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import shutil
from typing import TYPE_CHECKING, Sequence

from ..containers import docker
from ..gpus import nvidia_smi
from ..shared.server_commands import option, recognise
from ..shared.wire import Call, HostError
from ..state.store import Store
from ..system import commands, processes
from . import find
from .restarters import obstacle

if TYPE_CHECKING:
    from ..shared.shapes.docker import Container
    from ..shared.shapes.facts import SeenGpu
    from ..shared.shapes.unmanaged import ReadableServer, UnitName, UnmanagedServer, UnreadableServer


_LARGEST_CONFIG = 1 << 20
# Docker's names for what a service cannot say, with the options that set them.
_FURTHER = {"Privileged": "--privileged", "CapAdd": "--cap-add", "Memory": "--memory", "NanoCpus": "--cpus"}
_FURTHER.update(CpusetCpus="--cpuset-cpus", SecurityOpt="--security-opt", ExtraHosts="--add-host", Devices="--device")
_UNIT_SETTINGS = re.compile(
    r"^(ExecStartPre|ExecStartPost|Group|SupplementaryGroups|Nice|CPU\w+|Memory\w+|NUMA\w+|Protect\w+|Private\w+)=",
    re.M,
)


def describe_servers(call: Call, store: Store) -> list[ReadableServer | UnreadableServer]:
    """Says how each unmanaged server was started, or why that cannot be read."""
    servers = find.servers(store)
    gpus = nvidia_smi.observe()["gpus"] if servers else []
    return [_describe(server, gpus) for server in servers]


def _describe(server: UnmanagedServer, gpus: Sequence[SeenGpu]) -> ReadableServer | UnreadableServer:
    pid = server["pid"]
    argv, env = find.argv_of(pid), find.environment_of(pid)
    command = recognise(argv)
    try:
        workdir, uid = os.readlink(f"/proc/{pid}/cwd"), os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return _unreadable(server, "this account may not look into it, or it has just ended")
    container = find.inspect_container(server["container"]) if server["container"] else None
    if not command or (server["container"] and not container):
        return _unreadable(server, "its container is not one of this host's Docker or Podman")
    unit = _unit_text(server["unit"]) if server["kind"] == "unit" and server["unit"] else ""
    described: ReadableServer = {
        **server,
        "access": "readable",
        "obstacle": obstacle(server),
        "gpus": _gpus_of(pid, gpus),
        "argv": argv,
        "env": env,
        "workdir": workdir,
        "program": None,
        "user": _account(uid),
        "config": _config(pid, workdir, option(argv, "--config")),
        "relative_paths": [
            word
            for word in (word.rpartition("=")[2] for word in argv[command.arguments :])
            if word and not word.startswith("/") and os.path.exists(f"/proc/{pid}/cwd/{word}")
        ],
        "unit_sets_path": "PATH=" in unit,
        "further_settings": sorted(set(_UNIT_SETTINGS.findall(unit))),
        "inside": None,
    }
    if container:
        return _in_container(described, container)
    program = argv[command.program]
    found = os.path.join(workdir, program) if "/" in program else shutil.which(program, path=env.get("PATH"))
    return {**described, "program": os.path.normpath(found) if found else None}


def _unreadable(server: UnmanagedServer, reason: str) -> UnreadableServer:
    return {**server, "access": "unreadable", "reason": reason}


def _gpus_of(pid: int, gpus: Sequence[SeenGpu]) -> list[int] | None:
    family = set(processes.family(pid))
    used = sorted(gpu["index"] for gpu in gpus if any(holder in family for holder, _ in gpu["holders"]))
    # nvidia-smi may list a server under another number, so only a host with no GPU says that it uses none.
    return used if used or not gpus else None


def _in_container(server: ReadableServer, container: Container) -> ReadableServer:
    """Adds what the engine says of the server's container, and leaves out the variables that its image sets."""
    config, host = container["Config"], container["HostConfig"]
    image_env: Sequence[str] = []
    # Asking Docker about Podman's image would only wake it.
    if "ImageName" not in container:
        with contextlib.suppress(HostError):
            image_env = docker.defaults_of(docker.image(container["Image"])).get("Env") or []
    built_in = dict(entry.partition("=")[::2] for entry in image_env)
    ports = container["NetworkSettings"].get("Ports") or {}
    further = [option for key, option in _FURTHER.items() if host.get(key)]
    if host.get("NetworkMode") not in ("default", "bridge", "host"):
        further.append(f"the network {host.get('NetworkMode')}")
    return {
        **server,
        # The port that the image sets is where the server listens, so it counts as the server's.
        "env": {
            name: text for name, text in server["env"].items() if built_in.get(name) != text or name.endswith("PORT")
        },
        "user": config.get("User") or None,
        "further_settings": further,
        "inside": {
            "image": config["Image"],
            "mounts": [
                (mount.get("Name") or mount["Source"], mount["Destination"], not mount["RW"])
                for mount in container.get("Mounts") or ()
                if mount.get("Source") and not re.fullmatch("[0-9a-f]{64}", mount.get("Name") or "")
            ],
            "ports": [
                (bound[0]["HostIp"], bound[0]["HostPort"], port.split("/")[0]) for port, bound in ports.items() if bound
            ],
            "on_host_network": host.get("NetworkMode") == "host",
            "gpu_requests": host.get("DeviceRequests") or [],
            "path": built_in.get("PATH"),
            "compose_service": (config.get("Labels") or {}).get("com.docker.compose.service"),
        },
    }


def _unit_text(unit: UnitName) -> str:
    with contextlib.suppress(HostError):
        return "\n".join(commands.must([*find.systemctl(unit), "cat", "--", unit["name"]]))
    return ""


def _config(pid: int, workdir: str, path: str | None) -> str | None:
    """Reads a server's configuration file as the server itself sees it, which may be inside a container."""
    full = f"/proc/{pid}/root{os.path.join(workdir, path or '')}"
    with contextlib.suppress(OSError):
        if path and os.path.isfile(full):
            with open(full, encoding="utf-8-sig", errors="replace") as stream:
                return stream.read(_LARGEST_CONFIG)
    return None


def _account(uid: int) -> str | None:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return None
