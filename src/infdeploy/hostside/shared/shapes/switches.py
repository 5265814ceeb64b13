"""Defines the arguments and replies of the calls that change replicas. Import these under `TYPE_CHECKING` only."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Mapping, Sequence, TypedDict, Union

if TYPE_CHECKING:
    from typing_extensions import NotRequired

    from ..comparisons import Comparison
    from ..messages import Failure
    from .records import HistoryLine, Run, StoredProbe, StoredRelease


# Whether a replica generates. It is "unsure" of one that has other requests, and no counter to tell if they advance.
Verdict = Literal["generates", "unsure", "mute"]


class NewRelease(TypedDict):
    """Brings a host a release from the files, with all that goes with it."""

    release: StoredRelease
    probe: StoredProbe
    secrets: Mapping[str, str]
    # The file that asks for it, and how many releases the replica is to keep.
    source: str
    keep: int
    # Files that override ours, and are to be set aside.
    set_aside: Sequence[str]


class Comparing(TypedDict):
    """Asks a host to compare the new release's answers and abilities with the old one's."""

    # Whether a difference fails the switch, and whether the files name another model.
    is_fatal: bool
    is_other_model: bool


class Order(TypedDict):
    """Tells a host what one of its replicas is to run."""

    name: str
    run: Run
    # The id of the release, or None for nothing. Unless `new` brings it, it is one that the host has kept.
    target: str | None
    new: NewRelease | None
    # The seconds that open requests still get. None is the probe's `drain_timeout`.
    drain: float | None
    # Whether the new release is timed against the old one.
    judges_speed: bool
    comparing: Comparing | None


class Switched(TypedDict):
    """Says what a new server has proved."""

    kind: Literal["switched"]
    # The name that it answers to. None for a rank that takes no requests.
    model: str | None
    # What it answered to the checks.
    answers: Sequence[str]
    # The old and the new tokens a second.
    speed: Sequence[float] | None
    # The seconds that the host spent, by phase.
    phases: NotRequired[Mapping[str, float]]
    comparison: NotRequired[Comparison | None]


class NotSwitched(TypedDict):
    """Says how a switch ended whose new server failed after the old one had been stopped."""

    kind: Literal["not switched"]
    failure: Failure
    # Whether the old release serves again, and why not if that was tried.
    is_restored: bool
    restore_failure: Failure | None
    comparison: NotRequired[Comparison | None]


SwitchEnding = Union[Switched, NotSwitched]


class StoredEnding(TypedDict):
    """Is a replica's `last-switch.json`, for an operator whose connection broke meanwhile."""

    format: Literal[1]
    ticket: str
    ending: SwitchEnding


class MemberDetails(TypedDict):
    """Holds what a gateway has to know of a replica."""

    slot: int
    bind: str
    port: int
    probe: StoredProbe
    key: str | None


class Contact(MemberDetails):
    """Is a host's reply when it is asked how a gateway reaches one of its replicas."""

    # Its `after_ready` hook is still owed.
    withdrawn: bool


class History(TypedDict):
    entries: Sequence[HistoryLine]
    kept: Sequence[StoredRelease]
