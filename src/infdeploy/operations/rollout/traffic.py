"""Keeps requests away from a replica during its turn: at its gateways, and through its hooks."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from infdeploy.hostside import calls
from infdeploy.hostside.shared.redaction import Redactor
from infdeploy.operations.reports.results import Event
from infdeploy.operations.rollout.hooks import run_hook
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.planning.gateways import members
from infdeploy.planning.gateways.steps import GatewayStep
from infdeploy.planning.release import Release
from infdeploy.planning.steps import Step
from infdeploy.project.model import Service
from infdeploy.project.secrets import SecretSource
from infdeploy.ssh.errors import HostFailure

_DEFAULT_DRAIN_SECONDS = 300


class Traffic:
    """Its methods raise `HostFailure`."""

    def __init__(self, session: Session, secrets: Mapping[SecretSource, str]) -> None:
        self._session, self._redact = session, Redactor(secrets.values())
        self._lock = threading.Lock()
        # The gateways that exist, each with the members that this run believes to be serving there.
        self._inside: dict[GatewayStep, set[str]] = {}

    def connect(self, gateway: GatewayStep) -> None:
        """From now on turns go through this gateway. Whatever an earlier run left drained there returns."""
        project, facts, deployed = self._session.project, self._session.facts, gateway.deployed
        serving = members.serving_members(project, facts, gateway.host, gateway.service)
        names = {members.member_name(member.host, member.slot) for _, member in serving}
        with self._lock:
            self._inside[gateway] = (names & deployed.members.keys()) - deployed.drained if deployed else set()
        if not gateway.is_late:
            self.join(gateway, gateway.joining)

    def join(self, gateway: GatewayStep, replicas: Iterable[tuple[str, str]]) -> None:
        def contact(replica: tuple[str, str]) -> tuple[str, Any]:
            return replica[0], self._session.call(*replica, calls.contact, name=replica[1], check=False)

        self._admit(gateway, in_parallel(contact, replicas))

    def take_out(self, step: Step, running: Release | None, is_leaving: bool) -> float | None:
        """Returns once the replica's requests have ended, with what is left of the drain's time."""
        name, gateways, service = members.member_name(step.host, step.slot), self._gateways(step), self._service(step)

        def withdraw(gateway: GatewayStep) -> None:
            with self._lock:
                self._inside[gateway].discard(name)
                needs_another = bool(self._inside[gateway]) and not is_leaving
            self._ask(gateway, step.name, "withdraw", members=[name], needs_another=needs_another)

        if service and service.hooks:
            self._session.call(step.host, step.name, calls.mark_withdrawn, name=step.name, withdrawn=True)
        if gateways and running:
            self._session.on_event(Event(step.host, step.name, "leaving the gateway"))
        in_parallel(withdraw, gateways)
        if running:
            self._hook(step, "before_stop", running.port)
        if step.is_broken or not gateways:
            return 0 if step.is_broken else None
        stored = step.deployed.probe if step.deployed else {}
        timeout = service.probe.drain_timeout if service else stored.get("drain_timeout", _DEFAULT_DRAIN_SECONDS)
        deadline = time.monotonic() + timeout

        def await_idle(gateway: GatewayStep) -> int:
            return int(self._ask(gateway, step.name, "await_idle", step.host, members=[name], timeout=timeout)["open"])

        if still_open := sum(in_parallel(await_idle, gateways)):
            message = f"{step.host}: {step.name}: {still_open} request(s) outlasted the drain, and were cut"
            self._session.findings.warn("drain-timeout", message, "raise `rollout.drain_timeout`")
        return max(float(deadline - time.monotonic()), 0)

    def put_back(self, step: Step, only_if_serving: bool = False, is_proven: bool = False) -> None:
        """One side of a pair has to generate with the other first, unless it returns to what `is_proven`."""
        gateways, service = self._gateways(step), self._service(step)
        if not gateways and not (service and service.hooks):
            return
        contact = self._session.call(step.host, step.name, calls.contact, name=step.name, check=only_if_serving)
        if not contact:
            return
        if gateways:
            self._session.on_event(Event(step.host, step.name, "joining the gateway"))
        in_parallel(lambda gateway: self._admit(gateway, [(step.host, contact)], is_proven), gateways)
        if contact["withdrawn"]:
            self._hook(step, "after_ready", contact["port"])
            self._session.call(step.host, step.name, calls.mark_withdrawn, name=step.name, withdrawn=False)

    def forget(self, step: Step) -> None:
        for gateway in self._gateways(step):
            self.drop(gateway, [members.member_name(step.host, step.slot)])

    def drop(self, gateway: GatewayStep, names: Sequence[str]) -> None:
        with self._lock:
            # One that this run has created since is not gone.
            dropped = [name for name in names if name not in self._inside.get(gateway, ())]
        if dropped:
            self._ask(gateway, gateway.name, "admit", members=dict.fromkeys(dropped))

    def _admit(self, gateway: GatewayStep, contacts: Sequence[tuple[str, Any]], is_proven: bool = False) -> None:
        project, facts = self._session.project, self._session.facts
        joining = {
            members.member_name(host, one["slot"]): members.as_member(
                project, facts, gateway.host, host, one["slot"], one
            )
            for host, one in contacts
        }
        if joining:
            listed = {key: one and vars(one) for key, one in joining.items()}
            self._ask(gateway, gateway.name, "admit", members=listed, is_proven=is_proven)
        with self._lock:
            self._inside[gateway] |= {name for name, member in joining.items() if member}

    def _ask(self, gateway: GatewayStep, subject: str, call: str, shown_at: str | None = None, **arguments: Any) -> Any:
        report = self._session.reporter(shown_at or gateway.host, subject)
        try:
            return self._session.channel(gateway.host).call(
                report, getattr(calls, call), name=gateway.name, **arguments
            )
        except HostFailure as failure:
            message = f"at the gateway on {gateway.host}: {failure.message}"
            raise HostFailure(failure.code, message, failure.fix, failure.log) from None

    def _hook(self, step: Step, name: str, port: int) -> None:
        service = self._service(step)
        if service and service.hooks and getattr(service.hooks, name):
            self._session.on_event(Event(step.host, step.name, f"running {name}"))
            address, run = self._session.address_of(step.host), self._session.run["run"]
            replica = {"service": step.service, "host": step.host, "slot": step.slot, "replica": step.name}
            run_hook(service.hooks, name, {**replica, "address": address, "port": port, "run": run}, self._redact)

    def _gateways(self, step: Step) -> list[GatewayStep]:
        with self._lock:
            return [gateway for gateway in self._inside if gateway.service == step.service]

    def _service(self, step: Step) -> Service | None:
        return self._session.project.hosts[step.host].services.get(step.service)
