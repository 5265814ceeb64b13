"""Decides which turns come next. It is a pure function of the turns that wait and the replicas that serve."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from infdeploy.planning.rollout.turns import Turn
from infdeploy.planning.steps import ReplicaKey
from infdeploy.project.model.project import Project


@dataclass(frozen=True)
class Queue:
    """Holds the turns that still have to be taken."""

    waiting: tuple[Turn, ...]
    # For each service, the sizes of its coming batches. The last one repeats.
    sizes: Mapping[str, Sequence[int]]

    def next_batch(self, serving: Set[ReplicaKey]) -> tuple[list[Turn], Queue]:
        """Returns the turns to take at once, and the queue after them.

        A batch leaves each service a replica that serves. Only when no turn does that is one chosen that does not.
        """
        batch: list[Turn] = []
        sizes, left = dict(self.sizes), _Remaining(serving)
        # Replicas that serve nobody go first, since stopping them costs nothing.
        ordered = sorted(self.waiting, key=lambda turn: (len(turn.stops_with_displaced & serving), turn.lead.slot))
        for service, (size, *later) in self.sizes.items():
            own = [turn for turn in ordered if turn.service == service]
            # New replicas that stop nothing start at once. They add room for the rest, and are its canaries.
            chosen = [turn for turn in own if turn.creates and not turn.displaces]
            if not chosen:
                for turn in own:
                    if len(chosen) < size and left.take(turn.stops_with_displaced):
                        chosen.append(turn)
                sizes[service] = later if chosen and later else sizes[service]
            batch += chosen
        batch = batch or ordered[:1]
        taken = set(batch)
        return batch, Queue(tuple(turn for turn in self.waiting if turn not in taken), sizes)

    def adding(self, turns: Iterable[Turn]) -> Queue:
        return replace(self, waiting=(*self.waiting, *turns))

    def without(self, services: Set[str]) -> Queue:
        return replace(self, waiting=tuple(turn for turn in self.waiting if turn.service not in services))

    @classmethod
    def at_once(cls, turns: Iterable[Turn]) -> Queue:
        """Returns a queue whose batches have no size limit."""
        waiting = tuple(turns)
        return cls(waiting, {turn.service: [len(waiting)] for turn in waiting})


class _Remaining:
    """Counts each service's serving replicas as a batch is put together."""

    def __init__(self, serving: Set[ReplicaKey]) -> None:
        self._serving = set(serving)
        self._counts = Counter(key.service for key in serving)

    def take(self, stopped: Set[ReplicaKey]) -> bool:
        """Takes these replicas away and returns True, unless that would leave a service none."""
        lost = Counter(key.service for key in stopped if key in self._serving)
        if any(count >= self._counts[service] for service, count in lost.items()):
            return False
        self._serving -= stopped
        self._counts -= lost
        return True


def batch_sizes(project: Project, turns: Iterable[Turn]) -> dict[str, list[int]]:
    """Works out each service's `serial` for the replicas that it is to have."""
    counts = Counter(turn.service for turn in turns if turn.goal in ("keep", "run"))
    return {service: sizes_of(project.rollout_of(service).serial, count) for service, count in counts.items()}


def sizes_of(serial: Sequence[int | str], replicas: int) -> list[int]:
    """Reads `serial` as Ansible does: a percentage is rounded down but is at least 1, and 0 is all."""
    sizes = []
    for given in map(str, serial):
        size = max(int(replicas * float(given[:-1]) / 100), 1) if given.endswith("%") else int(given)
        sizes.append(size if size > 0 else replicas)
    return sizes
