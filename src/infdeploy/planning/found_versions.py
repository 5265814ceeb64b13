"""Builds an engine's command again once a host has said which version it has, where the first had to guess."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from infdeploy.engines.dialects import parse_version
from infdeploy.findings import Finding, Findings
from infdeploy.planning.facts.host import HostFacts
from infdeploy.project.model.project import Project
from infdeploy.project.model.service import Service


def with_found_versions(project: Project, facts: Mapping[str, HostFacts], findings: Findings) -> Project:
    """Returns the project with those commands rebuilt. Raises `BadInput` if a version refuses a service."""
    fresh = Findings()
    settled: set[Finding] = set()
    still_guessed: set[Finding] = set()

    def remade(host: str, service: Service) -> Service:
        if service.guess is None or not project.selects(host, service.name):
            return service
        version = parse_version(facts[host].engine_versions.get(service.name) or "") if host in facts else None
        (settled if version else still_guessed).update(service.guess.warnings)
        return replace(service, command=service.guess.command_for(version, fresh), guess=None) if version else service

    hosts = {
        name: replace(host, services={key: remade(name, service) for key, service in host.services.items()})
        for name, host in project.hosts.items()
    }
    findings.withdraw(settled - still_guessed)
    findings.extend(fresh)
    if fresh.errors_reported:
        findings.raise_errors()
    return replace(project, hosts=hosts)
