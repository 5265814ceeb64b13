"""All about the servers that `discovery` finds, secrets included. Nothing here changes anything."""

from __future__ import annotations

import contextlib
import os
import pwd
import re

from ..containers import docker
from ..gpus import nvidia_smi
from ..shared.server_commands import option, recognise
from ..shared.wire import Call, HostError, Json
from ..state.store import Store
from ..system import commands, processes
from . import find
from .restarters import obstacle

_LARGEST_CONFIG = 1 << 20
# Docker's names for what a service cannot say, with the options that set them.
_FURTHER = {"Privileged": "--privileged", "CapAdd": "--cap-add", "Memory": "--memory", "NanoCpus": "--cpus"}
_FURTHER.update(CpusetCpus="--cpuset-cpus", SecurityOpt="--security-opt", ExtraHosts="--add-host", Devices="--device")
_UNIT_SETTINGS = re.compile(
    r"^(ExecStartPre|ExecStartPost|Group|SupplementaryGroups|Nice|CPU\w+|Memory\w+|NUMA\w+|Protect\w+|Private\w+)=",
    re.M,
)


def inspect_servers(call: Call, store: Store) -> list[Json]:
    """`problem` says why a server could not be looked into, and then it has only what `discovery` tells."""
    found = find.servers(store)
    holders: dict[int, set[int]] = {}
    facts = nvidia_smi.observe() if found else {"gpus": []}
    for gpu in facts["gpus"]:
        for pid, _ in gpu["holders"]:
            holders.setdefault(pid, set()).add(gpu["index"])
    for entry in found:
        used = {index for pid in processes.family(entry["pid"]) for index in holders.get(pid, ())}
        # nvidia-smi may list a server under another number, so only a host with no GPU says that it uses none.
        entry.update(_details(entry), gpus=sorted(used) if used or not facts["gpus"] else None)
    return found


def _details(entry: Json) -> Json:
    pid = entry["pid"]
    argv, env = find.argv_of(pid), find.environment_of(pid)
    command = recognise(argv)
    try:
        workdir, uid = os.readlink(f"/proc/{pid}/cwd"), os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return {"problem": "this account may not look into it, or it has just ended"}
    inspected = entry["container"] and find.inspect_container(entry["container"])
    if not command or (entry["container"] and not inspected):
        return {"problem": "its container is not one of this host's Docker or Podman"}
    unit = _unit_text(entry["unit"]) if entry["kind"] == "unit" else ""
    details = {
        "problem": None,
        "obstacle": obstacle(entry),
        "argv": argv,
        "env": env,
        "workdir": workdir,
        "config": _config(pid, workdir, option(argv, "--config")),
        "relative_paths": [
            word
            for word in (word.rpartition("=")[2] for word in argv[command.arguments :])
            if word and not word.startswith("/") and os.path.exists(f"/proc/{pid}/cwd/{word}")
        ],
        "unit_sets_path": "PATH=" in unit,
        "further_settings": sorted(set(_UNIT_SETTINGS.findall(unit))),
    }
    if inspected:
        return {**details, "program": None, **_of_container(inspected, env)}
    program = argv[command.program]
    found = os.path.join(workdir, program) if "/" in program else commands.which(program, path=env.get("PATH"))
    return {**details, "program": found and os.path.normpath(found), "user": _account(uid), "inside": None}


def _of_container(inspected: Json, env: dict[str, str]) -> Json:
    config, host = inspected["Config"], inspected["HostConfig"]
    image: Json = {}
    with contextlib.suppress(HostError):
        # Asking Docker about Podman's image would only wake it.
        image = (docker.image(inspected["Image"]) or {}).get("Config") or {} if "ImageName" not in inspected else {}
    built_in = dict(entry.partition("=")[::2] for entry in image.get("Env") or ())
    ports = inspected["NetworkSettings"].get("Ports") or {}
    further = [option for key, option in _FURTHER.items() if host.get(key)]
    is_usual = host.get("NetworkMode") in ("default", "bridge", "host")
    return {
        # The port that the image sets is where the server listens, so it counts as the server's.
        "env": {name: value for name, value in env.items() if built_in.get(name) != value or name.endswith("PORT")},
        "user": config.get("User") or None,
        "further_settings": further + ([] if is_usual else [f"the network {host.get('NetworkMode')}"]),
        "inside": {
            "image": config["Image"],
            "mounts": [
                (mount.get("Name") or mount["Source"], mount["Destination"], not mount["RW"])
                for mount in inspected.get("Mounts") or ()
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


def _unit_text(unit: Json) -> str:
    with contextlib.suppress(HostError):
        return "\n".join(commands.must([*find.systemctl(unit), "cat", "--", unit["name"]]))
    return ""


def _config(pid: int, workdir: str, path: str | None) -> str | None:
    """As the server itself sees it, which may be inside a container."""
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
