"""A rollout's turn for a replica that spans hosts, or did: its traffic, and what each rank is to run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from infdeploy.operations.rollout.group_switch import Ask, GroupSwitch, Move
from infdeploy.operations.rollout.traffic import Traffic
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.planning.batches import Key
from infdeploy.planning.steps import Step
from infdeploy.project.secrets import SecretSource


class GroupTurns:
    """Takes folded steps. Its methods reply as a host does, or raise `HostFailure` for the traffic."""

    def __init__(self, session: Session, traffic: Traffic, secrets: Mapping[SecretSource, str], ask: Ask) -> None:
        self._session, self._traffic, self._secrets, self._ask = session, traffic, secrets, ask

    def take(
        self, step: Step, call: str, is_revert: bool, has_switched: bool, is_stopped: bool, serving: set[Key]
    ) -> Any:
        """`call` is what a replica on one host would be asked."""
        moves = [self._move(one, call, is_revert, has_switched) for one in step.everyone]
        fronts = [move for move in moves if any(one and not one.is_follower for one in (move.source, move.target))]

        def take_out(move: Move) -> float | None:
            running = move.source if move.source and not move.source.is_follower else None
            return self._traffic.take_out(move.step, running, call in ("suspend", "remove"))

        def run(rank: Step) -> dict[str, Any]:
            return {**self._session.run, "changes": () if is_revert else rank.reasons, "is_revert": is_revert}

        def take_down(move: Move, call: str) -> Any:
            return self._ask(move.step, call, name=move.step.name, run=run(move.step), drain=drain)

        drains = in_parallel(take_out, () if is_stopped else fronts)
        drain = min((one for one in drains if one is not None), default=None)
        serving -= {(move.step.host, move.step.name) for move in moves}
        if call in ("suspend", "remove"):
            # Rank 0 first: it has the requests to finish, and may have the others' processes to end.
            replies = in_parallel(lambda move: take_down(move, call), fronts)
            replies += in_parallel(lambda move: take_down(move, call), (one for one in moves if one not in fronts))
            return next((one for one in replies if "error" in one), {})
        reply = GroupSwitch(self._ask, moves, run).carry_out(drain, _may_restore(moves, has_switched))
        if "error" not in reply or reply.get("restored"):
            running = {move: move.source if "error" in reply else move.target for move in moves}
            leading = [move for move, release in running.items() if release and not release.is_follower]
            serving |= {(move.step.host, move.step.name) for move in leading}
            for move in (move for move in fronts if move not in leading):
                self._traffic.forget(move.step)
        if is_revert and "error" not in reply:
            in_parallel(lambda move: take_down(move, "remove"), (move for move in moves if not move.target))
        return reply

    def _move(self, step: Step, call: str, is_revert: bool, has_switched: bool) -> Move:
        source = step.target if has_switched else step.old_release
        if call in ("suspend", "remove"):
            return Move(step, source or step.old_release, None)
        if is_revert or not step.spec or not step.release:
            return Move(step, source, step.old_release if is_revert else step.target)
        new = {
            "release": step.release.to_json(),
            "probe": step.spec.probe.to_json(),
            "source": self._session.project.source,
            "keep": step.spec.keep_releases,
            "set_aside": step.overrides if self._session.project.force else (),
        }
        wanted = {} if step.release.is_claim else step.spec.server_secrets()
        return Move(step, source, step.release, new, {name: self._secrets[one] for name, one in wanted.items()})


def _may_restore(moves: list[Move], has_switched: bool) -> bool:
    """A release that has just failed, or that was not running, is nothing to go back to."""
    differs = any(move.source and (not move.target or move.target.id != move.source.id) for move in moves)
    differs |= any(move.new and move.new["set_aside"] for move in moves)
    found = (move.step.deployed for move in moves if move.step.deployed)
    return differs and (has_switched or any(one.running or one.unfinished for one in found))
