"""Says what keeps a host from serving again after maintenance."""

from __future__ import annotations

from infdeploy.planning.checks.host import gpu_mismatch
from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.placement.requirements import host_objection
from infdeploy.project.model.host import Host


def unfitness(host: Host, before: HostFacts, now: HostFacts) -> str | None:
    """Says why the host's replicas could not start, if they could not."""
    has, had = {gpu.index for gpu in now.gpus or ()}, {gpu.index for gpu in before.gpus or ()}
    used = {index for one in now.replicas for release in one.installed for index in release.gpus}
    # Where no service asks for GPUs, the host has not been asked about them.
    if now.gpu_problem and (had or used):
        return now.gpu_problem
    if had and (lost := (had | used) - has):
        return f"GPU {min(lost)} is gone: it has {len(has)}, and had {len(had | used)}"
    if mismatch := gpu_mismatch(host, now):
        return f"it should have GPUs of {mismatch[0]}, but {mismatch[1]}"
    if now.docker.problem and not before.docker.problem:
        return now.docker.problem
    if before.docker.gpu_access and not now.docker.gpu_access and used:
        return "its Docker can no longer hand out GPUs"
    running = {one.release.name for one in now.gateways.deployed if one.running}
    for gateway in before.gateways.deployed:
        if gateway.running and gateway.release.name not in running:
            return f"{gateway.release.name} is not running"
    return next(filter(None, (host_objection(now, one, is_staged=True) for one in host.services.values())), None)


def idle_gateway(before: HostFacts, now: HostFacts) -> str | None:
    """Says which gateway sent requests to replicas before, and has none to send them to now."""
    routing = {one.release.name for one in now.gateways.deployed if one.routed or not one.members}
    idle = (one for one in before.gateways.deployed if one.routed and one.release.name not in routing)
    return next((f"{one.release.name} reaches none of its replicas" for one in idle), None)
