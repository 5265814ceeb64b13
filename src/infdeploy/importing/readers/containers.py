"""Reads the settings that `docker run`, Compose files and running containers have in common."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from infdeploy.importing.launch import Devices, Launch, Mount, Published, is_rooted, with_home

# By a part of the image's name: what it runs before the arguments that it is given.
_ENTRYPOINTS = {
    "vllm": ("vllm", "serve"),
    "llama.cpp|llama-cpp|llamacpp|llama-server": ("llama-server",),
    "text-generation-inference": ("text-generation-launcher",),
    "text-embeddings-inference": ("text-embeddings-router",),
    "sglang": ("sglang", "serve"),
}
_PROGRAM = re.compile(r"(.*/)?(python[\d.]*|(ba|da|z)?sh|vllm|sglang|llama-server|env|sleep|tail|.*\.sh)")
# What infdeploy's own containers have already, or what only matters to a person at a terminal.
NEEDLESS = {
    *("name", "container_name", "restart", "rm", "detach", "tty", "interactive", "stdin_open", "init", "ipc"),
    *("shm_size", "ulimit", "ulimits", "logging", "log_driver", "log_opt", "pull", "pull_policy", "expose"),
    *("healthcheck", "no_healthcheck", "stop_grace_period", "stop_timeout", "runtime", "replace", "quiet"),
    *(f"health_{part}" for part in ("cmd", "interval", "retries", "start_period", "timeout")),
}
ROLE_FIX = "add it in the project's roles/, if it is still needed"


def with_entrypoint(image: str, command: Sequence[str]) -> list[str]:
    """Returns the whole command of a container.

    The entrypoint is guessed from the name, as the image is not at hand.
    """
    name = image.lower().rpartition("@")[0] or image.lower()
    entrypoint = next((words for part, words in _ENTRYPOINTS.items() if re.search(part, name)), ())
    if command and _PROGRAM.fullmatch(command[0]):
        return list(command)
    # llama.cpp's full image chooses its program by the first argument.
    if entrypoint and command and command[0] in ("--server", "-s", "serve"):
        command = command[1:]
    return [*entrypoint, *command]


def read_mount(written: str, around: Launch) -> Mount | None:
    """Reads a mount as `--volume` takes it. Returns None for an anonymous volume."""
    source, target, options = [*re.split(r"(?<!^[A-Za-z]):", written, maxsplit=2), "", ""][:3]
    return mount_of(source, target, "ro" in options.split(","), around) if target else None


def mount_of(source: str, target: str, is_read_only: bool, around: Launch) -> Mount:
    source = with_home(source)
    is_path = is_rooted(source) or source.startswith(".") or "/" in source
    return Mount(around.absolute(source) if is_path else source, target.rstrip("/") or "/", is_read_only)


def read_ports(written: str) -> list[Published]:
    *address, outside, inside = ["", *written.removesuffix("/tcp").rsplit(":", 2)]
    host = "".join(address).strip("[]")
    ranges = [re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", part) for part in (outside, inside)]
    if ranges[0] and ranges[1]:
        spans = (map(str, range(int(one[1]), int(one[2]) + 1)) for one in ranges if one)
        return [Published(host, *pair) for pair in zip(*spans, strict=False)]
    return [Published(host, outside, inside)]


def read_gpus(written: str) -> Devices:
    """Reads GPUs as `--gpus` takes them: `all`, `2` or `"device=0,1"`."""
    written = written.replace('"', "").replace("'", "")
    if found := re.search(r"device=((?:[^,=]+(?:,|$))+)", written):
        return devices_in(found[1].split(","))
    count = re.search(r"(?:^|count=)([0-9]{1,3})(?:,|$)", written)
    return int(count[1]) if count else "all"


def implied_gpus(devices: Iterable[str], runtime: str | None) -> Devices | None:
    """Returns the GPUs that a container gets through its devices or its runtime, without `--gpus`."""
    by_cdi = [device for device in devices if device.startswith("nvidia.com/gpu=")]
    if by_cdi:
        return devices_in(by_cdi)
    return "all" if runtime == "nvidia" else None


def devices_in(names: Iterable[str]) -> Devices:
    listed = tuple(filter(None, (name.strip().removeprefix("nvidia.com/gpu=") for name in names)))
    if "all" in listed:
        return "all"
    return () if listed in (("none",), ("void",), ("-1",)) else listed
