"""Runs an adopted server as if it were a release, so that a switch can stop it and bring it back as it was."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from typing import TYPE_CHECKING

from ..containers import docker
from ..shared.layout import Layout
from ..shared.wire import HostError
from ..system import commands, disk, processes
from ..system.processes import identity
from ..system.threads import comes_true
from ..unmanaged import find
from .base import STOP_TIMEOUT, Runner, Status, tail_command

if TYPE_CHECKING:
    from ..shared.shapes.unmanaged import AdoptedContainer, AdoptedProcess, AdoptedServer, UnitName, UnmanagedServer


_GRACE_SECONDS = 60
# Reads what to start from its input, so that no argument list has the environment.
_LAUNCHER = """\
import json, os, resource, sys
it = json.load(sys.stdin)
pid = os.fork()
if pid:
    sys.exit(print(pid))
os.setsid()
log = os.open(it["own_log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
for limit, values in it["limits"]:
    try:
        resource.setrlimit(limit, values)
    except (OSError, ValueError):
        pass
if os.geteuid() == 0:
    os.setgroups(it["groups"])
    os.setgid(it["gid"])
    os.setuid(it["uid"])
try:
    log = os.open(it["log"], os.O_WRONLY | os.O_APPEND)
except OSError:
    pass
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(log, 1)
os.dup2(log, 2)
os.chdir(it["workdir"])
os.execve(it["program"], it["argv"], it["env"])
"""


def record_path(layout: Layout, name: str) -> str:
    return f"{layout.replica(name)}/by-hand.json"


class ByHand(Runner):
    """Stops and starts an adopted server. Its record has a `unit`, a `container`, both, or else a `process`."""

    @property
    def _record(self) -> AdoptedServer:
        record: AdoptedServer | None = disk.read_json(record_path(self.layout, self.name))
        if record is None:
            raise HostError("state-damaged", f"{record_path(self.layout, self.name)} is missing", "restore it")
        return record

    def status(self) -> Status:
        record = self._record
        if record["unit"]:
            unit = find.show_unit(record["unit"], "SubState,MainPID,InvocationID")
            return Status(unit["SubState"] == "running", unit["InvocationID"], int(unit["MainPID"]), True)
        if record["container"]:
            found = docker.container(record["container"]["name"])
            if not found:
                return Status(False, starts_at_boot=True)
            state = found["State"]
            return Status(state["Status"] == "running", state["StartedAt"], state["Pid"], True)
        assert record["process"]
        pid, known = record["process"]["pid"], record["process"]["identity"]
        return Status(True, known, pid, True) if known and identity(pid) == known else Status(False)

    def pids(self, status: Status) -> list[int]:
        if self._record["container"]:
            # Under a unit, a container may have a new name at each start.
            return processes.family(next((one["pid"] for one in self._on_its_port()), 0))
        return processes.family(status.pid)

    def owns_port(self, status: Status) -> bool:
        if not self._record["container"]:
            return super().owns_port(status)
        return any(
            one["own_port"] in {found.port for found in processes.listeners(one["pid"])} for one in self._on_its_port()
        )

    def stop(self) -> None:
        record, status = self._record, self.status()
        family = {pid: identity(pid) for pid in self.pids(status)} if status.running else {}
        if record["unit"]:
            if record["unit"]["is_enabled"]:
                _systemctl(record["unit"], "disable", "--no-reload", "--quiet")
            _systemctl(record["unit"], "stop")
        if record["container"] and record["container"]["tool"] == "docker":
            self._stop_container(record["container"])
        if not record["unit"] and not record["container"]:
            _signal({status.pid: status.incarnation}, signal.SIGTERM)
            comes_true(lambda: not self.status().running, _GRACE_SECONDS)
        # Workers that outlive their server would hold the GPUs.
        _signal(family, signal.SIGKILL)
        if not comes_true(
            lambda: all(not known or identity(pid) != known for pid, known in family.items()), _GRACE_SECONDS
        ):
            raise HostError("stop-failed", "the hand-run server does not end", "reset the GPUs, or reboot the host")

    def start(self) -> None:
        record = self._record
        if record["unit"]:
            if record["unit"]["is_enabled"]:
                _systemctl(record["unit"], "enable", "--no-reload", "--quiet")
            commands.run([*find.systemctl(record["unit"]), "reset-failed", "--", record["unit"]["name"]])
            _systemctl(record["unit"], "start")
        elif record["container"]:
            container = record["container"]
            if not docker.container(container["name"]):
                docker.create(container["name"], container["settings"])
            if container["restart"] != "no":
                commands.must(["docker", "update", f"--restart={container['restart']}", container["name"]])
            commands.must(["docker", "start", container["name"]], STOP_TIMEOUT)
        elif record["process"]:
            self._start_process(record, record["process"])

    def forget(self) -> None:
        """Does nothing, as its unit file and its container are the user's."""

    log_has_times = False

    def log_command(self, lines: int, since: float, follow: bool = False) -> list[str]:
        record = self._record
        following = ["--follow"] if follow else []
        if record["unit"]:
            unit = f"--{'unit' if record['unit']['uid'] is None else 'user-unit'}={record['unit']['name']}"
            return ["journalctl", "--quiet", "--no-pager", "--output=cat", f"--lines={lines}", unit, *following]
        if record["container"]:
            return ["docker", "logs", f"--tail={lines}", *following, record["container"]["name"]]
        return tail_command(self._own_log, lines, follow)

    def log_lines(self, output: list[str], since: float) -> list[str]:
        from ..shared.likely_secrets import mask_likely_secrets

        return [mask_likely_secrets(line) for line in output]

    @property
    def _own_log(self) -> str:
        return f"{self.layout.root}/{self.name}.by-hand.log"

    def _on_its_port(self) -> list[UnmanagedServer]:
        assert "port" in self.release
        return [one for one in find.servers(self.layout) if one["port"] == self.release["port"]]

    def _stop_container(self, container: AdoptedContainer) -> None:
        name = container["name"]
        found = docker.container(name)
        if not found:
            return
        # Docker would start it again at boot, on the port and GPUs that it has given up.
        if container["restart"] != "no":
            commands.must(["docker", "update", "--restart=no", name])
        commands.run(["docker", "stop", "--time", str(_GRACE_SECONDS), name], STOP_TIMEOUT)
        if found["HostConfig"]["AutoRemove"]:
            comes_true(lambda: not docker.container(name), _GRACE_SECONDS)

    def _start_process(self, record: AdoptedServer, process: AdoptedProcess) -> None:
        # A loop in a shell may have started it again already.
        pid = next((one["pid"] for one in self._on_its_port()), None)
        if pid is None:
            given = json.dumps({**process, "own_log": self._own_log}).encode()
            try:
                pid = int(
                    subprocess.check_output([sys.executable, "-I", "-Xutf8", "-c", _LAUNCHER], input=given, timeout=60)
                )
            except (subprocess.SubprocessError, ValueError):
                raise HostError("exited", "the hand-run server cannot be started again", "start it by hand") from None
        process["pid"], process["identity"] = pid, identity(pid)
        disk.write_json(record_path(self.layout, self.name), record, 0o600)


def _systemctl(unit: UnitName, *words: str) -> None:
    commands.must([*find.systemctl(unit), *words, "--", unit["name"]], STOP_TIMEOUT)


def _signal(known: dict[int, str | None], number: int) -> None:
    for pid in [pid for pid, was in known.items() if was and identity(pid) == was]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


RUNNER = ByHand
