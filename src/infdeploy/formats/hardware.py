"""Parses a serving card's name for its hardware, such as `nvidia-a100-80g-4x`."""

from __future__ import annotations

import re
from dataclasses import dataclass

_NO_GPU = {"cpu", "xeon", "epyc", "ryzen", "graviton", "apple"}
_NOT_THE_CHIP = re.compile(r"nvidia|amd|intel|geforce|tesla|instinct|gpu|pcie|nvl|sxm\d?|hbm\w*")
_MEMORY = re.compile(r"(\d{1,4})(?:g|gb|gib)")
_COUNT = re.compile(r"([1-9]\d{0,2})x|x([1-9]\d{0,2})")
_PRODUCTS = {"dgx-spark": "gb10", "spark": "gb10", "rtx-pro-6000": "rtx6000-pro"}


@dataclass(frozen=True)
class Hardware:
    # None for a machine that serves from its processor.
    chip: str | None = None
    memory_gb: int | None = None
    count: int | None = None


def read_hardware(slug: str) -> Hardware:
    words = re.findall(r"[a-z0-9]+", slug.lower())
    if not _NO_GPU.isdisjoint(words):
        return Hardware()
    name, memory, count = [], None, None
    for word in words:
        if found := _MEMORY.fullmatch(word):
            memory = int(found[1])
        elif found := _COUNT.fullmatch(word):
            count = int(found[1] or found[2])
        elif not _NOT_THE_CHIP.fullmatch(word):
            name.append(word)
    chip = "-".join(name) or "-".join(words)
    return Hardware(_PRODUCTS.get(chip) or re.sub(r"^(rtx|gtx)-(?=\d)", r"\1", chip), memory, count)
