"""Defines what an engine's flags ask for, and the rules that sizing needs from each engine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from infdeploy.sizing.cards import Card
from infdeploy.sizing.config import Config
from infdeploy.sizing.flags import Flags
from infdeploy.sizing.model import Model


@dataclass(frozen=True)
class Launch:
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    # Data-parallel ranks inside the tensor-parallel GPUs. Each has its own attention weights and cache.
    attention_groups: int = 1
    # Data-parallel ranks beyond the tensor-parallel GPUs that share one set of experts.
    expert_groups: int = 1
    # GPUs that divide one request's tokens among them.
    context_parallel: int = 1
    context: int | None = None
    # Whether the engine shortens the context to what fits.
    context_adapts: bool = False
    memory_fraction: float | None = None
    dtype: str = "auto"
    kv_dtype: str = "auto"
    quantization: str | None = None
    kv_bytes: int | None = None
    most_kv_tokens: int | None = None
    offloaded_bytes: float = 0
    batch_tokens: int | None = None
    batch_requests: int | None = None
    uses_graphs: bool = True
    measures_after_warmup: bool = True
    # Whether sliding-window layers get less memory than the others.
    trims_windows: bool = True
    window_ratio: float | None = None
    pooling: bool = False
    speculates: bool = False
    # Whether encoders of images or sound may be left unloaded.
    drops_encoders: bool = False
    config_overrides: dict[str, Any] = field(default_factory=dict)
    # Flags that may save memory in ways that are not modelled. With one, no shortage is certain.
    unmodelled: tuple[str, ...] = ()
    # Why the engine may need more than is estimated.
    caveat: str | None = None

    @property
    def attention_parallel(self) -> int:
        return max(self.tensor_parallel // self.attention_groups, 1)


@dataclass(frozen=True)
class Budget:
    """Holds an engine's budget on each GPU, in bytes. The cache gets what is allowed, less weights and overhead."""

    fraction: float
    allowed: float
    overhead: float
    least_overhead: float


@dataclass(frozen=True)
class ContextLimit:
    default: int
    accepted: int
    # The most that any release's reading of the config allows. Beyond it, the engine is sure to refuse.
    highest: int


class EngineRules(Protocol):
    @property
    def title(self) -> str: ...

    @property
    def flag_names(self) -> Mapping[str, str]:
        """Names the flag for each of `tp`, `pp`, `context`, `fraction`, `kv_dtype` and `overrides`."""

    @property
    def fp8_cache(self) -> str: ...

    @property
    def long_context_variable(self) -> str: ...

    @property
    def allows_long_context(self) -> bool:
        """Tells whether the engine only warns of a context beyond the model's, where that variable is not set."""

    @property
    def needs_room_for_full_request(self) -> bool: ...

    @property
    def least_capability(self) -> float:
        """Returns the lowest compute capability that the engine's makers build it for, or 0 if that is not known."""

    def read_launch(self, flags: Flags) -> Launch: ...

    def budget(self, model: Model, launch: Launch, card: Card) -> Budget: ...

    def context_limit(self, config: Config) -> ContextLimit | None: ...

    def dtype_problem(self, config: Config, launch: Launch, card: Card) -> tuple[str, str] | None:
        """Returns the problem and its fix, if the engine is sure to refuse this dtype on this card."""

    def request_bytes(self, model: Model, launch: Launch, card: Card, context: int) -> float:
        """Returns the bytes of cache that one request of this length takes on each GPU."""


def rope_scaling(config: Config) -> tuple[str, float, float | None]:
    """Returns the kind of RoPE scaling, its factor, and the length that it stretches if the config names that."""
    rope = {**config.table("rope_parameters"), **config.table("rope_scaling")}
    if isinstance(rope.get("full_attention"), dict):
        rope = rope["full_attention"]
    factor, original = (
        value if isinstance(value, int | float) and 1 <= value < 1e12 else None
        for value in (rope.get("factor"), rope.get("original_max_position_embeddings"))
    )
    return str(rope.get("rope_type") or rope.get("type")), factor or 1, original
