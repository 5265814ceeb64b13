"""The three ways to keep a replica running, behind one interface."""

from __future__ import annotations

import importlib

from ..shared.layout import Layout
from ..shared.wire import Json
from .base import Runner, Status

__all__ = ["Runner", "Status", "runner_for"]


def runner_for(layout: Layout, release: Json) -> Runner:
    kind = "claim" if (release.get("group") or {}).get("is_claim") else release["runtime"]
    runner: Runner = importlib.import_module(f"{__name__}.{kind}").RUNNER(layout, release)
    return runner
