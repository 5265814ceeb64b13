"""Builds the virtual environment that `install` describes. Once built, it never changes."""

from __future__ import annotations

import http.client
import os
import shutil
import sys
import urllib.error
import urllib.request
from typing import Mapping

from . import commands, disk
from .calls import Call, HostError, Json
from .downloads import PROXY_VARIABLES

_INSTALL_TIMEOUT = 4 * 3600


def ensure(call: Call, folder: str, install: Json, variables: Mapping[str, str]) -> None:
    # A virtual environment cannot be moved into place, so a marker says that it is whole.
    marker = f"{folder}/infdeploy-packages.txt"
    if os.path.exists(marker):
        return
    try:
        _create(call, folder, install.get("python") or sys.executable)
        pip = [f"{folder}/bin/python", "-m", "pip", "--disable-pip-version-check", "--no-input"]
        status, output = commands.run(
            [*pip, "install", "--progress-bar=off", *_index_options(install), "--", *install["pip"]],
            _INSTALL_TIMEOUT,
            {
                name: value
                for name, value in variables.items()
                if name.startswith("PIP_") or name.upper() in PROXY_VARIABLES
            },
            lambda lines: call.progress("installing", lines[-1].strip()[:200]),
            call.operator_gone,
        )
        if status:
            raise HostError("install-failed", "pip could not install the packages", "correct `install`", output[-15:])
        packages = commands.must([*pip, "list", "--format=freeze"], 300)
        os.sync()
        disk.write(marker, disk.File("".join(f"{line}\n" for line in packages if "==" in line)))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _create(call: Call, folder: str, python: str) -> None:
    call.progress("installing", "making a virtual environment")
    status, output = commands.run([python, "-m", "venv", "--clear", folder], 300)
    if status:
        fix = "install the host's python3-venv package, or name another interpreter in `install.python`"
        raise HostError("no-venv", f"{python} cannot make a virtual environment", fix, output[-8:])


def _index_options(install: Json) -> list[str]:
    extra = [*install.get("extra_index_urls", ()), *filter(_is_reachable, install.get("optional_index_urls", ()))]
    return [
        *([f"--index-url={install['index_url']}"] if "index_url" in install else []),
        *(f"--extra-index-url={url}" for url in extra),
        *(f"--find-links={place}" for place in install.get("find_links", ())),
    ]


def _is_reachable(url: str) -> bool:
    """pip retries a dead index for every single package, so it is not told of one."""
    try:
        urllib.request.urlopen(url.rstrip("/") + "/", timeout=5).close()
    except urllib.error.HTTPError as refusal:
        # An index need not have a front page.
        return refusal.code < 500
    except (OSError, http.client.HTTPException):
        return False
    return True
