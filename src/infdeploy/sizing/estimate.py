"""Estimates one GPU's memory under one launch: what is expected, and how far off that could be."""

from __future__ import annotations

from dataclasses import dataclass, replace

from infdeploy.sizing.cards import GIB, Card
from infdeploy.sizing.flags import CannotSize
from infdeploy.sizing.launch import Budget, EngineRules, Launch
from infdeploy.sizing.model import Model
from infdeploy.sizing.weights import Weights, weights_per_gpu

_WORST_OVERHEAD = 1.3
_DRAFT_ALLOWANCE = 2 * GIB


@dataclass(frozen=True)
class Setup:
    rules: EngineRules
    model: Model
    launch: Launch
    card: Card

    def with_launch(self, **changes: object) -> Setup:
        return replace(self, launch=replace(self.launch, **changes))  # type: ignore[arg-type]

    @property
    def context(self) -> int | None:
        limit = self.rules.context_limit(self.model.config)
        return self.launch.context or (limit.default if limit else None)


@dataclass(frozen=True)
class Estimate:
    """Holds how one GPU's memory is divided, in bytes."""

    weights: Weights
    budget: Budget
    # What is left for the cache: as expected, at best and at worst. Negative if the weights overrun.
    room: float
    most_room: float
    least_room: float
    # The cache itself, which flags can set or cap.
    pool: float
    context: int | None
    # One full-length request. None if the cache cannot be sized, and `why_unsized` then says why.
    request: float | None
    why_unsized: str
    # The room without which the engine does not start, and the least that this could be.
    needed: float
    least_needed: float

    @property
    def requests(self) -> float | None:
        return self.pool / self.request if self.request else None

    @property
    def tokens(self) -> int | None:
        return None if self.requests is None or self.context is None else round(self.requests * self.context)

    @property
    def starts(self) -> bool:
        return self.room > self.needed and self.pool >= self.needed

    @property
    def is_comfortable(self) -> bool:
        return self.least_room > self.needed and (self.requests is None or self.requests >= 1)


def estimate(setup: Setup) -> Estimate:
    rules, model, launch, card = setup.rules, setup.model, setup.launch, setup.card
    weights, budget = weights_per_gpu(model, launch), rules.budget(model, launch, card)
    if launch.kv_bytes:
        # A cache of a stated size takes no notice of the fraction.
        budget = replace(budget, fraction=1.0, allowed=card.usable_bytes)
    room = budget.allowed - weights.expected - budget.overhead
    context = setup.context
    try:
        request, why_unsized = _request_bytes(setup, context), ""
    except CannotSize as reason:
        request, why_unsized = None, str(reason)

    pool = launch.kv_bytes or max(room, 0)
    if launch.most_kv_tokens and request and context:
        pool = min(pool, launch.most_kv_tokens * request / context)
    needed = least_needed = 0.0
    if request and rules.needs_room_for_full_request and not launch.context_adapts:
        needed = request
        # How layers of several kinds share the pool has changed from release to release.
        is_mixed = model.layers and (model.layers.state_bytes or len(model.layers.attention) > 1)
        least_needed = 0.7 * needed if is_mixed else needed
    return Estimate(
        weights=weights,
        budget=budget,
        room=room,
        most_room=budget.allowed - weights.least - budget.least_overhead,
        least_room=budget.allowed
        - weights.most
        - budget.overhead * _WORST_OVERHEAD
        - (_DRAFT_ALLOWANCE if launch.speculates else 0),
        pool=pool,
        context=context,
        request=request,
        why_unsized=why_unsized,
        needed=max(needed, launch.kv_bytes or 0),
        least_needed=max(least_needed, launch.kv_bytes or 0),
    )


def _request_bytes(setup: Setup, context: int | None) -> float:
    if setup.model.layers is None:
        raise CannotSize(setup.model.why_no_layers)
    if context is None:
        raise CannotSize(f"neither its config nor {setup.rules.flag_names['context']} gives a context length")
    return setup.rules.request_bytes(setup.model, setup.launch, setup.card, context)
