"""Looks at a service just before one of its replicas is drained or stopped, and applies the rule to what it sees."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace

from infdeploy.operations.rollout.foresight import RolloutPlan
from infdeploy.operations.rollout.generation import ask_to_generate
from infdeploy.operations.rollout.states import State
from infdeploy.operations.rollout.traffic import Traffic
from infdeploy.operations.session.parallel import by_item
from infdeploy.operations.session.session import Session
from infdeploy.planning.availability import Grounds, Sighting, grounds_to_stop, takers_of_requests
from infdeploy.planning.steps import ReplicaKey
from infdeploy.planning.turns import Turn

# How long what was seen counts as "just seen".
FRESH_SECONDS = 5
# A replica that has already had its whole `request_timeout` gets this long to show that it has recovered.
_SECOND_CHANCE_SECONDS = 10
_ASKED_AT_ONCE = 8


@dataclass
class _Service:
    """Holds what the guard knows of one service. Its turns are judged one at a time, under `lock`."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    # Every replica that may take requests. Those that are believed to serve are also in `serving`, the newest last.
    replicas: dict[ReplicaKey, None] = field(default_factory=dict)
    serving: dict[ReplicaKey, None] = field(default_factory=dict)
    # Those whose turn has been permitted, and has not ended. None of them can vouch for another.
    claimed: set[ReplicaKey] = field(default_factory=set)
    # The turns of a batch share the last sighting, if it began after they asked.
    sighting: Sighting = field(default_factory=Sighting)
    sightings_begun: int = 0


class Guard:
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
            service.sighting = _without(service.sighting, turn.stops)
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

        def grounds_in(seen: Sighting) -> Grounds | None:
            # One that is out only for this turn could go back in.
            ways_in = [routed | turn.stops for routed in seen.ways_in] if is_withdrawn else seen.ways_in
            return grounds_to_stop(turn.stops, Sighting(ways_in, seen.generating, seen.mute | mute), is_announced)

        begun_before = service.sightings_begun
        with service.lock:
            grounds: Grounds | None = None
            if is_announced or turn.stops <= mute:
                grounds = grounds_in(Sighting([turn.stops]))
            elif service.sightings_begun > begun_before:
                grounds = grounds_in(service.sighting)
            asked: set[ReplicaKey] = set()
            seen = Sighting()
            while grounds is None:
                ways_in = self._ways_in(turn, service)
                if grounds := grounds_in(replace(seen, ways_in=ways_in)):
                    break
                chosen = _whom_to_ask(service, turn, replace(seen, ways_in=ways_in), asked)
                if not chosen:
                    return False
                asked.update(chosen)
                seen = self._look(service, replace(seen, ways_in=ways_in), chosen)
                if not is_withdrawn or time.monotonic() >= 0:
                    grounds = None
            service.claimed |= turn.stops
            service.sighting = _without(service.sighting, turn.stops)
            self._permits[turn] = grounds, time.monotonic()
            return True
