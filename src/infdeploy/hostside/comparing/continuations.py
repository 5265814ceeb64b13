"""Measures how far apart two servers' answers are, by the probabilities that they give to each next token.

Texts cannot tell: where two tokens are nearly tied, a rounding error picks the other, and all that follows differs.
"""

from __future__ import annotations

import math
import re
from typing import Mapping, NamedTuple, Sequence

from ..system import http
from .asking import Asker

# docs/comparing.md has the measurements behind this.
LIMIT = 0.1
_TOKENS, _ALTERNATIVES = 12, 5
# Engines spell a special token out, or leave it empty.
_SPECIAL = re.compile(r"<\S+>")
# Each leaves the model a choice of words. Where it is certain, even a broken release agrees.
_CHATS: Sequence[Sequence[tuple[str, str]]] = (
    [("user", "Who are you, and what can you do?")],
    [("user", "Write the first line of a story about a harbour.")],
    [("user", "Write a Python function that reverses a list.")],
    [("user", "A train covers 150 km in 2 hours. How fast is it, and why?")],
    [("user", "Explique en français pourquoi le ciel est bleu.")],
    [("system", "You are a pirate, and you talk like one."), ("user", "What should I cook tonight?")],
    [("user", "I have a dog called Miso."), ("assistant", "What a fine name."), ("user", "Suggest a game for us.")],
)
_OPENINGS = (
    "The harbour was quiet that morning, and",
    "def reverse(items):\n",
    "A train covers 150 km in 2 hours, so",
    "Le ciel est bleu parce que",
    "Three things to cook tonight:\n1.",
    "Dear Ms Okafor,\n\nThank you for",
    "The main difference between a virus and a bacterium is",
)


class Token(NamedTuple):
    text: str
    # The likeliest tokens at its place, with their probabilities. Empty for one that a draft model supplied.
    alternatives: Mapping[str, float]


class Continuation(NamedTuple):
    prompt: str
    tokens: Sequence[Token]

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)


def collect(asker: Asker) -> list[Continuation | None]:
    """Returns what the server makes of each prompt: None where it refuses, or gives no probabilities."""
    if asker.task == "chat":
        wanted = {"logprobs": True, "top_logprobs": _ALTERNATIVES}
        questions = {
            chat[-1][1]: {"messages": [{"role": role, "content": text} for role, text in chat], **wanted}
            for chat in _CHATS
        }
    else:
        questions = {opening: {"prompt": opening, "logprobs": _ALTERNATIVES} for opening in _OPENINGS}
    found: list[Continuation | None] = []
    for prompt, question in questions.items():
        tokens = _read_tokens(asker.generate(question, _TOKENS))
        if not tokens and not found:
            # A server that gives none for the plainest prompt gives none for any.
            return []
        found.append(Continuation(prompt, tokens) if tokens else None)
    return found


def distance(old: Continuation, new: Continuation) -> float | None:
    """Returns the most probability that moved at any one place, from 0 to 1.

    Places count up to the first at which the answers part. Beyond it, the two servers continue different texts.
    """
    moved = []
    for before, after in zip(old.tokens, new.tokens):
        if before.alternatives and after.alternatives:
            gone, come = _lost(before.alternatives, after.alternatives), _lost(after.alternatives, before.alternatives)
            moved.append(max(gone, come))
        if _plain(before.text) != _plain(after.text):
            break
    return max(moved, default=None)


def _lost(before: Mapping[str, float], after: Mapping[str, float]) -> float:
    """Returns the least that the tokens of `before` can have lost. One that is not listed may only just be missing."""
    unlisted = max(min(*after.values(), 1 - sum(after.values())), 0)
    return sum(max(probability - after.get(text, unlisted), 0) for text, probability in before.items())


def _plain(text: str) -> str:
    return "" if _SPECIAL.fullmatch(text) else text


def _read_tokens(reply: http.Reply) -> list[Token]:
    """Reads either of OpenAI's forms. Returns nothing unless some token has its alternatives."""
    try:
        listed = reply.json()["choices"][0]["logprobs"]
        if listed.get("content"):
            tokens = [
                _token(one["token"], [(other["token"], other["logprob"]) for other in one.get("top_logprobs") or ()])
                for one in listed["content"]
            ]
        else:
            places = zip(listed["tokens"], listed["top_logprobs"])
            tokens = [_token(text, list((others or {}).items())) for text, others in places]
    except (LookupError, TypeError, AttributeError, OverflowError):
        return []
    return tokens if any(token.alternatives for token in tokens) else []


def _token(text: str, log_probabilities: Sequence[tuple[str, float | None]]) -> Token:
    alternatives: dict[str, float] = {}
    for other, logarithm in log_probabilities:
        # JSON has no minus infinity, and a broken model's NaN must not make every comparison come out false.
        probability = 0 if logarithm is None or math.isnan(logarithm) else math.exp(min(logarithm, 0))
        alternatives[_plain(other)] = alternatives.get(_plain(other), 0) + probability
    return Token(str(text), alternatives)
