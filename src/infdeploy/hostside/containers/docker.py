"""Talks to the host's Docker engine: asks what it can do, inspects containers and pulls images."""

from __future__ import annotations

import base64
import contextlib
import glob
import json
import os
import re
import resource
import shutil
import subprocess
from typing import TYPE_CHECKING, Any, Literal, Mapping, Sequence
from urllib.parse import quote

from ..shared.image_names import DOCKER_HUB, split_repository
from ..shared.wire import Call, HostError
from ..system import commands, disk, http, processes
from . import variants

if TYPE_CHECKING:
    from ..shared.shapes.docker import Config, Container, EngineInfo, Image
    from ..shared.shapes.facts import UnusableDocker, UsableDocker
    from ..shared.shapes.supplies import RegistryLogin


_SOCKET = "/var/run/docker.sock"
_CONTAINERD_CONFIG = "/etc/containerd/config.toml"
_PULL_TIMEOUT = 4 * 3600


def observe(references: Sequence[str]) -> UsableDocker | UnusableDocker:
    """Says what the engine can do and which of these images it has, or why containers cannot run here."""
    if not shutil.which("docker"):
        return {"state": "unusable", "reason": "it has no docker program", "variant": variants.installed()}
    try:
        engine = info()
    except HostError as error:
        return {"state": "unusable", "reason": error.message, "variant": variants.installed()}
    return {
        "state": "usable",
        "variant": variants.answering(engine),
        "gpu_access": _gpu_access(engine),
        "systemd_cgroups": engine.get("CgroupDriver") == "systemd",
        "unlimited_memlock": _can_lift_memlock(),
        "images": {
            reference: {"id": found["Id"], "is_pulled": _is_pulled(found)}
            for reference, found in zip(references, map(image, references))
            if found
        },
    }


def _gpu_access(engine: EngineInfo) -> Literal["cdi", "hook"] | None:
    if _has_cdi_devices(engine):
        return "cdi"
    if shutil.which("nvidia-container-runtime-hook") or "nvidia" in (engine.get("Runtimes") or {}):
        return "hook"
    return None


def info() -> EngineInfo:
    engine: EngineInfo = _get("/info")
    return engine


def uses_containerd_store(engine: EngineInfo) -> bool:
    return "io.containerd.snapshotter" in json.dumps(engine.get("DriverStatus"))


def image_folder(engine: EngineInfo) -> str:
    """Returns the folder where layers go.

    The host's containerd keeps them under a root of its own, whatever Docker's `data-root` is.
    """
    is_started_by_docker = "/docker/containerd/" in (engine.get("Containerd") or {}).get("Address", "")
    if not uses_containerd_store(engine) or is_started_by_docker:
        return engine["DockerRootDir"]
    with contextlib.suppress(OSError), open(_CONTAINERD_CONFIG, errors="replace") as stream:
        # Tables have keys of the same name.
        top_level = re.split(r"(?m)^\s*\[", stream.read())[0]
        if found := re.search(r"""(?m)^\s*root\s*=\s*["'](/[^"']*)""", top_level):
            return found[1]
    return "/var/lib/containerd"


def _is_pulled(found: Image) -> bool:
    """Returns whether an image came from a registry.

    containerd's store gives every image `RepoDigests`, and says under `Identity` where one came from.
    """
    if (identity := found.get("Identity")) is not None:
        return bool(identity.get("Pull"))
    return bool(found.get("RepoDigests"))


def layer_chains() -> list[list[str]]:
    """Returns each image's layers, from the bottom."""
    images = (image(one["Id"]) for one in _get("/images/json"))
    return [found.get("RootFS", {}).get("Layers") or [] for found in images if found]


def stored_login(server: str) -> RegistryLogin | None:
    """Returns what `docker login` or a credential helper has for a registry."""
    key = _login_key(server)
    with contextlib.suppress(HostError, OSError, ValueError, LookupError, subprocess.SubprocessError):
        config = (
            disk.read_json(f"{os.environ.get('DOCKER_CONFIG') or os.path.expanduser('~/.docker')}/config.json") or {}
        )
        helper = config.get("credHelpers", {}).get(key) or config.get("credsStore")
        if helper:
            given = subprocess.run(
                [f"docker-credential-{helper}", "get"], input=key.encode(), capture_output=True, timeout=30
            )
            found = json.loads(given.stdout)
            return {"username": found["Username"], "password": found["Secret"]}
        username, _, password = base64.b64decode(config["auths"][key]["auth"]).decode().partition(":")
        return {"username": username, "password": password}
    return None


def container(name: str) -> Container | None:
    found: Container | None = _get(f"/containers/{name}/json")
    return found


def owns_port(found: Container | None, port: int) -> bool:
    """Returns whether the server in a container listens on its port.

    Docker holds the published port from the start, so the listener that counts is inside the container.
    """
    if not found or not found["State"]["Running"]:
        return False
    pid = found["State"]["Pid"]
    inside = [listener for listener in processes.listeners(pid) if listener.port == port]
    # A project's role may put the container on the host's network, where anything could be listening.
    if inside and found["HostConfig"]["NetworkMode"] == "host":
        held = processes.sockets_of(processes.family(pid))
        return all(listener.socket in held for listener in inside)
    return bool(inside and (found["NetworkSettings"]["Ports"] or {}).get(f"{port}/tcp"))


def ensure_image(call: Call, name: str, auth: RegistryLogin | None) -> None:
    """Pulls an image unless it is present, so that a tag which moved upstream cannot change a release."""
    if image(name):
        return
    # Most runs pull nothing, and are spared this import.
    import tempfile

    call.progress("pulling", name)
    layers: dict[str, bool] = {}

    def count_layers(lines: list[str]) -> None:
        for found in filter(None, (re.match(r"([0-9a-f]{12}): (.*)", line) for line in lines)):
            layers[found[1]] = found[2] in ("Pull complete", "Already exists")
            call.progress("pulling", f"{name}: {sum(layers.values())} of {len(layers)} layers")

    # The credentials exist only for this pull, in a private folder that is in memory where the host has one.
    with tempfile.TemporaryDirectory(dir="/run" if os.access("/run", os.W_OK) else None) as config:
        if auth:
            token = base64.b64encode(f"{auth['username']}:{auth['password']}".encode()).decode()
            disk.write_json(
                f"{config}/config.json", {"auths": {_login_key(split_repository(name)[0]): {"auth": token}}}, 0o600
            )
        env = {"DOCKER_CONFIG": config} if auth else {}
        status, output = commands.run(["docker", "pull", name], _PULL_TIMEOUT, env, count_layers, call.operator_gone)
    if status:
        raise pull_failure(name, output)


def pull_failure(name: str, output: Sequence[str]) -> HostError:
    """Turns the output of a failed pull into an error.

    Only `pull-failed` may be got round by sending the layers: the others would fail the same way again.
    """
    said, log = "\n".join(output).lower(), output[-5:]
    if "no space left on device" in said or "disk quota exceeded" in said:
        return HostError("disk-full", f"Docker's disk has no room for {name}", "run `infdeploy gc`, or free space", log)
    if "failed to register layer" in said or "failed to extract layer" in said:
        return HostError("docker-failed", f"Docker cannot unpack {name}", "look at the Docker engine's log", log)
    fix = "check the image's name and tag, and `registry_auth` if the registry is private"
    return HostError("pull-failed", f"cannot pull {name}", fix, log)


def image_user(name: str) -> str:
    return defaults_of(image(name)).get("User") or ""


def defaults_of(found: Image | None) -> Config:
    """Returns what an image runs by default. That is empty for one that is absent, or that sets nothing."""
    return (found.get("Config") or {}) if found else {}


def image(name: str) -> Image | None:
    found: Image | None = _get(f"/images/{quote(name, safe='/:@')}/json")
    return found


def _login_key(server: str) -> str:
    return "https://index.docker.io/v1/" if server == DOCKER_HUB else server


def create(name: str, settings: Mapping[str, object]) -> None:
    """Creates a container like one that was inspected. No command line can say all of that."""
    _get(f"/containers/create?name={quote(name)}", json.dumps(settings).encode())


def _get(path: str, body: bytes | None = None) -> Any:
    """Asks the engine's API, and returns None for 404.

    The API is used because it is polled, and the program is slow to start.
    """
    address = os.environ.get("DOCKER_HOST", "")
    try:
        socket = address[len("unix://") :] if address.startswith("unix://") else _SOCKET
        reply = http.exchange(socket, path, 60, body, {"Content-Type": "application/json"})
    except OSError as error:
        raise HostError("no-docker", f"Docker does not answer: {error}", "start the Docker engine") from None
    if reply.status not in (200, 201, 404):
        raise HostError("docker-failed", f"Docker says: {reply.text.strip()}", "look at the Docker engine's log")
    return reply.json() if reply.status == 200 else None


def _has_cdi_devices(info: EngineInfo) -> bool:
    for folder in info.get("CDISpecDirs") or ():
        for path in filter(os.path.isfile, glob.glob(f"{glob.escape(folder)}/*")):
            with open(path, errors="replace") as spec:
                if re.search(r"kind\"?:\s*\"?nvidia\.com/gpu\b", spec.read()):
                    return True
    return False


def _can_lift_memlock() -> bool:
    """Returns whether root may lock unlimited memory.

    Where it may not, a container that asks for that does not start.
    """
    try:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    except (OSError, ValueError):
        return False
    return True
