"""Runs a release as a Docker Compose stack."""

from __future__ import annotations

import glob
import os
from typing import Mapping

from ..containers import docker
from ..system import commands, disk
from .base import BOOT_LINKS, STOP_TIMEOUT, Runner, Status


class Stack(Runner):
    def status(self) -> Status:
        found = docker.container(self.name)
        # Compose reads these when someone runs it in the stack's folder.
        overrides = tuple(sorted(glob.glob(f"{glob.escape(self.layout.replica(self.name))}/*compose.override.y*ml")))
        if not found:
            return Status(running=False, overrides=overrides)
        state = found["State"]
        running, ending = state["Status"] == "running", ""
        if not running:
            ending = "out of memory" if state["OOMKilled"] else f"exit status {state['ExitCode']}"
        return Status(
            running=running,
            # `RestartCount` would not do: a start by hand, or after a reboot, sets it back to 0.
            incarnation=f"{found['Id']}/{state['StartedAt']}",
            pid=state["Pid"],
            starts_at_boot=found["HostConfig"]["RestartPolicy"]["Name"] in ("always", "unless-stopped"),
            ending=ending,
            overrides=overrides,
            has_crashed=state["Status"] == "restarting",
            restarts=found["RestartCount"],
        )

    @property
    def _boot_link(self) -> str:
        return f"{BOOT_LINKS}/{os.path.basename(self.layout.boot_unit(self.name))}"

    def start(self) -> None:
        boot_unit = self.layout.boot_unit(self.name)
        if "files" not in self.release or boot_unit not in self.release["files"]:
            disk.delete(self._boot_link)
        elif not os.path.islink(self._boot_link):
            # Not `systemctl enable`, after which systemd asks for a reload that can take GPUs from containers.
            os.makedirs(BOOT_LINKS, exist_ok=True)
            os.symlink(boot_unit, self._boot_link)
        options = ("--detach", "--remove-orphans", "--force-recreate", "--renew-anon-volumes")
        self._compose("--file", self.layout.stack(self.name), "up", *options)

    def halt(self) -> None:
        found = docker.container(self.name)
        labels: Mapping[str, str] = {}
        if found and found["State"]["Status"] == "running":
            labels = found["Config"]["Labels"] or {}
        # Only under this policy does Docker start a container at boot that was stopped by hand.
        is_kept = (
            labels.get("com.docker.compose.project") == self.name
            and commands.run(["docker", "update", "--restart=always", self.name])[0] == 0
            and commands.run(["docker", "stop", self.name], STOP_TIMEOUT)[0] == 0
        )
        # Docker refuses to update a container that keeps crashing, and such a one is not worth keeping.
        if not is_kept:
            self.stop()

    def stop(self) -> None:
        # By project name alone, so that a stack whose file was deleted or broken still stops.
        if docker.container(self.name):
            self._compose("down", "--remove-orphans")
        # A container of this name that compose does not own, or its leftovers, would block the next start.
        if docker.container(self.name):
            commands.must(["docker", "rm", "--force", self.name], STOP_TIMEOUT)

    def forget(self) -> None:
        disk.delete(self._boot_link)

    def log_command(self, lines: int, since: float, follow: bool = False) -> list[str]:
        following = ["--follow"] if follow else []
        return ["docker", "logs", f"--tail={lines}", f"--since={since:.6f}", *following, self.name]

    def _compose(self, *arguments: str) -> None:
        commands.must(["docker", "compose", "--project-name", self.name, *arguments], STOP_TIMEOUT)


RUNNER = Stack
