"""Keeps requests away from a replica during its turn: at its gateways, and through its hooks."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from infdeploy.hostside import calls
from infdeploy.hostside.shared.redaction import Redactor
from infdeploy.operations.reports.results import Event
from infdeploy.operations.rollout.changes import Interrupted
from infdeploy.operations.rollout.hooks import run_hook
from infdeploy.operations.session.parallel import in_parallel, in_parallel_to_the_end
from infdeploy.operations.session.session import Session
from infdeploy.planning.gateways.members import as_member, member_name
from infdeploy.planning.gateways.steps import GatewayStep
from infdeploy.planning.rollout.availability import takers_of_requests
from infdeploy.planning.rollout.turns import Move
from infdeploy.planning.steps import ReplicaKey, Step
from infdeploy.project.model.service import Service
from infdeploy.project.secrets import SecretSource
from infdeploy.ssh.channel import Arguments, HostFunction, Reply
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import NewMember
    from infdeploy.hostside.shared.shapes.switches import Contact

_DEFAULT_DRAIN_SECONDS = 300


class Traffic:
    """Its methods raise `HostFailure`. A gateway that fails never keeps the others from being told."""

    def __init__(self, session: Session, secrets: Mapping[SecretSource, str]) -> None:
        self._session, self._redact = session, Redactor(secrets.values())
        self._lock = threading.Lock()
        # The gateways that exist, each with the members that this run has admitted there.
        self._admitted: dict[GatewayStep, set[str]] = {}
        facts = session.all_facts
        takers = (key for key, _ in takers_of_requests(session.project, facts))
        self._withdrawn_by_hooks = {key for key in takers if key.name in facts[key.host].gateways.withdrawn}

    def connect(self, gateway: GatewayStep) -> None:
        """Has turns go through this gateway from now on. Whatever an earlier run left drained there returns."""
        with self._lock:
            self._admitted.setdefault(gateway, set())
        if not gateway.is_late:
            self.join(gateway, gateway.joining)

    def join(self, gateway: GatewayStep, replicas: Iterable[tuple[str, str]]) -> None:
        """Admits these replicas, given by host and name."""

        def contact(replica: tuple[str, str]) -> tuple[str, Contact | None]:
            host, name = replica
            return host, self._session.call(host, name, calls.contact, name, only_if_serving=False)

        contacts = in_parallel(contact, replicas, self._session.fleet.forks)
        self._admit(gateway, [(host, one) for host, one in contacts if one], is_proven=False)

    def routes(self, service: str) -> list[Sequence[str]]:
        """Asks each gateway that serves, and is to stay, which members get its requests now."""
        staying = [gateway for gateway in self._gateways(service) if not gateway.is_leaving]
        answers = in_parallel(lambda one: self._ask(one, one.host, one.name, calls.routed_members, one.name), staying)
        return [members for members in answers if members is not None]

    def unrouted(self, service: str, replicas: Iterable[ReplicaKey]) -> list[ReplicaKey]:
        """Returns those of these replicas that a gateway which serves sends no requests to."""
        routes = self.routes(service)
        return [key for key in replicas if any(member_name(key.host, key.slot) not in routed for routed in routes)]

    def can_withdraw(self, step: Step) -> bool:
        """Tells whether there is any way to keep requests from a replica that runs."""
        service = self._service(step)
        return bool(self._gateways(step.service) or (service and service.hooks))

    def reach_gateways(self, service: str) -> None:
        """Connects again to those of a service's gateways whose connections have broken."""

        def reach(gateway: GatewayStep) -> None:
            try:
                self._session.reach(gateway.host)
            except HostFailure as failure:
                raise _at(gateway, failure) from None

        in_parallel(reach, self._gateways(service))

    def had_a_gateway(self, service: str) -> bool:
        """Tells whether the service's clients can have been using a gateway when the run began."""
        return any(gateway.deployed for gateway in self._gateways(service))

    def has_lost_a_gateway(self, service: str) -> bool:
        return any(self._session.is_lost(gateway.host) for gateway in self._gateways(service))

    def withdrawn_by_hooks(self) -> set[ReplicaKey]:
        """Returns the replicas that an outside load balancer may be keeping requests from."""
        with self._lock:
            return set(self._withdrawn_by_hooks)

    def withdraw(self, move: Move, is_permitted: Callable[[], bool]) -> None:
        """Stops new requests from reaching a replica. Raises `Interrupted` if the rule has to be asked again."""
        step = move.step
        member, gateways, service = member_name(step.host, step.slot), self._gateways(step.service), self._service(step)
        if service and service.hooks:
            self._mark(step, is_withdrawn=True)
        if gateways and move.took_requests:
            self._session.on_event(Event(step.host, step.name, "leaving the gateway"))

        def withdraw(gateway: GatewayStep) -> None:
            if not move.took_requests:
                self._ask(gateway, gateway.host, step.name, calls.withdraw, gateway.name, member)
                return
            if not is_permitted():
                raise Interrupted
            try:
                self._session.call_once(gateway.host, step.name, calls.withdraw, gateway.name, member)
            except HostFailure as failure:
                if self._session.may_retry(gateway.host, failure):
                    raise Interrupted from None
                raise _at(gateway, failure) from None

        in_parallel_to_the_end(withdraw, gateways)
        if move.source and move.took_requests:
            self._hook(step, "before_stop", move.source.port)

    def await_idle(self, move: Move) -> float | None:
        """Waits for a replica's requests at its gateways to end. Returns the drain's seconds that are left."""
        step = move.step
        member, gateways, service = member_name(step.host, step.slot), self._gateways(step.service), self._service(step)
        if not gateways:
            return None
        timeout: float = _DEFAULT_DRAIN_SECONDS
        if service:
            timeout = service.probe.drain_timeout
        elif step.deployed and step.deployed.probe:
            timeout = step.deployed.probe["drain_timeout"]
        deadline = time.monotonic() + timeout

        def await_idle(gateway: GatewayStep) -> int:
            return self._ask(gateway, step.host, step.name, calls.await_idle, gateway.name, member, timeout)

        if still_open := sum(in_parallel(await_idle, gateways)):
            message = f"{step.host}: {step.name}: {still_open} request(s) outlasted the drain, and were cut"
            self._session.findings.warn("drain-timeout", message, "raise `rollout.drain_timeout`")
        return max(float(deadline - time.monotonic()), 0)

    def put_back(self, step: Step, only_if_serving: bool, is_proven: bool) -> None:
        """Lets requests reach a replica. One side of a pair first has to work with the other, unless `is_proven`."""
        gateways, service = self._gateways(step.service), self._service(step)
        if not gateways and not (service and service.hooks):
            return
        contact = self._session.call(step.host, step.name, calls.contact, step.name, only_if_serving)
        if not contact:
            return
        if gateways:
            self._session.on_event(Event(step.host, step.name, "joining the gateway"))
        in_parallel_to_the_end(lambda gateway: self._admit(gateway, [(step.host, contact)], is_proven), gateways)
        if contact["withdrawn"]:
            self._hook(step, "after_ready", contact["port"])
            self._mark(step, is_withdrawn=False)

    def forget(self, step: Step) -> None:
        """Has the gateways forget a replica that has gone."""
        members = [member_name(step.host, step.slot)]
        in_parallel_to_the_end(lambda gateway: self._drop(gateway, members), self._gateways(step.service))

    def drop_gone_members(self, gateway: GatewayStep) -> None:
        """Has a gateway forget the members that were gone when the run began, and that it has not created since."""
        with self._lock:
            gone = [name for name in gateway.gone if name not in self._admitted.get(gateway, ())]
        if gone:
            self._drop(gateway, gone)

    def _drop(self, gateway: GatewayStep, members: Sequence[str]) -> None:
        self._ask(gateway, gateway.host, gateway.name, calls.admit, gateway.name, dict.fromkeys(members), False)

    def _admit(self, gateway: GatewayStep, contacts: Sequence[tuple[str, Contact]], is_proven: bool) -> None:
        project, facts = self._session.project, self._session.facts
        joining: dict[str, NewMember | None] = {}
        for host, contact in contacts:
            member = as_member(project, facts, gateway.host, host, contact)
            joining[member_name(host, contact["slot"])] = member.to_json() if member else None
        with self._lock:
            self._admitted[gateway] |= joining.keys()
        if joining:
            self._ask(gateway, gateway.host, gateway.name, calls.admit, gateway.name, joining, is_proven)

    def _ask(
        self,
        gateway: GatewayStep,
        shown_at: str,
        subject: str,
        function: HostFunction[Arguments, Reply],
        /,
        *positional: Arguments.args,
        **arguments: Arguments.kwargs,
    ) -> Reply:
        report = self._session.reporter(shown_at, subject)
        try:
            return self._session.call_reporting(gateway.host, report, function, *positional, **arguments)
        except HostFailure as failure:
            raise _at(gateway, failure) from None

    def _mark(self, step: Step, is_withdrawn: bool) -> None:
        self._session.call(step.host, step.name, calls.mark_withdrawn, step.name, is_withdrawn)
        with self._lock:
            if is_withdrawn:
                self._withdrawn_by_hooks.add(step.key)
            else:
                self._withdrawn_by_hooks.discard(step.key)

    def _hook(self, step: Step, name: Literal["before_stop", "after_ready"], port: int) -> None:
        service = self._service(step)
        if service and service.hooks and getattr(service.hooks, name):
            self._session.on_event(Event(step.host, step.name, f"running {name}"))
            address, run = self._session.address_of(step.host), self._session.run["run"]
            replica = {"service": step.service, "host": step.host, "slot": step.slot, "replica": step.name}
            run_hook(service.hooks, name, {**replica, "address": address, "port": port, "run": run}, self._redact)

    def _gateways(self, service: str) -> list[GatewayStep]:
        with self._lock:
            return [gateway for gateway in self._admitted if gateway.service == service]

    def _service(self, step: Step) -> Service | None:
        return self._session.project.hosts[step.host].services.get(step.service)


def _at(gateway: GatewayStep, failure: HostFailure) -> HostFailure:
    message = f"at the gateway on {gateway.host}: {failure.message}"
    return HostFailure(failure.code, message, failure.fix, failure.log)
