"""Lists the images and weights that infdeploy put on a host. `gc` deletes nothing that is not written here."""

from __future__ import annotations

import glob
import hashlib
from typing import TYPE_CHECKING

from ..shared.layout import Layout
from ..system import disk

if TYPE_CHECKING:
    from ..shared.shapes.supplies import StagedImage, StagedModel


def read_model(layout: Layout, name: str) -> StagedModel | None:
    entry: StagedModel | None = disk.read_json(_path(layout, "model", name))
    return entry


def note_model(layout: Layout, name: str, entry: StagedModel) -> None:
    disk.write_json(_path(layout, "model", name), entry)


def note_image(layout: Layout, entry: StagedImage) -> None:
    disk.write_json(_path(layout, "image", entry["tag"]), entry)


def models(layout: Layout) -> dict[str, StagedModel]:
    """Returns the models' entries, by the file that each is in."""
    return {path: disk.read_json(path) for path in _paths(layout, "model")}


def images(layout: Layout) -> dict[str, StagedImage]:
    """Returns the images' entries, by the file that each is in."""
    return {path: disk.read_json(path) for path in _paths(layout, "image")}


def _paths(layout: Layout, kind: str) -> list[str]:
    return sorted(glob.glob(f"{glob.escape(layout.staged)}/{kind}-*.json"))


def _path(layout: Layout, kind: str, name: str) -> str:
    return f"{layout.staged}/{kind}-{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
