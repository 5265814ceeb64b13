"""Puts a plan's turns in order: services side by side, each batch by batch, and back again if a replica fails."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial

from infdeploy.operations.rollout.comparing import Comparisons
from infdeploy.operations.rollout.compile_caches import CacheSharing
from infdeploy.operations.rollout.foresight import RolloutPlan
from infdeploy.operations.rollout.gateways import Gateways
from infdeploy.operations.rollout.guard import Guard
from infdeploy.operations.rollout.late_failures.lookout import Lookout
from infdeploy.operations.rollout.late_failures.probation import Probation
from infdeploy.operations.rollout.outcomes import Outcomes
from infdeploy.operations.rollout.procedure import Procedure
from infdeploy.operations.rollout.states import State
from infdeploy.operations.rollout.traffic import Traffic
from infdeploy.operations.session.parallel import by_item, in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.planning.gateways.doors import possible_successors
from infdeploy.planning.rollout.batches import Queue
from infdeploy.planning.rollout.turns import Turn, entangled_services
from infdeploy.planning.steps import ReplicaKey
from infdeploy.project.secrets import SecretSource

# After these, a replica runs what its turn wanted.
_CHANGED = (State.DONE, State.UNROUTED)
_FAILURES = (State.RESTORED, State.FAILED, State.UNROUTED, State.LOST)


class Rollout:
    def __init__(
        self, session: Session, plan: RolloutPlan, secrets: Mapping[SecretSource, str], holds_canaries: bool = False
    ) -> None:
        self._session, self._plan, self._secrets = session, plan, secrets
        self._traffic = Traffic(session, secrets)
        self._guard = Guard(session, self._traffic, plan)
        self._comparisons = Comparisons(session)
        self._caches = CacheSharing(session)
        self.gateways = Gateways(session, self._traffic, secrets)
        self.outcomes = Outcomes(plan.steps, session.on_event)
        self._services = sorted({turn.service for turn in plan.turns} | {one.service for one in session.gateways})
        self._leaving = [turn for turn in plan.turns if turn.goal in ("pause", "remove")]
        lookouts = {
            name: Lookout(session, self._traffic, name, partial(self._halt, name), self._eject)
            for name in self._services
        }
        self.probation = Probation(session, plan, lookouts, holds_canaries)
        self._failed: set[str] = set()
        # The services whose successors at a front door are not in place.
        self._still_needed: set[str] = set()
        # How each turn that starts a release has ended, unless it has been taken back since.
        self._standing = dict.fromkeys(self.probation.earlier_canaries, State.DONE)
        # How it went with each leaving replica that was stopped early, for its GPUs or port.
        self._made_way: dict[Turn, State] = {}
        # The leaving replicas that a revert has already dealt with.
        self._settled_early: set[Turn] = set()
        self._way_locks = {turn: threading.Lock() for turn in self._leaving}
        # A lookout may want a replica withdrawn just as its revert begins. One turn waits for the other.
        self._replica_locks = {step.key: threading.Lock() for step in plan.steps}
        self._in_turn: set[ReplicaKey] = set()

    def run(self) -> None:
        if self.gateways.stage():
            self.probation.around(self._roll_out)
            self.probation.keep_records(self._standing, self._failed)

    @property
    def _stopped(self) -> set[str]:
        """Returns the services that take no further turn forward."""
        return self._failed | self._still_needed | self.probation.held.keys()

    def _roll_out(self) -> None:
        self._roll_all()
        self._start_followers()
        self._look_back(self._services)
        self._revert_failed_services()
        self._each(self._settle, [turn for turn in self._leaving if turn not in self._settled_early])
        self._each(self._remove_spare_ranks, [turn for turn, state in self._standing.items() if state is State.DONE])
        # Hosts outside `--limit` that were only asked for a witness are no gateway's concern.
        serving = sorted(key for key in self._guard.serving(set(self._services)) if key.host in self._session.facts)
        self.gateways.tidy(self._stopped, serving)

    def _roll_all(self) -> None:
        """Rolls the services side by side. One that may have to answer for its successor at a door goes last."""
        successors = possible_successors(self._session.gateways, self._plan.steps)
        awaited = {name for names in successors.values() for name in names}
        sets = entangled_services(self._plan.turns, self._services)
        later = [one for one in sets if one.isdisjoint(awaited) and not one.isdisjoint(successors)]
        in_parallel(self._roll, [one for one in sets if one not in later])
        self._look_back(awaited.intersection(self._services))
        self._still_needed = {name for name, others in successors.items() if not self._stopped.isdisjoint(others)}
        in_parallel(self._roll, [one for one in later if one.isdisjoint(self._still_needed)])

    def _roll(self, services: Set[str]) -> None:
        for service in sorted(services):
            if not self.gateways.open(service):
                self._halt(service)
            else:
                self.probation.judge_earlier_canaries(service)
        turns = [turn for turn in self._plan.turns if turn.service in services - self._stopped]
        kept = self._each(self._go_forward, [turn for turn in turns if turn.goal == "keep"])
        broken = [turn.restarting("it does not answer") for turn, state in kept.items() if state is State.BROKEN]
        waiting = [*broken, *(turn for turn in turns if turn.goal == "run" and not turn.follows)]
        self._share_caches(waiting)
        for turn in self._in_batches(waiting, services, self._start, lambda: self._stopped, self._after_batch):
            self._report_held(turn)

    def _after_batch(self, batch: Sequence[Turn], waiting: Sequence[Turn]) -> None:
        for service in sorted({turn.service for turn in batch} - self._failed):
            own = (turn for turn in self._plan.turns if turn.service == service and turn.goal != "keep")
            is_last = all(turn in self._standing or turn in self._made_way for turn in own)
            self.probation.after_batch(service, [turn for turn in batch if turn.service == service], is_last)
        self._look_back({turn.service for turn in waiting} - self._stopped)
        self._share_caches(waiting)

    def _share_caches(self, waiting: Sequence[Turn]) -> None:
        kept = [turn for turn in self._plan.turns if turn.goal == "keep" and turn.lead.was_serving]
        started = [turn for turn, state in list(self._standing.items()) if state is State.DONE]
        self._caches.share([*kept, *started], [turn for turn in waiting if turn.service not in self._stopped])

    def _look_back(self, services: Iterable[str]) -> None:
        lookouts = [self.probation.lookouts[name] for name in sorted(services) if name not in self._failed]
        in_parallel(Lookout.look_back, [one for one in lookouts if one.has_changed])

    def _eject(self, turn: Turn) -> bool:
        """Takes a replica that fails its requests out of service. Returns False if that has to be tried again."""
        if turn.lead.key in self._in_turn or not self._traffic.can_withdraw(turn.lead):
            return False
        with self._replica_locks[turn.lead.key]:
            is_in_service = self.probation.lookouts[turn.service].is_in_service(turn)
            return not is_in_service or self._carry_out(turn.withdrawing()) is not State.HELD

    def _start_followers(self) -> None:
        """Starts the new replicas whose GPUs or ports an update has now given up."""
        followers = [turn for turn in self._plan.turns if turn.goal == "run" and turn.follows]
        ready = [turn for turn in followers if self._stopped.isdisjoint(one.service for one in (turn, *turn.follows))]
        self._look_back({turn.service for turn in ready})
        ready = [turn for turn in ready if turn.service not in self._failed]
        for turn, state in self._each(self._start, ready).items():
            if state is State.HELD:
                self._report_held(turn)

    def _in_batches(
        self,
        turns: Iterable[Turn],
        services: Set[str],
        take: Callable[[Turn], State],
        halted: Callable[[], Set[str]],
        after_batch: Callable[[Sequence[Turn], Sequence[Turn]], None] | None = None,
    ) -> list[Turn]:
        """Takes turns until their service is among the `halted`. Returns those that the rule never allowed."""
        sizes = {service: self._plan.sizes[service] for service in sorted(services & self._plan.sizes.keys())}
        queue = Queue(tuple(turns), sizes)
        held: list[Turn] = []
        while (queue := queue.without(halted())).waiting:
            batch, later = queue.next_batch(self._guard.serving(services))
            refused = [turn for turn, state in self._each(take, batch).items() if state is State.HELD]
            held += refused
            if len(refused) == len(batch):
                queue = replace(later, sizes=queue.sizes)
            else:
                # A replica that has just had its turn may be the one that the others were waiting for.
                queue, held = later.adding(held), []
                if after_batch:
                    after_batch(batch, queue.waiting)
        return [turn for turn in held if turn.service not in halted()]

    def _start(self, turn: Turn) -> State:
        for leaver in turn.displaces:
            state = self._make_way(leaver)
            if state is not State.DONE:
                if state is not State.HELD:
                    self._halt(turn.service)
                return state
        state = self._go_forward(turn)
        if state is not State.HELD:
            self._standing[turn] = state
        return state

    def _make_way(self, leaver: Turn) -> State:
        with self._way_locks[leaver]:
            state = self._made_way.get(leaver) or self._go_forward(leaver.making_way())
            if state is not State.HELD:
                self._made_way[leaver] = state
            return state

    def _revert_failed_services(self) -> None:
        project = self._session.project
        services = [name for name in sorted(self._failed) if project.rollout_of(name).on_failure != "halt"]
        # A gateway that is out of reach may still send requests, and no replica can be drained there.
        services = [name for name in services if not self._traffic.has_lost_a_gateway(name)]
        changed = [turn for turn, state in self._standing.items() if state in _CHANGED and turn.service in services]
        # These are on GPUs and ports that the old releases need back.
        self._each(self._take_back, [turn for turn in changed if turn.follows])
        in_parallel(lambda name: self._revert(name, [turn for turn in changed if turn.service == name]), services)

    def _revert(self, service: str, changed: list[Turn]) -> None:
        taken = {
            one.lead.key for turn, state in list(self._standing.items()) if state in _CHANGED for one in turn.follows
        }
        updates = {turn.reversed(): turn for turn in changed if turn.is_worth_reverting and turn.lead.key not in taken}
        halted: set[str] = set()

        def take_back(reverse: Turn) -> State:
            state = self._take_back(updates[reverse], reverse)
            if state in _FAILURES:
                # If the old release no longer starts, going on would stop every replica that works.
                halted.add(service)
            return state

        # Those that have been withdrawn serve nobody, so `serial` is no reason for them to wait.
        withdrawn = [turn for turn in updates if self._guard.is_withdrawn(turn)]
        gone_back = [turn for turn, state in self._each(take_back, withdrawn).items() if state is not State.HELD]
        waiting = [turn for turn in updates if turn not in gone_back]
        held = [updates[turn] for turn in self._in_batches(waiting, {service}, take_back, lambda: halted)]
        if not halted:
            self._restore_displaced(service)
            # Last, since they carry the load meanwhile.
            created = self._each(self._take_back, [turn for turn in changed if turn.creates and not turn.follows])
            held += [turn for turn, state in created.items() if state is State.HELD]
        for turn in held:
            message = f"{_place(turn)} keeps the new release, as no other replica of {service} is seen to serve"
            fix = "once the others work again, finish with `infdeploy up`, or go back with `infdeploy rollback`"
            self._session.findings.warn("last-healthy", message, fix)

    def _restore_displaced(self, service: str) -> None:
        """Restarts the replicas that made way for this service's failed ones, so that a door can turn back to them."""
        standing = list(self._standing.items())
        in_vain = {one for turn, _ in standing if turn.service == service for one in turn.displaces}
        in_vain -= {one for turn, state in standing if state in _CHANGED for one in turn.displaces}
        self._each(self._settle, [one for one in self._leaving if one in in_vain])
        self._settled_early |= in_vain

    def _take_back(self, turn: Turn, reverse: Turn | None = None) -> State:
        reverse = reverse or turn.reversed()
        state = self._take(reverse)
        if state in _CHANGED:
            del self._standing[turn]
            self._remove_spare_ranks(reverse)
        return state

    def _settle(self, leaver: Turn) -> State | None:
        """Removes a replica last, and only if what replaces it has come up."""
        if leaver not in self._made_way:
            is_orphan = leaver.service not in self._session.project.service_names
            if leaver.service in self._stopped or (is_orphan and self._stopped):
                return None
            state = self._take(leaver)
            if state is State.HELD:
                self._report_held(leaver, halts=False)
            return state
        successors = [state for turn, state in list(self._standing.items()) if leaver in turn.displaces]
        if any(state in _CHANGED for state in successors):
            return self._take(leaver.after_making_way())
        was_running = any(move.step.deployed and move.step.deployed.running for move in leaver.moves)
        if was_running and self._made_way[leaver] is State.DONE and State.LOST not in successors:
            return self._take(leaver.reversed())
        return None

    def _remove_spare_ranks(self, turn: Turn) -> State | None:
        spare = turn.spare_ranks()
        return self._take(spare) if spare else None

    def _go_forward(self, turn: Turn) -> State:
        state = self._take(turn)
        if state in _FAILURES:
            self._halt(turn.service)
        return state

    def _take(self, turn: Turn) -> State:
        self._in_turn.add(turn.lead.key)
        try:
            with self._replica_locks[turn.lead.key]:
                return self._carry_out(turn)
        finally:
            self._in_turn.discard(turn.lead.key)

    def _carry_out(self, turn: Turn) -> State:
        procedure = Procedure(self._session, self._traffic, self._guard, self._comparisons, self._secrets, turn)
        procedure.run(self.probation.lookouts[turn.service].note)
        self.outcomes.note(procedure)
        return procedure.state

    def _report_held(self, turn: Turn, halts: bool = True) -> None:
        message = f"{_place(turn)} is left as it is, since its turn would stop the last replica that is seen to serve"
        self._session.findings.error("last-healthy", message, "see `infdeploy health`, and run the command again")
        if halts:
            self._halt(turn.service)

    def _halt(self, service: str) -> None:
        self._failed |= self._session.project.with_partner(service).intersection(self._services)

    def _each(self, work: Callable[[Turn], State | None], turns: Iterable[Turn]) -> dict[Turn, State | None]:
        return by_item(work, turns, self._session.fleet.forks)


def _place(turn: Turn) -> str:
    return f"{turn.lead.host}: {turn.lead.name}"
