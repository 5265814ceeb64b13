"""Holds one run's lines to the hosts, and what each host said when it was first asked."""

from __future__ import annotations

import contextlib
import getpass
import os
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Self, TypeVar

from infdeploy.engines.roles import Engines
from infdeploy.findings import NOWHERE, Finding, Findings
from infdeploy.hostside import calls
from infdeploy.hostside.shared.stopwatch import Stopwatch
from infdeploy.operations.reports.results import Event, OnEvent
from infdeploy.operations.session.dialling import Dialler
from infdeploy.operations.session.line import Line
from infdeploy.operations.session.logins import open_line
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.planning.damage import blocking, report_damage
from infdeploy.planning.facts.gateway import gateway_needs
from infdeploy.planning.facts.host import HostFacts, needs
from infdeploy.planning.gateways.members import with_own_addresses
from infdeploy.planning.gateways.steps import GatewayStep
from infdeploy.project.fleet import Fleet
from infdeploy.project.model.host import Host
from infdeploy.project.model.project import Project
from infdeploy.ssh.channel import Arguments, Channel, HostFunction, Reply
from infdeploy.ssh.errors import CONNECTION_LOST, HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.messages import News, RawKind
    from infdeploy.hostside.shared.shapes.facts import Question, SeenHost
    from infdeploy.hostside.shared.shapes.health import MetricNames
    from infdeploy.hostside.shared.shapes.records import Run
    from infdeploy.ssh.links import Connections

Extra = TypeVar("Extra")
# Asks a host for its facts, in place of `calls.observe`.
_Ask = Callable[[Host, "Question"], "SeenHost"]
# Keeps runs that waited for the same host from colliding again.
_LONGEST_BACKOFF_SECONDS = 1
# A call that breaks the connection every time, as by using up the host's memory, must not be repeated for ever.
ATTEMPTS = 5


class Session:
    def __init__(
        self, fleet: Fleet, project: Project, findings: Findings, on_event: OnEvent, command: str = "up"
    ) -> None:
        self.fleet, self.project, self.findings, self.on_event = fleet, project, findings, on_event
        findings.accept(project.acceptance.covers)
        name = time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + secrets.token_hex(2)
        self.run: Run = {"run": name, "by": _operator(), "command": command}
        # Hosts answer with fingerprints of their secrets, which are good for this run alone.
        self.nonce = secrets.token_hex(16)
        self.facts: dict[str, HostFacts] = {}
        # Hosts that this run only looked at, and plans nothing for.
        self.other_facts: dict[str, HostFacts] = {}
        # Why a host has no facts.
        self.failures: dict[str, HostFailure] = {}
        self.closed = threading.Event()
        # The gateways that take part in this run, once it is planned.
        self.gateways: Sequence[GatewayStep] = ()
        # Where connections come from and go to, if they are to outlast this run.
        self.kept: Connections | None = None
        self._dialler = Dialler(fleet, project, on_event)
        self.targets = self._dialler.targets
        self._lines: dict[str, Line] = {}
        # The hosts that have kept their former login.
        self._with_kept_login: dict[str, Host] = {}
        self._stopwatches: dict[tuple[str, str], Stopwatch] = {}
        # Only a run that changes hosts waits for a lost one. Any other has its answer: the host is unreachable.
        self._reconnects = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.closed.set()
        for line in list(self._lines.values()):
            line.close()
        self._dialler.close()

    @property
    def all_facts(self) -> dict[str, HostFacts]:
        return {**self.facts, **self.other_facts}

    @cached_property
    def metric_names(self) -> MetricNames:
        """Lists the metrics of every role, as a custom template often runs a known engine."""
        engines = Engines(self.project.folders)
        roles = list(filter(None, (engines.get(name, NOWHERE, Findings()) for name in engines.names())))

        def of(kind: str) -> list[str]:
            return [name for role in roles for name in role.metrics.get(kind, ())]

        return {
            "running": of("running"),
            "waiting": of("waiting"),
            "kv_use": of("kv_use"),
            "progress": of("progress"),
            "responses": of("responses"),
        }

    def observe(self, names: Iterable[str], lock: bool = False) -> bool:
        """Connects to these hosts and gathers their facts. Returns False if the run must not go on."""
        self._reconnects = lock
        self._gather(names, lock, None)
        faults = self.faults()
        self.findings.extend(faults)
        return all(self.fleet.skip_unreachable and fault.code != "locked" for fault in faults)

    def observe_only(self, names: Iterable[str]) -> dict[str, HostFailure]:
        """Connects to these hosts alone, without their gateways' partners. Returns why each that failed did."""
        hosts = [self.project.hosts[name] for name in names]
        failures = zip(hosts, self._observe_all(hosts, False, None), strict=True)
        return {host.name: failure for host, failure in failures if failure}

    def observe_again(self, name: str) -> None:
        """Gathers the facts of a host whose records this run has changed."""
        self.facts[name] = self.present_facts(name)

    def present_facts(self, name: str) -> HostFacts:
        """Returns a host's facts as they are now, and does not keep them."""
        question = self._question(self.project.hosts[name])
        return HostFacts.from_json(self.call(name, "", calls.observe, needs=question, nonce=self.nonce))

    def set_damage_aside(self) -> None:
        """Reports the hosts' damaged records, and leaves the services that they belong to out of this run."""
        report_damage(self.project, self.facts, self.findings)
        self.project = blocking(self.project, self.facts)

    def observe_with(
        self, names: Iterable[str], ask: Callable[[Host, Question], tuple[SeenHost, Extra]]
    ) -> dict[str, Extra]:
        """Gathers facts with a call that answers more, and returns the rest by host. No host's failure stops it."""
        self.fleet = replace(self.fleet, skip_unreachable=True)
        extras: dict[str, Extra] = {}

        def ask_for_facts(host: Host, question: Question) -> SeenHost:
            seen, extras[host.name] = ask(host, question)
            return seen

        self._gather(names, False, ask_for_facts)
        return extras

    def faults(self) -> list[Finding]:
        # A host in maintenance may well be switched off.
        return [
            replace(failure.at(name), fix=self._fix_for(failure))
            for name, failure in self.failures.items()
            if not self.project.hosts[name].in_maintenance or failure.code == "locked"
        ]

    def observe_others(self, names: Iterable[str]) -> None:
        """Gathers the facts of further hosts, as far as they can be reached."""
        hosts = [self.project.hosts[name] for name in names if name not in self._lines]
        self._observe_all(hosts, False, None)
        self.other_facts |= {host.name: self.facts.pop(host.name) for host in hosts if host.name in self.facts}

    def call(
        self,
        host: str,
        subject: str,
        function: HostFunction[Arguments, Reply],
        /,
        *positional: Arguments.args,
        **arguments: Arguments.kwargs,
    ) -> Reply:
        """Has a host run one of `hostside.calls`. What it says meanwhile is reported as being about `subject`.

        If the connection breaks, the call is made again over a new one. Every call is safe to repeat.
        """
        return self.call_reporting(host, self.reporter(host, subject), function, *positional, **arguments)

    def call_reporting(
        self,
        host: str,
        on_news: Callable[[News], None],
        function: HostFunction[Arguments, Reply],
        /,
        *positional: Arguments.args,
        **arguments: Arguments.kwargs,
    ) -> Reply:
        """Is `call`, for news that is to be reported elsewhere than under this host."""
        for _ in range(ATTEMPTS - 1):
            try:
                return self._lines[host].channel().call(on_news, function, *positional, **arguments)
            except HostFailure as failure:
                if not self.may_retry(host, failure):
                    raise
        return self._lines[host].channel().call(on_news, function, *positional, **arguments)

    def call_once(
        self,
        host: str,
        subject: str,
        function: HostFunction[Arguments, Reply],
        /,
        *positional: Arguments.args,
        **arguments: Arguments.kwargs,
    ) -> Reply:
        """Is `call` with no new connection, for a call that may no longer be wise by the time the host is back."""
        channel = self._lines[host].channel_at_hand()
        return channel.call(self.reporter(host, subject), function, *positional, **arguments)

    def send_raw(self, host: str, stream: str, kind: RawKind, data: bytes) -> None:
        """Sends bytes that a call has asked for. If its connection has broken, that call is over, and they are lost."""
        with contextlib.suppress(HostFailure):
            self._lines[host].channel_at_hand().send_raw(stream, kind, data)

    def may_retry(self, host: str, failure: HostFailure) -> bool:
        """Tells whether a call failed only because its connection broke, and another may yet be made."""
        return failure.code == CONNECTION_LOST and self._lines[host].reconnects

    def reach(self, host: str) -> None:
        """Connects to a host again if its connection has broken. Raises `HostFailure` if the host is lost."""
        self._lines[host].channel()

    def await_return(self, host: str, timeout: float, is_back: Callable[[Channel], bool]) -> None:
        """Connects to a host again and again until `is_back`, and keeps its lock. Raises `HostFailure`."""
        self._lines[host].await_return(timeout, is_back)

    def is_lost(self, host: str) -> bool:
        return self._lines[host].loss is not None

    def reporter(self, host: str, subject: str) -> Callable[[News], None]:
        """Returns what turns a host's news into this run's events and findings."""

        def report(news: News) -> None:
            if news["kind"] == "progress":
                self.on_event(Event(host, subject, news["phase"], news["detail"]))
            elif news["kind"] == "warning":
                warning = news["warning"]
                self.findings.warn(warning["code"], f"{host}: {subject}: {warning['message']}", warning["fix"])
            elif news["kind"] == "backup":
                message = f"{host}: a file of {subject} had been changed by hand"
                self.findings.warn("hand-edit", message, f"a copy is kept there as {news['path']}")

        return report

    def stopwatch(self, host: str, service: str) -> Stopwatch:
        """Returns what times the work that a service's replicas on one host share, ahead of their turns."""
        return self._stopwatches.setdefault((host, service), Stopwatch())

    def address_of(self, name: str) -> str:
        """Returns where other machines reach a host."""
        target = self.targets.get(name)
        return self.project.hosts[name].address or (target.hostname if target else "127.0.0.1")

    def _gather(self, names: Iterable[str], lock: bool, ask: _Ask | None) -> None:
        hosts = self._with_gateway_partners(set(names))
        failures = self._observe_when_free(hosts, lock, ask)
        self.project = with_own_addresses(self.project, self.facts)
        self.failures = {host.name: failure for host, failure in zip(hosts, failures, strict=True) if failure}

    def _fix_for(self, failure: HostFailure) -> str:
        if failure.code == "unreachable" and not self.fleet.skip_unreachable:
            return f"{failure.fix}, or go on without it with --skip-unreachable"
        if failure.code == "locked" and self.run["run"] in failure.message:
            return "that is this run, so the inventory has this machine under two names; keep one"
        return failure.fix

    def _with_gateway_partners(self, names: set[str]) -> list[Host]:
        """Replicas cannot take turns without their gateways, and a gateway has to know all its replicas."""
        hosts = self.project.hosts.values()
        names = names | {host.name for host in hosts if self.project.may_be_peer(host)}
        fronted = {name for host in hosts for name in host.gateways if self.project.selects(host.name, name)}
        return [host for host in hosts if host.name in names or self._has_gateway(host) or fronted & {*host.services}]

    def _has_gateway(self, host: Host) -> bool:
        return any(self.project.needs_gateway(host, service) for service in host.gateways)

    def _observe_when_free(self, hosts: list[Host], lock: bool, ask: _Ask | None) -> list[HostFailure | None]:
        deadline = time.monotonic() + self.fleet.wait
        while True:
            failures = self._observe_all(hosts, lock, ask)
            locked = {host.name: one for host, one in zip(hosts, failures, strict=True) if one and one.code == "locked"}
            if not locked or time.monotonic() >= deadline:
                return failures
            # Two runs that each kept some hosts would wait for each other.
            name = next(iter(locked))
            self.facts.clear()
            for other in self._lines.keys() - {name}:
                self._lines.pop(other).close()
            self.on_event(Event(name, "", "waiting", locked[name].message))
            with contextlib.suppress(HostFailure):
                self.call(name, "", calls.await_unlock, timeout=deadline - time.monotonic())
            self._lines.pop(name).close()
            time.sleep(random.uniform(0, _LONGEST_BACKOFF_SECONDS))

    def _observe_all(self, hosts: list[Host], lock: bool, ask: _Ask | None) -> list[HostFailure | None]:
        self._dialler.prepare(hosts, self.kept)
        failures = in_parallel(lambda host: self._observe(host, lock, ask), hosts, self.fleet.forks)
        if self._with_kept_login:
            self.project = replace(self.project, hosts={**self.project.hosts, **self._with_kept_login})
            self._with_kept_login.clear()
        return failures

    def _open_line(self, host: Host) -> Line:
        def dial(way: Host) -> Line:
            return Line(lambda: self._dialler.open(way), self.reporter(host.name, ""))

        chosen, line = open_line(host, self.project.service_names, dial, self.findings)
        if chosen is not host:
            self._with_kept_login[host.name] = chosen
            self._dialler.settle_on(chosen)
        return line

    def _observe(self, host: Host, lock: bool, ask: _Ask | None) -> HostFailure | None:
        self.on_event(Event(host.name, "", "connecting"))
        is_changed = lock and (host.name in self.project.selected_hosts or self._has_gateway(host))
        holder = f"{self.run['by']}, run {self.run['run']}" if is_changed else None
        try:
            line = self._lines[host.name] = self._open_line(host)
            question = self._question(host)
            if ask:
                seen = ask(host, question)
            else:
                seen = self.call(host.name, "", calls.observe, needs=question, nonce=self.nonce, holder=holder)
        except HostFailure as failure:
            if failure.code != "locked" or not self.fleet.wait:
                self.on_event(Event(host.name, "", "failed", failure.message, "bad"))
            return failure
        if self._reconnects:
            line.keep_up(self.fleet.reconnect_timeout, holder)
        self.facts[host.name] = HostFacts.from_json(seen)
        self.on_event(Event(host.name, "", "connected", outcome="good"))
        return None

    def _question(self, host: Host) -> Question:
        return {**needs(host), "gateways": gateway_needs(host, self.address_of(host.name))}


def _operator() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"
