"""The planner: one step for each replica that is, or should be."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from infdeploy.findings import Findings
from infdeploy.planning import changes, groups
from infdeploy.planning.checks import host as preflight
from infdeploy.planning.checks import pairs, ports
from infdeploy.planning.checks.provenance import other_inventory
from infdeploy.planning.facts import deviations
from infdeploy.planning.facts.host import Deployed, HostFacts
from infdeploy.planning.placement.fleet import place
from infdeploy.planning.placement.gpus import WHOLE_GPU, HostPlacement, Spot
from infdeploy.planning.release import Release
from infdeploy.planning.rendering.fleet import Rendered, render_releases
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.planning.steps import Action, Step
from infdeploy.project.model.host import Host
from infdeploy.project.model.project import Project
from infdeploy.project.model.service import Service
from infdeploy.project.secrets import SecretSource


def make_plan(
    project: Project,
    facts: Mapping[str, HostFacts],
    roles: RoleFiles,
    fingerprints: Mapping[SecretSource, str],
    findings: Findings,
) -> list[Step]:
    """The selected steps. A secret with no fingerprint is taken to be unchanged."""
    steps: list[Step] = []
    placements = place(project, facts, findings)
    releases = render_releases(placements, project, roles)
    by_host: dict[str, dict[str, Step]] = {name: {} for name in placements if name in project.selected_hosts}
    for step in groups.changing_together(
        [step for name in by_host for step in _host_steps(placements[name], releases, fingerprints, project.force)]
    ):
        # A replica that nothing restarts keeps the release that it has.
        is_kept = step.action == "none"
        kept = releases[step.host, step.name].with_deployed_choices if is_kept else step.release
        by_host[step.host][step.name] = replace(step, release=kept)
    for name, planned in by_host.items():
        placement, host = placements[name], project.hosts[name]
        selected = [step for step in planned.values() if project.selects(host.name, step.service)]
        ledger = ports.PortLedger(placement.facts, planned.values())
        if not host.absent and not host.in_maintenance:
            preflight.check_declared_gpus(host, placement.facts, findings)
            preflight.warn_of_gpus(placement, findings)
        for step in selected:
            if step.spec and step.release:
                if not step.release.is_claim:
                    preflight.check_host_can_run(host, placement.facts, step.spec, findings)
                if step.action == "update":
                    preflight.check_host_can_start(host, placement.facts, step.spec, findings)
                ports.check_replica_ports(step, selected, ledger, findings)
                step = _with_dependencies(step, planned, selected, placement.facts, ledger, findings)
            if step.deployed and step.spec and not project.force:
                warn_of_overrides(step.host, step.name, step.deployed.deviations, findings)
            if (
                step.action in ("update", "pause", "remove")
                and step.old_release
                and step.old_release.runtime == "systemd"
            ):
                preflight.warn_of_reload(host, placement.facts, findings)
            steps.append(step)
        warn_of_orphans(host, placement.facts, project, findings)
    groups.whole_groups(project, steps, findings)
    groups.check_ranks(steps, facts, findings)
    pairs.check_pairs(steps, findings)
    order = {name: index for index, name in enumerate(project.service_names)}
    return sorted(steps, key=lambda step: (order.get(step.service, len(order)), step.service))


def _host_steps(
    placement: HostPlacement,
    releases: Mapping[tuple[str, str], Rendered],
    fingerprints: Mapping[SecretSource, str],
    force: bool,
) -> Iterator[Step]:
    host, deployed = placement.host, {one.name: one for one in placement.facts.replicas}
    for spot in sorted(placement.spots.values(), key=lambda spot: spot.slot):
        rendered, existing = releases[host.name, spot.name], deployed.get(spot.name)
        release, compared = rendered.release, rendered.with_deployed_choices
        action: Action = "create"
        reasons: tuple[str, ...] = ()
        if existing and existing.release:
            reasons = tuple(_reasons(spot, compared, existing.release, existing, fingerprints, force))
            if reasons and compared.id != release.id:
                reasons += ("infdeploy's own settings are brought up to date",)
            action = "update" if reasons else "none"
        step = Step(
            host.name, spot.service.name, spot.slot, spot.name, action, spot.service, release, existing, reasons
        )
        yield replace(step, has_other_files=step.old_release is not None and step.old_release.id != compared.id)
    for replica in placement.leaving.values():
        reason = "the host is marked absent" if host.absent else "the files no longer ask for it"
        reason = "it no longer has GPUs that suit it here" if replica.name in placement.unplaced else reason
        yield Step.for_deployed(host.name, replica, "remove", reason)
    for service in host.services if host.in_maintenance or placement.paused else ():
        for replica in placement.deployed(service):
            is_paused = host.in_maintenance or replica.name in placement.paused
            if is_paused and replica.release and (replica.running or replica.starts_at_boot):
                yield Step.for_deployed(host.name, replica, "pause", "stopped for maintenance")


def _reasons(
    spot: Spot, new: Release, old: Release, deployed: Deployed, fingerprints: Mapping[SecretSource, str], force: bool
) -> Iterator[str]:
    if new.id != old.id:
        yield from changes.describe(old, new)
    yield from (f"the secret {name} changed" for name in changed_secrets(spot.service, deployed, fingerprints))
    if deployed.lost_models:
        yield f"{', '.join(deployed.lost_models)} is gone from the model cache"
    if deployed.unfinished:
        yield "its last switch was cut short"
    elif not deployed.running:
        yield "it is not running"
    else:
        if deployed.generation == "sick":
            yield "it does not generate"
        yield from dict.fromkeys(one.reason for one in deviations.to_repair(deployed.deviations, force))
        if not deployed.starts_at_boot:
            yield "it would not start at boot"


def changed_secrets(service: Service, deployed: Deployed, fingerprints: Mapping[SecretSource, str]) -> Iterator[str]:
    for name, source in service.server_secrets().items():
        stored = deployed.secret_fingerprints.get(name)
        if stored and fingerprints.get(source, stored) != stored:
            yield name.lstrip(".")


def _with_dependencies(
    step: Step,
    planned: Mapping[str, Step],
    selected: Sequence[Step],
    facts: HostFacts,
    ledger: ports.PortLedger,
    findings: Findings,
) -> Step:
    """Notes which replicas have to make way for this one, and reports a port that nobody will give up."""
    assert step.release and step.spec
    release, spec = step.release, step.spec

    def refuse(code: str, problem: str, fix: str) -> None:
        findings.error(code, f"{step.host}: {step.name} {problem}", fix, spec.origin_of("port"))

    port_holders = ledger.holders(step.name, release.port)
    displaces, follows, crowded = [], [], _crowded_gpus(release, planned, facts)
    for holder in facts.replicas:
        held, other_step, has_port = holder.release, planned.get(holder.name), holder.name in port_holders
        held_gpus = (index for one in holder.installed for index in one.gpus)
        if holder.name == step.name or not held or (not has_port and crowded.isdisjoint(held_gpus)):
            continue
        what = f"port {held.port}" if has_port else "the GPUs"
        making_way = ("pause", "remove", "update") if step.action == "create" else ("pause", "remove")
        if not has_port and not (other_step and other_step.action in making_way):
            # A neighbour on a shared GPU, which placement has left room for.
            continue
        if other_step is None:
            refuse("port-overlap", f"needs {what} of {holder.name}", "set another `port`, or remove that service")
        elif other_step.release and other_step.release.port == release.port:
            continue
        elif other_step not in selected:
            refuse("not-selected", f"needs {what} of {holder.name}, which this run leaves alone", "widen --service")
        elif other_step.is_leaving:
            displaces.append(holder.name)
        elif step.action == "create":
            follows.append(holder.name)
        else:
            refuse("port-overlap", f"needs {what} while {holder.name} has it", "move to ports that are free now")
    return replace(step, displaces=tuple(displaces), follows=tuple(follows))


def _crowded_gpus(release: Release, planned: Mapping[str, Step], facts: HostFacts) -> set[int]:
    """Those of its GPUs that would be over-full if every other replica had both what it has and what it will get."""
    others = [*(held for one in facts.replicas for held in one.installed), *(step.release for step in planned.values())]
    shares: dict[int, dict[str, float]] = {index: {} for index in release.gpus}
    for other in filter(None, others):
        for index in shares.keys() & set(other.gpus):
            shares[index][other.name] = max(other.gpu_share or 1, shares[index].get(other.name, 0))
    own = {release.name: release.gpu_share or 1}
    return {index for index, held in shares.items() if sum({**held, **own}.values()) > WHOLE_GPU}


def warn_of_overrides(host: str, name: str, found: Sequence[deviations.Deviation], findings: Findings) -> None:
    for path in deviations.overrides(found):
        fix = "put its settings in the service or in roles/, and set it aside with `up --force`"
        findings.warn("drop-in", f"{host}: {path} overrides the files of {name}", fix)


def warn_of_orphans(host: Host, facts: HostFacts, project: Project, findings: Findings) -> None:
    for replica in facts.replicas:
        if replica.release and replica.owner.is_orphan(host, project) and not replica.is_ours(host, project):
            if other_inventory(replica.service, host, facts, project):
                continue
            message = f"{replica.service} is still deployed, and {project.source} no longer names it"
            findings.warn("orphan", message, "remove it with --prune, on `up` or `down`")
