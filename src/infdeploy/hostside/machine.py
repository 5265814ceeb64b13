"""The host's processor, memory and disks."""

from __future__ import annotations

import os
import platform

from .calls import Json

# As container images name them.
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def observe(model_cache: str) -> Json:
    return {
        "architecture": _ARCHITECTURES.get(platform.machine(), platform.machine()),
        "cores": os.cpu_count(),
        "ram_mib": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20,
        "free_disk_bytes": disk_of(model_cache)["free"],
    }


def disk_of(path: str) -> Json:
    """The file system that a path is on, or would be on."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    usage = os.statvfs(path)
    return {"path": path, "device": os.stat(path).st_dev, "free": usage.f_bavail * usage.f_frsize}
