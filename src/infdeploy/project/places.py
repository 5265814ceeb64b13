"""Finds a project's folder, and the files in it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from infdeploy.findings import Origin, bad_input, did_you_mean
from infdeploy.resources import data_folder

_PROJECT_FOLDERS = ("inventories", "playbooks", "templates")
_DEFAULT_PLAYBOOKS = ("playbooks/site.yml", "site.yml", "playbooks/site.yaml", "site.yaml")


def beside(origin: Origin, path: str) -> Path:
    """Resolves a path that is written in a file, from that file's folder."""
    return Path(os.path.abspath((origin.file.parent if origin.file else Path()) / os.path.expanduser(path)))


def project_folder(path: Path) -> Path:
    """Returns the folder that holds `inventories/`, `playbooks/` or `templates/`, or else the file's own."""
    path = Path(os.path.abspath(path))
    return next((near.parent for near in [path, *path.parents][:3] if near.name in _PROJECT_FOLDERS), path.parent)


def find_given(name: str | Path, folder: str, kind: str) -> Path:
    """Finds a file that is named on the command line, as it is or under its usual folder."""
    for path in (Path(name).expanduser(), Path(folder, name)):
        if os.path.exists(path):
            return path
    near = [path.name for place in (Path(), Path(folder)) if place.is_dir() for path in place.iterdir()]
    fix = did_you_mean(Path(name).name, near, "give its path, or run `infdeploy init` for a new project")
    raise bad_input("no-such-file", f'there is no {kind} "{name}", here or in {folder}/', fix)


def default_playbook(folders: Sequence[Path]) -> Path | None:
    return next(filter(Path.is_file, (folder / name for folder in folders for name in _DEFAULT_PLAYBOOKS)), None)


def find_template(name: str, origin: Origin, folders: Sequence[Path]) -> Path:
    catalogues = [*(folder / "templates" for folder in folders), data_folder("templates")]
    for path in (beside(origin, name), *(catalogue / name for catalogue in catalogues)):
        if os.path.isfile(path):
            return path
    known = [path.name for catalogue in catalogues for path in catalogue.glob("*.*")]
    fix = did_you_mean(Path(name).name, known, "give its path from this file, or put it in templates/")
    raise bad_input("no-such-template", f'there is no template "{name}"', fix, origin)
