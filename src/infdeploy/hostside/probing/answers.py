"""Tells a model's answer from the thinking that comes before it."""

from __future__ import annotations

import re
from typing import Any, NamedTuple, Sequence

# An engine that has no reasoning parser leaves these marks in the text.
_OPENS_THOUGHT = (
    r"<(seed:)?think(ing)?>|\[THINK\]|◁think▷|<\|channel\|>analysis|<\|channel>thought|<\|START_THINKING\|>"
)
_CLOSES_THOUGHT = (
    r"</(seed:)?think(ing)?>|\[/THINK\]|◁/think▷|<\|channel\|>final<\|message\|>|<channel\|>|<\|END_THINKING\|>"
)


class Answer(NamedTuple):
    text: str
    has_thought: bool
    # The limit on tokens ended it.
    is_cut_short: bool


def read_answer(reply: Any, transforms: Sequence[Sequence[str]] = ()) -> Answer:
    """Reads a completion of either kind. `transforms` are a template's patterns, each with its replacement."""
    try:
        choice = reply["choices"][0]
        message = choice.get("message") or {}
        text = choice.get("text") or message.get("content")
        has_thought = bool(message.get("reasoning_content") or message.get("reasoning"))
    except (LookupError, TypeError, AttributeError):
        return Answer("", has_thought=False, is_cut_short=False)
    if not isinstance(text, str):
        text = ""
    for pattern, replacement in transforms:
        text = re.sub(pattern, replacement, text, flags=re.DOTALL)
    # Some chat templates open the thought in the prompt, so that only its end is in the reply.
    if ends := list(re.finditer(_CLOSES_THOUGHT, text)):
        text, has_thought = text[ends[-1].end() :], True
    if start := re.search(_OPENS_THOUGHT, text):
        text, has_thought = text[: start.start()], True
    return Answer(text.strip() if has_thought else text, has_thought, choice.get("finish_reason") == "length")
