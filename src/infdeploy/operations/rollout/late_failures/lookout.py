"""Follows what becomes of the replicas that a run has changed, and condemns a release that fails after it is ready."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from infdeploy.hostside import calls
from infdeploy.operations.reports.results import Event
from infdeploy.operations.rollout.generation import ask_to_generate
from infdeploy.operations.rollout.late_failures.meter import Meter
from infdeploy.operations.rollout.states import State
from infdeploy.operations.rollout.traffic import Traffic
from infdeploy.operations.session.parallel import by_item, in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.planning.gateways.members import member_name
from infdeploy.planning.rollout.availability import takers_of_requests
from infdeploy.planning.rollout.error_rates import Record, Tally
from infdeploy.planning.rollout.turns import Turn
from infdeploy.planning.steps import ReplicaKey
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.watching import CanaryNote, TrafficFigures

# A replica that fails fast draws most requests, so a gateway that has any is read often.
BUSY_SECONDS, QUIET_SECONDS = 0.25, 2.0
_FIGURES_EVERY_SECONDS = 10
# One failed request is no proof, and a gateway takes a second to find a replica up again.
_TRIES, _SECONDS_BETWEEN_TRIES = 4, 0.5
# Where engines count, this many unchanged ones stand for the old release.
_OLD_ENGINES_READ = 8
# An engine counts infdeploy's requests too, so this few are no sign of clients.
_OWN_REQUESTS = 7
_FIX = "see `infdeploy logs`, and correct the release"


class Lookout:
    """Keeps watch over one service. `on_condemned` is called once, and `eject` for each replica that then fails."""

    def __init__(
        self,
        session: Session,
        traffic: Traffic,
        service: str,
        on_condemned: Callable[[], None],
        eject: Callable[[Turn], bool],
    ) -> None:
        self._session, self._traffic, self._service = session, traffic, service
        self._on_condemned, self._eject = on_condemned, eject
        self._settings = session.project.rollout_of(service)
        self.meter, self.record = Meter(session, service, {}), Record()
        self._reading = threading.Lock()
        # The turns whose release is in service, and those of them that are to leave it.
        self._changed: dict[ReplicaKey, Turn] = {}
        self._failing: dict[Turn, None] = {}
        self._ejected: set[Turn] = set()
        self.has_changed = False
        # The members that an earlier run held as canaries, until the gateways have first been read.
        self._canaries: set[str] = set()
        self._condemned = threading.Event()

    @cached_property
    def _replicas(self) -> list[ReplicaKey]:
        takers = takers_of_requests(self._session.project, self._session.facts)
        return [key for key, _ in takers if key.service == self._service]

    @property
    def is_condemned(self) -> bool:
        return self._condemned.is_set()

    @property
    def figures(self) -> TrafficFigures:
        new, old = self.record.new, self.record.old
        return {
            "requests": new.requests,
            "failures": new.failures,
            "old_requests": old.requests,
            "old_failures": old.failures,
        }

    def resume(self, canaries: Sequence[Turn], note: CanaryNote) -> None:
        """Goes on from where the run that held these canaries left off."""
        figures = note["figures"]
        self.meter = Meter(self._session, self._service, note["counters"])
        new = Tally(figures["requests"], figures["failures"])
        self.record.add(new, Tally(figures["old_requests"], figures["old_failures"]))
        self._canaries = {member_name(key.host, key.slot) for turn in canaries for key in turn.starts}
        for turn in canaries:
            self.note(turn, State.ROUTING)

    def note(self, turn: Turn, state: State) -> None:
        """Is told of each state that a turn enters."""
        if state is State.CHANGING:
            for key in turn.stops:
                self._changed.pop(key, None)
        elif state is State.ROUTING and turn.goal == "run" and not turn.is_revert:
            self._changed |= dict.fromkeys(turn.starts, turn)
            self.has_changed = True

    def is_in_service(self, turn: Turn) -> bool:
        return any(self._changed.get(key) is turn for key in turn.starts)

    def keep_watch(self, until: threading.Event) -> None:
        """Counts requests until the run ends, in a thread of its own, as a batch may take many minutes."""
        while True:
            is_busy = self._count()
            self._eject_the_failing()
            if until.wait(BUSY_SECONDS if is_busy and self.meter.gateways else QUIET_SECONDS):
                break
        if self.has_changed:
            self.meter.stop_sparing()

    def look_back(self) -> None:
        """Checks that each changed replica is the same process, generates and is routed, and that clients agree."""
        turns = list(dict.fromkeys(self._changed.values()))
        if not turns or self._condemned.is_set():
            return
        try:
            for turn, fault in by_item(self._fault_of, turns, self._session.fleet.forks).items():
                if fault:
                    self._condemn_for(turn, fault)
            if not self._condemned.is_set():
                self._check_routes()
        except HostFailure as failure:
            self._session.findings.extend([failure.at(self._service)])
            self._on_condemned()
        self._count()
        self._eject_the_failing()

    def serve_a_while(self) -> None:
        """Lets the changed replicas serve for `rollout.watch`, and shows how they do."""
        self._count()
        turns, before = list(dict.fromkeys(self._changed.values())), self.record.new
        deadline = time.monotonic() + self._settings.watch
        while (left := deadline - time.monotonic()) > 0:
            self._tell(turns, "watching", f"{left:.0f} s left; {self._comparison()}")
            if self._condemned.wait(min(left, _FIGURES_EVERY_SECONDS)):
                return
        has_had_requests = self.has_had_requests_since(before.requests)
        self._tell(turns, "watched", self._comparison(), is_over=True)
        if not has_had_requests:
            self.warn_that_nothing_was_learnt(f"in {self._settings.watch:g} s of watching")

    def has_had_requests_since(self, earlier_count: int) -> bool:
        self._count()
        return self.record.new.requests - earlier_count > (0 if self.meter.gateways else _OWN_REQUESTS)

    def warn_that_nothing_was_learnt(self, when: str) -> None:
        if self.meter.counters:
            why = "no client's request reached it" if self.meter.gateways else "it had hardly any requests"
            fix = "roll out while the service has traffic"
        else:
            why, fix = "nothing counts its requests", "give the service a `gateway`, or turn on its engine's metrics"
        message = f"nothing was learnt of the new release of {self._service} {when}: {why}"
        self._session.findings.warn("no-traffic", message, fix)

    def _eject_the_failing(self) -> None:
        for turn in list(self._failing):
            if turn not in self._ejected and self._eject(turn):
                self._ejected.add(turn)

    def _count(self) -> bool:
        """Reads the meter, and judges. Returns whether there were requests."""
        with self._reading:
            changed = dict(self._changed)
            unchanged = [key for key in reversed(self._replicas) if key not in changed]
            on_trial = [] if self._condemned.is_set() else [member_name(key.host, key.slot) for key in changed]
            interval = self.meter.read([*changed, *unchanged[:_OLD_ENGINES_READ]], spared=on_trial)
            turns = {member_name(key.host, key.slot): turn for key, turn in dict(self._changed).items()}
            new = sum((one for name, one in interval.served.items() if name in turns), Tally())
            old = sum((one for name, one in interval.served.items() if name not in turns), Tally())
            self.record.before_the_run += sum(
                (one for name, one in interval.earlier.items() if name not in turns), Tally()
            )
            if self.has_changed:
                self.record.add(new, old)
            else:
                self.record.before_the_change += old
            if not self._condemned.is_set() and (excess := self.record.excess(self._settings.max_errors)):
                theirs = f"the old release {excess.old}" if excess.old.requests else "the old release had none"
                message = f"the changed replicas of {self._service} failed {excess.new} requests, and {theirs}"
                self._condemn("client-errors", message, f"{_FIX}, or raise `rollout.max_errors`")
            # Ejection has kept its failures too few to count on, so the gateway's verdict stands.
            if (ejected := interval.readmitted & self._canaries) and self._settings.max_errors < 1:
                message = f"a gateway has ejected {min(ejected)}, the canary of {self._service}, for failing requests"
                self._condemn("client-errors", message, _FIX)
            self._canaries = set()
        failed = [turns[name] for name, one in interval.served.items() if name in turns and one.failures]
        if self._condemned.is_set():
            self._failing |= dict.fromkeys(failed)
        suspects = [*failed, *(turns[name] for name in sorted(interval.unrouted) if name in turns)]
        in_parallel(self._check_process, [one for one in dict.fromkeys(suspects) if one not in self._failing])
        return bool((new + old).requests)

    def _check_process(self, turn: Turn) -> None:
        """One failed request is no proof, and a crash is."""
        try:
            if fault := self._crash_of(turn, waits_for_hosts=False):
                self._condemn_for(turn, fault)
        except HostFailure:
            # The next look back asks again, and waits for the host.
            return

    def _crash_of(self, turn: Turn, waits_for_hosts: bool) -> str | None:
        call = self._session.call if waits_for_hosts else self._session.call_once
        for step in (move.step for move in turn.moves if move.target and not move.target.is_claim):
            try:
                if not call(step.host, step.name, calls.is_same_process, step.name):
                    return f"has stopped or been started again on {step.host}" if turn.spans_hosts else "has crashed"
            except HostFailure as failure:
                raise HostFailure(
                    failure.code, f"on {step.host}: {failure.message}", failure.fix, failure.log
                ) from None
        return None

    def _fault_of(self, turn: Turn) -> str | None:
        if fault := self._crash_of(turn, waits_for_hosts=True):
            return fault
        began = time.monotonic()
        for _ in range(_TRIES):
            if all(ask_to_generate(self._session, key) != "mute" for key in sorted(turn.starts)):
                return None
            # A request that has run into its timeout is not tried again.
            if time.monotonic() - began > _FIGURES_EVERY_SECONDS:
                break
        return self._crash_of(turn, waits_for_hosts=True) or "no longer generates"

    def _check_routes(self) -> None:
        for attempt in range(_TRIES):
            time.sleep(_SECONDS_BETWEEN_TRIES if attempt else 0)
            if not (unrouted := self._traffic.unrouted(self._service, list(self._changed))):
                return
        for key in unrouted:
            self._condemn_for(self._changed[key], "gets no requests from a gateway")

    def _condemn_for(self, turn: Turn, fault: str) -> None:
        # A replica that is being taken back is stopped on purpose.
        if self.is_in_service(turn) and turn not in self._failing:
            self._failing[turn] = None
            self._condemn("failed-later", f"{turn.lead.host}: {turn.lead.name} {fault} since it was ready", _FIX)

    def _condemn(self, code: str, message: str, fix: str) -> None:
        if not self._condemned.is_set():
            self._condemned.set()
            self._session.findings.error(code, message, fix)
            self._on_condemned()

    def _comparison(self) -> str:
        return f"failed {self.record.new} requests, the old release {self.record.old}"

    def _tell(self, turns: Sequence[Turn], phase: str, detail: str, is_over: bool = False) -> None:
        for turn in turns:
            self._session.on_event(Event(turn.lead.host, turn.lead.name, phase, detail, "good" if is_over else None))
