"""Lists the images and weights that infdeploy put on a host. `gc` deletes nothing that is not written here."""

from __future__ import annotations

import glob
import hashlib

from ..shared.layout import Layout
from ..shared.wire import Json
from ..system import disk


def read(layout: Layout, kind: str, name: str) -> Json | None:
    entry: Json | None = disk.read_json(_path(layout, kind, name))
    return entry


def note(layout: Layout, kind: str, name: str, entry: Json) -> None:
    disk.write_json(_path(layout, kind, name), entry)


def entries(layout: Layout, kind: str) -> dict[str, Json]:
    """By the file that each is in."""
    return {path: disk.read_json(path) for path in sorted(glob.glob(f"{glob.escape(layout.staged)}/{kind}-*.json"))}


def _path(layout: Layout, kind: str, name: str) -> str:
    return f"{layout.staged}/{kind}-{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
