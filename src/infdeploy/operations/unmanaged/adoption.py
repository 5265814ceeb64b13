"""Carries out `--adopt`: an unmanaged server on a new replica's port counts as that replica's old release.

The planner and the rollout then treat it as any other update, so it is drained, replaced in batches and brought back.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from infdeploy.findings import Findings
from infdeploy.hostside import calls
from infdeploy.hostside.shared.addresses import addresses_clash
from infdeploy.hostside.shared.layout import BY_HAND
from infdeploy.importing.readers.live import as_launch
from infdeploy.importing.services.surroundings import visible
from infdeploy.operations.session.parallel import by_item, in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.operations.unmanaged.find import describe_servers, title_of
from infdeploy.planning.facts.host import Deployed, HostFacts
from infdeploy.planning.placement.fleet import place
from infdeploy.planning.placement.gpus import Spot
from infdeploy.planning.release import Release
from infdeploy.planning.steps import Step
from infdeploy.project.model.service import Service
from infdeploy.project.secrets import SecretSource
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.unmanaged import ReadableServer, UnreadableServer


@dataclass(frozen=True)
class _Adoptee:
    host: str
    title: str
    pid: int
    service: Service
    release: Release


class Adoption:
    """Changes the session's facts when it is made, and no host until `around`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._adoptees: dict[tuple[str, str], _Adoptee] = {}
        self._match()

    def explained(self, steps: Sequence[Step]) -> list[Step]:
        explained = []
        for step in steps:
            adoptee = self._adoptees.get((step.host, step.name))
            if adoptee and step.action != "update":
                message = f"{step.host}: {adoptee.title} would be stopped with nothing in its place"
                self._session.findings.error("cannot-adopt", message, "correct the service's `gpus` or `replicas`")
            explained.append(replace(step, reasons=(f"adopts {adoptee.title}",)) if adoptee else step)
        return explained

    def around(self, roll_out: Callable[[], None], secrets: Mapping[SecretSource, str]) -> None:
        """Rolls out if every server can be entered. Afterwards, those that still run are their owners' again."""
        session, adoptees = self._session, self._adoptees.values()

        def enrol(one: _Adoptee) -> bool:
            try:
                session.call(
                    one.host,
                    one.release.name,
                    calls.enrol,
                    pid=one.pid,
                    release=one.release.to_json(),
                    probe=one.service.probe.to_json(),
                    api_key=secrets[one.service.api_key] if one.service.api_key else None,
                    source=session.project.source,
                    run=session.run,
                )
            except HostFailure as failure:
                session.findings.extend([failure.at(f"{one.host}: {one.title}")])
                return False
            return True

        def disown(one: _Adoptee) -> None:
            try:
                session.call(one.host, one.release.name, calls.disown, name=one.release.name)
            except HostFailure as failure:
                session.findings.extend([failure.at(f"{one.host}: {one.title}")])

        # After an interruption they stay entered, as a switch may be under way, and the next `up` goes on.
        if all(in_parallel(enrol, adoptees, session.fleet.forks)):
            roll_out()
        in_parallel(disown, adoptees, session.fleet.forks)

    def _match(self) -> None:
        session, project = self._session, self._session.project
        found = by_item(lambda host: describe_servers(session, host), session.facts, session.fleet.forks)
        # Where the replicas would go if those servers were not there.
        cleared = {host: _without_users(facts) if found[host] else facts for host, facts in session.facts.items()}
        for host, placement in place(project, cleared, Findings()).items():
            if host not in project.selected_hosts:
                continue
            spots: dict[int | None, Spot] = {spot.port: spot for spot in placement.spots.values()}
            ours = {one.release.port for one in session.facts[host].replicas if one.release}
            for seen in found[host]:
                spot = spots.get(seen["port"])
                if spot and seen["port"] not in ours and project.selects(host, spot.service.name):
                    self._adopt(host, seen, spot)
                elif seen["port"] not in ours and project.selected_services is None:
                    message = f"{host}: {title_of(seen)} is left running, as no new replica has its port {seen['port']}"
                    session.findings.warn("not-adopted", message, "import it, or give a service that `port`")

    def _adopt(self, host: str, seen: ReadableServer | UnreadableServer, spot: Spot) -> None:
        session, facts, service = self._session, self._session.facts[host], spot.service
        held = [one for one in facts.listeners if one.port == spot.port]
        if held and not any(addresses_clash(one.address, service.bind) for one in held):
            return
        others = [one for one in facts.replicas if one.name != spot.name]
        problem = seen["reason"] if seen["access"] == "unreadable" else seen["obstacle"]
        if any(one.name == spot.name and one.release for one in facts.replicas):
            problem = f"{spot.name} runs already"
        elif service.nodes:
            problem = "a replica that spans hosts cannot take the place of one server"
        if problem or seen["access"] == "unreadable":
            message = f"{host}: {title_of(seen)} cannot be adopted: {problem}"
            session.findings.error("cannot-adopt", message, "stop it yourself, and deploy without --adopt")
            return
        bind = min(
            (one.address for one in held), key=lambda one: ipaddress.ip_address(one).version, default=service.bind
        )
        release = _release(spot, session.project.hosts[host].namespace, bind, _gpus(host, seen, service))
        identity = (spot.name, service.name, release.namespace, spot.slot, session.project.source)
        deployed = Deployed(*identity, release, running=True, answering=True, probe=service.probe.to_json())
        listeners = tuple(one for one in facts.listeners if one not in held)
        session.facts[host] = replace(facts, replicas=(*others, deployed), listeners=listeners)
        self._adoptees[host, spot.name] = _Adoptee(host, title_of(seen), seen["pid"], service, release)


def _without_users(facts: HostFacts) -> HostFacts:
    return replace(facts, gpus=tuple(replace(gpu, users=(), free_mib=gpu.memory_mib) for gpu in facts.gpus or ()))


def _gpus(host: str, seen: ReadableServer, service: Service) -> list[int]:
    if seen["gpus"] is not None:
        return list(seen["gpus"])
    named = visible(as_launch(host, seen))
    if isinstance(named, tuple) and all(name.isdigit() for name in named):
        return [int(name) for name in named][: service.gpu_count or None]
    # An engine that was told nothing takes the first ones.
    return list(range(service.gpu_count)) if seen["engine"] in ("vllm", "sglang") else []


def _release(spot: Spot, namespace: str | None, bind: str, gpus: list[int]) -> Release:
    """Makes the release that stands for an unmanaged server.

    It has no command and no environment. Those may hold secrets, and stay in a private file on the host.
    """
    return Release(
        *(spot.name, spot.service.name, namespace, spot.slot, BY_HAND, spot.port, bind, gpus),
        argv=["(started by hand)"],
        env={},
        image=None,
        install=None,
        environment=None,
        bundle=None,
        account=None,
        home="",
        model_cache="",
        model_path=None,
        host_volumes=[],
        secrets=[],
        api_key=None,
        files={},
        gpu_share=spot.service.gpu_share,
        id="by-hand",
    )
