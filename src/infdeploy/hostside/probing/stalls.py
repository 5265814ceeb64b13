"""Notices a server that has met a fatal error while loading, and neither exits nor goes on."""

from __future__ import annotations

import time
from typing import Sequence

from ..runtimes import Runner
from ..shared.wire import HostError
from ..system import processes
from .diagnosis import diagnose

PATIENCE_SECONDS = 10
# Of one core. A server that computes may have got over its error.
_IDLE_SHARE = 0.1


class StallWatch:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._log: Sequence[str] = ()
        self._quiet_since = time.monotonic()
        self._work: processes.Work | None = None

    def look_at(self, log: Sequence[str]) -> None:
        """Raises `HostError` once the log has ended in a fatal error for a while, and the server has done nothing."""
        now = time.monotonic()
        # The same lines again are no progress. Our own probes push older ones out of view.
        if not set(log) <= set(self._log):
            found = diagnose(log, "not-ready")
            self._log, self._quiet_since = log, now
            self._work = self._work_done() if found and "fatal" in found.signature.traits else None
        if self._work is None or now - self._quiet_since < PATIENCE_SECONDS:
            return
        work = self._work_done()
        is_computing = work.cpu_seconds - self._work.cpu_seconds > _IDLE_SHARE * (now - self._quiet_since)
        if not is_computing and not work.waits_for_disk:
            raise HostError("not-ready", "the server has stalled while starting", "its log says why")
        self._quiet_since, self._work = now, work

    def _work_done(self) -> processes.Work:
        return processes.work_of(self._runner.pids(self._runner.status()))
