"""Two real registries on the operator's address: one open, one behind basic auth."""

import hashlib
import json
import os

from tests.harness.lab.commands import run, spawn, wait_until
from tests.harness.lab.network import OPERATOR_ADDRESS

PUBLIC = f"{OPERATOR_ADDRESS}:5000"
PRIVATE = f"{OPERATOR_ADDRESS}:5001"
USERNAME = "lab"
PASSWORD = "lab-registry-password"
TAG = "1"

_SERVE = 'mount --bind "$1" "$2/mnt" && exec chroot "$2" docker-registry serve /mnt/config.yml'


def start(address, folder, parts, network, cgroup):
    for name, image in parts.images.items():
        _stock(folder / "docker/registry/v2", name, image)
    config = {
        "version": 0.1,
        "http": {"addr": address},
        "storage": {"filesystem": {"rootdirectory": "/mnt"}},
    }
    if address == PRIVATE:
        import bcrypt

        hashed = bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(rounds=4)).decode()
        (folder / "htpasswd").write_text(f"{USERNAME}:{hashed}\n")
        config["auth"] = {"htpasswd": {"realm": "lab", "path": "/mnt/htpasswd"}}
    (folder / "config.yml").write_text(json.dumps(config))
    serve = network.command("unshare", "--mount", "sh", "-c", _SERVE, "sh", folder, parts.root)
    return spawn(cgroup.child("registries").command(*serve), folder / "log")


def wait_for(address, network):
    probe = network.command("curl", "--silent", "--noproxy", "*", "--max-time", "5", f"http://{address}/v2/")
    wait_until(lambda: run(*probe, check=False).returncode == 0, f"the registry at {address}")


def _stock(storage, name, image):
    """Link an image into the registry's storage, which is instant where a push takes seconds."""
    repository = storage / "repositories" / name
    for file in image.iterdir():
        if file.name == "manifest.json":
            digest = hashlib.sha256(file.read_bytes()).hexdigest()
            links = [f"_manifests/revisions/sha256/{digest}", f"_manifests/tags/{TAG}/current"]
        else:
            digest = file.name
            links = [f"_layers/sha256/{digest}"]
        blob = storage / "blobs/sha256" / digest[:2] / digest
        blob.mkdir(parents=True)
        os.link(file, blob / "data")
        for link in links:
            (repository / link).mkdir(parents=True)
            (repository / link / "link").write_text(f"sha256:{digest}")
