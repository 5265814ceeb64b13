"""Says what follows from a change to a front door: for the services that it drops, and for doors that miss it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from infdeploy.findings import Findings
from infdeploy.planning.checks.renames import present_names
from infdeploy.planning.facts.gateway import DeployedGateway
from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.gateways.steps import GatewayStep
from infdeploy.planning.steps import Step
from infdeploy.project.model.gateway import Door, DoorKey
from infdeploy.project.model.project import Project

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import StoredDoor


def possible_successors(steps: Sequence[GatewayStep], replicas: Sequence[Step]) -> dict[str, set[str]]:
    """Maps each service that is being replaced at a door to the doors and services that must be in place first.

    A service is being replaced if no door will list it any more, or if a door gives one of its names to another.
    """
    staying = {step.service for step in steps if _will_be_behind_a_door(step)}
    names_now = present_names(replicas)
    found: dict[str, set[str]] = {}
    for step in (step for step in steps if step.deployed and step.deployed.release.is_behind_door):
        held = set(names_now.get(step.service, ()))
        for name, door in _staying_doors(step.host, steps):
            heirs = {other for other, names in door["models"].items() if other != step.service and held & set(names)}
            if step.service not in staying:
                found.setdefault(step.service, set()).update([name, *door["models"]])
            elif heirs:
                found.setdefault(step.service, set()).update([name, *heirs])
    return found


def is_dropped_by_a_door(step: GatewayStep, steps: Sequence[GatewayStep]) -> bool:
    """Tells whether this is an inner gateway that goes while a door on its host stays."""
    is_inner = step.deployed is not None and step.deployed.release.is_inner
    return step.is_leaving and is_inner and any(_staying_doors(step.host, steps))


def warn_of_door_changes(project: Project, steps: Sequence[GatewayStep], findings: Findings) -> None:
    """Warns of the models and the addresses that clients lose, and of doors that this run leaves with old keys."""
    planned = {(step.host, step.service) for step in steps if step.spec}
    for step in steps:
        old = step.deployed.release.door if step.deployed else None
        new = step.release.door if step.release else None
        others = [host for host in project.hosts.values() if step.service in host.gateways and not host.absent]
        if old and step.is_leaving and others and step.service not in project.hosts[step.host].gateways:
            message = f"{step.host}: the front door {step.service} goes from this host"
            findings.warn("downtime", message, "move its clients to another host's door first")
        if not old or not new:
            continue
        kept = {name for names in new["models"].values() for name in names}
        dropped = (names for service, names in old["models"].items() if service not in new["models"])
        if lost := [name for names in dropped for name in names if name not in kept]:
            message = f"{step.host}: the front door {step.service} will no longer serve {', '.join(lost)}"
            findings.warn("downtime", message, "move those models' clients first")
        if old["keys"] != new["keys"] or any(one.startswith("the key ") for one in step.changed_secrets):
            for host in (host for host in others if (host.name, step.service) not in planned):
                message = f"{host.name}: the front door {step.service} is left out of this run, and keeps its old keys"
                findings.warn("gateway-skipped", message, f"run `infdeploy up` on {host.name} too")


def warn_of_stale_doors(project: Project, facts: Mapping[str, HostFacts], findings: Findings) -> None:
    """Warns of each door that takes keys which it should not, as far as that shows without any secret."""
    first_seen: dict[tuple[str, DoorKey], tuple[str, str]] = {}
    for name in (name for name in project.hosts if name in facts):
        host = project.hosts[name]
        for deployed in (one for one in facts[name].gateways.deployed if one.release.door and one.running):
            service = deployed.release.service
            wanted = host.gateways.get(service)
            if deployed.owner.is_orphan(host, project):
                message = f"{name}: the front door {service} still runs, and {project.source} no longer names it"
                findings.warn("orphan", message, "remove it with --prune, on `up` or `down`")
            elif wanted and wanted.door and deployed.owner.is_ours(host, project, host.gateways):
                problems = list(_surplus_access(deployed, wanted.door))
                for key in (key for key in wanted.door.keys if key.name in deployed.key_hashes):
                    digest = deployed.key_hashes[key.name]
                    # Hosts whose variables name different secrets are meant to differ.
                    other, its_digest = first_seen.setdefault((service, key), (name, digest))
                    if its_digest != digest:
                        problems.append(f"has another secret for the key {key.name} than the door on {other}")
                for problem in problems:
                    message = f"{name}: the front door {service} {problem}"
                    findings.warn("gateway-skipped", message, "run `infdeploy up` on all its hosts")


def _surplus_access(deployed: DeployedGateway, wanted: Door) -> Iterator[str]:
    assert deployed.release.door
    allowed = {key.name: set(key.services) for key in wanted.keys}
    if allowed and not deployed.release.door["keys"]:
        yield "still serves anyone, with no key"
    for name, key in deployed.release.door["keys"].items():
        if name not in allowed:
            yield f"still takes the key {name}, which the files no longer have"
        elif surplus := sorted(set(key["services"]) - allowed[name]):
            yield f"still lets the key {name} use {', '.join(surplus)}"


def _will_be_behind_a_door(step: GatewayStep) -> bool:
    release = step.release or (step.deployed.release if step.deployed else None)
    return not step.is_leaving and release is not None and release.is_behind_door


def _staying_doors(host: str, steps: Sequence[GatewayStep]) -> Iterator[tuple[str, StoredDoor]]:
    for step in steps:
        if step.host == host and step.release and step.release.door:
            yield step.service, step.release.door
