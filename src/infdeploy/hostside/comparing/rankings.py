"""Measures how far apart two rerankers' orders of the same documents are."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

from .asking import Asker

# docs/comparing.md has the measurements behind this.
LIMIT = 0.1
# Each query's documents bear on it to different degrees, so that few are nearly tied. They are in no order of merit.
_DOCUMENTS = {
    "What is the capital of France?": (
        "France is known for its cheese and its wine.",
        "Bananas are rich in potassium.",
        "Paris is the capital of France.",
        "Rome is the capital of Italy.",
        "The French government sits in Paris.",
    ),
    "How do I reset my password?": (
        "A strong password has at least twelve characters.",
        "To reset your password, choose Forgot password on the login page.",
        "The train leaves at noon.",
        "Support can unlock an account whose password is lost.",
        "Hold the button for ten seconds to reset the router.",
    ),
    "Why is the sky blue?": (
        "The invoice is due on Friday.",
        "The sea looks blue because water absorbs red light.",
        "At sunset the sky turns red.",
        "Blue is a popular colour for cars.",
        "The sky is blue because air scatters short wavelengths most.",
    ),
}


class Ranking(NamedTuple):
    prompt: str
    # In the order in which the documents were sent.
    scores: Sequence[float]

    @property
    def text(self) -> str:
        order = sorted(range(len(self.scores)), key=lambda index: -self.scores[index])
        return f"order {' '.join(str(index + 1) for index in order)}, first {_DOCUMENTS[self.prompt][order[0]]!r}"


def collect(asker: Asker) -> list[Ranking | None]:
    return [_rank(asker, query, documents) for query, documents in _DOCUMENTS.items()]


def distance(old: Ranking, new: Ranking) -> float | None:
    """Returns the share of the pairs that the old release told apart, and that the new one does not order alike."""
    pairs = itertools.permutations(range(len(old.scores)), 2)
    kept = [new.scores[better] > new.scores[worse] for better, worse in pairs if old.scores[better] > old.scores[worse]]
    return kept.count(False) / len(kept) if kept else None


def _rank(asker: Asker, query: str, documents: Sequence[str]) -> Ranking | None:
    answer = asker.ask({"query": query, "documents": documents}).json()
    try:
        # SGLang answers with a bare list, and has its own name for the score.
        results = answer if isinstance(answer, list) else answer["results"]
        scores = {one["index"]: float(one.get("relevance_score", one.get("score"))) for one in results}
        return Ranking(query, [scores[index] for index in range(len(documents))])
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
