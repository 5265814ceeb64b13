"""Plans one step for each gateway that is, or should be."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from infdeploy.findings import Findings
from infdeploy.planning import changes
from infdeploy.planning.checks.ports import PortLedger
from infdeploy.planning.checks.provenance import other_inventory
from infdeploy.planning.facts import deviations
from infdeploy.planning.facts.gateway import DeployedGateway, GatewayRelease
from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.gateways import members
from infdeploy.planning.gateways.doors import is_dropped_by_a_door, warn_of_door_changes
from infdeploy.planning.gateways.ports import check_gateway_ports
from infdeploy.planning.gateways.steps import GatewayStep
from infdeploy.planning.plan import warn_of_overrides
from infdeploy.planning.rendering.gateway import find_program, gateway_name, render_gateway
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.planning.rendering.router import NO_RETRIES
from infdeploy.planning.steps import Step
from infdeploy.project.model.gateway import Gateway
from infdeploy.project.model.host import Host
from infdeploy.project.model.project import Project
from infdeploy.project.secrets import SecretSource


@dataclass(frozen=True)
class HashOf:
    """Stands for a front door's key as its host knows it."""

    secret: SecretSource


# A host knows the certificate and its key as one text, so the two have one fingerprint.
Fingerprints = Mapping[SecretSource | HashOf | tuple[SecretSource, ...], str]
_ACCEPTED_KEYS = "the accepted keys"


def deployed_gateways(project: Project, facts: Mapping[str, HostFacts]) -> list[GatewayStep]:
    """Returns the gateways that this run answers for, as they are."""
    steps = []
    for host in (host for host in project.hosts.values() if host.name in facts):
        for one in facts[host.name].gateways.deployed:
            service = one.release.service
            if one.owner.is_ours(host, project, host.gateways) and project.needs_gateway(host, service):
                steps.append(GatewayStep(host.name, service, one.release.name, None, None, one))
    return steps


def plan_gateways(
    project: Project,
    facts: Mapping[str, HostFacts],
    steps: Sequence[Step],
    roles: RoleFiles,
    fingerprints: Fingerprints,
    findings: Findings,
) -> list[GatewayStep]:
    planned = {(step.host, step.service): step for step in deployed_gateways(project, facts)}
    for key, step in planned.items():
        host = project.hosts[step.host]
        if project.selects(*key) and (step.service not in host.gateways or host.absent or host.in_maintenance):
            planned[key] = replace(step, is_leaving=True)
    for host in project.hosts.values():
        for gateway in host.gateways.values() if host.name in facts and not host.absent else ():
            if project.selects(host.name, gateway.service) and not host.in_maintenance:
                found = planned.get((host.name, gateway.service))
                step = _step(gateway, host, facts[host.name], found.deployed if found else None, roles, fingerprints)
                if step.deployed and not project.force:
                    warn_of_overrides(host.name, step.name, step.deployed.deviations, findings)
                elif step.deployed:
                    paths = deviations.overrides(step.deployed.deviations)
                    step = replace(step, reasons=(*step.reasons, *(f"{path} is set aside" for path in paths)))
                _check_host(step, facts[host.name], findings)
                _check_keys_differ(gateway, fingerprints, findings)
                planned[host.name, gateway.service] = step
    gateways = [_claim_port(step, [*steps, *planned.values()], facts, findings) for step in planned.values()]
    _warn_of_leftovers(project, facts, gateways, findings)
    _warn_of_gaps(project, facts, gateways, findings)
    _warn_of_old_keys(project, gateways, fingerprints, findings)
    warn_of_door_changes(project, gateways, findings)
    return [
        step if step.is_leaving or step.is_door else _with_members(step, project, facts, steps, findings)
        for step in gateways
    ]


def _step(
    gateway: Gateway,
    host: Host,
    facts: HostFacts,
    deployed: DeployedGateway | None,
    roles: RoleFiles,
    fingerprints: Fingerprints,
) -> GatewayStep:
    release = render_gateway(gateway, host, facts, deployed.release if deployed else None, roles)
    secrets = tuple(_changed_secrets(gateway, deployed, fingerprints)) if deployed else ()
    reasons = tuple(_reasons(release, deployed, secrets)) if deployed else ()
    name = gateway_name(gateway.service, host.namespace)
    return GatewayStep(
        host.name, gateway.service, name, gateway, release, deployed, reasons=reasons, changed_secrets=secrets
    )


def _changed_secrets(gateway: Gateway, deployed: DeployedGateway, fingerprints: Fingerprints) -> Iterator[str]:
    keys = [fingerprints.get(source) for source in gateway.api_keys]
    if len(keys) != len(deployed.keys) or (None not in keys and set(keys) != set(deployed.keys)):
        yield _ACCEPTED_KEYS
    for key in gateway.door.keys if gateway.door else ():
        stored = deployed.key_hashes.get(key.name)
        if stored and fingerprints.get(HashOf(key.secret), stored) != stored:
            yield f"the key {key.name}"
    if gateway.tls and deployed.pem and fingerprints.get(gateway.tls, deployed.pem) != deployed.pem:
        yield "the certificate"


def _reasons(release: GatewayRelease, deployed: DeployedGateway, secrets: Sequence[str]) -> Iterator[str]:
    if release.id != deployed.release.id:
        yield from changes.describe_gateway(deployed.release, release)
    yield from (f"{name} changed" for name in secrets)
    if not deployed.running:
        yield "it is not running"
    elif not deployed.intact:
        yield "it is not as it was deployed"


def _check_host(step: GatewayStep, facts: HostFacts, findings: Findings) -> None:
    assert step.spec and step.release
    release, origin = step.release, step.spec.origin

    def refuse(code: str, problem: str, fix: str) -> None:
        findings.error(code, f"{step.host} cannot run the gateway of {step.service}: {problem}", fix, origin)

    if release.feeds:
        return
    if (named := step.spec.router and step.spec.router.executable) and not find_program(named, facts):
        refuse("no-program", f"it has no {named}", "correct `router.executable`, or remove it")
    needs_systemd = release.runtime == "systemd" or (release.router and release.router["runtime"] == "systemd")
    if needs_systemd and not facts.systemd:
        refuse("no-systemd", "it does not run systemd", "set its infdeploy_runtime to compose or supervisor")
    if release.runtime != "supervisor" and not facts.privileged:
        refuse("needs-root", f"{release.runtime} needs root", "allow sudo with `ansible_become`, or use supervisor")
    if release.image and not find_program("docker", facts):
        refuse("no-docker", f"it has no Docker to run {release.image}", "install HAProxy 2.6 or newer, or Docker")
    if not release.image and not find_program(step.spec.executable or "haproxy", facts):
        refuse("no-program", f"it has no {release.program}", "install HAProxy 2.6 or newer, or set its `executable`")
    is_chosen = step.spec.router and NO_RETRIES in step.spec.router.args
    if release.router and not is_chosen and f"--{NO_RETRIES}" not in release.router["command"]:
        message = f"{step.host}: the router of {step.service} sends a request that crashed one replica on to the others"
        fix = f"set `router.args: {{{NO_RETRIES}: true}}` when a restart of the gateway suits you"
        findings.warn("router-retries", message, fix, origin)
    if step.deployed and step.deployed.running and step.deployed.release.files != release.files:
        message = f"{step.host}: the gateway of {step.service} has to restart, and takes no new request meanwhile"
        findings.warn("downtime", message, "open requests will finish; a second gateway host avoids the gap")


def _check_keys_differ(gateway: Gateway, fingerprints: Fingerprints, findings: Findings) -> None:
    names: dict[object, str] = {}
    for key in gateway.door.keys if gateway.door else ():
        if (other := names.setdefault(fingerprints.get(key.secret, key.secret), key.name)) != key.name:
            message = f"the keys {other} and {key.name} of {gateway.service} are the same secret"
            findings.error(
                "duplicate-key", message, "give each its own, so that they can be told apart", key.secret.origin
            )


def _claim_port(
    step: GatewayStep, neighbours: Sequence[Step | GatewayStep], facts: Mapping[str, HostFacts], findings: Findings
) -> GatewayStep:
    if not step.spec or not step.release or step.release.feeds:
        return step
    ledger = PortLedger(facts[step.host], [one for one in neighbours if one.host == step.host])
    return replace(step, is_late=check_gateway_ports(step, ledger, findings))


def _with_members(
    step: GatewayStep, project: Project, facts: Mapping[str, HostFacts], steps: Sequence[Step], findings: Findings
) -> GatewayStep:
    known, drained = (step.deployed.members, step.deployed.drained) if step.deployed else ({}, frozenset())
    leaving = {(one.host, one.name) for one in steps if one.is_leaving}
    # These join in their turns. If each new gateway had only its own host's replica, none of those could go first.
    rebinding = {(one.host, one.name) for one in steps if members.leaves_loopback(one)}
    joining, repairs = [], []
    serving = list(members.serving_members(project, facts, step.host, step.service))
    for replica, member in serving:
        name = members.member_name(member.host, member.slot)
        is_in_scope = project.selects(member.host, step.service) or project.selects(step.host, step.service)
        is_amiss = is_in_scope and (name in drained or known.get(name) != member)
        if name not in known and (member.host, replica.name) in rebinding:
            continue
        if (is_amiss or name not in known) and (member.host, replica.name) not in leaving:
            joining.append((member.host, replica.name))
            repairs.append(f"{name} was left drained" if name in drained else f"{name} joins")
    gone = tuple(name for name, member in known.items() if members.is_gone(project, facts, step.service, member))
    if not serving and not any(one.service == step.service and one.release for one in steps):
        # Those on hosts that the files no longer name may be all that still serves.
        gone = tuple(name for name in gone if known[name].host in facts)
        if known.keys() <= set(gone) and project.selects(step.host, step.service):
            message = f"{step.host}: the gateway of {step.service} will have no replica to send requests to"
            findings.warn("empty-gateway", message, "run `up` on the replicas' hosts too")
    repairs += [f"{name} is gone" for name in gone]
    return replace(step, joining=tuple(joining), gone=gone, repairs=tuple(repairs))


def _warn_of_gaps(
    project: Project, facts: Mapping[str, HostFacts], planned: Sequence[GatewayStep], findings: Findings
) -> None:
    for step in (step for step in planned if not is_dropped_by_a_door(step, planned)):
        staying = (one for one in planned if one.service == step.service and one.deployed and not one.is_leaving)
        was_public = step.deployed and not step.deployed.release.is_inner
        others = [one for one in staying if not (was_public and one.release and one.release.is_inner)]
        if was_public and step.release and step.release.is_inner:
            message = f"{step.host}: the gateway of {step.service} will take requests only from its front door"
            findings.warn("downtime", message, "move its clients first, or keep it with `gateway.hosts` and `port`")
        elif step.is_late:
            message = f"{step.host}: the gateway of {step.service} gets its port only after the replicas have changed"
            findings.warn("downtime", message, "give it another `port` to have both gateways up meanwhile")
        elif step.is_leaving and step.service in project.service_names and not others:
            message = f"{step.host}: the gateway of {step.service} goes, and may refuse requests from the start"
            findings.warn("downtime", message, "move its clients first")
    for host in project.hosts.values():
        for service in host.gateways if host.name not in facts and not host.in_maintenance else ():
            if project.needs_gateway(host, service):
                message = f"{host.name}: the gateway of {service} is neither drained nor updated in this run"
                findings.warn("gateway-skipped", message, "keep clients away from it until an `up` has reached it")


def _warn_of_old_keys(
    project: Project, planned: Sequence[GatewayStep], fingerprints: Fingerprints, findings: Findings
) -> None:
    for step in (step for step in planned if not step.spec and not step.is_leaving):
        wanted = project.hosts[step.host].gateways.get(step.service)
        if (
            wanted
            and step.deployed
            and not step.is_door
            and _ACCEPTED_KEYS in _changed_secrets(wanted, step.deployed, fingerprints)
        ):
            message = f"{step.host}: the gateway of {step.service} is left out of this run, and keeps its old API keys"
            findings.warn("gateway-skipped", message, f"run `infdeploy up` on {step.host} too")


def _warn_of_leftovers(
    project: Project, facts: Mapping[str, HostFacts], planned: Sequence[GatewayStep], findings: Findings
) -> None:
    for name, seen in facts.items():
        for one in seen.gateways.deployed:
            is_planned = any((step.host, step.name) == (name, one.release.name) for step in planned)
            is_anothers = other_inventory(one.release.service, project.hosts[name], seen, project)
            if one.owner.is_orphan(project.hosts[name], project) and not is_planned and not is_anothers:
                message = f"{one.release.service} is still deployed, and {project.source} no longer names it"
                findings.warn("orphan", message, "remove it with --prune, on `up` or `down`")
