"""Runs threads one at a time in simulated time, so that the same schedule always takes the same course."""

import collections
import heapq
import itertools
from dataclasses import dataclass

from greenlet import getcurrent, greenlet

_EPOCH = 1_800_000_000
# Beyond every deadline that a simulated run can meet.
_END_OF_TIME = 7 * 24 * 3600


class Killed(BaseException):
    """Unwinds a thread whose process has been killed. It is raised again at every attempt to wait."""


class Stuck(AssertionError):
    """Says that the threads wait for each other, or would go on for ever."""


@dataclass(eq=False, slots=True)
class _Sleeper:
    thread: greenlet
    is_woken: bool = False


class Process:
    """Groups the threads that die together."""

    def __init__(self):
        self.is_killed = False
        self.sleepers = {}


class Clock:
    """Wakes whichever thread is due next. The thread that makes it takes part too."""

    def __init__(self, now=0.0):
        self.now = now
        self._due, self._order = [], itertools.count()
        self._loop = greenlet(self._wake_in_turn)
        self._processes = {getcurrent(): Process()}

    def time(self):
        return _EPOCH + self.now

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.wait([], seconds)

    def spawn(self, work, process=None, after=0):
        """Starts a thread, by default in the caller's process."""
        process = process or self._processes[getcurrent()]

        def run():
            try:
                if not process.is_killed:
                    work()
            except Killed:
                pass
            finally:
                del self._processes[thread]

        thread = greenlet(run, self._loop)
        self._processes[thread] = process
        self._schedule(_Sleeper(thread), after)

    def wait(self, queue, timeout=None):
        """Puts the calling thread into the queue, and lets the others run until it is woken or the time is up."""
        thread = getcurrent()
        process = self._processes[thread]
        if process.is_killed:
            raise Killed
        sleeper = process.sleepers[thread] = _Sleeper(thread)
        queue.append(sleeper)
        if timeout is not None:
            self._schedule(sleeper, timeout)
        self._loop.switch()
        del process.sleepers[thread]
        if not sleeper.is_woken:
            raise Stuck("every thread waits for another")
        if process.is_killed:
            raise Killed

    def wake(self, queue):
        while queue:
            self._schedule(queue.popleft(), 0)

    def kill(self, process):
        process.is_killed = True
        self.wake(collections.deque(process.sleepers.values()))

    def close(self):
        """Unwinds every other thread."""
        for process in list(self._processes.values()):
            self.kill(process)
        self._loop.switch()

    def _schedule(self, sleeper, after):
        heapq.heappush(self._due, (self.now + max(after, 0), next(self._order), sleeper))

    def _wake_in_turn(self):
        while self._due:
            due, _, sleeper = heapq.heappop(self._due)
            if sleeper.is_woken:
                continue
            if due > _END_OF_TIME:
                raise Stuck("it would go on for ever")
            self.now, sleeper.is_woken = due, True
            sleeper.thread.switch()
