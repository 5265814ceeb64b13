"""Reads the version of an installed engine from its package's metadata. Nothing is run."""

from __future__ import annotations

import glob
import os
import shutil
from typing import Sequence

from ..shared.layout import expand_home
from ..system import accounts


def installed(program: str, path: str | None, packages: Sequence[str]) -> str | None:
    found = shutil.which(expand_home(program, accounts.login()[1]), path=path)
    if not found:
        return None
    # An environment's python is a link out of it, and a link on PATH may lead into one.
    for place in (found, os.path.realpath(found)):
        prefix = glob.escape(os.path.dirname(os.path.dirname(place)))
        for package in packages:
            start = package.replace("-", "_") + "-"
            records = glob.glob(f"{prefix}/lib/python*/*-packages/{start}*.dist-info")
            versions = {os.path.basename(record)[len(start) : -len(".dist-info")] for record in records}
            if len(versions) == 1:
                return versions.pop()
        if os.path.exists(f"{os.path.dirname(os.path.dirname(place))}/pyvenv.cfg"):
            break
    return None
