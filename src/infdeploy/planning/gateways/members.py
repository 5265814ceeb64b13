"""Decides which replicas a gateway should know, and where it finds them."""

from __future__ import annotations

import hashlib
import ipaddress
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from infdeploy.hostside.shared.layout import API_KEY
from infdeploy.planning.facts.gateway import Member
from infdeploy.planning.facts.host import Deployed, HostFacts
from infdeploy.planning.rendering.router import pairing_of
from infdeploy.planning.steps import Step
from infdeploy.project.model.project import Project

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.switches import MemberDetails


def member_name(host: str, slot: int) -> str:
    """Names a replica for HAProxy, which allows few characters in a server's name."""
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", host)
    return f"{plain}-{slot}" if plain == host else f"{plain}.{hashlib.sha256(host.encode()).hexdigest()[:6]}-{slot}"


def as_member(
    project: Project,
    facts: Mapping[str, HostFacts],
    gateway_host: str,
    host: str,
    details: MemberDetails,
) -> Member | None:
    """Describes a replica for a gateway, or returns None if it listens where the gateway cannot reach it."""
    bind, slot, probe = ipaddress.ip_address(details["bind"]), details["slot"], details["probe"]
    is_local = project.hosts[host].is_same_machine(project.hosts[gateway_host])
    if bind.is_loopback and not is_local:
        return None
    target = str(bind)
    if bind.is_unspecified:
        # The router hands a prefill replica's address on to the decode replicas.
        is_local = is_local and not probe.get("pairing")
        target = ("127.0.0.1" if bind.version == 4 else "::1") if is_local else facts[host].gateways.address or host
    limit, pairing = probe["max_concurrent"], pairing_of(probe.get("pairing"), slot)
    return Member(host, slot, target, details["port"], probe["health_endpoint"], limit, details["key"], pairing)


def leaves_loopback(step: Step) -> bool:
    """Tells whether a step moves a replica from loopback to an address that other hosts' gateways reach."""
    old, new = step.old_release, step.release
    return bool(
        old and new and ipaddress.ip_address(old.bind).is_loopback and not ipaddress.ip_address(new.bind).is_loopback
    )


def serving_members(
    project: Project, facts: Mapping[str, HostFacts], gateway_host: str, service: str
) -> Iterator[tuple[Deployed, Member]]:
    """Lists the replicas that answer with a proven release, each with its key's fingerprint."""
    for host, replica in replicas_of(project, facts, service):
        release, probe = replica.release, replica.probe
        if release and probe and replica.answering and replica.is_working and not replica.unfinished:
            key = replica.secret_fingerprints.get(API_KEY)
            details: MemberDetails = {
                "slot": replica.slot,
                "bind": release.bind,
                "port": release.port,
                "probe": probe,
                "key": key,
            }
            if member := as_member(project, facts, gateway_host, host, details):
                yield replica, member


def replicas_of(project: Project, facts: Mapping[str, HostFacts], service: str) -> Iterator[tuple[str, Deployed]]:
    for name, seen in facts.items():
        host = project.hosts[name]
        yield from ((name, one) for one in seen.replicas if one.service == service and one.is_ours(host, project))


def is_gone(project: Project, facts: Mapping[str, HostFacts], service: str, member: Member) -> bool:
    """Returns whether a member should leave its gateway for good.

    A host that merely could not be seen keeps its members: the health checks look after those.
    """
    host = project.hosts.get(member.host)
    if member.host in facts:
        own = {member.host: facts[member.host]}
        return not any(
            one.slot == member.slot and one.release and not one.release.is_follower
            for _, one in replicas_of(project, own, service)
        )
    return host is None or service not in host.services or host.absent or host.in_maintenance


def with_own_addresses(project: Project, facts: Mapping[str, HostFacts]) -> Project:
    """Has each replica that a gateway reaches over the network listen on its host's own address.

    Only a host can tell which of its interfaces its name stands for. Behind NAT it is none, so all are used.
    """
    hosts = dict(project.hosts)
    for name, seen in facts.items():
        bind = seen.gateways.own_address or "0.0.0.0"
        services = {
            key: replace(service, bind=bind) if service.binds_own_address else service
            for key, service in hosts[name].services.items()
        }
        hosts[name] = replace(hosts[name], services=services)
    return replace(project, hosts=hosts)
