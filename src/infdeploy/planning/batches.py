"""The order in which a service's replicas take their turns."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from infdeploy.findings import Findings
from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.groups import folded
from infdeploy.planning.steps import Step
from infdeploy.project.model import Project

# A replica, as its host and its name.
Key = tuple[str, str]


@dataclass(frozen=True)
class Schedule:
    batches: Sequence[Sequence[Step]]
    has_outage: bool


def serving_replicas(project: Project, facts: Mapping[str, HostFacts], service: str) -> set[Key]:
    """A host that `--limit` kept out of sight is taken to be serving."""
    serving = set()
    for name, host in project.hosts.items():
        if name in facts:
            own = facts[name].replicas_of(service, host)
            serving |= {(name, one.name) for one in own if one.answering and not one.unfinished}
        elif service in host.services and name not in project.selected_hosts:
            serving |= set() if host.absent or host.in_maintenance else {(name, "")}
    return serving


def schedule(steps: Sequence[Step], serial: Sequence[int | str], serving: Iterable[Key]) -> Schedule:
    """Of one service's folded steps. Those that wait for another replica's update come after all batches."""
    ready, has_outage = set(serving), False
    changing = [step for step in steps if step.action in ("create", "update") and not step.waits]
    # New replicas that stop nothing start at once. They add room for the rest, and are its canaries.
    harmless = [
        step for step in changing if (step.action == "create" or step.is_broken) and _stopped([step]) == _own(step)
    ]
    batches = [harmless] if harmless else []
    ready |= _keys(harmless)
    # Broken replicas go first, since stopping them costs nothing.
    waiting = sorted(
        (step for step in changing if step not in harmless), key=lambda step: (len(_stopped([step]) & ready), step.slot)
    )
    sizes = _sizes(serial, sum(step.action != "remove" for step in steps))
    while waiting:
        batch = waiting[: next(sizes)]
        while len(batch) > 1 and ready and ready <= _stopped(batch):
            batch.pop()
        has_outage = has_outage or (bool(ready) and ready <= _stopped(batch))
        ready = (ready - _stopped(batch)) | _keys(batch)
        batches.append(batch)
        waiting = waiting[len(batch) :]
    return Schedule(batches, has_outage)


def schedules(project: Project, facts: Mapping[str, HostFacts], steps: Sequence[Step]) -> dict[str, Schedule]:
    return {
        service: schedule(
            folded(list(group)), project.rollout_of(service).serial, serving_replicas(project, facts, service)
        )
        for service, group in itertools.groupby(steps, lambda step: step.service)
    }


def warn_of_downtime(
    project: Project, facts: Mapping[str, HostFacts], steps: Sequence[Step], findings: Findings
) -> None:
    for service, planned in schedules(project, facts, steps).items():
        if planned.has_outage:
            message = f"{service} will be down while the new release loads"
            findings.warn("downtime", message, "add a replica to avoid that")


def _sizes(serial: Sequence[int | str], replicas: int) -> Iterator[int]:
    """As in Ansible: a percentage is rounded down but is at least 1, the last size repeats, and 0 is all."""
    for given in map(str, itertools.chain(serial, itertools.repeat(serial[-1]))):
        size = max(int(replicas * float(given[:-1]) / 100), 1) if given.endswith("%") else int(given)
        yield size if size > 0 else replicas


def _keys(steps: Iterable[Step]) -> set[Key]:
    """Those that will take requests."""
    ranks = (one for step in steps for one in step.everyone)
    return {
        (one.host, one.name) for one in ranks if one.action != "remove" and not (one.target and one.target.is_follower)
    }


def _own(step: Step) -> set[Key]:
    return {(one.host, one.name) for one in step.everyone}


def _stopped(steps: Iterable[Step]) -> set[Key]:
    return {(one.host, name) for step in steps for one in step.everyone for name in (one.name, *one.displaces)}
