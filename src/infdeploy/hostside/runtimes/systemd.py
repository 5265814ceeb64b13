"""Runs a release as a systemd unit."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import signal

from ..system import commands, disk
from .base import BOOT_LINKS, STOP_TIMEOUT, Runner, Status

_PROPERTIES = (
    "LoadState,ActiveState,SubState,MainPID,InvocationID,UnitFileState,NeedDaemonReload,NRestarts,"
    "DropInPaths,ExecMainCode,ExecMainStatus"
)
_EXITED, _KILLED, _DUMPED = "1", "2", "3"
# `systemctl edit` writes to the first of each pair, and `set-property` to the second.
_DROP_IN_FOLDERS = [f"/{top}/systemd/{name}" for top in ("etc", "run") for name in ("system", "system.control")]


class Unit(Runner):
    obeys_overrides = True

    @property
    def unit(self) -> str:
        return f"{self.name}.service"

    @property
    def _boot_link(self) -> str:
        return f"{BOOT_LINKS}/{self.unit}"

    def status(self) -> Status:
        unit = self._show()
        return Status(
            running=unit["SubState"] == "running",
            incarnation=unit.get("InvocationID", ""),
            pid=int(unit.get("MainPID", 0)),
            starts_at_boot=unit.get("UnitFileState") == "enabled",
            ending=_ending(unit.get("ExecMainCode", ""), unit.get("ExecMainStatus", "")),
            overrides=self._drop_ins(),
            is_masked=unit.get("UnitFileState", "").startswith("masked"),
            has_crashed=unit["SubState"] in ("auto-restart", "failed"),
            restarts=int(unit.get("NRestarts") or 0),
        )

    def start(self) -> None:
        if not os.path.islink(self._boot_link) or not os.path.exists(self._boot_link):
            commands.must(["systemctl", "enable", "--no-reload", "--quiet", self.unit])
        unit = self._show()
        # systemd does not notice a folder of drop-ins that is new.
        is_unaware = not set(self._drop_ins()) <= set(unit.get("DropInPaths", "").split())
        # A reload can take the GPUs from running containers, so it happens only when systemd needs it.
        if unit["NeedDaemonReload"] == "yes" or unit["LoadState"] != "loaded" or is_unaware:
            commands.must(["systemctl", "daemon-reload"], 120)
        # Clears the start limit, which counts our own starts too.
        commands.run(["systemctl", "reset-failed", self.unit])
        commands.must(["systemctl", "start", self.unit], 300)

    def stop(self) -> None:
        # Not `must`: systemctl fails for a unit that does not exist.
        has_failed = commands.run(["systemctl", "stop", self.unit], STOP_TIMEOUT)[0]
        if has_failed and self._show()["ActiveState"] not in ("inactive", "failed"):
            commands.must(["systemctl", "stop", self.unit], STOP_TIMEOUT)

    def forget(self) -> None:
        commands.run(["systemctl", "disable", "--no-reload", "--quiet", self.unit])
        # Older systemd cannot disable a unit whose file is gone.
        disk.delete(self._boot_link)
        commands.run(["systemctl", "reset-failed", self.unit])
        if self._show()["LoadState"] != "not-found":
            commands.must(["systemctl", "daemon-reload"], 120)

    def log_command(self, lines: int, since: float, follow: bool = False) -> list[str]:
        # By identifier, not unit: the journal cannot tell the unit of a process that has already ended.
        # The second match is systemd's own word on the unit.
        return [
            *("journalctl", "--quiet", "--no-pager", "--all", "--output=json", f"--lines={lines}"),
            *(["--follow"] if follow else []),
            *(f"SYSLOG_IDENTIFIER={self.name}", "+", f"_SYSTEMD_UNIT={self.unit}", "+", f"UNIT={self.unit}"),
        ]

    def log_lines(self, output: list[str], since: float) -> list[str]:
        # Filtered here: given --since, journalctl counts --lines from there on, not back from the end.
        lines = []
        for entry in (json.loads(line) for line in output if line.startswith("{") and line.endswith("}")):
            message = entry.get("MESSAGE") or ""
            if int(entry["__REALTIME_TIMESTAMP"]) >= since * 1e6:
                lines.append(message if isinstance(message, str) else bytes(message).decode("utf-8", "replace"))
        return lines

    def flush_log(self) -> None:
        commands.run(["journalctl", "--sync"])

    def _drop_ins(self) -> tuple[str, ...]:
        """Lists the unit's drop-ins from the disk, as systemd lists none until it is reloaded.

        Those of `a-.service` apply to `a-b.service`.
        """
        names = [self.name, *(self.name[: at + 1] for at, character in enumerate(self.name) if character == "-")]
        patterns = (f"{folder}/{name}.service.d/*.conf" for folder in _DROP_IN_FOLDERS for name in names)
        return tuple(sorted(path for pattern in patterns for path in glob.glob(pattern)))

    def _show(self) -> dict[str, str]:
        return commands.unit_properties(self.unit, _PROPERTIES)


def _ending(code: str, status: str) -> str:
    if code in (_KILLED, _DUMPED):
        with contextlib.suppress(ValueError):
            return f"killed by {signal.Signals(int(status)).name}"
    return f"exit status {status}" if code == _EXITED else ""


RUNNER = Unit
