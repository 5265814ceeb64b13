"""Lists the differences between the files, the recorded releases and what runs, from a plan and its facts."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from infdeploy.findings import Findings
from infdeploy.hostside.shared.likely_secrets import mask_likely_secrets
from infdeploy.judging.model import Drift
from infdeploy.planning import changes
from infdeploy.planning.checks import host as host_checks
from infdeploy.planning.facts import deviations
from infdeploy.planning.facts.gateway import DeployedGateway
from infdeploy.planning.facts.host import Deployed, HostFacts
from infdeploy.planning.gateways import members
from infdeploy.planning.gateways.steps import GatewayStep
from infdeploy.planning.pins import Pins
from infdeploy.planning.placement.fleet import place
from infdeploy.planning.plan import changed_secrets
from infdeploy.planning.steps import Step
from infdeploy.planning.watchdog import WatchdogStep
from infdeploy.project.model.host import Host
from infdeploy.project.model.project import Project
from infdeploy.project.secrets import SecretSource

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.unmanaged import UnmanagedServer


_UP, _FORCE, _PRUNE, _REFRESH = (f"run `infdeploy up{flag}`" for flag in ("", " --force", " --prune", " --refresh"))


class _Row(Protocol):
    """Makes a row of the report for one replica or gateway."""

    def __call__(
        self, kind: str, expected: str, actual: str, fix: str = ..., *, subject: str | None = None, diff: str = ""
    ) -> Drift: ...


def of_replica(
    step: Step, project: Project, facts: HostFacts, fingerprints: Mapping[SecretSource, str]
) -> Iterator[Drift]:
    row, deployed, old = _rows(step, project), step.deployed, step.old_release
    if step.is_leaving:
        yield row(
            "surplus",
            "stopped for maintenance" if step.action == "pause" else "no such replica",
            "deployed",
            subject=step.reasons[0],
        )
        return
    assert step.spec and step.release
    if deployed and deployed.unfinished:
        yield row("unfinished", "no switch under way", "a switch under way, or cut short")
        return
    if not deployed or not old:
        yield row("missing", "deployed", "not deployed")
        return
    if old.id != step.release.id:
        subject, diff = "; ".join(changes.describe(old, step.release)), changes.diff(step.release, old)
        yield row("outdated", f"release {step.release.id}", f"release {old.id}", subject=subject, diff=diff)
    for name in changed_secrets(step.spec, deployed, fingerprints):
        yield row("secret", "its present value", "another value", subject=f"the secret {name}")
    for model in deployed.lost_models:
        yield row("weights", "in the model cache", "deleted", subject=model)
    yield from _of_running(row, deployed)
    if deployed.driver and facts.driver_version and deployed.has_other_driver(facts):
        fix = f"{_UP}, which proves it on the new one"
        yield row("driver", deployed.driver, facts.driver_version, fix, subject="the driver")
    for gpu in (gpu for gpu in facts.gpus or () if gpu.index in old.gpus and deployed.running):
        for process in gpu.foreign_processes:
            yield row("foreign-process", "only replicas", process, "stop that process", subject=f"GPU {gpu.index}")


def of_unplaced(project: Project, facts: Mapping[str, HostFacts]) -> Iterator[Drift]:
    for host, placement in place(project, facts, Findings()).items():
        for service, reason in placement.unmet.items():
            yield Drift(
                service, host, "missing", "deployed", f"no room: {reason}", "free or add GPUs, or ask for fewer"
            )


def of_gateway(step: GatewayStep, project: Project, facts: Mapping[str, HostFacts]) -> Iterator[Drift]:
    row, deployed = _rows(step, project), step.deployed
    if step.is_leaving:
        yield row("surplus", "no such gateway", "deployed")
        return
    if not deployed:
        yield row("missing", "deployed", "not deployed")
        return
    if step.release and step.release.id != deployed.release.id:
        subject = "; ".join(changes.describe_gateway(deployed.release, step.release))
        diff = changes.diff_gateway(step.release, deployed.release)
        yield row(
            "outdated", f"release {step.release.id}", f"release {deployed.release.id}", subject=subject, diff=diff
        )
    for name in step.changed_secrets:
        yield row("secret", "its present value", "another value", subject=name)
    own = list(_of_running(row, deployed))
    if not own and not deployed.intact:
        own = [row("edited", "as deployed", "another", subject="the configuration that HAProxy has loaded")]
    yield from own
    for host, name in step.joining:
        member = members.member_name(host, next(one.slot for one in facts[host].replicas if one.name == name))
        if member in deployed.drained:
            yield row("drained", "in service", "drained", subject=member)
        else:
            yield row(
                "members", "a member", "out of date" if member in deployed.members else "no member", subject=member
            )
    for member in step.gone:
        yield row("members", "no member", "a member", subject=member)


def of_watchdog(steps: Sequence[WatchdogStep]) -> Iterator[Drift]:
    states = {"create": ("watched", "not watched"), "remove": ("not watched", "watched")}
    for step in (step for step in steps if step.replica.deployed):
        expected, actual = states.get(step.action, ("as the files say", "; ".join(step.reasons)))
        yield Drift(step.replica.service, step.replica.host, "watchdog", expected, actual, _UP, step.replica.name)


def of_host(host: Host, facts: HostFacts, project: Project, unmanaged: Sequence[UnmanagedServer]) -> Iterator[Drift]:
    if not host.absent and not host.in_maintenance:
        if mismatch := host_checks.gpu_mismatch(host, facts):
            yield Drift(None, host.name, "gpus", *mismatch, "repair the host, or correct infdeploy_gpus")
        elif facts.gpu_problem and any(one.release and one.release.gpus for one in facts.replicas):
            yield Drift(None, host.name, "gpus", "working GPUs", facts.gpu_problem, "repair the host")
    if project.selected_services is not None or host.absent:
        return
    owners = {one.name: one.owner for one in facts.replicas if one.release}
    owners |= {one.release.name: one.owner for one in facts.gateways.deployed}
    for name, owner in owners.items():
        if owner.is_orphan(host, project):
            yield Drift(owner.service, host.name, "orphan", "not deployed", "deployed", _PRUNE, name)
    for server in unmanaged:
        place = f" on port {server['port']}" if server["port"] else ""
        actual = f"{server['engine']}{place}, as the {server['kind']} {server['name']}"
        fix = "stop it, or take it over with `infdeploy import -i` and `up --adopt`"
        yield Drift(None, host.name, "unmanaged", "no other server", actual, fix)


def of_pins(host: str, service: str, kept: Pins, fresh: Pins) -> Iterator[Drift]:
    for now, upstream in ((kept.images, fresh.images), (kept.models, fresh.models)):
        for reference, pin in upstream.items():
            if pin and now.get(reference) and pin != now[reference]:
                yield Drift(service, host, "upstream", pin, now[reference] or "", _REFRESH, subject=reference)


def _rows(step: Step | GatewayStep, project: Project) -> _Row:
    usual = _PRUNE if project.hosts[step.host].is_unnamed else _UP

    def row(
        kind: str, expected: str, actual: str, fix: str = usual, *, subject: str | None = None, diff: str = ""
    ) -> Drift:
        if kind == "outdated":
            # The files are the expected side. Unlike a plan, this report is made to be passed on.
            diff = re.sub(r"(?m)^(--- .*)\n(\+\+\+ .*)$", r"\1 (by the files)\n\2 (deployed)", diff)
            subject, diff = mask_likely_secrets(subject or ""), mask_likely_secrets(diff)
        return Drift(step.service, step.host, kind, expected, actual, fix, step.name, subject, diff)

    return row


def _of_running(row: _Row, deployed: Deployed | DeployedGateway) -> Iterator[Drift]:
    if deployed.is_masked:
        yield row("masked", "enabled", "masked")
    elif not deployed.running:
        yield row("stopped", "running", "not running")
    elif not deployed.starts_at_boot and not any(one.kind == "deleted" for one in deployed.deviations):
        yield row("disabled", "starts at boot", "does not start at boot")
    plain = deviations.to_repair(deployed.deviations, force=False)
    for one in deployed.deviations:
        yield row(
            one.kind, one.expected, one.actual, _UP if one in plain else _FORCE, subject=one.subject, diff=one.diff
        )
