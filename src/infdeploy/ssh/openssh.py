"""Carries the channel through the `ssh` program, for logins that Paramiko cannot make."""

from __future__ import annotations

import os
import select
import subprocess

from infdeploy.ssh.errors import HostFailure
from infdeploy.ssh.pipes import LocalPipe
from infdeploy.ssh.target import Target, unreachable

_CONNECTED = b"infdeploy is connected"
# Long enough for someone to touch a security key.
_LOGIN_SECONDS = 60


class OpenSshPipe(LocalPipe):
    def __init__(self, target: Target, command: str, accept_new_keys: bool) -> None:
        *options, name = target.ssh_arguments
        settings = {
            "BatchMode": "yes",
            "StrictHostKeyChecking": "accept-new" if accept_new_keys or target.accepts_new_keys else "yes",
            "ConnectTimeout": f"{target.connect_timeout:.0f}",
            "ControlMaster": "no",
            "ClearAllForwardings": "yes",
            "RemoteCommand": "none",
        }
        # OpenSSH keeps the first value that it is given.
        own = [f"-o{key}={value}" for key, value in settings.items()]
        super().__init__(
            ["ssh", "-T", *own, *options, "--", name, f"echo {_CONNECTED.decode()}; {command}"], os.environ
        )
        self._early = b""
        while _CONNECTED not in self._early:
            is_ready = select.poll()
            is_ready.register(self._socket, select.POLLIN)
            chunk = super().receive() if is_ready.poll((target.connect_timeout + _LOGIN_SECONDS) * 1000) else b""
            if not chunk:
                raise self._failure(target)
            self._early += chunk

    def receive(self) -> bytes:
        early, self._early = self._early, b""
        return early or super().receive()

    def _failure(self, target: Target) -> HostFailure:
        self.close()
        self._process.kill()
        try:
            said = self._process.communicate(timeout=5)[1].decode("utf-8", "replace")
        except subprocess.TimeoutExpired:
            said = ""
        lines, fix = [line for line in said.splitlines() if line.strip()][-10:], "see what `ssh` itself says of it"
        if "Permission denied" in said:
            return HostFailure("login-refused", f'the login as "{target.user}" was refused', fix, lines)
        if "Host key verification failed" in said:
            code = "host-key-changed" if "HAS CHANGED" in said else "host-key-unknown"
            return HostFailure(code, "OpenSSH does not trust its host key", fix, lines)
        return unreachable(target, lines[-1] if lines else "ssh gave no answer")
