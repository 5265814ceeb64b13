"""Walks folders in Ansible's order."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from infdeploy.documents.limits import MAX_DEPTH
from infdeploy.findings import Findings, Origin


def names_in(folder: Path, findings: Findings) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        message = f"the folder cannot be read: {error.strerror}"
        findings.error("unreadable-file", message, "check its permissions", Origin(folder))
        return []


def files_under(
    folder: Path, wanted: Callable[[Path], bool], findings: Findings, above: tuple[str, ...] = ()
) -> Iterator[Path]:
    """Yields the files in order of name, entering each folder as it comes. `wanted` filters both files and folders."""
    real = os.path.realpath(folder)
    if real in above or len(above) >= MAX_DEPTH:
        findings.error(
            "too-deep", "the folder links back to itself, or is nested too deep", "remove it", Origin(folder)
        )
        return
    for name in names_in(folder, findings):
        path = folder / name
        if name.startswith(".") or name.endswith("~") or not wanted(path):
            continue
        if os.path.isdir(path):
            yield from files_under(path, wanted, findings, (*above, real))
        # A pipe would block the read. A broken link goes on, to be reported as missing.
        elif os.path.isfile(path) or not os.path.exists(path):
            yield path
