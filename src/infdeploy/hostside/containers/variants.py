"""Tells what stands in the place of the usual Docker engine: "podman", "rootless" or "snap"."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..shared.shapes.docker import EngineInfo

_SNAP_PROGRAM = "/snap/bin/docker"
_ROOTLESS_SOCKETS = "/run/user/*/docker.sock"


def answering(engine: EngineInfo) -> str | None:
    """Names the variant of an engine that answers, from its `/info`."""
    if _is_podman():
        return "podman"
    if "name=rootless" in (engine.get("SecurityOptions") or ()):
        return "rootless"
    return "snap" if engine.get("DockerRootDir", "").startswith("/var/snap/") else None


def installed() -> str | None:
    """Names the variant that is installed on a host where no engine answers."""
    if _is_podman():
        return "podman"
    if glob.glob(_ROOTLESS_SOCKETS):
        return "rootless"
    return "snap" if os.path.lexists(_SNAP_PROGRAM) else None


def _is_podman() -> bool:
    """Returns whether `docker` is Podman's, which is a short script or a link."""
    program = shutil.which("docker")
    if not program:
        return False
    with contextlib.suppress(OSError), open(program, "rb") as stream:
        start = stream.read(1024)
        if start.startswith(b"#!") and b"podman" in start:
            return True
    return os.path.basename(os.path.realpath(program)).startswith("podman")
