"""Removing labs, including those whose owner was killed.

A lab is a folder and a cgroup of the same name. Its owner holds a lock on the folder.
"""

import contextlib
import fcntl
import os
import shutil
import sys
from pathlib import Path

from tests.harness.lab import cache, cgroups
from tests.harness.lab.commands import spawn
from tests.harness.lab.network import Network

KEEP = "keep"


def labs_folder():
    path = cache.folder() / "labs"
    path.mkdir(exist_ok=True)
    return path


def cgroup_of(folder):
    return cgroups.Cgroup(folder.name)


def remove(folder):
    cgroup = cgroup_of(folder)
    if network := Network.find(cgroup):
        cgroups.kill(network.pids())
    cgroup.remove()
    shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned():
    for folder in labs_folder().iterdir():
        with contextlib.suppress(FileNotFoundError), _opened(folder) as descriptor:
            if cache.try_lock(descriptor) and not _is_kept(folder):
                remove(folder)


def start_janitor(folder):
    """Start a process that removes the lab as soon as its owner dies."""
    program = "import sys; from tests.harness.lab.cleanup import _outlive_owner; _outlive_owner(sys.argv[1])"
    checkout = Path(__file__).parents[3]
    return spawn([sys.executable, "-c", program, folder], folder / "log", {"PYTHONPATH": str(checkout)})


def _outlive_owner(path):
    folder = Path(path)
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        if not _is_kept(folder):
            remove(folder)


def _is_kept(folder):
    return (folder / KEEP).exists() and Network.find(cgroup_of(folder)) is not None


@contextlib.contextmanager
def _opened(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
