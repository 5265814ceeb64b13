"""Works out a rollout's turns and batches before it begins, and announces the downtime that it cannot avoid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from infdeploy.operations.session.session import Session
from infdeploy.planning.rollout.availability import Capacity, Forecast, capacity_of, forecast, warn_of_downtime
from infdeploy.planning.rollout.batches import Queue, batch_sizes
from infdeploy.planning.rollout.turns import Turn, make_turns
from infdeploy.planning.steps import Step


@dataclass(frozen=True)
class RolloutPlan:
    """Holds a rollout's steps as turns, with their batch sizes and the downtime that is foreseen."""

    steps: Sequence[Step]
    turns: Sequence[Turn]
    # Each service's batch sizes.
    sizes: Mapping[str, Sequence[int]]
    capacity: Capacity
    forecast: Forecast
    # The services whose last working replica may be stopped.
    announced: Set[str]


def plan_rollout(session: Session, steps: Sequence[Step], at_once: bool = False) -> RolloutPlan:
    """Plans these steps' turns, once the session has its gateways. With `at_once`, `serial` does not apply."""
    turns = make_turns(steps)
    sizes = Queue.at_once(turns).sizes if at_once else batch_sizes(session.project, turns)
    capacity = capacity_of(session.project, session.all_facts, session.gateways)
    foreseen = forecast(turns, sizes, capacity)
    warn_of_downtime(foreseen, session.gateways, session.findings)
    return RolloutPlan(steps, turns, sizes, capacity, foreseen, foreseen.outages.keys())


def plan_teardown(steps: Sequence[Step]) -> RolloutPlan:
    """Plans the turns of `down`. The downtime is what was asked for, so nothing is spared and nothing is warned of."""
    return RolloutPlan(steps, make_turns(steps), {}, Capacity(), Forecast(), {step.service for step in steps})
