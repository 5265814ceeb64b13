"""Sizes a service on the GPUs that a plan gives it, starting from what the fleet's engines have logged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.pins import Pins, repositories
from infdeploy.planning.release import Release
from infdeploy.project.model.service import Service
from infdeploy.sizing.cards import Card
from infdeploy.sizing.measured import Measurement

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import MemoryUse


_ADDRESS_FLAGS = ("--host", "--port")


class LoggedStart(NamedTuple):
    card: Card
    release: Release
    measurement: Measurement


def card_of(facts: HostFacts, release: Release) -> Card | None:
    """Returns the smallest of a release's GPUs. The weights are spread evenly, so that one decides."""
    gpus = [gpu for gpu in facts.gpus or () if gpu.index in release.gpus]
    return facts.card_of(min(gpus, key=lambda gpu: gpu.memory_mib or 0)) if gpus else None


def gpus_of(release: Release) -> int:
    return len(release.gpus) * max(len(release.nodes), 1)


def logged_starts(fleet: Mapping[str, HostFacts]) -> list[LoggedStart]:
    """Lists the starts of the fleet's current releases, the newest first, and only one of those that are alike."""
    replicas = [(host, replica) for host, facts in fleet.items() for replica in facts.replicas]
    distinct: dict[tuple[object, ...], LoggedStart] = {}
    for host, replica in sorted(replicas, key=lambda pair: -pair[1].since):
        ran, logged = replica.release, replica.memory_use
        # A later format may mean other things by the same keys.
        if not ran or not logged or logged.get("format") != 1:
            continue
        card = card_of(fleet[host], ran)
        if card and card.name in logged["cards"]:
            words = [word for before, word in pairwise(ran.argv) if before not in _ADDRESS_FLAGS]
            commits = Pins.from_json(ran.pins).models.values()
            start = LoggedStart(card, ran, _measurement(host, ran, logged))
            distinct.setdefault((card, logged["engine_version"], *words, *commits), start)
    return list(distinct.values())


def measurements(starts: Sequence[LoggedStart], service: Service, release: Release, card: Card) -> list[Measurement]:
    """Picks the starts of a service's model on this kind of card, whichever service made them."""
    return [one.measurement for one in starts if one.card == card and _runs_same_model(one.release, release, service)]


def _runs_same_model(ran: Release, planned: Release, service: Service) -> bool:
    """Tells whether a release that ran has the same weights as one that is planned."""
    if planned.model_path or ran.model_path:
        return ran.model_path == planned.model_path
    then, now = (Pins.from_json(one.pins).models for one in (ran, planned))
    references = [one.reference for one in repositories(service) if one.is_the_model]
    return service.model in ran.argv and all(then.get(one) == now.get(one) for one in references)


def _measurement(host: str, ran: Release, logged: MemoryUse) -> Measurement:
    return Measurement(
        host,
        tuple(ran.argv),
        ran.env,
        engine=logged["engine"],
        engine_version=logged["engine_version"],
        weights_gib=logged["weights_gib"],
        kv_gib=logged["kv_gib"],
        kv_tokens=logged["kv_tokens"],
        full_requests=logged["full_requests"],
    )
