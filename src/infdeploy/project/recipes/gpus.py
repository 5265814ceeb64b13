"""Describes a host's GPUs for a recipe, from what an inventory or an option says of them."""

from __future__ import annotations

from infdeploy.formats.template import HostGpus
from infdeploy.project.model.host import Host
from infdeploy.sizing.cards import Card, card_for


def declared_gpus(host: Host) -> HostGpus:
    return named_gpus(host.gpus.type, host.gpus.count, host.gpus.memory_gb) if host.gpus else HostGpus()


def named_gpus(gpu_type: str | None, count: int | None = None, memory_gb: float | None = None) -> HostGpus:
    card = card_for(gpu_type, memory_gb) if gpu_type else None
    return gpus_like(card, count) if card else HostGpus(gpu_type, count, memory_gb)


def gpus_like(card: Card, count: int | None = None) -> HostGpus:
    # Recipes count memory as cards are sold, which is in whole GiB.
    memory_gb = round(card.total_mib / 1024) if card.total_mib else None
    return HostGpus(card.name, count, memory_gb, card.compute_capability)
