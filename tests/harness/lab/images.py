"""Container images, assembled from the hosts' own files so that no public registry is needed.

An image is a folder of blobs named by their SHA-256, and a manifest.json.
"""

import hashlib
import io
import json
import os
import platform
import re
import tarfile
from pathlib import Path

from tests.harness.lab import cache
from tests.harness.lab.commands import SYSTEM_PATH, run
from tests.harness.lab.host_files import STANDINS
from tests.harness.lab.layers.rootfs import run_inside

TOOLS = ["/bin/sh", *(f"/usr/bin/{name}" for name in ("cat", "curl", "env", "grep", "id", "ls", "sleep", "test"))]
GLIBC_FOR_LLAMA = ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"]
PYTHON = "/usr/bin/python3"
PYTHON_LIBRARY = "/usr/lib/python3.11"


def build_llama_server(root, llama_layer):
    def build(image):
        glibc = [f"/lib/{platform.machine()}-linux-gnu/{name}" for name in GLIBC_FOR_LLAMA]
        layers = [_system_layer(image, root, [*TOOLS, *glibc]), _folder_layer(image, llama_layer)]
        _write_manifest(image, layers, "llama-server")

    return cache.built("llama-server-image", [Path(__file__).read_text(), root.name, llama_layer.name], build)


def build_standin(root):
    engine = (STANDINS / "engine.py").read_bytes()

    def build(image):
        modules = [f"/{path.relative_to(root)}" for path in root.glob(f"{PYTHON_LIBRARY[1:]}/lib-dynload/*.so")]
        system = _system_layer(image, root, [*TOOLS, PYTHON, *modules], data=[PYTHON_LIBRARY, "/usr/lib/locale"])
        _write_manifest(image, [system, _engine_layer(image, engine)], "standin-engine")

    return cache.built("standin-image", [Path(__file__).read_text(), root.name, engine], build)


def build_haproxy(root):
    def build(image):
        _write_manifest(image, [_system_layer(image, root, [*TOOLS, "/usr/sbin/haproxy"])], "haproxy")

    return cache.built("haproxy-image", [Path(__file__).read_text(), root.name], build)


def _system_layer(image, root, programs, data=()):
    libraries = re.findall(r"(/\S+) \(0x", run_inside(root, "ldd", *programs).stdout)
    paths = sorted({*programs, *libraries, *data, "/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/tmp", "/root"})
    # Docker refuses a layer that lists a file twice.
    paths = [path for path in paths if not path.startswith(tuple(f"{folder}/" for folder in data))]
    # Inside the root, so that absolute links resolve there.
    tar = ["chroot", root, "tar", "--create", "--dereference", "--hard-dereference", *paths]
    run("sh", "-c", 'exec "$@" >"$0"', image / "layer", *tar)
    return _store(image / "layer")


def _folder_layer(image, folder):
    run("tar", "--create", f"--file={image / 'layer'}", f"--directory={folder}", *os.listdir(folder))
    return _store(image / "layer")


def _engine_layer(image, engine):
    with tarfile.open(image / "layer", "w") as layer:
        for name in ("standin-engine", "vllm", "sglang"):
            entry = tarfile.TarInfo(f"usr/local/bin/{name}")
            entry.size, entry.mode = len(engine), 0o755
            layer.addfile(entry, io.BytesIO(engine))
    return _store(image / "layer")


def _write_manifest(image, layers, command):
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Env": [f"PATH={SYSTEM_PATH}"], "Cmd": [command]},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]},
    }
    (image / "config").write_text(json.dumps(config))
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": {"mediaType": "application/vnd.oci.image.config.v1+json", **_store(image / "config")},
        # Uncompressed, because the lab's network is faster than gzip.
        "layers": [{"mediaType": "application/vnd.oci.image.layer.v1.tar", **layer} for layer in layers],
    }
    (image / "manifest.json").write_text(json.dumps(manifest))


def _store(file):
    with open(file, "rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    blob = file.rename(file.with_name(digest))
    return {"digest": f"sha256:{digest}", "size": blob.stat().st_size}
