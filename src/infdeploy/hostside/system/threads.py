"""Helps the threads that answer calls to wait, and to take turns."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import TYPE_CHECKING, Callable, Iterator, TypeVar

from ..shared.wire import HostError

if TYPE_CHECKING:
    from typing_extensions import ParamSpec

    Arguments = ParamSpec("Arguments")

Value = TypeVar("Value")
# Beyond the limit of any download or load.
_LONGEST_WORK_SECONDS = 24 * 3600
_locks: dict[str, threading.Lock] = {}


@contextlib.contextmanager
def exclusively(name: str, timeout: float = _LONGEST_WORK_SECONDS) -> Iterator[None]:
    """Lets one call at a time at something. Calls run in parallel, and may want the same account, image or GPU."""
    lock = _locks.setdefault(name, threading.Lock())
    if not lock.acquire(timeout=timeout):
        raise HostError("timeout", f"{name} was still in use after {timeout:g}s", "run the command again")
    try:
        yield
    finally:
        lock.release()


def comes_true(holds: Callable[[], bool], timeout: float) -> bool:
    """Waits for it, and is False if time runs out first."""
    deadline = time.monotonic() + timeout
    while not holds():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def meanwhile(
    work: Callable[Arguments, Value], *positional: Arguments.args, **named: Arguments.kwargs
) -> Callable[[], Value]:
    """Starts work in a thread. What it returns waits for the result. `concurrent.futures` is slow to import."""
    results: list[Value] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work(*positional, **named))
        except BaseException as error:
            errors.append(error)

    def result() -> Value:
        thread.join()
        if errors:
            raise errors[0]
        return results[0]

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return result
