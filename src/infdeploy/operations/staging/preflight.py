"""Runs the checks that need a registry, a hub or a further call to a host. They change nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from infdeploy.hostside import calls
from infdeploy.hostside.shared.wire import BUSY, UNREACHABLE
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.operations.staging.peer_checks import check_peers
from infdeploy.operations.staging.upstream import Upstream, is_described
from infdeploy.planning.checks.images import check_image
from infdeploy.planning.pins import LOCAL, Pins, repositories
from infdeploy.planning.release import Release
from infdeploy.planning.steps import Step
from infdeploy.project.model.service import Service
from infdeploy.sizing import SIZED_ENGINES
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.facts import SeenDisk
    from infdeploy.hostside.shared.shapes.supplies import ImageBuild, Layer, Model, ModelDescription
    from infdeploy.operations.staging.fitting import LoggedStart


# A layer is on the disk twice for a while: as it came, and unpacked.
_ROOM_FOR_A_LAYER = 2


@dataclass
class Supplies:
    """Lists what one service needs to have on one host."""

    step: Step
    service: Service
    release: Release
    models: list[Model] = field(default_factory=list)
    # The parts of an image that the host does not have, and those of its layers that it lacks.
    image: ImageBuild | None = None
    layers: Sequence[Layer] = field(default_factory=list)
    has_mirror: bool = False
    # The bytes of its models that have yet to come, by the path of each blob.
    missing: Mapping[str, int] = field(default_factory=dict)
    # For each disk, and each thing to be put on it, its bytes.
    disk_needs: list[tuple[SeenDisk, Mapping[str, int]]] = field(default_factory=list)
    # Of the service's model itself, and not of a draft model or an adapter.
    description: ModelDescription | None = None
    # What the fleet's engines have logged of their memory.
    logged_starts: Sequence[LoggedStart] = ()

    @property
    def pins(self) -> Pins:
        return Pins.from_json(self.release.pins)


def list_supplies(session: Session, upstream: Upstream, steps: Sequence[Step]) -> list[Supplies]:
    # A service's replicas on one host all need the same things.
    changing = {
        (step.host, step.service): Supplies(step, step.spec, step.release)
        for step in steps
        if step.action in ("create", "update") and step.spec and step.release and not step.release.is_claim
    }
    if sized := [supplies for supplies in changing.values() if _is_sized(supplies)]:
        # A run with nothing to change is spared this import.
        from infdeploy.operations.staging.fitting import logged_starts

        starts = logged_starts(session.all_facts)
        for supplies in sized:
            supplies.logged_starts = starts
    in_parallel(lambda supplies: _check_supplies(session, upstream, supplies), changing.values(), session.fleet.forks)
    _check_disks(session, changing.values())
    check_peers(session, steps)
    return list(changing.values())


def _check_supplies(session: Session, upstream: Upstream, supplies: Supplies) -> None:
    step, service = supplies.step, supplies.service
    for check in (_check_image, _check_models):
        try:
            check(session, upstream, supplies)
        except HostFailure as failure:
            finding = failure.at(f"{step.host}: {service.name}")
            is_sure = upstream.knows_secrets_of(service)
            session.findings.extend([finding if is_sure else replace(finding, severity="warning")])


def _check_image(session: Session, upstream: Upstream, supplies: Supplies) -> None:
    host, service = supplies.step.host, supplies.service
    facts, pin = session.facts[host], supplies.pins.images.get(service.image or "")
    if not service.image or facts.docker.problem:
        return
    assert supplies.release.image
    names = [supplies.release.image]
    if pin and pin.startswith(LOCAL):
        names.append(pin.removeprefix(LOCAL))
    seen = session.call(host, service.name, calls.find_image, names=names)
    traits, supplies.has_mirror = seen["present"], seen["has_mirror"]
    if not traits and pin and not pin.startswith(LOCAL):
        try:
            described = upstream.image(host, service, pin)
            traits, supplies.image = described, described["build"]
        except HostFailure as failure:
            # Docker may have ways to the registry that we have not, such as a mirror.
            if failure.code not in (UNREACHABLE, BUSY):
                raise
    if traits:
        check_image(host, facts, service, supplies.release.gpus, traits, session.findings)
    layers = supplies.image["layers"] if supplies.image else []
    supplies.layers = layers[max((_common_start(layers, chain) for chain in seen["layer_chains"]), default=0) :]
    supplies.disk_needs.append(
        (seen["disk"], {one["digest"]: _ROOM_FOR_A_LAYER * one["size"] for one in supplies.layers})
    )


def _common_start(layers: Sequence[Layer], chain: Sequence[str]) -> int:
    shared = [layer["diff"] == diff for layer, diff in zip(layers, chain, strict=False)]
    return [*shared, False].index(False)


def _check_models(session: Session, upstream: Upstream, supplies: Supplies) -> None:
    if find_models(session, upstream, supplies) and _is_sized(supplies):
        _check_fit(session, supplies)


def _is_sized(supplies: Supplies) -> bool:
    return bool(supplies.release.gpus) and supplies.service.engine.name in SIZED_ENGINES


def find_models(session: Session, upstream: Upstream, supplies: Supplies) -> bool:
    """Notes in `supplies` what its models are and what the host lacks of them. Returns False if a path is missing."""
    step, service, release = supplies.step, supplies.service, supplies.release
    facts, named = session.facts[step.host], repositories(service)
    listed = [upstream.model(step.host, service, one, supplies.pins.models.get(one.reference)) for one in named]
    supplies.models = [model for model, _ in listed]
    for refusal in (refusal for _, refusal in listed if refusal):
        # The weights are here. A bad token is still no reason to stop a server that works, nor to leave one down.
        is_fatal = refusal["code"] == "gated-model" and step.was_serving and upstream.knows_secrets_of(service)
        finding = HostFailure(**refusal).at(service.name)
        session.findings.extend([finding if is_fatal else replace(finding, severity="warning")])
    paths = [*filter(None, [release.model_path]), *release.host_volumes]
    if not service.volumes:
        paths += map(facts.expand, service.template.requirements.paths)
    if not named and not paths and not _is_sized(supplies):
        return True
    described_path = release.model_path if is_described(service) else None
    seen = session.call(
        step.host, service.name, calls.find_models, release.model_cache, supplies.models, paths, sized=described_path
    )
    described = (model["description"] for model in supplies.models if model["is_sized"])
    supplies.description = next(described, seen["description"])
    supplies.missing = seen["missing"]
    supplies.disk_needs.append((seen["disk"], seen["missing"]))
    for path in seen["absent_paths"]:
        message = f"{step.host} has no {path}, which {service.name} needs"
        session.findings.error("no-such-path", message, "put it there, or correct the path", service.origin_of("model"))
    # A first start may as well try for itself. A server that works is not stopped on that chance.
    proven = {reference.partition("@")[0] for reference in step.deployed.pins.models} if step.deployed else set()
    needs_the_hub = step.was_serving and service.engine.command and not service.other_hub_setting
    if needs_the_hub:
        for repo in set(seen["uncached"]) - proven:
            message = f"{step.host} does not have {repo}, and no hub can be reached for it"
            session.findings.error("model-unavailable", message, "restore the route, or set HF_ENDPOINT in `env`")
    return not seen["absent_paths"]


def _check_fit(session: Session, supplies: Supplies) -> None:
    from infdeploy.operations.staging import fitting
    from infdeploy.sizing.verdict import check_fit

    service, release, command = supplies.service, supplies.release, supplies.service.command
    card = fitting.card_of(session.facts[supplies.step.host], release)
    if card is None:
        return
    fit = check_fit(
        service.engine.name,
        command.words,
        supplies.description,
        card,
        fitting.gpus_of(release),
        engine_version=command.engine_version,
        env=service.server_env,
        measurements=fitting.measurements(supplies.logged_starts, service, release, card),
    )
    # With no host in the message, hosts that are alike give one finding.
    session.findings.extend(
        replace(finding, message=f"{service.name}: {finding.message}", origin=service.origin_of("template"))
        for finding in fit.findings
    )


def _check_disks(session: Session, all_supplies: Iterable[Supplies]) -> None:
    disks: dict[tuple[str, int], tuple[SeenDisk, dict[str, int]]] = {}
    for supplies in all_supplies:
        for disk, needs in supplies.disk_needs:
            disks.setdefault((supplies.step.host, disk["device"]), (disk, {}))[1].update(needs)
    for (host, _), (disk, needs) in disks.items():
        if (total := sum(needs.values())) > disk["free"]:
            message = f"{host} needs {total / 1e9:.2f} GB for images and weights"
            message += f", and {disk['path']} has {disk['free'] / 1e9:.2f}"
            session.findings.error(
                "disk-full", message, "run `infdeploy gc`, or set infdeploy_model_cache to a larger disk"
            )
