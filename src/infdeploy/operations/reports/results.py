"""Defines the events that operations send while they run, and the reports that they return."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from infdeploy.findings import Finding
from infdeploy.hostside.shared.comparisons import Comparison

Result = Literal["done", "failed", "rolled_back", "skipped"]


@dataclass(frozen=True)
class Event:
    """Tells of progress on a host. `subject` is a replica, a service that is being staged, or empty for the host."""

    host: str
    subject: str
    phase: str
    detail: str = ""
    # Set on the last event of a piece of work.
    outcome: Literal["good", "bad"] | None = None


# The phases around a question at the terminal, such as for a passphrase. They have no host.
ASKING, ANSWERED = "asking", "answered"
OnEvent = Callable[[Event], None]


def ignore(_: Event) -> None:
    pass


@dataclass(frozen=True)
class LogLine:
    """Is one line of a server's log, with the server that wrote it."""

    host: str
    service: str
    # None for the gateway.
    slot: int | None
    text: str


@dataclass(frozen=True)
class Replica:
    """Reports what a run does to one replica, and what came of it."""

    service: str
    host: str
    slot: int
    name: str
    action: Literal["create", "update", "remove", "none"]
    port: int | None
    gpus: tuple[int, ...]
    # What it is to run; for one that goes, what it ran.
    release: str | None
    reasons: tuple[str, ...] = ()
    diff: str = ""
    result: Result | None = None
    endpoint: str | None = None
    curl: str | None = None
    # What it answered to the service's checks.
    answers: tuple[str, ...] = ()
    # In a plan: its batch, counted from 1 in each service.
    batch: int | None = None
    # Single-stream tokens a second before and after an update.
    speed: tuple[float, ...] | None = None
    # A replica that spans hosts has an entry for each, with all its hosts in the order of their ranks.
    rank: int | None = None
    nodes: tuple[str, ...] = ()
    # It runs the new release ahead of the rest of its service, since an `up --canary`.
    canary: bool = False
    # On the one replica of a service where the old and the new release were compared.
    comparison: Comparison | None = None
    # The seconds that the run spent on it, by phase.
    phases: Mapping[str, float] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Estimate:
    """Says what a plan will cost."""

    # The weights and layers that each host lacks, and how much of all that comes from outside the fleet.
    fetch_bytes: Mapping[str, int]
    uplink_bytes: int
    # By service, for those that have had a switch timed. Fetching is not included.
    roll_seconds: Mapping[str, float]


@dataclass(frozen=True)
class Gateway:
    """Reports what a run does to one gateway, and what came of it."""

    service: str
    host: str
    name: str
    action: Literal["create", "update", "remove", "none"]
    port: int
    reasons: tuple[str, ...] = ()
    diff: str = ""
    result: Result | None = None
    endpoint: str | None = None
    curl: str | None = None
    # Of a front door, whose own name is the `service`: the services behind it.
    services: tuple[str, ...] = ()


@dataclass(frozen=True)
class Watching:
    """Says how the watchdog's watching of one replica changes."""

    service: str
    host: str
    slot: int
    name: str
    action: Literal["create", "update", "remove"]
    reasons: tuple[str, ...] = ()
    result: Result | None = None


@dataclass(frozen=True)
class Served:
    """Says what clients got from the replicas of a service that a run changed, and from the others meanwhile."""

    service: str
    requests: int
    failures: int
    old_requests: int
    old_failures: int

    def __str__(self) -> str:
        new, old = f"{self.failures} of {self.requests}", f"{self.old_failures} of {self.old_requests}"
        return f"the new release failed {new} requests, and the old one {old}"


@dataclass(frozen=True)
class Change:
    """Says what one run did to one replica, or to a gateway, which has no slot."""

    service: str
    host: str
    slot: int | None
    action: str
    previous: str | None
    release: str | None
    reasons: tuple[str, ...]
    outcome: str
    cause: str | None
    comparison: Comparison | None = None


@dataclass(frozen=True)
class Run:
    """Is one past run, as `history` reports it."""

    run: str
    by: str
    at: str
    command: str
    # One of done, rolled_back, failed and interrupted.
    outcome: str
    changes: tuple[Change, ...]
    traffic: tuple[Served, ...] = ()


@dataclass(frozen=True)
class Garbage:
    """Is one thing on a host that `gc` removes, or would remove."""

    host: str
    kind: str
    name: str
    bytes: int


@dataclass(frozen=True)
class Outcome:
    """Holds what every operation's report has."""

    findings: tuple[Finding, ...] = ()
    # The file that the services came from.
    source: str | None = None

    @property
    def has_errors(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    @property
    def ok(self) -> bool:
        return not self.has_errors

    @property
    def has_changes(self) -> bool:
        return False

    def to_json(self) -> dict[str, Any]:
        rest = {key: value for key, value in asdict(self).items() if value not in (None, {})}
        return {"ok": self.ok, **rest, "findings": [finding.to_json() for finding in self.findings]}


@dataclass(frozen=True)
class Report(Outcome):
    """Is what most operations return. Each fills in the fields that concern it."""

    replicas: tuple[Replica, ...] | None = None
    run: str | None = None
    # What `init` or `render` wrote, or what `validate` read.
    files: tuple[str, ...] | None = None
    # For each host: what `render` took for granted, and what has to be run at boot.
    assumptions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    boot_commands: Mapping[str, str] = field(default_factory=dict)
    lines: tuple[LogLine, ...] | None = None
    garbage: tuple[Garbage, ...] | None = None
    gateways: tuple[Gateway, ...] | None = None
    history: tuple[Run, ...] | None = None
    # By keyword, so that the fields of the subclasses keep their released positions.
    traffic: tuple[Served, ...] | None = field(default=None, kw_only=True)
    watchdogs: tuple[Watching, ...] | None = field(default=None, kw_only=True)
    estimate: Estimate | None = field(default=None, kw_only=True)

    @property
    def has_changes(self) -> bool:
        groups = self.replicas, self.gateways, self.watchdogs
        return any(one.action != "none" for group in groups for one in group or ())
