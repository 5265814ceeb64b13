"""Lists the gateways and engines that serve metrics, and says where Prometheus finds each."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from infdeploy.engines.serving import serves_metrics
from infdeploy.hostside.shared.addresses import authority
from infdeploy.planning.gateways.members import member_name
from infdeploy.planning.release import qualified
from infdeploy.planning.steps import Step
from infdeploy.project.model.host import Host
from infdeploy.project.model.project import Project

# The rules and the dashboard select by these.
GATEWAY_JOB = "infdeploy-gateway"
ENGINE_JOB = "infdeploy-engine"


@dataclass(frozen=True)
class Target:
    address: str
    labels: Mapping[str, str]
    # The host on whose loopback it listens. None if other machines can reach it.
    only_from: str | None
    # The service whose API key a scrape has to carry.
    key_of: str | None = None


def gateway_targets(project: Project) -> Iterator[Target]:
    for host in project.hosts.values():
        for gateway in () if host.absent or host.in_maintenance else host.gateways.values():
            # A prefill service's gateway runs nothing.
            if gateway.metrics_port and not gateway.feeds and project.selects(host.name, gateway.service):
                labels = {"job": GATEWAY_JOB, "service": qualified(gateway.service, host.namespace)}
                yield _target(host, gateway.metrics_bind, gateway.metrics_port, labels)


def engine_targets(project: Project, steps: Sequence[Step]) -> Iterator[Target]:
    """Lists a target for each replica. One that spans hosts serves its metrics from rank 0."""
    for step in steps:
        service, release, host = step.spec, step.target, project.hosts[step.host]
        if not service or not release or release.is_follower or not serves_metrics(service.engine, service.flags):
            continue
        name = qualified(service.name, host.namespace)
        labels = {
            "job": ENGINE_JOB,
            "service": name,
            "replica": member_name(step.host, step.slot),
            # vLLM has a label `engine` of its own.
            "engine_name": service.engine.name,
            "model": service.model,
            "__scheme__": "https" if service.probe.tls else "http",
            "__metrics_path__": f"{service.probe.prefix}/metrics",
        }
        needs_key = service.api_key and service.engine.exporter.get("needs_key")
        yield _target(host, release.bind, release.port, labels, key_of=name if needs_key else None)


def _target(host: Host, bind: str, port: int, labels: Mapping[str, str], key_of: str | None = None) -> Target:
    listens = ipaddress.ip_address(bind)
    address, only_from = str(listens), host.name if listens.is_loopback else None
    if listens.is_unspecified and host.login.local and not host.address:
        # The inventory gives no address at which another machine would find this one.
        address, only_from = "127.0.0.1" if listens.version == 4 else "::1", host.name
    elif listens.is_unspecified:
        address = host.address or host.login.address
    # By default `instance` is the address, which is the same on every host's loopback.
    return Target(
        authority(address, port), {**labels, "host": host.name, "instance": f"{host.name}:{port}"}, only_from, key_of
    )
