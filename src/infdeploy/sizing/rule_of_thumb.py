"""Sizes a model from its parameter count alone: weights, a gigabyte of overhead, and the rest for the KV cache."""

from __future__ import annotations

import math
import re

from infdeploy.findings import Finding, bad_input, did_you_mean
from infdeploy.sizing.cards import GIB, Card
from infdeploy.sizing.remedies import larger_cards
from infdeploy.sizing.verdict import Fit, gib

BYTES_PER_PARAMETER = {
    **dict.fromkeys(("fp32", "float32"), 4.0),
    **dict.fromkeys(("fp16", "bf16", "float16", "bfloat16", "half"), 2.0),
    **dict.fromkeys(("fp8", "int8", "8bit"), 1.0),
    **dict.fromkeys(("awq", "gptq", "int4", "4bit", "fp4", "nvfp4", "mxfp4"), 0.55),
}
_OVERHEAD = 1e9
_SCALES = {"m": 1e6, "b": 1e9, "t": 1e12}
# With less of the card than this to spare, the engine's own reserve leaves little or no cache.
_TIGHT_SHARE = 0.12


def weight_bytes(parameters: str | float, precision: str) -> float:
    """Returns the weights' bytes for a count such as `8B`, `135M` or `7.6e9`. A number below 10,000 is billions."""
    written = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) ?([mbt]?)", str(parameters).strip().lower())
    count = float(written[1]) * _SCALES.get(written[2], 1e9 if float(written[1]) < 1e4 else 1) if written else 0
    if not 0 < count < 1e15:
        raise bad_input("usage", f'"{parameters}" is no parameter count', "write it as 135M, 8B or 1T")
    width = BYTES_PER_PARAMETER.get(precision.lower().replace("-", ""))
    if width is None:
        raise bad_input("usage", f'"{precision}" is no known precision', did_you_mean(precision, BYTES_PER_PARAMETER))
    return count * width


def least_memory_gb(weights: float, gpus: int) -> int:
    """Returns the memory that each GPU needs before any KV cache."""
    return math.ceil((weights / gpus + _OVERHEAD) / 1e9)


def rough_fit(weights: float, card: Card | None, gpus: int) -> Fit:
    each = weights / gpus
    if card is None:
        return Fit(None, gib(each), overhead_gib=gib(_OVERHEAD))
    spare = _spare(each, card)
    findings = []
    if not _is_roomy(each, card):
        message = f"the weights and overhead take {(each + _OVERHEAD) / GIB:.1f} GiB"
        message += f" of the {card.usable_bytes / GIB:.1f} GiB of one {card}"
        fixes = [
            *[f"--tp {size}" for size in (2, 4, 8) if size > gpus and _is_roomy(weights / size, card)][:1],
            *[f"a larger GPU ({other})" for other in larger_cards(card) if _is_roomy(each, other)][:1],
        ]
        fix = "it would fit with " + ", or ".join(fixes) if fixes else "use a lower precision, or several hosts"
        findings.append(
            Finding("warning", "tight-fit", message, fix)
            if spare > 0
            else Finding("error", "does-not-fit", message, fix)
        )
    return Fit(
        fits=spare > 0,
        weights_gib=gib(each),
        kv_gib=gib(max(spare, 0)),
        overhead_gib=gib(_OVERHEAD),
        total_gib=gib(card.usable_bytes),
        findings=tuple(findings),
    )


def _spare(weights: float, card: Card) -> float:
    return card.usable_bytes - weights - _OVERHEAD


def _is_roomy(weights: float, card: Card) -> bool:
    return _spare(weights, card) > _TIGHT_SHARE * card.usable_bytes
