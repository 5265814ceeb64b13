"""
One host's part in the switch of a replica that spans hosts. The operator calls each phase on all of them in turn.

No host can finish such a switch alone. If the operator disappears the journal stays open, for the next run to settle.
"""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING, Any

from ..runtimes import runner_for
from ..shared.wire import Call, HostError, Json
from ..state import overrides
from ..state.store import Store, find_kept, is_follower, new_state
from ..system import disk
from . import switch as switching
from .readiness import Readiness
from .replica import Replica
from .speed_gate import SpeedGate

if TYPE_CHECKING:
    from ..shared.records import Run

# Beyond its time to load, rank 0 has requests to answer.
_JUDGING_SECONDS = 3600
_under_way: dict[str, _Switch] = {}


def switch_rank(call: Call, store: Store, name: str, phase: str, **arguments: Any) -> Json:
    if phase == "begin":
        _under_way[name] = _Switch(call, store, name)
    switch = _under_way[name]
    if phase != "stop_waiting":
        switch.send = call.send
    return getattr(switch, phase)(**arguments) or {}


class _Switch:
    def __init__(self, call: Call, store: Store, name: str) -> None:
        # Progress belongs to the phase that is running.
        self.send = call.send
        self._call = Call(lambda event: self.send(event), call.operator_gone)
        self._store, self._name = store, name
        self._over = threading.Event()
        self._gate: SpeedGate | None = None
        self._readiness: Readiness | None = None
        self._proof: Json = {}
        self._copies: dict[str, str] = {}

    def begin(
        self,
        run: Run,
        new: Json | None,
        kept: str | None,
        fallback: str | None,
        secrets: dict[str, str],
        drain: float | None,
    ) -> Json:
        """
        All that can be done while the old release serves. It is to run `new`, or the release `kept`, or nothing.

        `fallback` is the id of the group to return to, or of the release where that had none.
        """
        store, name = self._store, self._name
        state = self._state = store.find_state(name) or (new_state(new["release"], new["source"]) if new else {})
        self._run, self._found = run, (state["current"], state["pending"])
        self._source: str = (new or state)["source"]
        self._keep: int = new["keep"] if new else len(state["releases"])
        self._overrides: list[str] = new["set_aside"] if new else []
        self._release = new["release"] if new else store.release(name, kept) if kept else None
        self._probe = new["probe"] if new else (find_kept(state, kept or "") or {}).get("probe", {})
        releases = (store.release(name, entry["id"]) for entry in state["releases"])
        self._fallback = next((one for one in releases if (one.get("group") or one)["id"] == fallback), None)
        self._target = self._release["id"] if self._release else None
        replica = self._replica = Replica(self._call, store, state, run)
        if self._release:
            switching.check_it_can_start(store, state, self._release)
            store.add_release(self._release)
        replica.keep_hand_edits(*filter(None, [self._release]))
        replica.drain(self._probe.get("drain_timeout") if drain is None else drain)
        if new and self._fallback and not is_follower(self._fallback) and not is_follower(new["release"]):
            self._gate = switching.speed_gate_for(self._call, store, replica, self._fallback, self._probe)
        if self._release or self._fallback:
            try:
                replica.prepare(self._release or self._fallback or {}, self._fallback, secrets)
            except BaseException:
                replica.drafts.close()
                raise
        self._record("interrupted")
        return {"has_fallback": self._fallback is not None}

    def abandon(self, cause: str) -> Json:
        """Another rank could not begin, so nothing has been stopped."""
        self._replica.drafts.close()
        self._store.save({**self._state, "pending": self._found[1]})
        self._record("failed", cause)
        return self._replica.report

    def stop(self) -> None:
        self._over.clear()
        self._copies.update(overrides.set_aside(self._store, self._overrides, self._name, self._run["run"]))
        if self._release:
            self._replica.stop_for(self._release)
        else:
            self._replica.take_down()

    def start(self) -> None:
        if self._release:
            self._readiness = self._replica.launch(self._release, self._probe)

    def wait(self) -> None:
        release, readiness = self._release, self._readiness
        if not release or not readiness:
            return
        if not is_follower(release):
            self._proof = self._replica.prove(release, self._probe, readiness, self._gate, self._is_over)
        elif not release["group"]["is_claim"]:
            with self._replica.explaining(release):
                readiness.watch(self._probe["timeout"] + _JUDGING_SECONDS, self._is_over)

    def stop_waiting(self) -> None:
        self._over.set()

    def confirm(self) -> None:
        """Rank 0 has generated, so every rank has to be at work."""
        if self._release and is_follower(self._release):
            with self._replica.explaining(self._release):
                if not runner_for(self._store, self._release).status().running:
                    raise HostError("exited", "rank 0 serves without this rank", "its log says why")
                self._replica.require_gpu_use(self._release, self._probe)

    def commit(self) -> Json:
        with contextlib.closing(self._replica.drafts):
            if self._release:
                self._state["source"] = self._source
                self._replica.commit(self._release, self._probe, {"model": None, **self._proof}, self._keep)
            else:
                self._replica.close_journal()
        if not self._release or is_follower(self._release):
            disk.delete(self._store.withdrawn_mark(self._name))
        self._record("done")
        self._replica.report["backups"] += self._copies.values()
        return {**self._proof, **self._replica.report}

    def turn_back(self, restores: bool) -> None:
        """From here on the phases lead to the fallback, or to nothing."""
        self._replica.drafts.give_up_reserve()
        overrides.bring_back(self._copies)
        self._overrides = []
        self._release, self._gate, self._readiness = self._fallback if restores else None, None, None
        if self._release:
            self._probe = (find_kept(self._state, self._release["id"]) or {}).get("probe", {})
            self._call.progress("restoring", f"release {self._release['id']}")

    def give_up(self, cause: str) -> Json:
        with contextlib.closing(self._replica.drafts):
            self._replica.close_journal(current=self._release["id"] if self._release else self._found[0])
        self._record("rolled_back" if self._release else "failed", cause)
        return self._replica.report

    def _is_over(self) -> bool:
        return self._over.is_set() or self._call.operator_gone.is_set()

    def _record(self, outcome: str, cause: str | None = None) -> None:
        run = {**self._run, "cause": cause} if cause else self._run
        self._store.record(
            run, self._state, "switch" if self._target else "stop", outcome, self._target, self._found[0]
        )
