"""`plan` and `up`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from infdeploy.findings import BadInput, Findings
from infdeploy.hostside.secrets import fingerprint
from infdeploy.operations import summary
from infdeploy.operations.gateways import gateway_fingerprints
from infdeploy.operations.offline import plan_offline
from infdeploy.operations.pinning import choose_pins, merged, warn_of_gaps
from infdeploy.operations.reports import OnEvent, Report, ignore
from infdeploy.operations.rollout import Rollout
from infdeploy.operations.session import Session
from infdeploy.operations.staging import stage
from infdeploy.operations.surveying import Supplies, survey
from infdeploy.operations.upstream import Upstream
from infdeploy.planning.batches import warn_of_downtime
from infdeploy.planning.found_versions import with_found_versions
from infdeploy.planning.gateways import plan_gateways
from infdeploy.planning.plan import Step, make_plan
from infdeploy.planning.probing import with_tasks
from infdeploy.planning.renames import warn_of_renames
from infdeploy.planning.role_files import RoleFiles
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import load_project
from infdeploy.project.lock_file import Lock, write_lock
from infdeploy.project.model import Project
from infdeploy.project.secrets import SecretSource

if TYPE_CHECKING:
    from infdeploy.operations.adoption import Adoption


def plan(
    fleet: Fleet,
    *,
    prune: bool = False,
    refresh: bool = False,
    force: bool = False,
    adopt: bool = False,
    on_event: OnEvent = ignore,
) -> Report:
    """What `up` would change. Changes nothing, takes no lock, and works without the secrets."""
    findings = Findings()
    project, roles = load(fleet, findings, prune, force)
    secrets = read_secrets(project, findings, required=False)
    with Session(fleet, project, findings, on_event) as session:
        if not session.observe(hosts_to_observe(project)):
            return summary.of_plan(session, [])
        adoption = _adoption(session) if adopt else None
        steps = _plan(session, roles, secrets, refresh).steps
        return summary.of_plan(session, adoption.explained(steps) if adoption else steps)


def up(
    fleet: Fleet,
    *,
    prune: bool = False,
    refresh: bool = False,
    force: bool = False,
    adopt: bool = False,
    strict: bool = False,
    on_event: OnEvent = ignore,
) -> Report:
    """Makes the fleet match the files. Nothing is stopped until every host is staged.

    With `strict`, a warning that is known beforehand counts as an error, and nothing is changed.
    """
    findings = Findings()
    project, roles = load(fleet, findings, prune, force)
    secrets = read_secrets(project, findings, required=True)
    if strict:
        findings.promote_warnings()
        findings.raise_errors()
    with Session(fleet, project, findings, on_event) as session:
        if not session.observe(hosts_to_observe(project), lock=True):
            return summary.of_plan(session, [])
        errors_before = findings.errors_reported
        adoption = _adoption(session) if adopt else None
        planned = _plan(session, roles, secrets, refresh)
        rollout = Rollout(session, adoption.explained(planned.steps) if adoption else planned.steps, secrets)
        if strict:
            findings.promote_warnings()
        if findings.errors_reported == errors_before and stage(session, planned.upstream, planned.supplies, secrets):
            adoption.around(rollout.run, secrets) if adoption else rollout.run()
        if refresh and project.lock and findings.errors_reported == errors_before:
            write_lock(project.folders[0], merged(project.lock, planned.pins))
        return summary.of_rollout(session, rollout)


def _adoption(session: Session) -> Adoption:
    # It brings in all of `import`, which other runs are spared.
    from infdeploy.operations.adoption import Adoption

    return Adoption(session)


def load(fleet: Fleet, findings: Findings, prune: bool = False, force: bool = False) -> tuple[Project, RoleFiles]:
    project = replace(load_project(fleet, findings, prune), force=force)
    roles = RoleFiles(project.folders)
    # What cannot work even on ideal hosts is bad input, and is found without touching one.
    offline = Findings()
    plan_offline(project, roles, offline)
    findings.extend(finding for finding in offline if finding.severity == "error")
    findings.raise_errors()
    return project, roles


def read_secrets(project: Project, findings: Findings, required: bool) -> dict[SecretSource, str]:
    services = [
        service
        for host in project.hosts.values()
        for service in host.services.values()
        if project.selects(host.name, service.name) and not host.absent
    ]
    gateways = [
        gateway
        for host in project.hosts.values()
        for gateway in host.gateways.values()
        if project.selects(host.name, gateway.service) and not host.absent
    ]
    keys = {key for service in services for key in service.api_keys} | {key for one in gateways for key in one.api_keys}
    sources = [source for service in services for source in service.every_secret()]
    sources += [source for gateway in gateways for source in (*gateway.api_keys, *gateway.tls)]
    secrets = {}
    for source in dict.fromkeys(sources):
        try:
            secrets[source] = source.read(as_header=source in keys)
        except BadInput as error:
            if required:
                findings.extend(error.findings)
            else:
                message = f"{error.findings[0].message}, so a change to it cannot be seen"
                findings.warn("secret-unavailable", message, error.findings[0].fix, source.origin)
    findings.raise_errors()
    return secrets


def hosts_to_observe(project: Project) -> list[str]:
    """A count of replicas is spread over all its hosts, so `--limit` cannot hide any of them."""
    hosts = project.hosts.values()
    counted = {
        service.name
        for host in hosts
        for service in host.services.values()
        if isinstance(service.replicas, int) and host.name in project.selected_hosts
    }
    return [host.name for host in hosts if project.concerns(host) or not counted.isdisjoint(host.services)]


class _Planned(NamedTuple):
    steps: Sequence[Step]
    pins: Lock
    upstream: Upstream
    supplies: Sequence[Supplies]


def _plan(session: Session, roles: RoleFiles, secrets: Mapping[SecretSource, str], refresh: bool) -> _Planned:
    upstream = Upstream(session, secrets)
    steps, pins = plan_steps(session, roles, secrets, upstream, refresh)
    supplies = survey(session, upstream, steps)
    descriptions = {(one.step.host, one.step.service): one.description for one in supplies}
    return _Planned(with_tasks(steps, descriptions, session.findings), pins, upstream, supplies)


def plan_steps(
    session: Session, roles: RoleFiles, secrets: Mapping[SecretSource, str], upstream: Upstream, refresh: bool
) -> tuple[list[Step], Lock]:
    """The gateways' steps go into the session."""
    project = session.project = with_found_versions(session.project, session.facts, session.findings)
    pins = choose_pins(session, upstream, refresh)
    if project.lock and not refresh:
        warn_of_gaps(project.lock, pins, session.findings)
    steps = make_plan(project, session.facts, roles, fingerprints(session, secrets), session.findings)
    warn_of_downtime(project, session.facts, steps, session.findings)
    warn_of_renames(steps, session.findings)
    prints = gateway_fingerprints(project, session.nonce, secrets)
    session.gateways = plan_gateways(project, session.facts, steps, roles, prints, session.findings)
    return steps, pins


def fingerprints(session: Session, secrets: Mapping[SecretSource, str]) -> dict[SecretSource, str]:
    return {source: fingerprint(session.nonce, value) for source, value in secrets.items()}
