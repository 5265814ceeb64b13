"""Chooses between a host's login and the one that it had before `ansible.cfg` and the vault were read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from infdeploy.findings import Findings
from infdeploy.hostside import calls
from infdeploy.operations.session.line import Line
from infdeploy.planning.release import qualified
from infdeploy.project.model.host import Host
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.facts import SeenDeployment


class _Visit(NamedTuple):
    line: Line
    seen: SeenDeployment


def open_line(
    host: Host, services: Sequence[str], dial: Callable[[Host], Line], findings: Findings
) -> tuple[Host, Line]:
    """Logs in to a host in the way that its services were deployed. Returns the host with that login.

    Another account would have another state folder or home, and so lose the replicas or restart them.
    """
    if not host.former_login:
        return host, dial(host)
    former = replace(host, login=host.former_login, former_login=None)
    names = [qualified(service, host.namespace) for service in services]
    now: _Visit | HostFailure
    try:
        if _account(host) == _account(former):
            return host, dial(host)
        now = _visit(host, names, dial)
    except HostFailure as failure:
        if failure.code == "unreachable" and _way(host) == _way(former):
            raise
        now = failure
    if isinstance(now, _Visit) and now.seen["is_their_account"]:
        return host, now.line
    before = _visit_if_deployed(former, names, dial)
    if isinstance(now, HostFailure):
        if not before:
            raise now
        _warn(host, before.seen, f"which fails: {now.message}", findings)
    elif before and (before.seen["root"], before.seen["account"]) != (now.seen["root"], now.seen["account"]):
        now.line.close()
        _warn(host, before.seen, f"which leads to {_described(now.seen)}", findings)
    else:
        if before:
            before.line.close()
        return host, now.line
    return former, before.line


def _account(host: Host) -> tuple[str | None, bool, str]:
    return None if host.login.local else host.login.user, host.uses_sudo, host.login.become_user


def _way(host: Host) -> tuple[int | None, tuple[str, ...]]:
    return host.login.port, host.login.ssh_arguments


def _visit(host: Host, names: Sequence[str], dial: Callable[[Host], Line]) -> _Visit:
    line = dial(host)
    try:
        return _Visit(line, line.channel().call(lambda _: None, calls.find_deployment, names))
    except HostFailure:
        line.close()
        raise


def _visit_if_deployed(host: Host, names: Sequence[str], dial: Callable[[Host], Line]) -> _Visit | None:
    try:
        visit = _visit(host, names, dial)
    except HostFailure:
        return None
    if visit.seen["has_services"]:
        return visit
    visit.line.close()
    return None


def _described(seen: SeenDeployment) -> str:
    account, is_root = seen["account"]
    return f"{seen['root']} as {account}" + (" with sudo" if is_root and account != "root" else "")


def _warn(host: Host, kept: SeenDeployment, remark: str, findings: Findings) -> None:
    message = (
        f"{host.name}: its services stay in {_described(kept)}, where they were deployed, "
        f"in place of the login from ansible.cfg or the vault, {remark}"
    )
    fix = "keep that with ansible_user and ansible_become in the inventory, or move them with `down` and `up`"
    findings.warn("login-kept", message, fix)
