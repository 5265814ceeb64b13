"""`gc` deletes what no kept release uses."""

from __future__ import annotations

from infdeploy.findings import Findings
from infdeploy.hostside import calls
from infdeploy.operations.reports.results import Garbage, OnEvent, Report, ignore
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import load_project
from infdeploy.ssh.errors import HostFailure


def gc(fleet: Fleet, *, dry_run: bool = False, on_event: OnEvent = ignore) -> Report:
    """Deletes the weights, images and environments that infdeploy staged and no kept release uses."""
    findings = Findings()
    project = load_project(fleet, findings)

    def collect(host: str) -> list[Garbage]:
        try:
            return [
                Garbage(host, **one)
                for one in session.call(host, "", calls.collect, shared_use=in_use, dry_run=dry_run)
            ]
        except HostFailure as failure:
            findings.extend([failure.at(host)])
            return []

    with Session(fleet, project, findings, on_event) as session:
        # Every host, whatever the limit: one of the others may share a model cache with those in it.
        if not session.observe(project.hosts, lock=not dry_run):
            return Report(tuple(findings), project.source)
        asked = in_parallel(lambda host: session.call(host, "", calls.models_in_use), session.facts)
        unseen = [name for name in project.hosts if name not in session.facts]
        in_use = None if unseen else list({(repo, commit) for uses in asked for repo, commit in uses})
        if unseen:
            message = f"no weights are deleted, as {unseen[0]} may use them from a shared cache"
            findings.warn("weights-kept", message, "run gc again when every host can be reached")
        found = in_parallel(collect, (host for host in session.facts if host in project.selected_hosts), fleet.forks)
        return Report(tuple(findings), project.source, garbage=tuple(one for of_host in found for one in of_host))
