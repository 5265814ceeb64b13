"""Defines dictionaries and lists that remember where each entry was written, and how it was spelt."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from infdeploy.findings import NOWHERE, Origin


class Located:
    """Remembers where each entry of a container was written.

    `spellings` has the source text of unquoted numbers, booleans and dates: `1.10` is not `1.1` in a tag.
    """

    def __init__(self, origin: Origin = NOWHERE) -> None:
        self.origin = origin
        self.origins: dict[Any, Origin] = {}
        self.spellings: dict[Any, str] = {}

    def origin_of(self, key: object) -> Origin:
        return self.origins.get(key, self.origin)

    def _remember(self, key: object, origin: Origin, spelling: str | None) -> None:
        self.origins[key] = origin
        if spelling is None:
            self.spellings.pop(key, None)
        else:
            self.spellings[key] = spelling


class Table(Located, dict[str, Any]):
    """Is a mapping from a document. Its keys are always text, as they were spelt."""

    def put(self, key: str, value: object, origin: Origin, spelling: str | None = None) -> None:
        self[key] = value
        self._remember(key, origin, spelling)

    def overlay(self, other: Table) -> None:
        for key, value in other.items():
            self.put(key, value, other.origin_of(key), other.spellings.get(key))


class Items(Located, list[Any]):
    def add(self, value: object, origin: Origin, spelling: str | None = None) -> None:
        self._remember(len(self), origin, spelling)
        self.append(value)


class Unsafe(str):
    """Is text tagged `!unsafe`, which Jinja never sees."""


@dataclass(frozen=True)
class Vaulted:
    """Is a `!vault` value. It is decrypted only for a secret or a login."""

    ciphertext: str = field(repr=False)


@dataclass(frozen=True)
class Sealed:
    """Is the value of a variable in an encrypted file. It is opened only for a secret or a login."""

    value: Any = field(repr=False)
    spelling: str | None = field(repr=False)
