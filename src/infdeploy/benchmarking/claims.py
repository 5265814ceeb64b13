"""Compares what was measured with what a serving card claims."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from infdeploy.benchmarking.figures import Level, SingleStream, peak_of
from infdeploy.findings import NOWHERE, Findings, Origin, bad_input
from infdeploy.formats import read_template, read_template_document
from infdeploy.project import places

# A difference in time of less than this is the scheduler's doing.
_SLACK_MS = 25


@dataclass(frozen=True)
class Claims:
    origin: Origin
    figures: dict[str, float]
    concurrency: int | None
    input_tokens: int | None
    output_tokens: int | None
    gpu_types: tuple[str, ...]


@dataclass(frozen=True)
class Verdict:
    figure: str
    claimed: float
    measured: float
    # The worst that the tolerance allows.
    limit: float
    holds: bool


def read_claims(name: str | Path, findings: Findings) -> Claims:
    path = places.find_template(str(name), NOWHERE, [places.project_folder(Path(name)), Path.cwd()])
    own = Findings()
    document = read_template_document(path, own)
    # Where the weights lie is no matter here.
    card = read_template(document, Origin(path, 1), lambda variable: f"/{variable}", own)
    own.raise_errors()
    if not card or not card.benchmarks:
        raise bad_input("no-benchmark", "this is no serving card", "name one, or write it with -o", Origin(path))
    best, single = card.benchmarks[0], (document.get("benchmark") or {}).get("single_stream", {})
    lengths = [
        one if isinstance(one := single.get(key), int) and one > 0 else None
        for key in ("input_tokens", "output_tokens")
    ]
    figures = {"tok_s": best.tok_s, "peak_tok_s": best.peak_tok_s, "ttft_ms": best.ttft_ms}
    if lengths[1]:
        figures["p99_latency_ms"] = single.get("p99_latency_ms")
    elif "p99_latency_ms" in single:
        message = "its p99 latency is not judged, as the card does not say how long the answers were"
        findings.warn("claim-unjudged", message, "add single_stream.output_tokens", Origin(path))
    stated = {key: value for key, value in figures.items() if value}
    return Claims(Origin(path), stated, best.concurrency, lengths[0], lengths[1], card.gpu_types)


def judge(
    claims: Claims, single: SingleStream, levels: Sequence[Level], tolerance: float, findings: Findings
) -> tuple[Verdict, ...]:
    # More requests at once than the card used would flatter.
    comparable = [level for level in levels if level.concurrency <= (claims.concurrency or level.concurrency)]
    measured = {**vars(single), "peak_tok_s": peak_of(comparable).tok_s}
    verdicts = []
    for figure, claimed in claims.figures.items():
        is_time = figure.endswith("_ms")
        limit = round(claimed * (1 + tolerance) + _SLACK_MS if is_time else claimed * (1 - tolerance), 2)
        holds = measured[figure] <= limit if is_time else measured[figure] >= limit
        verdicts.append(Verdict(figure, claimed, measured[figure], limit, holds))
        if not holds:
            message = f"{figure} is {measured[figure]:g}, the card claims {claimed:g}"
            message += f", and a tolerance of {tolerance:.0%} allows {limit:g}"
            fix = "compare the hardware and settings with the card's, or raise --tolerance"
            findings.error("falls-short", message, fix, claims.origin)
    return tuple(verdicts)
