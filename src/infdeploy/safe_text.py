"""Makes text from hosts and files safe to show."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any

from infdeploy.hostside.shared.likely_secrets import MASK

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# An address or an account turns up in the words of ssh and of hosts, so it is struck out where all text leaves.
_concealed: set[str] = set()


def harmless(text: str) -> str:
    """Returns the text as one line, without colour codes and with every control character spelt out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _COLOUR_CODE.sub("", without_concealed(text)))


def conceal(texts: Iterable[str]) -> None:
    """Has these texts struck out of all that this process shows, wherever they stand as whole words."""
    if new := set(filter(None, texts)) - _concealed:
        _concealed.update(new)
        _pattern.cache_clear()


def without_concealed(text: str) -> str:
    return _pattern().sub(MASK, text) if _concealed else text


def json_without_concealed(value: object) -> Any:
    if not _concealed:
        return value
    if isinstance(value, dict):
        return {key: json_without_concealed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_without_concealed, value))
    return without_concealed(value) if isinstance(value, str) else value


@functools.cache
def _pattern() -> re.Pattern[str]:
    longest_first = "|".join(map(re.escape, sorted(_concealed, key=len, reverse=True)))
    return re.compile(rf"(?<![\w-])(?:{longest_first})(?![\w-])")
