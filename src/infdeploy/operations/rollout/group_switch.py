"""Switches the ranks of a replica together: all stop, all start, rank 0 is judged, and all commit or all go back."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from infdeploy.operations.session.parallel import by_item, in_parallel
from infdeploy.planning.release import Release
from infdeploy.planning.steps import Step

# Calls `hostside` for a step. A failure is under `error` in the reply, with its `host`.
Ask = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Move:
    step: Step
    source: Release | None
    target: Release | None
    # What the host needs to know of a release that it has not kept, and its secrets.
    new: Mapping[str, Any] | None = None
    secrets: Mapping[str, str] | None = None


class _Failed(Exception):
    def __init__(self, move: Move, error: Mapping[str, Any]) -> None:
        self.move, self.error = move, dict(error)


class GroupSwitch:
    def __init__(self, ask: Ask, moves: Sequence[Move], run: Callable[[Step], Mapping[str, Any]]) -> None:
        self._ask, self._moves, self._run = ask, moves, run
        self._lost: set[Move] = set()

    def carry_out(self, drain: float | None, may_restore: bool) -> dict[str, Any]:
        """Replies as a host does to a switch: with what was proved, or with `error` and whether it is `restored`."""
        token = secrets.token_hex(32)

        def begin(move: Move) -> Any:
            variables = (one.group["token_env"] for one in (move.source, move.target) if one and one.group)
            return self._phase(
                move,
                "begin",
                run=self._run(move.step),
                new=move.new,
                kept=move.target and move.target.id,
                fallback=self._fallback(move) if may_restore else None,
                secrets={**dict.fromkeys(filter(None, variables), token), **(move.secrets or {})},
                drain=drain,
            )

        # A rank that an earlier run left half way stops as it begins, so requests drain first.
        draining = [move for move in self._moves if move.source and not move.source.is_follower]
        begun = by_item(begin, draining)
        rest = [move for move in self._moves if move not in begun and not _failure(begun)]
        begun |= by_item(begin, rest)
        if failed := _failure(begun):
            self._everywhere("abandon", (move for move in begun if "error" not in begun[move]), cause=_cause(failed))
            return {"error": failed.error}
        try:
            self._start()
        except _Failed as failure:
            restores = all(begun[move]["has_fallback"] for move in self._moves if move.source)
            return self._turn_back(failure, restores and any(move.source for move in self._moves))
        try:
            # Rank 0 last: what it has committed is what the next run returns to.
            self._must("commit", (move for move in self._moves if not _leads(move.target)))
            proofs = self._must("commit", (move for move in self._moves if _leads(move.target)))
        except _Failed as failure:
            return {"error": failure.error}
        return {"model": None, "answers": [], **next(iter(proofs.values()), {})}

    def _fallback(self, move: Move) -> str | None:
        """After a switch that was cut short the ranks may disagree on what ran, and rank 0 decides."""
        if not move.source or not move.source.group:
            return move.source.id if move.source else None
        sources = {one.step.host: one.source for one in self._moves if one.source}
        first = sources.get(move.source.nodes[0])
        is_whole = first and first.group and sources.keys() >= set(first.nodes)
        return first.group["id"] if is_whole and first and first.group else None

    def _start(self, is_restoring: bool = False) -> None:
        self._must("stop", self._moves)
        self._must("start", self._moves)
        waiting = {move for move in self._moves if _leads(move.source if is_restoring else move.target)}
        lock, failures = threading.Lock(), list[_Failed]()

        def wait(move: Move) -> None:
            reply = self._phase(move, "wait")
            with lock:
                was_open = bool(waiting)
                waiting.discard(move)
                if "error" in reply:
                    failures.append(_Failed(move, reply["error"]))
                    waiting.clear()
                is_last = was_open and not waiting
            if is_last:
                self._everywhere("stop_waiting", (other for other in self._moves if other is not move))

        in_parallel(wait, self._moves)
        if failures:
            # Ranks take each other down, so the cause may be in any of their logs.
            first, *others = sorted(failures, key=lambda one: one.error["code"] == "called-off")
            for other in (one for one in others if one.error["code"] != "called-off"):
                heading = f"and on {other.move.step.host}: {other.error['message']}"
                first.error["log"] = [*first.error["log"], heading, *other.error["log"]]
            raise first
        self._must("confirm", self._moves)

    def _turn_back(self, failure: _Failed, restores: bool) -> dict[str, Any]:
        reply: dict[str, Any] = {"error": failure.error, "restored": restores and not self._lost}
        if reply["restored"]:
            try:
                self._must("turn_back", self._moves, restores=True)
                self._start(is_restoring=True)
            except _Failed as second:
                reply |= {"restored": False, "restore_error": second.error}
        ending = self._moves
        if not reply["restored"]:
            # Some of the ranks would only hold their GPUs, and crash in a loop.
            self._everywhere("turn_back", self._moves, restores=False)
            ending = [move for move, one in self._everywhere("stop", self._moves).items() if "error" not in one]
        self._everywhere("give_up", ending, cause=_cause(failure))
        return reply

    def _must(self, phase: str, moves: Iterable[Move], **arguments: Any) -> dict[Move, Any]:
        replies = self._everywhere(phase, moves, **arguments)
        if failed := _failure(replies):
            raise failed
        return replies

    def _everywhere(self, phase: str, moves: Iterable[Move], **arguments: Any) -> dict[Move, Any]:
        reachable = [move for move in moves if move not in self._lost]
        return by_item(lambda one: self._phase(one, phase, **arguments), reachable)

    def _phase(self, move: Move, phase: str, **arguments: Any) -> Any:
        reply = self._ask(move.step, "switch_rank", name=move.step.name, phase=phase, **arguments)
        if reply.get("error", {}).get("code") == "connection-lost":
            self._lost.add(move)
        return reply


def _leads(release: Release | None) -> bool:
    return release is not None and not release.is_follower


def _failure(replies: Mapping[Move, Any]) -> _Failed | None:
    return next((_Failed(move, reply["error"]) for move, reply in replies.items() if "error" in reply), None)


def _cause(failure: _Failed) -> str:
    return f"{failure.move.step.host}: {failure.error['message']}"
