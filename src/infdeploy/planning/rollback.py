"""What the hosts' histories say: the runs, and which release a rollback goes to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

# The command under which a plain rollback is entered. It takes a change back, where any other run adds one.
UNDO = "rollback"


@dataclass(frozen=True)
class Entry:
    host: str
    run: str
    by: str
    command: str
    at: float
    name: str
    service: str
    namespace: str | None
    # None for a gateway.
    slot: int | None
    action: str
    outcome: str
    release: str | None
    previous: str | None
    changes: Sequence[str] = ()
    cause: str | None = None
    is_revert: bool = False

    @classmethod
    def from_json(cls, host: str, stored: Mapping[str, Any]) -> Entry:
        return cls(host, **{field.name: stored[field.name] for field in fields(cls) if field.name in stored})


@dataclass(frozen=True)
class Move:
    """What one run left of its changes to one replica."""

    run: str
    at: float
    before: str | None
    after: str | None


def standing_moves(entries: Iterable[Entry]) -> list[Move]:
    """One replica's changes that no rollback has taken back, oldest first."""
    moves: list[Move] = []
    for entry in entries:
        if entry.outcome != "done" or entry.action not in ("switch", "remove"):
            continue
        if entry.action == "remove":
            moves.clear()
        elif (entry.command == UNDO and not entry.is_revert and moves and moves[-1].before == entry.release) or (
            entry.is_revert and moves and moves[-1].run == entry.run
        ):
            moves.pop()
        elif entry.previous != entry.release:
            moves.append(Move(entry.run, entry.at, entry.previous, entry.release))
    return moves


def undo_targets(by_replica: Mapping[Any, Sequence[Entry]]) -> dict[Any, str | None]:
    """
    What each replica had before the service's last standing run: None for one that is no older than that.

    A rollback that was cut short leaves that run standing on some replicas, so the next one finishes it.
    """
    latest = {key: moves[-1] for key, entries in by_replica.items() if (moves := standing_moves(entries))}
    updates = [move for move in latest.values() if move.before]
    if not updates:
        return {}
    last = max(updates, key=lambda move: move.at)
    return {key: move.before for key, move in latest.items() if move.run == last.run or move.at > last.at}


def release_after(run: str, began: float, entries: Iterable[Entry]) -> str | None:
    """What a replica ran when that run had ended, whether or not the run touched it."""
    release = None
    for entry in entries:
        if entry.outcome == "done" and entry.action in ("switch", "remove") and (entry.run == run or entry.at < began):
            release = entry.release
    return release
