"""One pass over the fleet's health."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from infdeploy.findings import Finding, Findings
from infdeploy.host_names import fold
from infdeploy.hostside import calls
from infdeploy.judging.groups import with_restarted_ranks, with_their_ranks
from infdeploy.judging.hosts import judge_host, list_gpus
from infdeploy.judging.model import GatewayHealth, HostStatus, ReplicaHealth, Trouble
from infdeploy.judging.replicas import judge_replica, too_slow
from infdeploy.judging.watchdog import with_watchdog
from infdeploy.operations.reports.judgements import HealthReport
from infdeploy.operations.session.opening import hosts_to_observe
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.planning.damage import blocking, damage_of, report_damage
from infdeploy.planning.facts.gateway import DeployedGateway
from infdeploy.planning.facts.host import assume
from infdeploy.planning.gateways.doors import warn_of_stale_doors
from infdeploy.planning.gateways.members import member_name
from infdeploy.planning.placement.fleet import place
from infdeploy.planning.placement.gpus import HostPlacement
from infdeploy.planning.rendering.gateway import gateway_name
from infdeploy.planning.rollout.canaries import warn_of_canaries
from infdeploy.project.model.host import Host
from infdeploy.project.model.service import Probe
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.facts import Question, SeenHost
    from infdeploy.hostside.shared.shapes.health import HealthQuestion, HostHealth


_MISSING = Trouble("missing", "it is not deployed", "run `infdeploy up`")
_DAMAGED = Trouble("state-damaged", "it was not probed, as its records are damaged", "run `infdeploy up --force`")
_OLD_KEY = Trouble("old-key", "it refuses the API key that its replicas take", "run `infdeploy up` on its host too")
_HOSTS_NAMED = 6
_NO_TASK = Probe(model="", model_is_certain=False, busy_gauges=(), drain_timeout=0, checks=(), task="none")


class HealthPass:
    """Probes every replica and gateway once, and judges them and their hosts."""

    def __init__(self, session: Session, timeout: float | None) -> None:
        self._session, self._timeout = session, timeout
        self._fronts = [host for host in session.project.hosts.values() if host.gateways]
        self._metrics = session.metric_names
        # What each host found, once the pass has run.
        self.probed: Mapping[str, HostHealth] = {}

    def run(self) -> HealthReport:
        session = self._session
        self.probed = session.observe_with(hosts_to_observe(session.project), self._observe)
        report_damage(session.project, session.facts, session.findings)
        warn_of_canaries(session.project, session.facts, session.findings)
        warn_of_stale_doors(session.project, session.facts, session.findings)
        chosen = [host for host in session.project.hosts.values() if session.project.concerns(host) and not host.absent]
        hosts = {host.name: self._host(host) for host in chosen}
        replicas = self._with_slowness(list(self._replicas(hosts)), hosts)
        replicas = with_restarted_ranks(replicas, session.facts, self.probed)
        replicas = with_their_ranks(replicas, session.project.hosts, session.facts)
        replicas = [with_watchdog(one, session.facts.get(one.host), session.findings) for one in replicas]
        places = [(host, name) for host in chosen for name in self._selected(host, host.gateways)]
        gateways = in_parallel(lambda place: self._gateway(*place, replicas), places, session.fleet.forks)
        findings = (*session.findings, *_as_findings([*hosts.values(), *replicas, *gateways]))
        return HealthReport(
            findings, session.project.source, tuple(hosts.values()), replicas=tuple(replicas), gateways=tuple(gateways)
        )

    def _observe(self, host: Host, needs: Question) -> tuple[SeenHost, HostHealth]:
        session = self._session
        return session.call(host.name, "", calls.observe_with_health, needs, session.nonce, self._asked(host))

    def _asked(self, host: Host) -> HealthQuestion:
        services = self._selected(host, host.services)
        return {"services": services, "namespace": host.namespace, "timeout": self._timeout, "metrics": self._metrics}

    def _selected(self, host: Host, services: Iterable[str]) -> list[str]:
        is_active = not host.absent and not host.in_maintenance
        return [name for name in services if is_active and self._session.project.selects(host.name, name)]

    def _host(self, host: Host) -> HostStatus:
        facts = self._session.facts.get(host.name)
        if host.in_maintenance:
            return HostStatus(host.name, "maintenance", gpus=list_gpus(host, None))
        if facts is None:
            return HostStatus(host.name, "unreachable", self._unreachable(host.name), gpus=list_gpus(host, None))
        return judge_host(host, facts, self.probed[host.name])

    def _unreachable(self, host: str) -> tuple[Trouble]:
        failure = self._session.failures[host]
        return (Trouble(failure.code, failure.message, failure.fix, failure.log),)

    def _replicas(self, hosts: dict[str, HostStatus]) -> Iterator[ReplicaHealth]:
        session, project = self._session, self._session.project
        placements = place(blocking(project, session.facts), session.facts, session.findings)
        if hosts.keys() - placements.keys():
            # What a host that cannot be asked would have, had it been deployed afresh.
            assumed = {name: assume(host)[0] for name, host in project.hosts.items()}
            placements = {**place(project, assumed, Findings()), **placements}
        for service in project.service_names:
            for name, status in hosts.items():
                if service in self._selected(project.hosts[name], project.hosts[name].services):
                    yield from sorted(self._on_host(service, placements[name], status), key=lambda one: one.slot)

    def _on_host(self, service: str, placement: HostPlacement, status: HostStatus) -> Iterator[ReplicaHealth]:
        host, facts = placement.host, placement.facts
        found = self.probed[host.name]["replicas"] if host.name in self.probed else {}
        deployed = {one.name: one for one in facts.replicas_of(service, host) if one.name in found}
        for name, one in deployed.items():
            if one.release and name not in placement.paused:
                member = member_name(host.name, one.slot)
                fronts = [] if one.release.is_follower else self._running_gateways(service)
                routed = all(member in front.routed for front in fronts) if fronts else None
                is_ejected = any(member in front.ejected for front in fronts)
                yield judge_replica(one, host.services[service], status, facts, found[name], routed, is_ejected)
        for damage in damage_of(self._session.project, {host.name: facts}):
            if damage.service == service and damage.slot is not None:
                yield ReplicaHealth(service, host.name, damage.slot, damage.name, "degraded", (_DAMAGED,))
        for spot in placement.spots.values():
            if spot.service.name == service and spot.name not in deployed:
                absent = ReplicaHealth(service, host.name, spot.slot, spot.name, "down", (_MISSING,), gpus=spot.gpus)
                is_reached = status.state != "unreachable"
                yield absent if is_reached else replace(absent, state="unreachable", troubles=status.troubles)

    def _running_gateways(self, service: str) -> list[DeployedGateway]:
        fronts = (self._deployed_gateway(host, service) for host in self._fronts if host.name in self._session.facts)
        return [one for one in fronts if one and one.running]

    def _deployed_gateway(self, host: Host, service: str) -> DeployedGateway | None:
        name, deployed = gateway_name(service, host.namespace), self._session.facts[host.name].gateways.deployed
        return next((one for one in deployed if one.release.name == name and service in host.gateways), None)

    def _with_slowness(self, replicas: list[ReplicaHealth], hosts: dict[str, HostStatus]) -> list[ReplicaHealth]:
        """A replica that has other requests is slower by right. One that looks slow gets further tries."""
        session = self._session
        measured = (one for one in replicas if one.tok_s)
        idle = [one for one in measured if self.probed[one.host]["replicas"][one.name]["figures"]["is_idle"]]
        suspects: dict[str, list[str]] = {}
        for one, _ in too_slow(idle, hosts):
            suspects.setdefault(one.host, []).append(one.name)

        def measure(host: str) -> dict[tuple[str, str], float | None]:
            speeds = dict.fromkeys(suspects[host])
            with contextlib.suppress(HostFailure):
                asked = self._asked(session.project.hosts[host])
                speeds = session.call(host, "", calls.measure_again, names=suspects[host], asked=asked)
            return {(host, name): speed for name, speed in speeds.items()}

        again = {key: speed for found in in_parallel(measure, suspects) for key, speed in found.items()}
        judged = {
            (one.host, one.name): replace(one, tok_s=round(max(one.tok_s or 0, speed), 1))
            for one in idle
            if (speed := again.get((one.host, one.name), one.tok_s))
        }
        for one, trouble in list(too_slow(list(judged.values()), hosts)):
            if (one.host, one.name) in again:
                judged[one.host, one.name] = replace(one, state="degraded", troubles=(*one.troubles, trouble))
        return [judged.get((one.host, one.name), one) for one in replicas]

    def _gateway(self, host: Host, service: str, replicas: list[ReplicaHealth]) -> GatewayHealth:
        session, name = self._session, gateway_name(service, host.namespace)
        health = GatewayHealth(service, host.name, name, "down", port=host.gateways[service].port)
        if host.name not in session.facts:
            return replace(health, state="unreachable", troubles=self._unreachable(host.name))
        if name in session.facts[host.name].damaged:
            return replace(health, state="degraded", troubles=(_DAMAGED,))
        deployed = self._deployed_gateway(host, service)
        if not deployed or not deployed.running:
            return replace(
                health, troubles=(Trouble("stopped", "it is stopped", _MISSING.fix) if deployed else _MISSING,)
            )
        if deployed.release.door:
            return self._door(host, replace(health, port=deployed.release.port), deployed.release.door["models"])
        health = replace(health, port=deployed.release.port, routed=len(deployed.routed), members=len(deployed.members))
        own = [one for one in replicas if one.service == service and not one.rank]
        # With nothing that can answer, a request would only cost a second timeout.
        is_hopeless = len(own) >= len(deployed.members) and all(one.state in ("down", "unreachable") for one in own)
        if not deployed.routed or is_hopeless:
            return replace(
                health, troubles=(Trouble("no-replica", "it has no replica that works", "see its replicas"),)
            )
        try:
            latency_ms = self._try(host, name, service)
        except HostFailure as failure:
            trouble = Trouble("failing", f"a request through it failed: {failure.message}", "see its replicas and log")
            is_explained = any(one.routed and one.state != "healthy" for one in own)
            return replace(health, state="degraded" if is_explained else "down", troubles=(trouble,))
        health = replace(health, state="healthy", latency_ms=round(latency_ms, 1))
        return replace(health, state="degraded", troubles=(_OLD_KEY,)) if deployed.refuses_a_members_key else health

    def _door(self, host: Host, health: GatewayHealth, services: Iterable[str]) -> GatewayHealth:
        """Sends a request for each service through a front door. Its `members` are those services."""

        def attempt(service: str) -> float | Trouble:
            gateway = self._deployed_gateway(host, service)
            if not gateway or not gateway.routed:
                return Trouble("no-replica", f"it has no replica of {service} that works", f"see {service}")
            try:
                return self._try(host, health.name, service)
            except HostFailure as failure:
                return Trouble("failing", f"a request for {service} failed: {failure.message}", f"see {service}")

        outcomes = in_parallel(attempt, list(services))
        troubles = tuple(one for one in outcomes if isinstance(one, Trouble))
        times = [round(one, 1) for one in outcomes if not isinstance(one, Trouble)]
        health = replace(health, troubles=troubles, routed=len(times), members=len(outcomes))
        if not times:
            return health
        return replace(health, state="degraded" if troubles else "healthy", latency_ms=max(times))

    def _try(self, host: Host, name: str, service: str) -> float:
        """Returns the milliseconds that a request for this service takes through the gateway or door of this name."""
        session, hosts = self._session, self._session.project.hosts
        behind = (one for at, facts in session.all_facts.items() for one in facts.replicas_of(service, hosts[at]))
        example = next((one for one in behind if one.probe and one.model), None)
        # With no replica to learn the task from, the gateway's health route has to do.
        probe = example.probe.copy() if example and example.probe else _NO_TASK.to_json()
        probe["request_timeout"] = self._timeout or probe["request_timeout"]
        model = (example.model if example else None) or ""
        return session.call(host.name, name, calls.try_gateway, name=name, probe=probe, model=model)


def _as_findings(parts: Iterable[HostStatus | ReplicaHealth | GatewayHealth]) -> Iterator[Finding]:
    """What a host has is said once, and not again for each replica that suffers from it."""
    places: dict[tuple[str, str, str, str], dict[str, Trouble]] = {}
    of_hosts: set[tuple[str, Trouble]] = set()
    for part in parts:
        for trouble in part.troubles:
            if (part.host, trouble) in of_hosts:
                continue
            if isinstance(part, HostStatus):
                of_hosts.add((part.host, trouble))
            subject = "" if isinstance(part, HostStatus) else f"{part.name}: "
            places.setdefault((subject, trouble.condition, trouble.detail, trouble.fix), {})[part.host] = trouble
    for (subject, condition, detail, fix), found in places.items():
        message = f"{fold(found, _HOSTS_NAMED)}: {subject}{detail}"
        yield Finding("error", condition, message, fix, log=next(iter(found.values())).log)
