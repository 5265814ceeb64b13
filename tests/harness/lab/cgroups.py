"""Control groups. A booted systemd needs one of its own, and they record which processes a lab started."""

import contextlib
import os
import signal
from pathlib import Path

from tests.harness.lab.commands import wait_until

_JOIN = 'while [ "$1" != -- ]; do echo $$ >"$1" || exit; shift; done; shift; exec "$@"'


def _hierarchies():
    """The mount points that systemd tracks processes in: cgroup2, and on a hybrid machine a named one too."""
    found = {}
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, path, kind, options, *_ = line.split()
        if path.startswith("/sys/fs/cgroup") and (kind == "cgroup2" or "name=systemd" in options.split(",")):
            found[kind] = Path(path)
    return found


def usable():
    unified = _hierarchies().get("cgroup2")
    return unified is not None and os.access(unified, os.W_OK)


def kill(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class Cgroup:
    def __init__(self, name):
        self.name = name
        self._folders = [root / name for root in _hierarchies().values()]

    def child(self, name):
        return Cgroup(f"{self.name}/{name}")

    def command(self, *argv):
        """Wrap a command so that it joins this group before it can fork."""
        for folder in self._folders:
            folder.mkdir(parents=True, exist_ok=True)
        return ["sh", "-c", _JOIN, "sh", *(folder / "cgroup.procs" for folder in self._folders), "--", *argv]

    def pids(self):
        pids = set()
        for folder in self._folders_deepest_first():
            with contextlib.suppress(OSError):
                pids.update(map(int, (folder / "cgroup.procs").read_text().split()))
        # A process that we cannot see is listed as 0, which to kill() means our own group.
        return sorted(pids - {0})

    def remove(self):
        """End every process in this group and below it, and delete the groups."""
        wait_until(self._try_to_remove, f"the processes of {self.name} to end")

    def _try_to_remove(self):
        kill(self.pids())
        for folder in self._folders_deepest_first():
            with contextlib.suppress(OSError):
                folder.rmdir()
        return not any(folder.exists() for folder in self._folders)

    def _folders_deepest_first(self):
        return [Path(path) for top in self._folders for path, _, _ in os.walk(top, topdown=False)]
