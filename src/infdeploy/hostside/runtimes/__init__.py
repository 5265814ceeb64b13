"""The three ways to keep a replica running, behind one interface."""

from __future__ import annotations

import importlib

from ..calls import Json
from ..layout import Layout
from .base import Runner, Status

__all__ = ["Runner", "Status", "runner_for"]


def runner_for(layout: Layout, release: Json) -> Runner:
    runner: Runner = importlib.import_module(f"{__name__}.{release['runtime']}").RUNNER(layout, release)
    return runner
