"""Reads each recipe again for the GPUs that its host turns out to have, and settles its parallelism."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from infdeploy.engines.model_names import flag_values
from infdeploy.findings import Findings
from infdeploy.hostside import calls
from infdeploy.hostside.shared.layout import BY_HAND
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.operations.staging.upstream import Upstream
from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.found_versions import with_found_versions
from infdeploy.planning.pins import repositories
from infdeploy.planning.release import Release
from infdeploy.planning.rendering.replica import model_cache
from infdeploy.project.model.host import Host
from infdeploy.project.model.project import Project
from infdeploy.project.model.service import Service
from infdeploy.project.recipes.gpus import declared_gpus, gpus_like
from infdeploy.sizing.cards import Card
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.supplies import ModelDescription

    _Describe = Callable[[Host, Service], ModelDescription | None]

_FROM_THE_RECIPE = ("template", "command", "image", "gpu_count", "bundle", "probe", "guess", "rereading")


def fitted_to_hosts(session: Session, upstream: Upstream) -> Project:
    """Returns the project with what only the hosts could tell: their GPUs for recipes, and their engines' versions."""
    describe = functools.partial(_description, session, upstream)
    return fitted_to_facts(session.project, session.facts, session.findings, describe, session.fleet.forks)


def fitted_to_facts(
    project: Project,
    facts: Mapping[str, HostFacts],
    findings: Findings,
    describe: _Describe | None,
    forks: int | None = 1,
) -> Project:
    """Does the same from facts. With no way to `describe` a model, nothing is asked and nothing is sized."""
    waiting = [
        (host, service)
        for host in project.hosts.values()
        for service in host.services.values()
        if service.rereading and host.name in facts and not host.absent
    ]

    def fitted(pair: tuple[Host, Service]) -> tuple[Service, Findings]:
        (host, service), own = pair, Findings()
        if project.selects(host.name, service.name):
            return _fitted(host, facts[host.name], service, describe, own), own
        # It only has to hold its GPUs.
        return _fitted(host, facts[host.name], service, None, Findings()), own

    hosts, fresh = dict(project.hosts), Findings()
    for (host, before), (service, own) in zip(waiting, in_parallel(fitted, waiting, forks), strict=True):
        hosts[host.name] = replace(host, services={**hosts[host.name].services, service.name: service})
        fresh.extend(own)
        if before.rereading and project.selects(host.name, service.name):
            # What was said of the assumed GPUs gives way to what holds for the real ones.
            findings.withdraw(before.rereading.warnings)
    findings.extend(fresh)
    if fresh.errors_reported:
        findings.raise_errors()
    return with_found_versions(replace(project, hosts=hosts), facts, findings)


def _fitted(host: Host, facts: HostFacts, service: Service, describe: _Describe | None, findings: Findings) -> Service:
    rereading = service.rereading
    assert rereading
    card = _smallest_card(facts, service)
    gpus = gpus_like(card, len(facts.gpus or ())) if card else declared_gpus(host)
    newest_first = sorted(facts.replicas_of(service.name, host), key=lambda one: -one.since)
    running = next((one.release for one in newest_first if one.release), None)
    if running and service.gpu_count and not gpus.name:
        message = f"{host.name}: its GPUs cannot be seen, so the recipe of {service.name} is read without them"
        findings.warn("recipe-hardware", message, "repair the driver, or declare infdeploy_gpus", host.origin)
    size = None
    if first := rereading.service_for(gpus, None, Findings()):
        size = _size_of(running, first) if running else None
        keeps_its_size = running is not None and facts.expand(first.model) in running.argv
        splitting = first.template.splitting
        if describe and card and splitting and len(splitting.sizes) > 1 and not keeps_its_size:
            from infdeploy.project.recipes.parallelism import least_that_fits

            size = least_that_fits(first, gpus, card, describe(host, first), size)
    read = rereading.service_for(gpus, size, findings)
    if read is None:
        return service
    # The rest stays, since gateways and named nodes have changed it after it was read.
    return replace(service, **{name: getattr(read, name) for name in _FROM_THE_RECIPE})


def _smallest_card(facts: HostFacts, service: Service) -> Card | None:
    """Returns the GPU to size for. Where a host has several kinds, a replica may be given the smallest."""
    gpus = [gpu for gpu in facts.gpus or () if gpu.index in (service.named_gpus or [gpu.index])]
    return facts.card_of(min(gpus, key=lambda gpu: gpu.memory_mib or 0)) if gpus else None


def _size_of(release: Release, service: Service) -> int:
    assert service.template.splitting
    written = "".join(flag_values(release.argv, service.template.splitting.flag)[:1])
    # Of a server that was started by hand, only the GPUs are known.
    return int(written) if written.isdecimal() else max(len(release.gpus), 1) if release.runtime == BY_HAND else 1


def _description(session: Session, upstream: Upstream, host: Host, service: Service) -> ModelDescription | None:
    facts, lock = session.facts[host.name], session.project.lock
    repository = next((one for one in repositories(service) if one.is_the_model), None)
    try:
        if repository:
            commit = lock.models.get(repository.reference) if lock else None
            commit = commit or upstream.commit(host.name, service, repository)
            return upstream.model(host.name, service, repository, commit)[0]["description"]
        cache, path = model_cache(service, host, facts), facts.expand(service.model)
        return session.call(host.name, service.name, calls.find_models, cache, [], [], sized=path)["description"]
    except HostFailure:
        # Pinning and preflight meet the same failure, and report it.
        return None
