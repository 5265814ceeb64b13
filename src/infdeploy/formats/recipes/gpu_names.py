"""Finds the names under which a recipe keeps what it says of a host's GPUs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from infdeploy.formats.template import HostGpus

# By a pattern for nvidia-smi's name or a user's: the recipes' name for the card, and its generation.
_CARDS = {
    r"\bh100\b": ("h100", "hopper"),
    r"\bh200\b": ("h200", "hopper"),
    r"\bh20\b": ("h20", "hopper"),
    r"\bb200\b": ("b200", "blackwell"),
    r"\bgb200\b": ("gb200", "blackwell"),
    r"\bb300\b": ("b300", "blackwell"),
    r"\bgb300\b": ("gb300", "blackwell"),
    r"\b(gb10|spark)\b": ("dgx_spark_gb10", "blackwell"),
    r"pro ?6000|6000 ?pro": ("rtx_pro_6000", "blackwell"),
    r"pro ?5000|5000 ?pro": ("rtx_pro_5000", "blackwell"),
    r"5090": ("rtx_5090", "blackwell"),
    r"4090": ("rtx_4090", "ada"),
}
# Each with its least compute capability.
_GENERATIONS = {"blackwell": 10.0, "hopper": 9.0, "ada": 8.9, "ampere": 8.0}


@dataclass(frozen=True)
class GpuNames:
    # The most exact first, such as rtx_5090_2x before rtx_5090.
    cards: tuple[str, ...] = ()
    generation: str | None = None
    brand: str | None = "nvidia"

    def of_card(self, entries: Mapping[str, object]) -> Any:
        """Returns the entry for this very card, if there is one."""
        return next((entries[name] for name in self.cards if name in entries), None)

    def of_family(self, entries: Mapping[str, object]) -> Any:
        """Returns the entry for the card's generation, or else for its brand."""
        return next((entries[name] for name in (self.generation, self.brand) if name and name in entries), None)

    def closest(self, entries: Mapping[str, object]) -> Any:
        found = (self.of_card(entries), self.of_family(entries), entries.get("default"))
        return next((one for one in found if one is not None), None)


def names_of(gpus: HostGpus) -> GpuNames:
    if gpus.count == 0:
        return GpuNames(generation="cpu", brand=None)
    name = re.sub(r"[\W_]+", " ", (gpus.name or "").lower())
    card, generation = next((names for pattern, names in _CARDS.items() if re.search(pattern, name)), ("", None))
    if gpus.compute_capability and not generation:
        generation = next((one for one, least in _GENERATIONS.items() if gpus.compute_capability >= least), None)
    if card == "gb300" and gpus.count == 1:
        return GpuNames(("dgx_station_gb300",), generation)
    return GpuNames((f"{card}_{gpus.count}x", card) if card else (), generation)
