"""Defines what a comparison of two releases has seen, and says what is wrong in it. A host's history keeps it."""

from __future__ import annotations

from typing import Literal, Sequence, TypedDict

from .wire import HostError

_IF_MEANT = "if that is meant, roll it out with `rollout.compare: warn`"
_WHAT_MOVED = {"embedding": "vectors are", "rerank": "order of documents is"}


class Distance(TypedDict):
    """Says how far apart the answers are, from 0 to 1, and shows the two that differ most."""

    value: float
    limit: float
    prompt: str
    old: str
    new: str


class Loss(TypedDict):
    """Names an ability that only the old release has, with what each release said."""

    name: str
    words: str
    old: str
    new: str


class Comparison(TypedDict):
    format: Literal[1]
    task: str
    # The files name another model, so other answers are expected.
    is_other_model: bool
    distance: Distance | None
    # The old release's abilities.
    kept: Sequence[str]
    lost: Sequence[Loss]
    # Why something was not compared.
    gaps: Sequence[str]
    # What both releases' questions took together, as the engine counts.
    input_tokens: int
    output_tokens: int


def objections(comparison: Comparison, is_fatal: bool) -> list[HostError]:
    """Returns what `rollout.compare` makes a warning or a failure of."""
    advice = _IF_MEANT if is_fatal else "if that is not meant, run `infdeploy rollback`"
    found = []
    if lost := comparison["lost"]:
        message = f"it can no longer {', or '.join(loss['words'] for loss in lost)}"
        lines = [line for loss in lost for line in _side_by_side(f"asked to {loss['words']}", loss)]
        fix = f"look at its parsers and its chat template; {advice}"
        found.append(HostError("ability-lost", message, fix, lines))
    distance = comparison["distance"]
    if distance and distance["value"] > distance["limit"] and not comparison["is_other_model"]:
        moved = _WHAT_MOVED.get(comparison["task"], "answers are")
        message = f"its {moved} {distance['value']:.2f} from the old release's, and the limit is {distance['limit']:g}"
        suspect = "pooling" if comparison["task"] in _WHAT_MOVED else "chat template"
        fix = f"look at its {suspect} and its quantization; {advice}"
        found.append(HostError("answers-changed", message, fix, _side_by_side(repr(distance["prompt"]), distance)))
    return found


def cautions(comparison: Comparison, is_fatal: bool) -> list[HostError]:
    """Returns what is worth a warning, and never fails a release."""
    distance, found = comparison["distance"], []
    is_other_embedder = comparison["is_other_model"] and comparison["task"] == "embedding"
    if is_other_embedder and distance and distance["value"] > distance["limit"]:
        message = "it serves another model, whose vectors do not match those that are stored already"
        lines = _side_by_side(repr(distance["prompt"]), distance)
        found.append(HostError("model-changed", message, "embed the documents of every index again", lines))
    if comparison["gaps"] and is_fatal:
        message = f"it was not compared in full: {'; '.join(comparison['gaps'])}"
        found.append(HostError("not-compared", message, "try it by hand, or write `checks`"))
    return found


def in_brief(comparison: Comparison) -> str:
    distance, kept, lost = comparison["distance"], comparison["kept"], comparison["lost"]
    parts = ["another model"] if comparison["is_other_model"] else []
    parts.append(f"answers {distance['value']:.3f} apart" if distance else "answers not compared")
    if lost:
        parts.append(f"lost {', '.join(loss['name'] for loss in lost)}")
    elif kept:
        parts.append(f"{len(kept)} {'ability' if len(kept) == 1 else 'abilities'} kept")
    return ", ".join(parts)


def _side_by_side(heading: str, answers: Distance | Loss) -> list[str]:
    return [f"{heading}:", f"  old: {answers['old']}", f"  new: {answers['new']}"]
