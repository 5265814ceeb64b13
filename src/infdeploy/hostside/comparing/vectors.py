"""Measures how far apart two servers' embeddings of the same texts are."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from .asking import Asker

# docs/comparing.md has the measurements behind this.
LIMIT = 0.1
_TEXTS = (
    "harbour",
    "How do I reset my password?",
    "def reverse(items): return items[::-1]",
    "Le ciel est bleu parce que l'air diffuse la lumière.",
    "The committee met on Tuesday to discuss the budget. After three hours it agreed to repair the bridge, to put off"
    " the new library for a year, and to ask the public what should become of the old market hall.",
)


class Embedding(NamedTuple):
    prompt: str
    vector: Sequence[float]

    @property
    def text(self) -> str:
        start = ", ".join(f"{value:.3f}" for value in self.vector[:4])
        return f"{len(self.vector)} dimensions, length {math.hypot(*self.vector):.3g}: [{start}, ...]"


def collect(asker: Asker) -> list[Embedding | None]:
    return [_embed(asker, text) for text in _TEXTS]


def distance(old: Embedding, new: Embedding) -> float:
    """Returns how far the vector moved, as a share of its length, and at most 1.

    A cosine would miss a vector that is no longer normalised, which ruins an index that ranks by dot product.
    """
    if len(old.vector) != len(new.vector):
        return 1
    moved = math.dist(old.vector, new.vector) / (max(math.hypot(*old.vector), math.hypot(*new.vector)) or 1)
    return 1 if math.isnan(moved) else min(moved, 1)


def _embed(asker: Asker, text: str) -> Embedding | None:
    reply = asker.ask({"input": text})
    try:
        # A NaN arrives as null.
        vector = [math.nan if value is None else float(value) for value in reply.json()["data"][0]["embedding"]]
    except (LookupError, TypeError, ValueError):
        return None
    return Embedding(text, vector) if vector else None
