"""Gets a pinned image onto the host: pulled, or loaded from layers that the operator's machine sent."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import tarfile
import tempfile
from typing import TYPE_CHECKING, Sequence

from ..downloads.client import Blob
from ..downloads.registry import Registry
from ..shared.image_names import split_repository
from ..shared.wire import Call
from ..state import ledger
from ..state.store import Store
from ..system import commands, disk, machine
from ..system.threads import exclusively
from . import docker

if TYPE_CHECKING:
    from ..shared.supplies import ImageBuild, ImageOnHost, ImagePart, RegistryImage, RegistryLogin, WantedBlob


_LOAD_TIMEOUT = 4 * 3600
_PROXY_KEYS = {"http": "HttpProxy", "https": "HttpsProxy", "no": "NoProxy"}


def describe_image(
    call: Call, store: Store, repository: str, reference: str, architecture: str, auth: RegistryLogin | None
) -> RegistryImage:
    info = docker.info()
    proxies = {scheme: info[key] for scheme, key in _PROXY_KEYS.items() if info.get(key)}
    server = split_repository(repository)[0]
    registry = Registry(repository, auth or docker.stored_login(server), is_insecure(call, store, repository), proxies)
    return registry.describe(reference, architecture)


def find_image(call: Call, store: Store, names: Sequence[str]) -> ImageOnHost:
    """Says what the host has of a pinned image, and where one would go."""
    info, found = docker.info(), next(filter(None, map(docker.image, names)), None)
    # containerd's store wants every layer in an archive, even those that it has.
    skips_layers = not found and not docker.uses_containerd_store(info)
    return {
        "present": {"architectures": [found["Architecture"]], "env": found["Config"].get("Env") or []}
        if found
        else None,
        "layer_chains": docker.layer_chains() if skips_layers else [],
        "disk": machine.disk_of(docker.image_folder(info)),
    }


def pull_image(
    call: Call, store: Store, source: str, image_id: str | None, tag: str, auth: RegistryLogin | None
) -> None:
    """Gives the image at `source` our own `tag`, which nothing upstream can move."""
    with exclusively(tag):
        if not docker.image(tag):
            present = next((name for name in (source, image_id) if name and docker.image(name)), None)
            ledger.note(store, "image", tag, {"tag": tag, "pulled": None if present else source})
            if not present:
                docker.ensure_image(call, source, auth)
            commands.must(["docker", "tag", present or source, tag])


def missing_layers(call: Call, store: Store, parts: Sequence[ImagePart]) -> dict[str, WantedBlob]:
    """Lists each part that has yet to be sent, with where it goes and how much of it is there."""
    blobs = {part["digest"]: _incoming(store, part) for part in parts}
    return {
        digest: {"path": blob.path, "held": blob.bytes_held()} for digest, blob in blobs.items() if blob.is_missing()
    }


def load_image(call: Call, store: Store, tag: str, build: ImageBuild, sent: Sequence[ImagePart]) -> None:
    """Loads an image into Docker from parts that were sent. `sent` are the layers that Docker does not have already."""
    if docker.image(tag):
        return
    call.progress("loading the image")
    paths = {_incoming(store, part).path for part in (build["config"], *sent)}
    names = [os.path.basename(_incoming(store, part).path) for part in (build["config"], *build["layers"])]
    ledger.note(store, "image", tag, {"tag": tag, "pulled": None})
    with tempfile.TemporaryDirectory(dir=store.incoming) as folder:
        disk.write_json(f"{folder}/manifest.json", [{"Config": names[0], "RepoTags": [tag], "Layers": names[1:]}])
        with tarfile.open(f"{folder}/image.tar", "w") as archive:
            for path in (f"{folder}/manifest.json", *paths):
                archive.add(path, os.path.basename(path))
        commands.must(["docker", "load", "--quiet", "--input", f"{folder}/image.tar"], _LOAD_TIMEOUT)
    for path in paths:
        disk.delete(path)


def _incoming(store: Store, part: ImagePart) -> Blob:
    return Blob(f"{store.incoming}/{part['digest'].partition(':')[2]}", part["size"])


def is_insecure(call: Call, store: Store, repository: str) -> bool:
    """Returns whether this host's Docker takes that registry without a good certificate."""
    server, config = split_repository(repository)[0], docker.info().get("RegistryConfig") or {}
    if server in (config.get("IndexConfigs") or {}):
        return not config["IndexConfigs"][server]["Secure"]
    with contextlib.suppress(OSError, ValueError):
        address = ipaddress.ip_address(socket.gethostbyname(server.partition(":")[0]))
        return any(address in ipaddress.ip_network(network) for network in config.get("InsecureRegistryCIDRs") or ())
    return False
