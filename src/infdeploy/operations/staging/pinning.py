"""Chooses each reference's pin: from the lock, else from what runs, else from upstream."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal

from infdeploy.engines.images import split_image
from infdeploy.findings import Findings
from infdeploy.hostside.shared.wire import BUSY, UNREACHABLE
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.operations.staging.upstream import Upstream
from infdeploy.planning.pins import LOCAL, Pins, Repository, repositories
from infdeploy.project.lock_file import NAME, Lock
from infdeploy.project.model.host import Host
from infdeploy.project.model.service import Service
from infdeploy.ssh.errors import HostFailure

_Kind = Literal["images", "models"]
_KINDS: tuple[_Kind, ...] = ("images", "models")


def choose_pins(session: Session, upstream: Upstream, refresh: bool) -> Lock:
    """Puts the pins into the session's facts, and returns those that hold for the whole fleet."""
    chooser = _Chooser(session, upstream, refresh)
    wanted = list(_selected(session))
    if not refresh and not all(chooser.is_settled(host, service) for host, service in wanted):
        # A host that --limit leaves out may have the fleet's pin.
        names = {service.name for _, service in wanted}
        others = [host.name for host in session.project.hosts.values() if not names.isdisjoint(host.services)]
        session.observe_others([name for name in others if not session.project.concerns(session.project.hosts[name])])
        chooser = _Chooser(session, upstream, refresh)
    chosen = in_parallel(lambda pair: chooser.choose(*pair), wanted, session.fleet.forks)
    fleet_wide: dict[str, dict[str, str]] = {kind: {} for kind in _KINDS}
    for (host, service), pins in zip(wanted, chosen, strict=True):
        facts = session.facts[host.name]
        session.facts[host.name] = replace(facts, pins={**facts.pins, service.name: pins})
        for kind in _KINDS:
            fleet_wide[kind].update(_shareable(_of_kind(pins, kind)))
    return Lock(fleet_wide["images"], fleet_wide["models"])


def merged(lock: Lock | None, newer: Lock) -> Lock:
    """Lays newer pins over a lock. The others stay, as another inventory of the project may use them."""
    return Lock({**lock.images, **newer.images}, {**lock.models, **newer.models}) if lock else newer


def warn_of_gaps(lock: Lock, chosen: Lock, findings: Findings) -> None:
    for reference in (*(chosen.images.keys() - lock.images.keys()), *(chosen.models.keys() - lock.models.keys())):
        findings.warn("not-locked", f"{NAME} has no pin for {reference}", "run `infdeploy lock`")


def _selected(session: Session) -> Iterator[tuple[Host, Service]]:
    for host in session.project.hosts.values():
        if host.name in session.facts and not host.absent and not host.in_maintenance:
            yield from ((host, one) for one in host.services.values() if session.project.selects(host.name, one.name))


def _of_kind(pins: Pins | Lock, kind: _Kind) -> Mapping[str, str | None]:
    return pins.images if kind == "images" else pins.models


def _shareable(pins: Mapping[str, str | None]) -> dict[str, str]:
    return {reference: pin for reference, pin in pins.items() if pin and not pin.startswith(LOCAL)}


class _Chooser:
    def __init__(self, session: Session, upstream: Upstream, refresh: bool) -> None:
        self._session, self._upstream, self._refresh = session, upstream, refresh
        project = session.project
        running = [
            replica
            for name, facts in {**session.other_facts, **session.facts}.items()
            for replica in facts.replicas
            if replica.release and replica.release.pins and replica.is_ours(project.hosts[name], project)
        ]
        self._known: dict[_Kind, dict[str, str | None]] = {kind: {} for kind in _KINDS}
        if refresh:
            return
        for kind, known in self._known.items():
            # If a run was cut short, the pin that it was moving to wins.
            for replica in sorted(running, key=lambda replica: replica.since):
                known.update(_shareable(_of_kind(replica.pins, kind)))
            if project.lock:
                known.update(_of_kind(project.lock, kind))

    def is_settled(self, host: Host, service: Service) -> bool:
        own = self._own(host, service)
        wanted = {"images": filter(None, [service.image]), "models": (one.reference for one in repositories(service))}
        return all(one in self._known[kind] or one in _of_kind(own, kind) for kind in _KINDS for one in wanted[kind])

    def choose(self, host: Host, service: Service) -> Pins:
        own, named = self._own(host, service), repositories(service)
        images = {service.image: self._image(host, service, own)} if service.image else {}
        models = {one.reference: self._model(host, service, one, own) for one in named}
        offline = own.offline
        if (self._refresh and offline) or models != own.models:
            # An engine that may still have to fetch something is never told that it is offline.
            offline = (
                bool(named) and all(models.values()) and not self._upstream.reaches_hub(host.name, service, named[0])
            )
        return Pins(images, models, offline, own.unknown)

    def _own(self, host: Host, service: Service) -> Pins:
        own = [one for one in self._session.facts[host.name].replicas_of(service.name, host) if one.release]
        return max(own, key=lambda one: one.since).pins if own else Pins()

    def _kept(self, kind: _Kind, reference: str, own: Pins) -> tuple[bool, str | None]:
        """Returns whether a reference keeps the pin that it has, and that pin.

        A pin that is this host's alone stays too, as does the lack of one: resolving it would restart the replica.
        """
        mine, lock = _of_kind(own, kind), self._session.project.lock
        is_locked = lock is not None and reference in _of_kind(lock, kind)
        if not self._refresh and not is_locked and reference in mine and not _shareable({reference: mine[reference]}):
            return True, mine[reference]
        return reference in self._known[kind], self._known[kind].get(reference)

    def _image(self, host: Host, service: Service, own: Pins) -> str | None:
        reference, docker = service.image or "", self._session.facts[host.name].docker
        parts, local = split_image(reference), docker.images.get(reference)
        is_kept, pin = self._kept("images", reference, own)
        if is_kept or docker.problem or (parts and parts[2]):
            return pin or (parts[2] if parts else None)
        if local and not local["is_pulled"]:
            return f"{LOCAL}{local['id']}"
        try:
            return self._upstream.image(host.name, service)["digest"]
        except HostFailure as failure:
            # A pin to what the host happens to have would outlast a registry's passing trouble.
            if local and failure.code != BUSY:
                return f"{LOCAL}{local['id']}"
            return self._unresolved(service, "image", failure, is_needed=True, previous=own.images.get(reference))

    def _model(self, host: Host, service: Service, repository: Repository, own: Pins) -> str | None:
        if service.other_hub_setting and repository.reference not in service.prefetch:
            message = f"{service.name}: with {service.other_hub_setting} set, its weights are neither pinned nor staged"
            fix = "the engine fetches them as it starts; allow for that in `readiness.timeout`"
            self._session.findings.warn("not-pinned", message, fix, service.origin_of("env"))
            # The other hub knows none of Hugging Face's commits. A replica that runs with one keeps its release.
            return own.models.get(repository.reference)
        is_kept, pin = self._kept("models", repository.reference, own)
        if is_kept:
            return pin
        try:
            return self._upstream.commit(host.name, service, repository)
        except HostFailure as failure:
            # Only a custom engine itself knows whether its model's name is a hub's.
            is_needed = bool(service.engine.command) or not repository.is_the_model
            return self._unresolved(service, "model", failure, is_needed, own.models.get(repository.reference))

    def _unresolved(
        self, service: Service, key: str, failure: HostFailure, is_needed: bool, previous: str | None
    ) -> str | None:
        findings, origin = self._session.findings, service.origin_of(key)
        is_refusal = failure.code != UNREACHABLE and is_needed and self._upstream.knows_secrets_of(service)
        if is_refusal or previous or failure.code == BUSY:
            is_default_image = service.image in (service.engine.image, service.engine.cpu_image)
            advice = service.engine.image_advice.get(failure.code) if is_default_image else None
            findings.error(failure.code, f"{service.name}: {failure.message}", advice or failure.fix, origin)
        else:
            message = f"{service.name}: its {key} is neither pinned nor staged, as {failure.message}"
            findings.warn("not-pinned", message, f"{failure.fix}, then use --refresh", origin)
        return previous
