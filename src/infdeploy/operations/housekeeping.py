"""`lock` and `gc`."""

from __future__ import annotations

from infdeploy.findings import Findings, display_path
from infdeploy.operations.converge import read_secrets
from infdeploy.operations.parallel import in_parallel
from infdeploy.operations.pinning import choose_pins, merged
from infdeploy.operations.reports import Garbage, OnEvent, Report, ignore
from infdeploy.operations.session import Session
from infdeploy.operations.upstream import Upstream
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import load_project
from infdeploy.project.lock_file import write_lock
from infdeploy.ssh.errors import HostFailure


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


def gc(fleet: Fleet, *, dry_run: bool = False, on_event: OnEvent = ignore) -> Report:
    """Deletes the weights, images and environments that infdeploy staged and no kept release uses."""
    findings = Findings()
    project = load_project(fleet, findings)

    def collect(host: str) -> list[Garbage]:
        try:
            return [
                Garbage(host, **one) for one in session.call(host, "", "collect", shared_use=in_use, dry_run=dry_run)
            ]
        except HostFailure as failure:
            findings.extend([failure.at(host)])
            return []

    with Session(fleet, project, findings, on_event) as session:
        # Every host, whatever the limit: one of the others may share a model cache with those in it.
        if not session.observe(project.hosts, lock=not dry_run):
            return Report(tuple(findings), project.source)
        asked = in_parallel(lambda host: session.call(host, "", "models_in_use"), session.facts)
        unseen = [name for name in project.hosts if name not in session.facts]
        in_use = None if unseen else list({tuple(use) for uses in asked for use in uses})
        if unseen:
            message = f"no weights are deleted, as {unseen[0]} may use them from a shared cache"
            findings.warn("weights-kept", message, "run gc again when every host can be reached")
        found = in_parallel(collect, (host for host in session.facts if host in project.selected_hosts), fleet.forks)
        return Report(tuple(findings), project.source, garbage=tuple(one for of_host in found for one in of_host))
