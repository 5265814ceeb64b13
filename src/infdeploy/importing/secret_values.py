"""Follows what seem to be secrets through the rest of a server's settings."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from infdeploy.hostside.shared.likely_secrets import is_secret_name, looks_secret

# A key such as "EMPTY" or "test" would be found in much that is no secret.
_SHORTEST_TRACED = 8


def traced(variables: Mapping[str, str], more: Iterable[str] = ()) -> set[str]:
    """Returns the secret values that are long enough to look for in other settings."""
    values = [*(value for name, value in variables.items() if is_secret_name(name)), *more]
    return {value for value in values if len(value) >= _SHORTEST_TRACED and value.isprintable()}


def holds_secret(text: str, known: Iterable[str]) -> bool:
    keys = re.findall(r'"([\w.-]+)"\s*:\s*"[^"]', text)
    return looks_secret(text) or any(map(is_secret_name, keys)) or any(value in text for value in known)
