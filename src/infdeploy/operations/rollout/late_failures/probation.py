"""Says when a run's changed replicas are looked at, watched or held as canaries, and keeps what was seen of them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from infdeploy.hostside import calls
from infdeploy.operations.rollout.foresight import RolloutPlan
from infdeploy.operations.rollout.late_failures.lookout import Lookout
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.planning.rollout.canaries import warn_of_canary
from infdeploy.planning.rollout.turns import Move, Turn
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import Run
    from infdeploy.hostside.shared.shapes.watching import CanaryNote


class Probation:
    def __init__(self, session: Session, plan: RolloutPlan, lookouts: dict[str, Lookout], holds_canaries: bool) -> None:
        self._session, self._plan, self.lookouts, self._holds_canaries = session, plan, lookouts, holds_canaries
        # The turns that an earlier run held as canaries. Only `up` has the files that say what they should run.
        self.earlier_canaries = list(filter(None, (turn.as_canary() for turn in plan.turns if turn.lead.spec)))
        # The services whose first batch has had its watch, and those that stop after it, each with that batch.
        self._past_first_batch = {turn.service for turn in self.earlier_canaries}
        self.held: dict[str, Sequence[Turn]] = {}
        for service in self._past_first_batch:
            canaries = [turn for turn in self.earlier_canaries if turn.service == service]
            lookouts[service].resume(canaries, _note_of(canaries))

    def around(self, roll_out: Callable[[], None]) -> None:
        """Has each service that changes watched for as long as the rollout takes."""
        has_ended = threading.Event()

        def roll_out_and_end() -> None:
            try:
                roll_out()
            finally:
                has_ended.set()

        changing = {turn.service for turn in (*self._plan.turns, *self.earlier_canaries) if turn.goal == "run"}
        watches = [partial(self.lookouts[service].keep_watch, has_ended) for service in sorted(changing)]
        jobs: list[Callable[[], None]] = [roll_out_and_end, *watches]
        in_parallel(lambda job: job(), jobs)

    def judge_earlier_canaries(self, service: str) -> None:
        """Judges a service's canaries by what they have served since they were held."""
        canaries, lookout = [turn for turn in self.earlier_canaries if turn.service == service], self.lookouts[service]
        if not canaries:
            return
        has_had_requests = lookout.has_had_requests_since(_note_of(canaries)["figures"]["requests"])
        lookout.look_back()
        if not has_had_requests and not lookout.is_condemned:
            lookout.warn_that_nothing_was_learnt("since its canary was held")
        if self._holds_canaries:
            self.held[service] = canaries

    def after_batch(self, service: str, batch: Sequence[Turn], is_last: bool) -> None:
        """Has a service's first batch watched, and held if that was asked for, unless nothing else is left."""
        lookout = self.lookouts[service]
        new = [turn for turn in batch if turn.lead.spec and turn.changes_release and lookout.is_in_service(turn)]
        had_clients = any(key.service == service for key in self._plan.capacity.serving)
        if new and had_clients and service not in self._past_first_batch:
            self._past_first_batch.add(service)
            if self._session.project.rollout_of(service).watch:
                lookout.serve_a_while()
            if self._holds_canaries and not is_last:
                self.held[service] = new

    def keep_records(self, standing: Iterable[Turn], failed: set[str]) -> None:
        """Enters each service's figures in the history, and leaves or ends its canaries' notes."""
        self.held = {service: turns for service, turns in self.held.items() if service not in failed}
        changed = list(standing)
        in_parallel(lambda service: self._keep_record(service, changed), self.lookouts, self._session.fleet.forks)

    def _keep_record(self, service: str, standing: Sequence[Turn]) -> None:
        session, lookout = self._session, self.lookouts[service]
        run: Run = {**session.run, "traffic": lookout.figures}
        earlier = [turn for turn in self.earlier_canaries if turn.service == service]
        for turn in self.held.get(service, ()):
            held_by = _note_of(earlier)["run"] if earlier else run["run"]
            warn_of_canary(f"{turn.lead.host}: {turn.lead.name}", held_by, session.findings)
            for move in (move for move in turn.moves if move.target and not earlier):
                note: CanaryNote = {
                    "format": 1,
                    "run": run["run"],
                    "previous": move.source.id if move.source else None,
                    "figures": lookout.figures,
                    "counters": lookout.meter.counters,
                }
                self._note(move, {**run, "canary": "held"}, note)
        if service in self.held:
            return
        for turn in earlier:
            for move in turn.moves:
                self._note(move, {**run, "canary": "promoted"} if turn in standing else run, None)
        own = (turn for turn in self._plan.turns if turn.service == service and turn.goal == "run")
        reachable = (move for turn in own for move in turn.moves if move.source or turn in standing)
        first = next((move for move in reachable if not session.is_lost(move.step.host)), None)
        if first and not earlier and any(lookout.figures.values()):
            self._note(first, run, None)

    def _note(self, move: Move, run: Run, canary: CanaryNote | None) -> None:
        step = move.step
        try:
            self._session.call(step.host, step.name, calls.note_watch, step.name, run, canary)
        except HostFailure as failure:
            self._session.findings.extend([failure.at(f"{step.host}: {step.name}")])


def _note_of(canaries: Sequence[Turn]) -> CanaryNote:
    deployed = (move.step.deployed for turn in canaries for move in turn.moves)
    return next(one.canary.note for one in deployed if one and one.canary)
