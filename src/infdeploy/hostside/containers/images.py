"""Gets a pinned image onto the host: pulled by Docker, or fetched layer by layer and loaded."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import os
import socket
import tarfile
import tempfile
from typing import TYPE_CHECKING, Callable, Sequence

from ..downloads.blobs import Blob
from ..downloads.patience import Patience
from ..downloads.registry import Registry
from ..shared.image_names import DOCKER_HUB, split_repository
from ..shared.wire import Call
from ..state import ledger
from ..state.store import Store
from ..system import commands, disk, machine
from ..system.threads import exclusively, meanwhile
from ..transfers import exchange
from ..transfers.rates import Limit
from ..transfers.sources import Origin
from . import docker

if TYPE_CHECKING:
    from ..shared.shapes.supplies import ImageBuild, ImageOnHost, ImagePart, RegistryImage, RegistryLogin, Route


_LOAD_TIMEOUT = 4 * 3600
_CARGO = "layers"


def describe_image(
    call: Call, store: Store, repository: str, reference: str, architecture: str, auth: RegistryLogin | None
) -> RegistryImage:
    return _registry(call, store, repository, auth).describe(reference, architecture)


def _registry(call: Call, store: Store, repository: str, auth: RegistryLogin | None) -> Registry:
    """Returns a client that reaches the registry as this host's Docker would."""
    info = docker.info()
    named = {"http": info.get("HttpProxy"), "https": info.get("HttpsProxy"), "no": info.get("NoProxy")}
    proxies = {scheme: proxy for scheme, proxy in named.items() if proxy}
    login = auth or docker.stored_login(split_repository(repository)[0])
    return Registry(repository, login, is_insecure(call, store, repository), proxies, Patience.of(call))


def find_image(call: Call, store: Store, names: Sequence[str]) -> ImageOnHost:
    """Says what the host has of a pinned image, and where one would go."""
    info, found = docker.info(), next(filter(None, map(docker.image, names)), None)
    mirrors = (info.get("RegistryConfig") or {}).get("Mirrors")
    # containerd's store wants every layer in an archive, even those that it has.
    skips_layers = not found and not docker.uses_containerd_store(info)
    return {
        "present": {"architectures": [found["Architecture"]], "env": docker.defaults_of(found).get("Env") or []}
        if found
        else None,
        "layer_chains": docker.layer_chains() if skips_layers else [],
        # Docker asks its mirrors only for Docker Hub's images.
        "has_mirror": bool(mirrors) and split_repository(names[0])[0] == DOCKER_HUB,
        "disk": machine.disk_of(docker.image_folder(info)),
    }


def pull_image(
    call: Call, store: Store, source: str, image_id: str | None, tag: str, auth: RegistryLogin | None
) -> None:
    """Gives the image at `source` our own `tag`, which nothing upstream can move."""
    with exclusively(tag):
        if not docker.image(tag):
            present = next((name for name in (source, image_id) if name and docker.image(name)), None)
            ledger.note_image(store, {"tag": tag, "pulled": None if present else source})
            if not present:
                docker.ensure_image(call, source, auth)
            commands.must(["docker", "tag", present or source, tag])


def offer_layers(call: Call, store: Store, parts: Sequence[ImagePart], is_coming: bool) -> bool:
    """Offers peers the parts of an image: those that this host is about to fetch, or else has exported."""
    blobs = [incoming(store, part) for part in parts]
    has_any = exchange.offer(_CARGO, blobs, is_coming)
    for blob in () if is_coming else blobs:
        exchange.discard(blob)
    return has_any


def fetch_image(
    call: Call,
    store: Store,
    tag: str,
    build: ImageBuild,
    parts: Sequence[ImagePart],
    repository: str | None,
    auth: RegistryLogin | None,
    route: Route,
) -> None:
    """Fetches the parts that Docker lacks, and loads the image. With no `repository`, the registry is not asked."""
    blobs = list(dict.fromkeys(incoming(store, part) for part in parts))
    # Images share layers, and so the files that they arrive in.
    with exclusively(store.incoming), exchange.delivering(blobs):
        if docker.image(tag) or docker.image(build["config"]["digest"]):
            pull_image(call, store, build["config"]["digest"], None, tag, None)
            return
        origin = None
        if repository:
            origin = registry_origin(functools.partial(_registry, call, store, repository, auth), exchange.intake)
        exchange.get(call, tag, _CARGO, [blob for blob in blobs if blob.is_missing()], route, origin)
        call.progress("loading the image")
        ledger.note_image(store, {"tag": tag, "pulled": None})
        try:
            _load(store, tag, build, blobs)
        finally:
            for blob in blobs:
                exchange.discard(blob)


def registry_origin(connect: Callable[[], Registry], limit: Limit) -> Origin:
    """Returns a registry as a source of layers. `connect` is not called until one is wanted."""
    registry = functools.lru_cache(maxsize=None)(connect)
    return Origin("the registry", lambda blob, at: registry().stream(f"sha256:{blob.name}", blob.size, at, limit))


def _load(store: Store, tag: str, build: ImageBuild, blobs: Sequence[Blob]) -> None:
    names = [incoming(store, part).name for part in (build["config"], *build["layers"])]

    def write_archive(folder: str) -> None:
        with open(f"{folder}/image.tar", "wb") as pipe, tarfile.open(fileobj=pipe, mode="w|") as archive:
            for path in (f"{folder}/manifest.json", *(blob.path for blob in blobs)):
                archive.add(path, os.path.basename(path))

    with tempfile.TemporaryDirectory(dir=store.incoming) as folder:
        disk.write_json(f"{folder}/manifest.json", [{"Config": names[0], "RepoTags": [tag], "Layers": names[1:]}])
        # Through a pipe, as the archive would be another copy on the disk. If it is cut short, Docker says so.
        os.mkfifo(f"{folder}/image.tar")
        meanwhile(write_archive, folder)
        commands.must(["docker", "load", "--quiet", "--input", f"{folder}/image.tar"], _LOAD_TIMEOUT)


def incoming(store: Store, part: ImagePart) -> Blob:
    return Blob(f"{store.incoming}/{part['digest'].partition(':')[2]}", part["size"])


def is_insecure(call: Call, store: Store, repository: str) -> bool:
    """Returns whether this host's Docker takes that registry without a good certificate."""
    server, config = split_repository(repository)[0], docker.info().get("RegistryConfig") or {}
    if index := (config.get("IndexConfigs") or {}).get(server):
        return not index["Secure"]
    with contextlib.suppress(OSError, ValueError):
        address = ipaddress.ip_address(socket.gethostbyname(server.partition(":")[0]))
        return any(address in ipaddress.ip_network(network) for network in config.get("InsecureRegistryCIDRs") or ())
    return False
