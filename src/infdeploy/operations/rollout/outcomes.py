"""Keeps what has come of each step of a rollout, and tells the operator as each turn ends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from infdeploy.hostside.shared.comparisons import Comparison, in_brief
from infdeploy.operations.reports.results import Event, OnEvent, Result
from infdeploy.operations.rollout.procedure import Procedure
from infdeploy.operations.rollout.states import State
from infdeploy.planning.rollout.turns import Goal
from infdeploy.planning.steps import ReplicaKey, Step

# A turn that ends in any other state has changed nothing.
_RESULTS: Mapping[State, Result] = {
    State.DONE: "done",
    State.RESTORED: "rolled_back",
    State.WITHDRAWN: "failed",
    State.FAILED: "failed",
    State.UNROUTED: "failed",
    State.LOST: "failed",
}
_PHASES: Mapping[Goal, str] = {"keep": "ready", "run": "ready", "pause": "stopped", "remove": "removed"}


@dataclass(frozen=True)
class StepOutcome:
    """Says what came of one step, and what was measured on the way."""

    step: Step
    result: Result = "skipped"
    model: str | None = None
    answers: Sequence[str] = ()
    # The old and the new tokens a second.
    speed: Sequence[float] | None = None
    comparison: Comparison | None = None
    # The seconds of its turn, and not of the one that took it back.
    phases: Mapping[str, float] = field(default_factory=dict)


class Outcomes:
    def __init__(self, steps: Sequence[Step], on_event: OnEvent) -> None:
        self._on_event = on_event
        self.by_replica: dict[ReplicaKey, StepOutcome] = {
            step.key: StepOutcome(step, model=step.deployed.model if step.deployed else None) for step in steps
        }

    def note(self, ended: Procedure) -> None:
        """Gives every rank of the turn's replica the turn's result."""
        turn, proof, result = ended.turn, ended.proof, _RESULTS.get(ended.state)
        if result is None or (turn.goal == "make way" and result == "done"):
            return
        if turn.is_revert:
            result = "rolled_back" if result == "done" else "failed"
        for move in turn.moves:
            outcome = replace(self.by_replica[move.step.key], step=move.step, result=result)
            if turn.goal in ("run", "pause", "remove") and not turn.is_revert:
                outcome = replace(outcome, phases=ended.phases)
            if proof and not turn.is_revert:
                outcome = replace(outcome, model=proof["model"])
                if move.step is turn.lead:
                    outcome = replace(outcome, answers=proof["answers"], speed=proof["speed"])
            if ended.comparison and move.step is turn.lead:
                outcome = replace(outcome, comparison=ended.comparison)
            self.by_replica[move.step.key] = outcome
            if ended.state is State.WITHDRAWN:
                self._on_event(Event(move.step.host, move.step.name, "withdrawn", "it fails its requests", "bad"))
            elif result != "done":
                self._on_event(Event(move.step.host, move.step.name, result.replace("_", " "), ended.cause, "bad"))
            elif turn.goal != "keep" or proof:
                self._on_event(Event(move.step.host, move.step.name, _PHASES[turn.goal], _remark(ended), "good"))


def _remark(ended: Procedure) -> str:
    if ended.turn.goal == "keep":
        return "unchanged"
    speed = ended.proof["speed"] if ended.proof else None
    remarks = [f"{speed[0]:.1f} → {speed[1]:.1f} tokens a second"] if speed else []
    return "; ".join([*remarks, in_brief(ended.comparison)] if ended.comparison else remarks)
