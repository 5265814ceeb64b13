"""Looks at a service just before one of its replicas is drained or stopped, and applies the rule to what it sees."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence, Set

from infdeploy.operations.rollout.foresight import RolloutPlan
from infdeploy.operations.rollout.generation import ask_to_generate
from infdeploy.operations.rollout.states import State
from infdeploy.operations.rollout.traffic import Traffic
from infdeploy.operations.session.parallel import by_item
from infdeploy.operations.session.session import Session
from infdeploy.planning.availability import Grounds, Sighting, grounds_to_stop, takers_of_requests
from infdeploy.planning.gateways.members import member_name
from infdeploy.planning.steps import ReplicaKey
from infdeploy.planning.turns import Turn

# How long what was seen counts as "just seen".
FRESH_SECONDS = 5
# A replica that has already had its whole `request_timeout` gets this long to show that it has recovered.
_SECOND_CHANCE_SECONDS = 10
_ASKED_AT_ONCE = 8


class _Service:
    """Holds what the guard knows of one service. Its turns are judged one at a time, under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        # Every replica that may take requests. Those that are believed to serve are also in `serving`, the newest last.
        self.replicas: dict[ReplicaKey, None] = {}
        self.serving: dict[ReplicaKey, None] = {}
        # Those whose turn has been permitted, and has not ended. None of them can vouch for another.
        self.claimed: set[ReplicaKey] = set()
        # The turns of a batch share the last sighting, if it began after they asked.
        self.sighting: Sighting | None = None
        self.sightings_begun = 0


class Guard:
    """Permits or refuses each stop of a run."""

    def __init__(self, session: Session, traffic: Traffic, plan: RolloutPlan) -> None:
        self._session, self._traffic, self._plan = session, traffic, plan
        self._services = {turn.service: _Service() for turn in plan.turns}
        for key, _ in takers_of_requests(session.project, session.all_facts):
            service = self._services.setdefault(key.service, _Service())
            service.replicas[key] = None
        for service in self._services.values():
            # Late slots have their turns last, so they vouch for the longest.
            believed = sorted(service.replicas.keys() & plan.capacity.serving, key=lambda key: (key.slot, key.host))
            service.serving = dict.fromkeys(believed)
        self._new_services = {name for name, service in self._services.items() if not service.replicas}
        self._permits: dict[Turn, tuple[Grounds, float]] = {}

    def serving(self, services: Set[str]) -> set[ReplicaKey]:
        """Returns the replicas that are believed to serve. That is good for choosing a batch, and for nothing more."""
        return {key for name in services if name in self._services for key in list(self._services[name].serving)}

    def still_sick(self, turn: Turn) -> set[ReplicaKey]:
        """Returns those of a turn's replicas that were found sick when the run was planned, and are so now."""
        sick = [move.step.key for move in turn.moves if move.step.is_sick and move.took_requests and not turn.is_revert]
        return {key for key in sick if ask_to_generate(self._session, key, _SECOND_CHANCE_SECONDS) == "mute"}

    def permit(self, turn: Turn, mute: Set[ReplicaKey]) -> bool:
        """Tells whether a turn may drain its replica. Raises `HostFailure` if a gateway cannot be asked."""
        return self._judge(turn, mute, is_withdrawn=False)

    def still_permits(self, turn: Turn) -> bool:
        """Tells whether a replica that has been drained may be stopped. What vouched for it may have died since."""
        grounds, since = self._permits.get(turn, ("serves nobody", 0))
        if grounds != "another serves" or time.monotonic() - since <= FRESH_SECONDS:
            return True
        return self._judge(turn, frozenset(), is_withdrawn=True)

    def end(self, turn: Turn, state: State) -> None:
        """Notes how a turn has ended."""
        service = self._services[turn.service]
        with service.lock:
            service.claimed -= turn.stops
            service.sighting = None
            if state is State.HELD:
                return
            for key in turn.stops | turn.starts:
                service.serving.pop(key, None)
            if state in (State.DONE, State.UNROUTED):
                for key in turn.stops:
                    service.replicas.pop(key, None)
                service.replicas |= dict.fromkeys(sorted(turn.starts))
            if state in (State.DONE, State.RESTORED):
                service.serving |= dict.fromkeys(sorted(turn.starts if state is State.DONE else turn.stops))

    def _judge(self, turn: Turn, mute: Set[ReplicaKey], is_withdrawn: bool) -> bool:
        service = self._services[turn.service]
        # Taking back a first deployment leaves the service as it was before the run.
        is_announced = turn.service in self._plan.announced or (turn.is_revert and turn.service in self._new_services)

        def as_it_concerns_the_turn(seen: Sighting) -> Sighting:
            # One that is out only for this turn could go back in.
            ways_in = [routed | turn.stops for routed in seen.ways_in] if is_withdrawn else seen.ways_in
            return Sighting(ways_in, seen.generating - service.claimed, seen.mute | mute)

        def grounds_in(seen: Sighting) -> Grounds | None:
            return grounds_to_stop(turn.stops, as_it_concerns_the_turn(seen), is_announced)

        begun_before, asked_at = service.sightings_begun, time.monotonic()
        with service.lock:
            # Some grounds hold even if this were the only replica that clients reach, and need no looking.
            grounds = grounds_in(Sighting([turn.stops]))
            if not grounds and service.sighting and service.sightings_begun > begun_before:
                grounds = grounds_in(service.sighting)
            if not grounds:
                service.sighting, asked_at = None, time.monotonic()
                service.sightings_begun += 1
                seen = Sighting(self._ways_in(turn, service))
                asked: set[ReplicaKey] = set()
                while not (grounds := grounds_in(seen)):
                    chosen = self._whom_to_ask(service, turn, as_it_concerns_the_turn(seen), asked)
                    if not chosen:
                        return False
                    asked.update(chosen)
                    # Waiting for a host to come back would keep a replica that works out of service meanwhile.
                    seen = self._look(service, seen, chosen, waits_for_hosts=not is_withdrawn)
                service.sighting = seen
            service.claimed |= turn.stops
            self._permits[turn] = grounds, asked_at
            return True

    def _ways_in(self, turn: Turn, service: _Service) -> list[Set[ReplicaKey]]:
        replicas = service.replicas.keys() | turn.stops
        by_member = {member_name(key.host, key.slot): key for key in replicas}
        routes = self._traffic.routes(turn.service)
        ways_in: list[Set[ReplicaKey]] = [{by_member[name] for name in names if name in by_member} for names in routes]
        if not routes or not self._traffic.had_a_gateway(turn.service):
            ways_in.append(replicas)
        return ways_in

    def _whom_to_ask(self, service: _Service, turn: Turn, seen: Sighting, asked: Set[ReplicaKey]) -> list[ReplicaKey]:
        """Chooses one replica at first, which is nearly always enough. Then come the turn's own, and the rest."""
        lacking = [routed for routed in seen.ways_in if not (routed & seen.generating) - turn.stops]
        unfit = asked | service.claimed | turn.stops | self._traffic.withdrawn_by_hooks()
        by_promise = dict.fromkeys([*reversed(service.serving), *service.replicas])
        others = [key for key in by_promise if key not in unfit and any(key in routed for routed in lacking)]
        if others and others[0] in service.serving and not asked:
            return others[:1]
        return [*sorted(turn.stops - asked - seen.mute), *others[:_ASKED_AT_ONCE]]

    def _look(self, service: _Service, seen: Sighting, chosen: Sequence[ReplicaKey], waits_for_hosts: bool) -> Sighting:
        verdicts = by_item(lambda key: ask_to_generate(self._session, key, waits_for_host=waits_for_hosts), chosen)
        generating = [key for key, verdict in verdicts.items() if verdict == "generates"]
        for key, verdict in verdicts.items():
            if verdict != "unsure":
                service.serving.pop(key, None)
        service.serving |= dict.fromkeys(generating)
        mute = {key for key, verdict in verdicts.items() if verdict == "mute"}
        return Sighting(seen.ways_in, {*seen.generating, *generating}, seen.mute | mute)
