"""One run's channels to the hosts, and what each host said when it was first asked."""

from __future__ import annotations

import contextlib
import getpass
import os
import resource
import secrets
import socket
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from infdeploy.findings import Findings
from infdeploy.operations.parallel import in_parallel
from infdeploy.operations.reports import Event, OnEvent
from infdeploy.planning.facts import HostFacts, needs
from infdeploy.project.fleet import Fleet
from infdeploy.project.model import Host, Login, Project
from infdeploy.project.secrets import Password
from infdeploy.ssh import bootstrap
from infdeploy.ssh.channel import Channel
from infdeploy.ssh.errors import HostFailure
from infdeploy.ssh.pipes import LocalPipe, Pipe, SshPipe
from infdeploy.ssh.target import Target, resolve

if TYPE_CHECKING:
    from infdeploy.ssh.connecting import Connector

# Handshakes use the CPU; too many at once would make each other time out.
_CONNECTING_AT_ONCE = 64


class Session:
    def __init__(self, fleet: Fleet, project: Project, findings: Findings, on_event: OnEvent) -> None:
        self.fleet, self.project, self.findings, self.on_event = fleet, project, findings, on_event
        self.run = {"run": time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + secrets.token_hex(2), "by": _operator()}
        # Hosts answer with fingerprints of their secrets, which are good for this run alone.
        self.nonce = secrets.token_hex(16)
        self.facts: dict[str, HostFacts] = {}
        # Hosts that this run only looked at, and plans nothing for.
        self.glanced: dict[str, HostFacts] = {}
        self.closed = threading.Event()
        self.targets: dict[str, Target] = {}
        self._channels: dict[str, Channel] = {}
        self._connector: Connector | None = None
        self._connecting = threading.Semaphore(_CONNECTING_AT_ONCE)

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
        hosts = [self.project.hosts[name] for name in names]
        failures = self._observe_all(hosts, lock)
        failed = [(host, failure) for host, failure in zip(hosts, failures, strict=True) if failure]
        # A host in maintenance may well be switched off.
        faults = [(host, failure) for host, failure in failed if not host.in_maintenance or failure.code == "locked"]
        self.findings.extend(failure.at(host.name) for host, failure in faults)
        return all(self.fleet.skip_unreachable and failure.code != "locked" for _, failure in faults)

    def glance_at(self, names: Iterable[str]) -> None:
        """Gathers the facts of further hosts, as far as they can be reached."""
        hosts = [self.project.hosts[name] for name in names if name not in self.facts]
        self._observe_all(hosts, lock=False)
        self.glanced |= {host.name: self.facts.pop(host.name) for host in hosts if host.name in self.facts}

    def call(self, host: str, subject: str, name: str, /, **arguments: Any) -> Any:
        """Calls `hostside`, and passes its progress on."""
        return self.channel(host).call(name, lambda event: self.on_event(Event(host, subject, **event)), **arguments)

    def channel(self, host: str) -> Channel:
        return self._channels[host]

    def _observe_all(self, hosts: list[Host], lock: bool) -> list[HostFailure | None]:
        if not self._connector and not all(host.login.local for host in hosts):
            # Paramiko takes longer to import than a local run takes.
            from infdeploy.ssh.connecting import Connector

            self._connector = Connector(self.fleet.accept_new_host_keys)
            _allow_many_sockets()
        return in_parallel(lambda host: self._observe(host, lock), hosts, self.fleet.forks)

    def _observe(self, host: Host, lock: bool) -> HostFailure | None:
        self.on_event(Event(host.name, "", "connecting"))
        holder = (
            f"{self.run['by']}, run {self.run['run']}" if lock and host.name in self.project.selected_hosts else None
        )
        try:
            channel = self._channels[host.name] = self._open(host)
            seen = channel.call("observe", needs=needs(host), nonce=self.nonce, holder=holder)
        except HostFailure as failure:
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
            with self._connecting:
                target = self.targets[host.name] = resolve(login)
                sudo = host.uses_sudo and target.user != login.become_user
                pipe = SshPipe(self._connector.run(target, login.password, bootstrap.command(login, sudo)))
        return Channel(pipe, login, sudo, host.state_folder)

    def _environment_without_secrets(self) -> dict[str, str]:
        """A local supervisord would hand one service's secrets down to all the others."""
        services = [service for host in self.project.hosts.values() for service in host.services.values()]
        names = {source.env for service in services for source in service.every_secret()}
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
