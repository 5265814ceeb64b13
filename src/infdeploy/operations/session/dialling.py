"""Opens a channel to a host: over SSH, or to a process on this machine."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

from infdeploy.operations.reports.results import ANSWERED, ASKING, Event, OnEvent
from infdeploy.project.fleet import Fleet
from infdeploy.project.model.host import Host, Login
from infdeploy.project.model.project import Project
from infdeploy.project.secrets import Password
from infdeploy.ssh import bootstrap
from infdeploy.ssh.channel import Channel
from infdeploy.ssh.errors import HostFailure
from infdeploy.ssh.pipes import LocalPipe, Pipe
from infdeploy.ssh.prompts import Prompts
from infdeploy.ssh.target import JumpHosts, Target, resolve

if TYPE_CHECKING:
    from infdeploy.ssh.connecting import Connector
    from infdeploy.ssh.links import Connections

_RESOLVING_AT_ONCE = 16
_MOST_SOCKETS = 10240


class Dialler:
    """Makes one run's connections."""

    def __init__(self, fleet: Fleet, project: Project, on_event: OnEvent) -> None:
        self._fleet, self._project, self._on_event = fleet, project, on_event
        # Where each host that was dialled over SSH turned out to be.
        self.targets: dict[str, Target] = {}
        self._connector: Connector | None = None
        self._resolver, self._jump_hosts = ThreadPoolExecutor(_RESOLVING_AT_ONCE), JumpHosts()
        # The logins that were resolved ahead of their dialling, and those that have been dialled, with their hosts.
        self._begun: dict[tuple[str, Login], Future[Target]] = {}
        self._dialled: dict[tuple[str, Login], Target] = {}

    def prepare(self, hosts: Iterable[Host], kept: Connections | None) -> None:
        """Gets ready to dial these hosts side by side. Connections come from `kept`, and go back there."""
        remote = [host for host in hosts if not host.login.local]
        if not self._connector and remote:
            _allow_many_sockets()
            # Each `ssh -G` is a process of its own, so other cores run them while this one imports.
            self._begun = {(host.name, host.login): self._begin_resolving(host) for host in remote}
            # Paramiko takes longer to import than a local run takes.
            from infdeploy.ssh.connecting import Connector

            prompts = Prompts(lambda is_asking: self._on_event(Event("", "", ASKING if is_asking else ANSWERED)))
            self._connector = Connector(self._fleet.accept_new_host_keys, prompts, kept)

    def open(self, host: Host) -> Channel:
        login = _with_passwords(host.login, self._fleet)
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
            key = host.name, host.login
            if target := self._dialled.get(key):
                self._connector.forget_way_to(target)
            else:
                resolving = self._begun.pop(key, None) or self._begin_resolving(host)
                target = self._dialled[key] = resolving.result()
                self.targets.setdefault(host.name, target)
            sudo = host.uses_sudo and target.user != login.become_user
            pipe = self._connector.run(target, login.password, bootstrap.command(login, sudo))
        return Channel(pipe, login, sudo, host.state_folder)

    def settle_on(self, host: Host) -> None:
        """Has `targets` follow this login of a host that has more than one."""
        if target := self._dialled.get((host.name, host.login)):
            self.targets[host.name] = target

    def close(self) -> None:
        self._resolver.shutdown(wait=False, cancel_futures=True)
        if self._connector:
            self._connector.close()

    def _begin_resolving(self, host: Host) -> Future[Target]:
        return self._resolver.submit(resolve, host.login, self._jump_hosts)

    def _environment_without_secrets(self) -> dict[str, str]:
        """Returns our environment less the secrets, which a local supervisord would hand down to every service."""
        services = [service for host in self._project.hosts.values() for service in host.services.values()]
        names = {source.env for service in services for source in service.every_secret()}
        names |= {service.notify.env for service in services if service.notify}
        gateways = (gateway for host in self._project.hosts.values() for gateway in host.gateways.values())
        names |= {source.env for gateway in gateways for source in (*gateway.client_keys, *gateway.tls)}
        return {name: value for name, value in os.environ.items() if name not in names}


def _with_passwords(login: Login, fleet: Fleet) -> Login:
    def either(own: Password, given: str | None) -> Password:
        return Password(given) if given and not own.value else own

    password, become = either(login.password, fleet.password), either(login.become_password, fleet.become_password)
    return replace(login, password=password, become_password=become)


def _allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        wanted = _MOST_SOCKETS if hard == resource.RLIM_INFINITY else min(hard, _MOST_SOCKETS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
