"""Keeps what the old release answered and could do, and holds the new release against that."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Generic, Protocol, Sequence, TypeVar

from . import abilities, continuations, rankings, vectors
from .asking import Asker, NoReply

if TYPE_CHECKING:
    from ..shared.comparisons import Comparison, Distance, Loss

TASKS = ("chat", "completion", "embedding", "rerank")
_WIDEST = 200


class _Answer(Protocol):
    @property
    def prompt(self) -> str: ...

    @property
    def text(self) -> str: ...


Answer = TypeVar("Answer", bound=_Answer)


class _Answers(Generic[Answer]):
    """Holds the old release's answers of one kind, and knows how that kind is measured."""

    def __init__(
        self,
        collect: Callable[[Asker], Sequence[Answer | None]],
        distance: Callable[[Answer, Answer], float | None],
        limit: float,
    ) -> None:
        self._collect, self._distance, self._limit = collect, distance, limit
        self.old: Sequence[Answer | None] = ()

    def ask_old(self, asker: Asker) -> None:
        self.old = self._collect(asker)

    def ask_new(self, asker: Asker, quote: Callable[[str], str]) -> Distance | None:
        """Returns the mean over the prompts, with the two answers that are furthest apart."""
        new = self._collect(asker)
        measured: list[tuple[float, str, str, str]] = []
        for before, after in zip(self.old, new if any(new) else ()):
            # A template that refuses a system message, say, has changed that answer as far as it can be changed.
            if before and (apart := self._distance(before, after) if after else 1) is not None:
                measured.append((apart, before.prompt, before.text, after.text if after else "(no answer)"))
        if not measured:
            return None
        _, prompt, old_text, new_text = max(measured, key=lambda one: (one[2] != one[3], one[0]))
        mean = round(sum(one[0] for one in measured) / len(measured), 4)
        return {"value": mean, "limit": self._limit, "prompt": prompt, "old": quote(old_text), "new": quote(new_text)}


class Baseline:
    """Asks the old release when it is made. What there was no time for is left out, and said to be."""

    def __init__(self, asker: Asker) -> None:
        self._old = asker
        self._answers = _answers_for(asker.task)
        self._able: list[tuple[abilities.Ability, str]] = []
        self._gaps: list[str] = []
        try:
            self._answers.ask_old(asker)
            if not any(self._answers.old):
                self._gaps.append(f"the old release gives no {_figures_of(asker.task)}")
            for ability in abilities.ABILITIES if asker.task == "chat" else ():
                attempt = abilities.try_old(asker, ability)
                if attempt.is_able:
                    self._able.append((ability, attempt.said))
        except NoReply as reason:
            self._gaps.append(f"the old release {reason}")

    def compare(self, asker: Asker, is_other_model: bool, redact: Callable[[str], str]) -> Comparison:
        def quote(text: str) -> str:
            line = " ".join(redact(text).split())
            return line if len(line) <= _WIDEST else f"{line[:_WIDEST]}..."

        distance, gaps = None, list(self._gaps)
        kept: list[str] = []
        lost: list[Loss] = []
        try:
            if any(self._answers.old) and not (distance := self._answers.ask_new(asker, quote)):
                gaps.append(f"the new release gives no {_figures_of(asker.task)} to compare")
            for ability, said in self._able:
                is_able, says = abilities.try_new(asker, ability)
                if is_able:
                    kept.append(ability.name)
                elif is_able is None:
                    gaps.append(f"the new release thought too long to {ability.words}")
                else:
                    lost.append({"name": ability.name, "words": ability.words, "old": quote(said), "new": quote(says)})
        except NoReply as reason:
            gaps.append(f"the new release {reason}")
        return {
            "format": 1,
            "task": asker.task,
            "is_other_model": is_other_model,
            "distance": distance,
            "kept": kept,
            "lost": lost,
            "gaps": gaps,
            "input_tokens": self._old.input_tokens + asker.input_tokens,
            "output_tokens": self._old.output_tokens + asker.output_tokens,
        }


def _answers_for(
    task: str,
) -> _Answers[vectors.Embedding] | _Answers[rankings.Ranking] | _Answers[continuations.Continuation]:
    if task == "embedding":
        return _Answers(vectors.collect, vectors.distance, vectors.LIMIT)
    if task == "rerank":
        return _Answers(rankings.collect, rankings.distance, rankings.LIMIT)
    return _Answers(continuations.collect, continuations.distance, continuations.LIMIT)


def _figures_of(task: str) -> str:
    return {"embedding": "vectors", "rerank": "scores"}.get(task, "log-probabilities")
