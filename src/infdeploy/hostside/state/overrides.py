"""Sets aside files that override ours, for `up --force`."""

from __future__ import annotations

import contextlib
import os
import shutil
from typing import Iterable

from ..system.threads import exclusively
from .store import Store


def set_aside(store: Store, paths: Iterable[str], name: str, run: str) -> dict[str, str]:
    """Moves a replica's overrides out of the way, and returns where each one's copy is."""
    copies = {}
    # One drop-in may apply to several replicas.
    with exclusively("overrides"):
        for path in filter(os.path.isfile, paths):
            copies[path] = store.back_up(path, f"{name}/{os.path.basename(os.path.dirname(path))}", run)
            os.unlink(path)
            with contextlib.suppress(OSError):
                os.rmdir(os.path.dirname(path))
    return copies


def bring_back(copies: dict[str, str]) -> None:
    """Puts the overrides back, since one may be just what made the server work."""
    for path, copy in copies.items():
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.copy(copy, path)
