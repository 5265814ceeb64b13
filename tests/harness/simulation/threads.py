"""Stands in for `threading` and `time`, on a simulated clock."""

import collections
import functools
import time
from types import SimpleNamespace


class Event:
    def __init__(self, clock):
        self._clock, self._is_set, self._waiting = clock, False, collections.deque()

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True
        self._clock.wake(self._waiting)

    def clear(self):
        self._is_set = False

    def wait(self, timeout=None):
        if not self._is_set:
            self._clock.wait(self._waiting, timeout)
        return self._is_set


class Semaphore:
    def __init__(self, clock, value=1):
        self._clock, self._free, self._waiting = clock, value, collections.deque()

    def __enter__(self):
        while not self._free:
            self._clock.wait(self._waiting)
        self._free -= 1

    def __exit__(self, *_):
        self._free += 1
        self._clock.wake(self._waiting)


class Thread:
    def __init__(self, clock, target, args=(), daemon=None):
        self._clock, self._work, self._ended = clock, functools.partial(target, *args), Event(clock)

    def start(self):
        self._clock.spawn(self._run)

    def join(self, timeout=None):
        self._ended.wait(timeout)

    def _run(self):
        try:
            self._work()
        finally:
            self._ended.set()


def threading_on(clock):
    kinds = {"Event": Event, "Lock": Semaphore, "Semaphore": Semaphore, "Thread": Thread}
    return SimpleNamespace(**{name: functools.partial(kind, clock) for name, kind in kinds.items()})


def time_on(clock):
    def gmtime(seconds=None):
        return time.gmtime(clock.time() if seconds is None else seconds)

    return SimpleNamespace(
        time=clock.time, monotonic=clock.monotonic, sleep=clock.sleep, gmtime=gmtime, strftime=time.strftime
    )
