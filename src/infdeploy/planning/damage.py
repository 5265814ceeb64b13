"""Works out whose the damaged records on a host are. A damaged record says nothing, so its folder's name has to."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from infdeploy.findings import Findings
from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.release import qualified
from infdeploy.project.model.project import Project


@dataclass(frozen=True)
class Damage:
    """Names a replica or a gateway of the project that has damaged files."""

    host: str
    name: str
    service: str
    # None for a gateway.
    slot: int | None
    paths: Sequence[str]


def damage_of(project: Project, facts: Mapping[str, HostFacts]) -> Iterator[Damage]:
    for host, seen in facts.items():
        for name, paths in seen.damaged.items():
            for service in project.service_names:
                prefix = re.escape(f"infdeploy-{qualified(service, project.hosts[host].namespace)}")
                if found := re.fullmatch(rf"{prefix}-(?:(\d+)|gateway)", name):
                    yield Damage(host, name, service, int(found[1]) if found[1] else None, paths)


def report_damage(project: Project, facts: Mapping[str, HostFacts], findings: Findings) -> None:
    """Reports each damaged file: as an error if the run is about its service, or else as a warning."""
    services = {(one.host, one.name): one.service for one in damage_of(project, facts)}
    for host, seen in facts.items():
        for name, paths in seen.damaged.items():
            service = services.get((host, name))
            is_ours = service is not None and service in (project.selected_services or [service])
            fix = "rebuild it with `infdeploy up --force`" + ("" if service else ", from the files that deployed it")
            report = findings.error if is_ours else findings.warn
            for path in paths:
                report("state-damaged", f"{host}: {path} is empty, cut short or gone", fix)


def blocking(project: Project, facts: Mapping[str, HostFacts]) -> Project:
    """Returns the project without the services whose state is not known."""
    blocked = {partner for one in damage_of(project, facts) for partner in project.with_partner(one.service)}
    return replace(project, blocked_services=frozenset(blocked)) if blocked else project
