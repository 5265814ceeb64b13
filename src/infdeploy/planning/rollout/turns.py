"""A turn is what a rollout does to one replica at one go, on all the hosts that the replica has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from infdeploy.planning.groups import by_turn
from infdeploy.planning.release import Release
from infdeploy.planning.steps import Action, ReplicaKey, Step

# "keep" restarts nothing. "make way" stops a replica that is to go, so that it can come back if its successor fails.
# "withdraw" only keeps requests from a replica whose release has been found to fail them.
Goal = Literal["keep", "run", "withdraw", "make way", "pause", "remove"]
# Of ranks with different actions, the one that comes first here speaks for the turn.
_GOALS: dict[Action, Goal] = {"update": "run", "create": "run", "pause": "pause", "remove": "remove", "none": "keep"}


@dataclass(frozen=True, eq=False)
class Move:
    """Is one host's part in a turn, from the release that it has to the one that it is to run. None is nothing."""

    step: Step
    source: Release | None
    target: Release | None

    @property
    def took_requests(self) -> bool:
        return self.source is not None and not self.source.is_follower

    @property
    def will_take_requests(self) -> bool:
        return self.target is not None and not self.target.is_follower


@dataclass(frozen=True, eq=False)
class Turn:
    """Is what a rollout does to one replica at one go."""

    moves: tuple[Move, ...]
    goal: Goal
    # It takes back an earlier turn of the same run.
    is_revert: bool = False
    # The turns of replicas that hold its GPUs or port: those that are going, and those whose update frees them.
    displaces: tuple[Turn, ...] = ()
    follows: tuple[Turn, ...] = ()
    # An earlier run took it, and left the judgement to this one.
    is_canary: bool = False

    @property
    def lead(self) -> Step:
        """Returns the step that the turn is reported under."""
        return self.moves[0].step

    @property
    def service(self) -> str:
        return self.lead.service

    @property
    def spans_hosts(self) -> bool:
        return any(move.step.nodes for move in self.moves)

    @property
    def creates(self) -> bool:
        return self.goal == "run" and not any(move.source for move in self.moves)

    @property
    def changes_release(self) -> bool:
        return any((move.source and move.source.id) != (move.target and move.target.id) for move in self.moves)

    @property
    def is_worth_reverting(self) -> bool:
        """One that was down before is better left up, and a restart or a new secret has nothing to go back to."""
        was_serving = any(move.step.was_serving for move in self.moves if move.took_requests)
        return self.changes_release and (was_serving or (self.is_canary and not self.creates))

    @cached_property
    def stops(self) -> frozenset[ReplicaKey]:
        """Returns those of its own replicas that may be taking requests, and that it stops."""
        return frozenset(move.step.key for move in self.moves if move.took_requests and self.goal != "keep")

    @cached_property
    def stops_with_displaced(self) -> frozenset[ReplicaKey]:
        return self.stops.union(*(other.stops for other in self.displaces))

    @cached_property
    def starts(self) -> frozenset[ReplicaKey]:
        """Returns the replicas that take requests after it."""
        return frozenset(move.step.key for move in self.moves if move.will_take_requests)

    def reversed(self) -> Turn:
        """Returns the turn that takes this one back, once it has been taken."""
        moves = tuple(Move(move.step, move.target, move.source) for move in self.moves)
        return Turn(moves, "remove" if self.creates else "run", is_revert=True)

    def withdrawing(self) -> Turn:
        """Returns the turn that takes the replica out of service, once this one has been taken."""
        return Turn(tuple(Move(move.step, move.target, None) for move in self.moves), "withdraw")

    def as_canary(self) -> Turn | None:
        """Returns the turn that an earlier run took, if it held this replica as a canary and the files still agree."""
        canaries = [move.step.deployed.canary if move.step.deployed else None for move in self.moves]
        if self.goal not in ("keep", "run") or self.changes_release or not any(canaries):
            return None
        sources = [canary.previous if canary else None for canary in canaries]
        moves = tuple(replace(move, source=one) for move, one in zip(self.moves, sources, strict=True))
        return Turn(moves, "run", is_canary=True)

    def making_way(self) -> Turn:
        return Turn(self.moves, "make way")

    def after_making_way(self) -> Turn:
        """Returns what is left of this removal once its replica has been stopped."""
        return Turn(tuple(replace(move, source=None) for move in self.moves), self.goal)

    def spare_ranks(self) -> Turn | None:
        """Returns the removal of the ranks that this turn only stops, as its replica no longer needs them."""
        spare = (move for move in self.moves if not move.target and move.step.action != "pause")
        moves = tuple(replace(move, source=None) for move in spare)
        return Turn(moves, "remove", self.is_revert) if moves and self.goal == "run" else None

    def restarting(self, reason: str) -> Turn:
        """Returns the turn that restarts a replica which this one was to keep."""
        steps = (replace(move.step, action="update", reasons=(reason,)) for move in self.moves)
        return replace(_turn_of(steps), displaces=self.displaces)


def make_turns(steps: Sequence[Step]) -> list[Turn]:
    """Makes one turn of each replica's steps, and ties it to the turns that it needs room from."""
    turns = [_turn_of(ranks) for ranks in by_turn(steps)]
    by_place = {(move.step.host, move.step.name): turn for turn in turns for move in turn.moves}

    def tied(turn: Turn) -> Turn:
        steps = [move.step for move in turn.moves]
        displaces = dict.fromkeys(by_place[step.host, name] for step in steps for name in step.displaces)
        follows = dict.fromkeys(by_place[step.host, name] for step in steps for name in step.follows)
        if turn.goal not in ("run", "keep") or not (displaces or follows):
            return turn
        displaces.pop(turn, None)
        follows.pop(turn, None)
        return replace(turn, displaces=tuple(displaces), follows=tuple(follows))

    return list(map(tied, turns))


def entangled_services(turns: Iterable[Turn], services: Iterable[str]) -> list[set[str]]:
    """Sorts services into the sets that have to roll in step, because one's replicas displace another's."""
    sets = {service: {service} for service in services}
    for turn in turns:
        for other in turn.displaces:
            joined = sets[turn.service] | sets[other.service]
            sets.update(dict.fromkeys(joined, joined))
    return [members for service, members in sets.items() if service == min(members)]


def _turn_of(ranks: Iterable[Step]) -> Turn:
    def precedence(step: Step) -> tuple[int, bool]:
        release = step.release or step.old_release
        return list(_GOALS).index(step.action), bool(release and release.is_follower)

    steps = sorted(ranks, key=precedence)
    return Turn(tuple(Move(step, step.old_release, step.target) for step in steps), _GOALS[steps[0].action])
