"""Waits for a host's lock: for another run to end, or for this run's own earlier connection to."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import signal
import time

from ..shared.wire import Call, HostError
from .store import Store


def await_unlock(call: Call, store: Store, timeout: float) -> None:
    """Waits until the lock is free, and does not keep it: two runs that each kept a host could wait for ever."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and not call.operator_gone.is_set() and _is_locked(store):
        time.sleep(0.1)


def take_lock_back(call: Call, store: Store, holder: str, timeout: float) -> None:
    """Locks the host again for a run whose connection broke, unless another run has had it since."""
    earlier = _require_last_holder(store, holder)
    if _is_locked(store):
        call.progress("waiting", "for what was under way when the connection broke")
        # If the network was cut, that process would wait a minute for the operator. This tells it to leave.
        if earlier and b"infdeploy is ready" in _command_of(earlier):
            with contextlib.suppress(ProcessLookupError):
                os.kill(earlier, signal.SIGUSR1)
        await_unlock(call, store, timeout)
        _require_last_holder(store, holder)
    store.lock(holder)


def _require_last_holder(store: Store, holder: str) -> int | None:
    """Returns the process that last held the lock for this run. A full disk or a power cut may have lost that note."""
    with open(store.lock_file, encoding="utf-8", errors="replace") as lock:
        note = lock.read()
    found = re.fullmatch(rf"{re.escape(holder)} \(process (\d+) on the host\)", note)
    if note.strip("\0") and not found:
        raise HostError("locked", f"this host was taken over by {note} meanwhile", "run the command again")
    return int(found[1]) if found else None


def _command_of(pid: int) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as stream:
        return stream.read()
    return b""


def _is_locked(store: Store) -> bool:
    with open(store.lock_file, "rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
