"""Reads what a host has stored into a dataclass."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Record = TypeVar("Record", bound="DataclassInstance")


def from_stored(kind: type[Record], stored: Mapping[str, object]) -> Record:
    """Builds a `kind` from the keys that it has fields for. A later infdeploy may have stored more."""
    return kind(**{field.name: stored[field.name] for field in fields(kind) if field.name in stored})
