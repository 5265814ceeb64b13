"""The engines whose memory can be sized."""

from __future__ import annotations

import re

from infdeploy.sizing.launch import EngineRules
from infdeploy.sizing.sglang import Sglang
from infdeploy.sizing.vllm import NEWEST, Vllm


def rules_for(engine: str, version: str | None = None) -> EngineRules | None:
    """With no version that can be read, the newest: it is the most generous, so its errors hold for the others."""
    numbers = re.match(r"v?(\d{1,4})\.(\d{1,4})", version or "")
    release = (int(numbers[1]), int(numbers[2])) if numbers else NEWEST
    known: dict[str, EngineRules] = {"vllm": Vllm(release), "sglang": Sglang()}
    return known.get(engine)
