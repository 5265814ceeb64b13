"""`maintain` takes hosts through a command and a reboot, a batch at a time. It needs no secret."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from infdeploy.findings import Findings, bad_input
from infdeploy.hostside import calls
from infdeploy.operations.maintenance.batch import BatchRun, Job
from infdeploy.operations.maintenance.progress import Progress
from infdeploy.operations.reports.results import Event, OnEvent, Report, ignore
from infdeploy.operations.rollout.generation import find_sick_replicas
from infdeploy.operations.session.opening import observe, open_session
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.operations.unattended.notifying import notified
from infdeploy.planning.maintenance.batches import HostBatch, Outage, plan_batches, steps_for, unmanaged_outages
from infdeploy.planning.rollout.availability import capacity_of
from infdeploy.planning.rollout.canaries import warn_of_restarted_canaries
from infdeploy.project.fleet import Fleet
from infdeploy.project.model.project import Project
from infdeploy.project.values import given_seconds
from infdeploy.ssh.errors import HostFailure


@dataclass(frozen=True)
class Maintained:
    host: str
    result: Literal["done", "failed", "skipped"] = "skipped"
    # Counted from 1.
    batch: int | None = None
    # The run that did it, where that was an earlier one which did not finish.
    done_by: str | None = None


@dataclass(frozen=True)
class MaintenanceReport(Report):
    hosts: tuple[Maintained, ...] = ()


def maintain(
    fleet: Fleet,
    *,
    run: str | None = None,
    reboot: bool = False,
    serial: int | str = 1,
    allow_downtime: bool = False,
    check: bool = False,
    strict: bool = False,
    timeout: str | float = "1h",
    reboot_timeout: str | float = "30m",
    on_event: OnEvent = ignore,
) -> MaintenanceReport:
    """Stops each selected host's replicas, has it `run` a shell command and `reboot`, and proves the replicas again.

    The first failure stops the rest. With `check`, it only returns the batches.
    """
    if not run and not reboot:
        raise bad_input("usage", "there is nothing to do", "pass --run COMMAND, --reboot or both")
    if not re.fullmatch(r"\d+%?", str(serial)):
        raise bad_input("usage", f'--serial is "{serial}"', "write a number of hosts, or a percentage such as 25%")
    job = Job(run, reboot, given_seconds(timeout, "--timeout"), given_seconds(reboot_timeout, "--reboot-timeout"))
    with open_session(fleet, "maintain", on_event) as session:
        chosen = _chosen_hosts(session.project, job)
        session.project = _with_all_on(chosen, session.project)
        results = {name: Maintained(name) for name in chosen}
        if observe(session, lock=not check) and not session.project.blocked_services:
            errors_before = session.findings.errors_reported
            progress = Progress(session, [name for name in chosen if name in session.facts], job)
            results |= {name: Maintained(name, "done", done_by=by) for name, by in progress.done_before.items()}
            batches = _plan(session, progress.left, serial, allow_downtime)
            for number, batch in enumerate(batches, 1):
                results |= {name: Maintained(name, batch=number) for name in batch.hosts}
            boots = _prepare_reboots(session, progress.left, allow_downtime) if reboot else {}
            if strict:
                session.findings.promote_warnings()
            if session.findings.errors_reported == errors_before and not check:
                for name, is_done in _carry_out(session, batches, job, boots, progress).items():
                    results[name] = replace(results[name], result="done" if is_done else "failed")
        report = Report(tuple(session.findings))
        findings = report.findings if check else notified(session, report).findings
        return MaintenanceReport(
            findings, session.project.source, run=session.run["run"], hosts=tuple(results.values())
        )


def _chosen_hosts(project: Project, job: Job) -> list[str]:
    chosen = [host for host in project.hosts.values() if project.concerns(host) and not host.absent]
    for host in (host for host in chosen if host.login.local and job.reboot):
        message = f"{host.name} is this machine, which cannot wait for its own reboot"
        raise bad_input("local-reboot", message, "leave it out with --limit, or run infdeploy elsewhere", host.origin)
    return [host.name for host in chosen]


def _with_all_on(hosts: Sequence[str], project: Project) -> Project:
    """Selects all services of these hosts, whatever `--service` said, and the hosts that may have their ranks."""
    project = replace(project, selected_hosts=frozenset(hosts), selected_services=None)
    peers = (name for name, host in project.hosts.items() if project.may_be_peer(host))
    return replace(project, selected_hosts=project.selected_hosts.union(peers))


def _plan(session: Session, hosts: Sequence[str], serial: int | str, allow_downtime: bool) -> list[HostBatch]:
    project, findings = session.project, session.findings
    steps = steps_for(hosts, "pause", "", project, session.facts)
    for step in steps:
        for node in (node for node in step.nodes if node not in session.facts):
            message = f"{step.host}: {step.name} could not start again, as its rank on {node} is out of reach"
            findings.error("incomplete-group", message, "bring that host back, or leave these out with --limit")
    warn_of_restarted_canaries(steps, findings)
    find_sick_replicas(session, steps)
    fronted = {service for name in hosts for service in project.hosts[name].gateways}
    session.observe_others(name for name, host in project.hosts.items() if not fronted.isdisjoint(host.gateways))
    capacity = capacity_of(project, session.all_facts, session.gateways)
    batches = plan_batches(hosts, serial, session.project, session.all_facts, capacity)
    _report_outages({one for batch in batches for one in batch.outages}, allow_downtime, findings)
    return batches


def _report_outages(outages: Iterable[Outage], allow_downtime: bool, findings: Findings) -> None:
    for outage in sorted(outages, key=str):
        if allow_downtime:
            findings.warn("downtime", f"{outage.service} will be down, as {outage.why}", f"{outage.fix} to avoid that")
        else:
            fix = f"{outage.fix}, leave that host out with --limit, or pass --allow-downtime"
            findings.error("downtime", f"{outage.service} would be down, as {outage.why}", fix)


def _prepare_reboots(session: Session, hosts: Sequence[str], allow_downtime: bool) -> dict[str, str]:
    """Returns what names each host's present boot.

    It reports the hosts that could not be rebooted, and the unmanaged servers that a reboot would stop.
    """
    boots = {}
    outages: list[Outage] = []

    def prepare(host: str) -> None:
        try:
            boots[host] = session.call(host, "", calls.prepare_reboot)
            outages.extend(unmanaged_outages(host, session.call(host, "", calls.list_unmanaged)))
        except HostFailure as failure:
            session.findings.extend([failure.at(host)])

    in_parallel(prepare, hosts, session.fleet.forks)
    _report_outages(outages, allow_downtime, session.findings)
    return boots


def _carry_out(
    session: Session, batches: Sequence[HostBatch], job: Job, boots: Mapping[str, str], progress: Progress
) -> dict[str, bool]:
    """Returns, for each host whose turn came, whether it is done."""
    outcomes: dict[str, bool] = {}
    progress.note(progress.unaware, "waiting")
    for batch in batches:
        errors_before = session.findings.errors_reported
        progress.note(batch.hosts, "begun")
        progress.record(batch.hosts, "interrupted")
        done = BatchRun(session, batch, job, boots).run()
        progress.note(sorted(done), "done")
        progress.record(sorted(done), "done")
        progress.record([name for name in batch.hosts if name not in done], "failed")
        for name in batch.hosts:
            outcomes[name] = name in done
            session.on_event(
                Event(name, "", "done", outcome="good") if name in done else Event(name, "", "failed", outcome="bad")
            )
        if not all(outcomes.values()) or session.findings.errors_reported != errors_before:
            break
    return outcomes
