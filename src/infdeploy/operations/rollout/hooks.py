"""Runs a service's hooks on the operator's machine."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping

from infdeploy.project.model.service import Hooks
from infdeploy.ssh.errors import HostFailure

_LINES_SHOWN = 15


def run_hook(hooks: Hooks, name: str, variables: Mapping[str, object], redact: Callable[[str], str]) -> None:
    argv = getattr(hooks, name)
    env = {**os.environ, **{f"INFDEPLOY_{key.upper()}": str(value) for key, value in variables.items()}}
    # A file, because a pipe would stay open for as long as anything that the hook left running.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                argv, cwd=hooks.folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
            )
        except (OSError, ValueError) as error:
            raise HostFailure("hook-failed", f"cannot run the hook {name}: {error}", "correct the command") from None
        try:
            status = process.wait(hooks.timeout)
            problem = f"exited with status {status}" if status else None
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            problem = f"did not end in {hooks.timeout:g}s"
        if problem:
            output.seek(0)
            log = redact(output.read().decode("utf-8", "replace")).splitlines()[-_LINES_SHOWN:]
            raise HostFailure("hook-failed", f"the hook {name} {problem}", "run it by hand to see why", log)
