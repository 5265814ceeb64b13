"""`lock` writes infdeploy.lock."""

from __future__ import annotations

from infdeploy.findings import Findings, display_path
from infdeploy.operations.reports.results import OnEvent, Report, ignore
from infdeploy.operations.session.opening import read_secrets
from infdeploy.operations.session.session import Session
from infdeploy.operations.staging.pinning import choose_pins, merged
from infdeploy.operations.staging.upstream import Upstream
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import load_project
from infdeploy.project.lock_file import write_lock


def lock(fleet: Fleet, *, refresh: bool = False, on_event: OnEvent = ignore) -> Report:
    """Writes infdeploy.lock with the pins that `up` would use. Changes no host."""
    findings = Findings()
    project = load_project(fleet, findings)
    upstream_secrets = read_secrets(project, findings, required=False)
    with Session(fleet, project, findings, on_event) as session:
        if session.observe([host.name for host in project.hosts.values() if project.concerns(host)]):
            errors_before = findings.errors_reported
            chosen = choose_pins(session, Upstream(session, upstream_secrets), refresh)
            if findings.errors_reported == errors_before:
                path = write_lock(project.folders[0], merged(project.lock, chosen))
                return Report(tuple(findings), project.source, files=(display_path(path),))
    return Report(tuple(findings), project.source)
