"""The files that one host starts with, on top of the shared layers."""

import json
import os
import stat
import uuid
from pathlib import Path

from tests.harness.lab import model, registry
from tests.harness.lab.commands import run

STANDINS = Path(__file__).parent.parent / "standins"
MODEL_PATH = f"/{model.GGUF}"
GPUS_PATH = "/etc/standin-gpus.json"
RESET_PATH = "/usr/local/sbin/lab-reset"

# Outside the homes, whose owners and modes an upper layer would mask.
_SSHD = "HostKey /etc/ssh/ssh_host_ed25519_key\nAuthorizedKeysFile .ssh/authorized_keys /etc/ssh/lab_authorized_keys\n"


def generate_key(path):
    """Write a key pair, and return the public line."""
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path)
    return Path(f"{path}.pub").read_text().strip()


def write(top, name, authorized_key, lazy_docker):
    """Fill a host's writable layer, and return its public host key."""
    docker = {"insecure-registries": [registry.PUBLIC, registry.PRIVATE]}
    settings = {
        "/etc/hostname": f"{name}\n",
        "/etc/hosts": f"127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {name}\n",
        "/etc/machine-id": f"{uuid.uuid4().hex}\n",
        "/etc/docker/daemon.json": json.dumps(docker),
        "/etc/ssh/lab_authorized_keys": f"{authorized_key}\n",
        "/etc/ssh/sshd_config.d/lab.conf": _SSHD,
    }
    programs = {
        # With this on its PATH, dockerd accepts GPU reservations.
        "/usr/local/bin/nvidia-container-runtime-hook": "#!/bin/sh\n",
        "/usr/local/bin/nvidia-smi": (STANDINS / "nvidia_smi.py").read_text(),
        "/usr/local/bin/standin-engine": (STANDINS / "engine.py").read_text(),
        RESET_PATH: Path(__file__).with_name("host_reset.py").read_text(),
    }
    for mode, files in ((0o644, settings), (0o755, programs)):
        for path, text in files.items():
            file = _place(top, path)
            file.write_text(text)
            file.chmod(mode)
    if lazy_docker:
        for unit in ("docker", "containerd"):
            # A character device 0:0 is how an overlay deletes a file.
            os.mknod(_place(top, f"/etc/systemd/system/multi-user.target.wants/{unit}.service"), stat.S_IFCHR, 0)
    for folder, _, _ in os.walk(top):
        os.chmod(folder, 0o755)
    return generate_key(top / "etc/ssh/ssh_host_ed25519_key")


def _place(top, path):
    file = top / path.lstrip("/")
    file.parent.mkdir(parents=True, exist_ok=True)
    return file
