"""Finds the keys in a flag's JSON that the engine does not know."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from infdeploy.documents.tree import Table
from infdeploy.findings import Origin


class UnknownKey(NamedTuple):
    # With a dot between a mapping's key and those inside it.
    path: str
    # The keys that could stand in its place.
    siblings: list[str]
    origin: Origin


def unknown_keys(known: Collection[str], value: object, origin: Origin, prefix: str = "") -> Iterator[UnknownKey]:
    """Yields the keys of `value` that are not among the `known` paths. A mapping with no known keys may have any."""
    inside = [path.removeprefix(prefix) for path in known if path.startswith(prefix)]
    siblings = [name for name in inside if "." not in name]
    if not siblings or not isinstance(value, dict):
        return
    for key, item in value.items():
        place = value.origin_of(key) if isinstance(value, Table) else origin
        # vLLM takes hyphens for underscores in some of these, and `--flag.key+` adds to a list.
        name = key.replace("-", "_").removesuffix("+")
        if name in siblings:
            yield from unknown_keys(known, item, place, f"{prefix}{name}.")
        else:
            yield UnknownKey(prefix + key, siblings, place)
