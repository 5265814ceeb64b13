"""One run's channels to the hosts, and what each host said when it was first asked."""

from __future__ import annotations

import contextlib
import getpass
import os
import random
import resource
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self, TypeVar

from infdeploy.findings import Finding, Findings
from infdeploy.hostside import calls
from infdeploy.operations.reports.results import ANSWERED, ASKING, Event, OnEvent
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.planning.facts.gateway import gateway_needs
from infdeploy.planning.facts.host import HostFacts, needs
from infdeploy.planning.gateways.members import with_own_addresses
from infdeploy.planning.gateways.steps import GatewayStep
from infdeploy.project.fleet import Fleet
from infdeploy.project.model import Host, Login, Project
from infdeploy.project.secrets import Password
from infdeploy.ssh import bootstrap
from infdeploy.ssh.channel import Arguments, Channel, HostFunction, Reply
from infdeploy.ssh.errors import HostFailure
from infdeploy.ssh.pipes import LocalPipe, Pipe
from infdeploy.ssh.prompts import Prompts
from infdeploy.ssh.target import JumpHosts, Target, resolve

if TYPE_CHECKING:
    from infdeploy.hostside.shared.facts import Question, SeenHost
    from infdeploy.hostside.shared.messages import News
    from infdeploy.hostside.shared.records import Run
    from infdeploy.ssh.connecting import Connector
    from infdeploy.ssh.links import Connections

Extra = TypeVar("Extra")
# Asks a host for its facts, in place of `calls.observe`.
_Ask = Callable[[Host, "Question"], "SeenHost"]
_RESOLVING_AT_ONCE = 16
# Keeps runs that waited for the same host from colliding again.
_LONGEST_BACKOFF_SECONDS = 1


class Session:
    def __init__(
        self, fleet: Fleet, project: Project, findings: Findings, on_event: OnEvent, command: str = "up"
    ) -> None:
        self.fleet, self.project, self.findings, self.on_event = fleet, project, findings, on_event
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
        self.targets: dict[str, Target] = {}
        # Where connections come from and go to, if they are to outlast this run.
        self.kept: Connections | None = None
        self._channels: dict[str, Channel] = {}
        self._connector: Connector | None = None
        self._resolving, self._jump_hosts = threading.Semaphore(_RESOLVING_AT_ONCE), JumpHosts()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.closed.set()
        for channel in list(self._channels.values()):
            channel.close()
        if self._connector:
            self._connector.close()

    def observe(self, names: Iterable[str], lock: bool = False) -> bool:
        """Connects to these hosts and gathers their facts. False if the run must not go on."""
        self._gather(names, lock, None)
        faults = self.faults()
        self.findings.extend(faults)
        return all(self.fleet.skip_unreachable and fault.code != "locked" for fault in faults)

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
        hosts = [self.project.hosts[name] for name in names if name not in self.facts]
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
        """Has a host run one of `hostside.calls`. What it says meanwhile is reported as being about `subject`."""
        return self.channel(host).call(self.reporter(host, subject), function, *positional, **arguments)

    def reporter(self, host: str, subject: str) -> Callable[[News], None]:
        """Returns what turns a host's news into this run's events and findings."""

        def report(news: News) -> None:
            if news["kind"] == "progress":
                self.on_event(Event(host, subject, news["phase"], news["detail"]))
            elif news["kind"] == "warning":
                warning = news["warning"]
                self.findings.warn(warning["code"], f"{host}: {subject}: {warning['message']}", warning["fix"])
            elif news["kind"] == "backup":
                self.note_backups(host, subject, [news["path"]])

        return report

    def channel(self, host: str) -> Channel:
        return self._channels[host]

    def address_of(self, name: str) -> str:
        """Where other machines reach a host."""
        target = self.targets.get(name)
        return self.project.hosts[name].address or (target.hostname if target else "127.0.0.1")

    def note_backups(self, host: str, name: str, paths: Iterable[str]) -> None:
        for path in paths:
            message = f"{host}: a file of {name} had been changed by hand"
            self.findings.warn("hand-edit", message, f"a copy is kept there as {path}")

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
            for other in self._channels.keys() - {name}:
                self._channels.pop(other).close()
            self.on_event(Event(name, "", "waiting", locked[name].message))
            with contextlib.closing(self._channels.pop(name)) as channel, contextlib.suppress(HostFailure):
                channel.call(self.reporter(name, ""), calls.await_unlock, timeout=deadline - time.monotonic())
            time.sleep(random.uniform(0, _LONGEST_BACKOFF_SECONDS))

    def _observe_all(self, hosts: list[Host], lock: bool, ask: _Ask | None) -> list[HostFailure | None]:
        if not self._connector and not all(host.login.local for host in hosts):
            # Paramiko takes longer to import than a local run takes.
            from infdeploy.ssh.connecting import Connector

            prompts = Prompts(lambda is_asking: self.on_event(Event("", "", ASKING if is_asking else ANSWERED)))
            self._connector = Connector(self.fleet.accept_new_host_keys, prompts, self.kept)
            _allow_many_sockets()
        return in_parallel(lambda host: self._observe(host, lock, ask), hosts, self.fleet.forks)

    def _observe(self, host: Host, lock: bool, ask: _Ask | None) -> HostFailure | None:
        self.on_event(Event(host.name, "", "connecting"))
        is_changed = lock and (host.name in self.project.selected_hosts or self._has_gateway(host))
        holder = f"{self.run['by']}, run {self.run['run']}" if is_changed else None
        try:
            self._channels[host.name] = self._open(host)
            question: Question = {**needs(host), "gateways": gateway_needs(host, self.address_of(host.name))}
            if ask:
                seen = ask(host, question)
            else:
                seen = self.call(host.name, "", calls.observe, needs=question, nonce=self.nonce, holder=holder)
        except HostFailure as failure:
            if failure.code != "locked" or not self.fleet.wait:
                self.on_event(Event(host.name, "", "failed", failure.message, "bad"))
            return failure
        self.facts[host.name] = HostFacts.from_json(seen)
        self.on_event(Event(host.name, "", "connected", outcome="good"))
        return None

    def _open(self, host: Host) -> Channel:
        login = _with_passwords(host.login, self.fleet)
        pipe: Pipe
        if login.local:
            sudo = host.uses_sudo and not (os.geteuid() == 0 and login.become_user == "root")
            try:
                pipe = LocalPipe(bootstrap.command(login, sudo), self._environment_without_secrets())
            except OSError as error:
                fix = "install it, or correct ansible_python_interpreter"
                raise HostFailure("no-program", f"cannot run {error.filename}: {error.strerror}", fix) from None
        else:
            assert self._connector
            with self._resolving:
                target = self.targets[host.name] = resolve(login, self._jump_hosts)
            sudo = host.uses_sudo and target.user != login.become_user
            pipe = self._connector.run(target, login.password, bootstrap.command(login, sudo))
        return Channel(pipe, login, sudo, host.state_folder)

    def _environment_without_secrets(self) -> dict[str, str]:
        """A local supervisord would hand one service's secrets down to all the others."""
        services = [service for host in self.project.hosts.values() for service in host.services.values()]
        names = {source.env for service in services for source in service.every_secret()}
        gateways = (gateway for host in self.project.hosts.values() for gateway in host.gateways.values())
        names |= {source.env for gateway in gateways for source in (*gateway.api_keys, *gateway.tls)}
        return {name: value for name, value in os.environ.items() if name not in names}


def _with_passwords(login: Login, fleet: Fleet) -> Login:
    def either(own: Password, given: str | None) -> Password:
        return Password(given) if given and not own.value else own

    password, become = either(login.password, fleet.password), either(login.become_password, fleet.become_password)
    return replace(login, password=password, become_password=become)


def _operator() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"


def _allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 10240)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
