"""Waits for another run to end."""

from __future__ import annotations

import fcntl
import time

from ..shared.wire import Call, Json
from .store import Store


def await_unlock(call: Call, store: Store, timeout: float) -> Json:
    """Takes nothing for good: a run that held one host while it waited for another could wait for ever."""
    deadline = time.monotonic() + timeout
    with open(f"{store.root}/lock", "rb") as lock:
        while time.monotonic() < deadline and not call.operator_gone.is_set():
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.1)
    return {}
