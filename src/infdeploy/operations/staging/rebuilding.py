"""Rebuilds the hosts' damaged records for `up --force`. It restarts nothing: the run that follows plans as usual."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from infdeploy.hostside import calls
from infdeploy.hostside.shared.layout import LOOKALIKE
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.records import read_records
from infdeploy.operations.session.session import Session
from infdeploy.operations.staging.gateway_settings import gateway_settings
from infdeploy.operations.staging.pinning import choose_pins
from infdeploy.operations.staging.recipes import fitted_to_hosts
from infdeploy.operations.staging.upstream import Upstream
from infdeploy.planning.damage import Damage, damage_of
from infdeploy.planning.gateways.members import as_member, member_name, replicas_of
from infdeploy.planning.pins import Pins
from infdeploy.planning.rebuilding import gateway_candidates, hints_for, lost_release, unseen_replica_hosts
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.project.secrets import SecretSource
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import Identity, NewMember

Secrets = Mapping[SecretSource, str]


def rebuild_damaged(session: Session, secrets: Secrets) -> None:
    """Rebuilds the damaged records of the selected services. What cannot be rebuilt stays in the facts as damaged."""
    # Replicas come first, as a gateway's record lists them.
    _on_each_host(session, secrets, lambda damage: damage.slot is not None, _rebuild_replica)
    _replace_lookalikes(session, secrets)
    _on_each_host(session, secrets, lambda damage: damage.slot is None, _rebuild_gateway)


def _on_each_host(
    session: Session,
    secrets: Secrets,
    is_wanted: Callable[[Damage], bool],
    rebuild: Callable[[Session, Secrets, Damage], None],
) -> None:
    project = session.project
    found = [
        one for one in damage_of(project, session.facts) if is_wanted(one) and project.selects(one.host, one.service)
    ]

    def rebuild_one(damage: Damage) -> None:
        try:
            rebuild(session, secrets, damage)
        except HostFailure as failure:
            session.findings.extend([failure.at(f"{damage.host}: {damage.name}")])

    in_parallel(rebuild_one, found, session.fleet.forks)
    _observe_again(session, {damage.host for damage in found})


def _rebuild_replica(session: Session, secrets: Secrets, damage: Damage) -> None:
    hints = hints_for(damage, session.project, session.facts, secrets)
    if hints is None or damage.slot is None:
        return
    namespace = session.project.hosts[damage.host].namespace
    identity: Identity = {"name": damage.name, "service": damage.service, "namespace": namespace, "slot": damage.slot}
    copies = session.call(damage.host, damage.name, calls.rebuild_replica, identity, hints, session.run)
    _report(session, damage, copies)


def _replace_lookalikes(session: Session, secrets: Secrets) -> None:
    """Gives a replica its lost release back if the files still give it. Any other is replaced in its turn."""
    lookalikes = [
        (host, replica)
        for service in session.project.service_names
        for host, replica in replicas_of(session.project, session.facts, service)
        if replica.release and replica.release.id.startswith(LOOKALIKE)
        if session.project.selects(host, service) and service in session.project.hosts[host].services
    ]
    if not lookalikes:
        return
    upstream = Upstream(session, secrets)
    project = session.project = fitted_to_hosts(session, upstream)
    choose_pins(session, upstream, refresh=False)
    kept, roles = read_records(session).kept.values(), RoleFiles(project.folders)
    for host, replica in lookalikes:
        # A tag or a branch may have moved upstream, so the pins of the service's other releases are tried too.
        earlier = [Pins.from_json(one.pins) for one in kept if one.service == replica.service]
        pins = [session.facts[host].pins.get(replica.service, Pins()), *earlier]
        distinct = [one for at, one in enumerate(pins) if one not in pins[:at]]
        if release := lost_release(host, replica, distinct, project, session.facts, roles):
            try:
                session.call(host, replica.name, calls.replace_lookalike, release.to_json())
            except HostFailure as failure:
                session.findings.extend([failure.at(f"{host}: {replica.name}")])
    _observe_again(session, {host for host, _ in lookalikes})


def _rebuild_gateway(session: Session, secrets: Secrets, damage: Damage) -> None:
    project, facts = session.project, session.facts
    host, problem = project.hosts[damage.host], f"{damage.paths[0]} cannot be rebuilt"
    gateway = host.gateways.get(damage.service)
    if gateway is None:
        fix = "put the gateway back in the files for one `up --force`"
        raise HostFailure("state-damaged", f"{problem}, as the files no longer have this gateway", fix)
    if unseen := unseen_replica_hosts(project, facts, damage.service):
        message = f"{problem} without the replicas on {', '.join(unseen)}, which may be all that serves"
        raise HostFailure("state-damaged", message, "include those hosts in the run, or mark them as in maintenance")
    members: dict[str, NewMember] = {}
    unproven = []
    for name, replica in replicas_of(project, facts, damage.service):
        contact = session.call(name, replica.name, calls.contact, replica.name, False)
        if contact and (member := as_member(project, facts, damage.host, name, contact)):
            members[member_name(name, replica.slot)] = member.to_json()
            if replica.unfinished or not replica.running:
                unproven.append(member_name(name, replica.slot))
    # A host that is marked absent has had no secret read for it, and its gateway serves until its turn to go.
    keys = gateway.client_keys
    unread = {one: one.read(project.vault, one in keys) for one in (*keys, *gateway.tls) if one not in secrets}
    releases = gateway_candidates(gateway, host, facts[damage.host], RoleFiles(project.folders))
    candidates = [gateway_settings(gateway, release, {**secrets, **unread}) for release in releases]
    copies = session.call(
        damage.host, damage.name, calls.rebuild_gateway, candidates, members, unproven, project.source, session.run
    )
    _report(session, damage, copies)


def _observe_again(session: Session, hosts: set[str]) -> None:
    def observe(host: str) -> None:
        try:
            session.observe_again(host)
        except HostFailure as failure:
            session.findings.extend([failure.at(host)])

    in_parallel(observe, sorted(hosts), session.fleet.forks)


def _report(session: Session, damage: Damage, copies: Mapping[str, str]) -> None:
    for path in damage.paths:
        file = posixpath.basename(path)
        message = f"{damage.host}: {path} was damaged, so the records of {damage.name} were rebuilt"
        fix = f"a copy is kept there as {copies[file]}" if file in copies else "it was gone, so no copy is kept"
        session.findings.warn("state-rebuilt", message, fix)
