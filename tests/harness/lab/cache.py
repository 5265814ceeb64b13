"""Build products, kept between runs under a name made from their recipe."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.harness.lab.commands import wait_until


def folder():
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "infdeploy-lab"
    # Private, because the root file system holds setuid programs and a known password.
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def try_lock(file):
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def locked(name, timeout):
    with open(folder() / f"{name}.lock", "w") as file:
        wait_until(lambda: try_lock(file), f"another process to release {file.name}", timeout, interval=0.1)
        yield


@contextlib.contextmanager
def readable_by_all():
    """The hosts' unprivileged logins must be able to read what we write, whatever the caller's umask."""
    umask = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(umask)


def built(name, recipe, build):
    """The folder that `build(folder)` fills, built only if no earlier run finished the same recipe."""
    target = folder() / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    if not target.exists():
        _build_atomically(name, target, build)
    return target


def _build_atomically(name, target, build):
    for interrupted in folder().glob(f"{name}.partial-*"):
        shutil.rmtree(interrupted, ignore_errors=True)
    print(f"lab: building {name}", file=sys.stderr)
    started = time.monotonic()
    partial = Path(tempfile.mkdtemp(prefix=f"{name}.partial-", dir=folder()))
    partial.chmod(0o755)
    build(partial)
    partial.rename(target)
    print(f"lab: built {name} in {time.monotonic() - started:.0f} s", file=sys.stderr)
