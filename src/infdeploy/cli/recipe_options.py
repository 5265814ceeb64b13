"""Defines the options that stand for a service's `recipe` key, in commands that take a template alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import typer

Variant = Annotated[str | None, typer.Option("--variant", metavar="NAME", help="A recipe's variant, such as fp8.")]
With = Annotated[list[str] | None, typer.Option("--with", "--feature", metavar="NAME", help="Switch a feature on.")]
Without = Annotated[list[str] | None, typer.Option("--without", metavar="NAME", help="Switch a feature off.")]


def as_key(variant: str | None, on: Sequence[str] | None, off: Sequence[str] | None) -> dict[str, object] | None:
    return {key: value for key, value in {"variant": variant, "with": on, "without": off}.items() if value} or None
