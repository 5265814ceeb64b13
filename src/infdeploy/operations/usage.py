"""`usage` adds up the requests and tokens that the front doors have counted. It needs no secret."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from infdeploy.hostside import calls
from infdeploy.operations.reports.results import Outcome
from infdeploy.operations.session.opening import open_session
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.planning.rendering.gateway import gateway_name
from infdeploy.project.fleet import Fleet
from infdeploy.project.model.host import Host
from infdeploy.project.values import given_seconds
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.usage import Used


@dataclass(frozen=True)
class Usage:
    # None at a door that has no keys, and for requests that named no model which the key may use.
    key: str | None
    model: str | None
    requests: int
    errors: int
    input_tokens: int
    output_tokens: int
    # Requests that were served with no token counts in the answer.
    uncounted: int


@dataclass(frozen=True)
class UsageReport(Outcome):
    usage: tuple[Usage, ...] = ()


def usage(fleet: Fleet, *, since: str | float | None = None) -> UsageReport:
    """Adds up all the doors' records by key and model. `since` is a duration, such as "24h" or "30d"."""
    seconds = None if since is None else given_seconds(since, "--since")
    with open_session(replace(fleet, skip_unreachable=True), "usage") as session:
        project = session.project
        names = {name for host in project.hosts.values() for name, one in host.gateways.items() if one.door}
        # A host that has lost its door keeps the records.
        doors = [(host, name) for host in project.hosts.values() for name in names if project.selects(host.name, name)]
        doors = [(host, name) for host, name in doors if name in host.gateways or not host.in_maintenance]
        if not doors:
            fix = "add an item with `services` to the playbook, or select one"
            session.findings.error("no-door", "usage is counted at front doors, and there is none", fix)
        with_a_door = {host.name for host, name in doors if name in host.gateways}
        for name, failure in session.observe_only({host.name for host, _ in doors}).items():
            if name in with_a_door:
                session.findings.extend([failure.at(name)])
            else:
                fix = "if it has had a front door, those requests are missing here"
                session.findings.warn(failure.code, f"{name}: {failure.message}", fix)

        def read(door: tuple[Host, str]) -> list[Used]:
            host, name = door[0].name, gateway_name(door[1], door[0].namespace)
            try:
                return session.call(host, name, calls.read_usage, name, seconds) if host in session.facts else []
            except HostFailure as failure:
                session.findings.extend([failure.at(f"{host}: {name}")])
                return []

        sums: dict[tuple[str, str], list[int]] = {}
        for used in (used for found in in_parallel(read, doors, fleet.forks) for used in found):
            earlier = sums.get((used["key"], used["model"]), [0] * len(used["counts"]))
            sums[used["key"], used["model"]] = [sum(pair) for pair in zip(earlier, used["counts"], strict=True)]
        rows = (Usage(key or None, model or None, *counts) for (key, model), counts in sorted(sums.items()))
        return UsageReport(tuple(session.findings), project.source, tuple(rows))
