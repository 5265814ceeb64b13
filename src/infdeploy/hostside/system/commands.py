"""Runs the host's programs, always with a deadline and never through a shell."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import threading
import time
from typing import Callable, Mapping, Sequence

from ..shared.wire import HostError

_KEPT_LINES = 5000
_LONGEST_LINE = 1 << 20


def run(
    argv: Sequence[str],
    timeout: float = 60,
    env: Mapping[str, str] | None = None,
    on_lines: Callable[[list[str]], None] | None = None,
    cancelled: threading.Event | None = None,
) -> tuple[int, list[str]]:
    """Runs a program, and returns its exit status and the last lines of both output streams."""
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
            cwd="/",
            start_new_session=True,
        )
    except OSError as error:
        raise HostError("no-program", f"cannot run {argv[0]}: {error.strerror}", "install it on the host") from None
    deadline = time.monotonic() + timeout
    kept: list[str] = []
    unfinished = b""
    assert process.stdout
    with process.stdout:
        try:
            while time.monotonic() < deadline:
                if cancelled is not None and cancelled.is_set():
                    raise HostError("cancelled", f"{argv[0]} was interrupted", "run the command again")
                if not select.select([process.stdout], [], [], 0.25)[0]:
                    continue
                chunk = os.read(process.stdout.fileno(), 1 << 16)
                *whole, unfinished = (unfinished + chunk).split(b"\n")
                if unfinished and (not chunk or len(unfinished) > _LONGEST_LINE):
                    whole, unfinished = [*whole, unfinished], b""
                lines = [line.decode("utf-8", "replace").rstrip("\r") for line in whole]
                kept = (kept + lines)[-_KEPT_LINES:]
                if lines and on_lines:
                    on_lines(lines)
                if not chunk:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        return process.wait(10), kept
                    break
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                # On a stuck driver, nvidia-smi outlives even that.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
    raise HostError("timeout", f"{argv[0]} did not finish in {timeout:.0f}s", "look at the host's load", kept[-10:])


def must(argv: Sequence[str], timeout: float = 60) -> list[str]:
    status, output = run(argv, timeout)
    if status:
        raise HostError("command-failed", f"`{' '.join(argv)}` failed", "its output says why", output[-15:])
    return output


def unit_properties(unit: str, properties: str, systemctl: Sequence[str] = ("systemctl",)) -> dict[str, str]:
    lines = must([*systemctl, "show", f"--property={properties}", "--", unit])
    return {key: value for key, _, value in (line.partition("=") for line in lines)}
