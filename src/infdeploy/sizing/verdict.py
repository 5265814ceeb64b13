"""Judges an estimate. A shortage is an error only if it remains with everything uncertain in the model's favour."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from infdeploy.findings import Finding
from infdeploy.sizing.cards import GIB, Card
from infdeploy.sizing.config import Config
from infdeploy.sizing.engines import rules_for
from infdeploy.sizing.estimate import Estimate, Setup, estimate
from infdeploy.sizing.flags import CannotSize, Flags
from infdeploy.sizing.model import read_model
from infdeploy.sizing.refusals import refusals
from infdeploy.sizing.remedies import remedies

if TYPE_CHECKING:
    from infdeploy.hostside.shared.supplies import ModelDescription


@dataclass(frozen=True)
class Fit:
    """Says whether a model fits, and how. Memory is in GiB on one GPU, which with pipeline stages is the fullest."""

    # False comes with an error. None: unchecked, or too close to tell.
    fits: bool | None
    weights_gib: float | None = None
    kv_gib: float | None = None
    # For one data-parallel rank. With sliding windows, as many as requests of the full length would hold.
    kv_tokens: int | None = None
    full_requests: float | None = None
    context: int | None = None
    overhead_gib: float | None = None
    total_gib: float | None = None
    memory_fraction: float | None = None
    findings: tuple[Finding, ...] = ()


def check_fit(
    engine: str,
    words: Sequence[str],
    description: ModelDescription | None,
    card: Card,
    gpus: int,
    *,
    engine_version: str | None = None,
    env: Mapping[str, str] | None = None,
) -> Fit:
    """Judges whether a model fits. `words` give the parallelism, which may span hosts; `env` can lift a limit."""
    if not gpus:
        return Fit(None)
    if description is None:
        return Fit(None, findings=(_unchecked("the model's config and sizes could not be read"),))
    rules = rules_for(engine, engine_version)
    unsized = Fit(None, gib(description["weight_bytes"] / gpus), total_gib=gib(card.usable_bytes) or None)
    if rules is None:
        return replace(unsized, findings=(_unchecked(f'how the engine "{engine}" uses memory is not known'),))
    refused: list[Finding] = []
    try:
        launch = rules.read_launch(Flags(words))
        config = Config(description["config"], launch.config_overrides)
        refused = refusals(rules, config, launch, card, env or {})
        if not card.usable_bytes:
            raise CannotSize(f"the memory of {card} is not known")
        if launch.memory_fraction is not None and not 0 < launch.memory_fraction <= 1:
            raise CannotSize(f"{rules.flag_names['fraction']} is not between 0 and 1")
        fit = _judge(Setup(rules, read_model(description, config), launch, card))
    except CannotSize as reason:
        fit = replace(unsized, findings=(_unchecked(str(reason)),))
    findings = (*refused, *fit.findings)
    return replace(fit, fits=False if any(one.severity == "error" for one in findings) else fit.fits, findings=findings)


def gib(size: float) -> float:
    return round(size / GIB, 2)


def _judge(setup: Setup) -> Fit:
    sized = estimate(setup)
    is_settled = sized.request is not None and sized.starts and not _hides_flags(setup) and not setup.launch.caveat
    return Fit(
        fits=True if is_settled else None,
        weights_gib=gib(sized.weights.expected),
        kv_gib=0.0 if sized.request == 0 else gib(sized.pool),
        kv_tokens=sized.tokens,
        full_requests=None if sized.requests is None else round(sized.requests, 2),
        context=sized.context,
        overhead_gib=gib(sized.budget.overhead),
        total_gib=gib(setup.card.usable_bytes),
        memory_fraction=sized.budget.fraction,
        findings=(*_memory_findings(setup, sized), *_unified_memory_findings(setup, sized)),
    )


def _memory_findings(setup: Setup, sized: Estimate) -> Iterator[Finding]:
    launch = setup.launch
    doubt = sized.weights.doubt or next((f"--{flag} is not modelled" for flag in launch.unmodelled), None)
    stated_cache_is_short = launch.kv_bytes and launch.kv_bytes < sized.least_needed
    if not doubt and (sized.most_room < sized.least_needed or stated_cache_is_short):
        yield Finding("error", "does-not-fit", f"the model does not fit: {_shortage(setup, sized)}", remedies(setup))
    elif doubt and (sized.room <= sized.needed or _hides_flags(setup)):
        yield _unchecked(
            doubt + (f", and without that {_shortage(setup, sized)}" if sized.room <= sized.needed else "")
        )
    elif sized.least_room <= sized.needed or sized.pool < sized.needed:
        verdict = "probably does not fit" if not sized.starts else "only just fits"
        yield Finding("warning", "tight-fit", f"the model {verdict}: {_shortage(setup, sized)}", remedies(setup))
    elif launch.caveat:
        yield _unchecked(launch.caveat)
    elif sized.request is None:
        yield _unchecked(f"the weights fit, but {sized.why_unsized}")
    elif sized.requests is not None and sized.requests < 1 and not launch.context_adapts:
        message = f"the KV cache holds about {sized.tokens} tokens, so a request of the full {sized.context} cannot run"
        yield Finding("warning", "short-cache", message, remedies(setup))


def _hides_flags(setup: Setup) -> bool:
    return "config" in setup.launch.unmodelled


def _shortage(setup: Setup, sized: Estimate) -> str:
    def shown(size: float) -> str:
        return f"{size / GIB:.1f} GiB"

    allowed = f"the {shown(sized.budget.allowed)} that {setup.rules.title} may use on {_each(setup)}"
    weights = f"its weights take {shown(sized.weights.expected)} of {allowed}"
    if sized.room <= 0:
        return f"{weights}, which leaves nothing for the KV cache"
    if setup.launch.kv_bytes and sized.room < setup.launch.kv_bytes:
        return f"{weights}, which leaves {shown(sized.room)} for a KV cache that is set to {shown(sized.pool)}"
    request = f", and one request of {sized.context} tokens needs {shown(sized.request)}" if sized.request else ""
    return f"{weights}, the KV cache gets {shown(sized.pool)}{request}"


def _each(setup: Setup) -> str:
    several = setup.launch.tensor_parallel * setup.launch.pipeline_parallel > 1
    return f"{'each' if several else 'one'} {setup.card.name or 'GPU'}"


def _unified_memory_findings(setup: Setup, sized: Estimate) -> Iterator[Finding]:
    if setup.card.unified and not setup.launch.kv_bytes and sized.budget.fraction > 0.9:
        message = f"{setup.card} shares its memory with the host, which can freeze if the engine takes nearly all"
        yield Finding("warning", "unified-memory", message, f"set {setup.rules.flag_names['fraction']} to 0.85 or less")


def _unchecked(reason: str) -> Finding:
    return Finding("warning", "fit-unchecked", f"the fit is unchecked: {reason}", "try it on one replica first")
