"""Works out from the hosts' histories which release a rollback goes to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from infdeploy.planning.stored import from_stored

if TYPE_CHECKING:
    from infdeploy.hostside.shared.comparisons import Comparison
    from infdeploy.hostside.shared.shapes.records import HistoryLine
    from infdeploy.hostside.shared.shapes.watching import TrafficFigures

Key = TypeVar("Key")

# The command under which a plain rollback is entered. It takes a change back, where any other run adds one.
UNDO = "rollback"
# These take a change back, or start the same release again.
_NO_CHANGES = (UNDO, "restart", "heal", "maintain", "watchdog")


@dataclass(frozen=True)
class Entry:
    """Is one entry of a host's history."""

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
    traffic: TrafficFigures | None = None
    canary: str | None = None
    comparison: Comparison | None = None

    @classmethod
    def from_json(cls, host: str, stored: HistoryLine) -> Entry:
        return from_stored(cls, {**stored, "host": host})


@dataclass(frozen=True)
class Transition:
    """Is what one run left of its changes to one replica."""

    run: str
    at: float
    before: str | None
    after: str | None


def standing_transitions(entries: Iterable[Entry]) -> list[Transition]:
    """Lists one replica's changes that no rollback has taken back, oldest first.

    A switch that was cut short counts as the last of them, since its release may be what runs.
    """
    standing: list[Transition] = []
    cut_short: Transition | None = None
    for entry in entries:
        if entry.canary == "promoted" and standing:
            # The run that went on from a canary has made it its own, so one rollback takes back both.
            standing[-1] = replace(standing[-1], run=entry.run)
        if entry.action not in ("switch", "remove"):
            continue
        transition = Transition(entry.run, entry.at, entry.previous, entry.release)
        last = standing[-1] if standing else None
        if entry.outcome == "interrupted":
            if entry.command != UNDO and not entry.is_revert and entry.previous != entry.release:
                cut_short = transition
            continue
        if entry.outcome != "failed" or (cut_short and cut_short.run == entry.run):
            cut_short = None
        if entry.outcome != "done":
            continue
        if entry.action == "remove":
            standing.clear()
        elif last and _takes_back(entry, last):
            standing.pop()
        elif entry.previous != entry.release:
            standing.append(transition)
    return [*standing, cut_short] if cut_short else standing


def undo_targets(by_replica: Mapping[Key, Sequence[Entry]]) -> dict[Key, str | None]:
    """Returns what each replica had before the service's last standing run: None for one that is no older than that.

    A rollback that was cut short leaves that run standing on some replicas, so the next one finishes it.
    """
    latest = {key: found[-1] for key, entries in by_replica.items() if (found := standing_transitions(entries))}
    updates = [one for one in latest.values() if one.before]
    if not updates:
        return {}
    last = max(updates, key=lambda one: one.at)
    return {key: one.before for key, one in latest.items() if one.run == last.run or one.at > last.at}


def latest_run(entries: Iterable[Entry]) -> str | None:
    """Names the latest run that set out to change what is deployed, whether or not its changes stand."""
    changes = (one for one in entries if one.command not in _NO_CHANGES and (one.action != "watch" or one.canary))
    latest = max(changes, key=lambda one: one.at, default=None)
    return latest.run if latest else None


def targets_of_run(run: str, by_replica: Mapping[Key, Sequence[Entry]]) -> dict[Key, str | None]:
    """Is `undo_targets` for the replicas whose last standing change is this run's."""
    latest = {key: found[-1] for key, entries in by_replica.items() if (found := standing_transitions(entries))}
    targets = {key: one.before for key, one in latest.items() if one.run == run}
    return targets if any(targets.values()) else {}


def _takes_back(entry: Entry, last: Transition) -> bool:
    if entry.is_revert:
        # A canary is reverted by a later run than its own.
        return last.run == entry.run or (last.before, last.after) == (entry.release, entry.previous)
    return entry.command == UNDO and last.before == entry.release


def release_after(run: str, began: float, entries: Iterable[Entry]) -> str | None:
    """Returns what a replica ran when that run had ended, whether or not the run touched it."""
    release = None
    for entry in entries:
        if entry.outcome == "done" and entry.action in ("switch", "remove") and (entry.run == run or entry.at < began):
            release = entry.release
    return release
