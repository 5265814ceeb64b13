"""Checks whether an installed environment still has the packages that it was built with."""

from __future__ import annotations

import glob
import os
import re
from typing import Iterable

from ..system import commands


def marker(folder: str) -> str:
    """Returns the path of the file that lists an environment's packages.

    A virtual environment cannot be moved into place, so this list of its packages says that it is whole.
    """
    return f"{folder}/infdeploy-packages.txt"


def pip(folder: str) -> list[str]:
    return [f"{folder}/bin/python", "-I", "-m", "pip", "--disable-pip-version-check", "--no-input"]


def changed(folder: str) -> dict[str, tuple[str | None, str | None]]:
    """Returns each changed package's version as built and as it is now. Raises OSError if the environment is gone."""
    with open(marker(folder)) as stream:
        built = _versions(stream.read().splitlines())
    # pip takes half a second, so it is asked only if the folders' names look wrong.
    found = glob.glob(f"{glob.escape(folder)}/lib/python*/site-packages/*.*-info")
    now = _versions("==".join(os.path.basename(path).rpartition(".")[0].split("-")[:2]) for path in found)
    if now != built:
        status, listed = commands.run([*pip(folder), "list", "--format=freeze"], 120)
        now = now if status else _versions(listed)
    names = sorted({*built, *now})
    return {name: (built.get(name), now.get(name)) for name in names if built.get(name) != now.get(name)}


def _versions(lines: Iterable[str]) -> dict[str, str]:
    pairs = (line.partition("==") for line in lines)
    return {re.sub(r"[-_.]+", "-", name).lower(): version for name, equals, version in pairs if equals}
