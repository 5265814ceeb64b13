"""Models how vLLM divides a GPU's memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from infdeploy.sizing.cache import compute_width, stage_share, token_bytes
from infdeploy.sizing.cards import GIB, Card
from infdeploy.sizing.config import Config
from infdeploy.sizing.flags import Flags
from infdeploy.sizing.launch import Budget, ContextLimit, Launch, rope_scaling
from infdeploy.sizing.model import Model

NEWEST = (0, 35)
LEAN_SAMPLER_SINCE = (0, 17)
_V1_SINCE = (0, 8)
_FRACTION_092_SINCE = (0, 20)
_CUDA_13_SINCE = (0, 20)
_COUNTS_GRAPHS_SINCE = (0, 21)
_WHOLE_CARD_SINCE = (0, 34)
_YARN_UNSCALED_SINCE = (0, 30)

_BLOCK_TOKENS = 16
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
_UNMODELLED = (
    r"config|hf-config-path|offload-(group-size|params)|num-gpu-blocks-override|quantization-config|engram-config"
    r"|disable-sliding-window|prefill-context-parallel-size|kv-cache-dtype-skip-layers"
)


@dataclass(frozen=True)
class Tuning:
    """Holds every constant that is fitted to logged start-ups. benchmarks/fit_error.py derives them."""

    # At the peak of a profiling run, for each logit: one for each request of a batch and word of the vocabulary.
    logit_bytes: float = 15.66
    old_logit_bytes: float = 38.7
    # Outside PyTorch's allocator: with one GPU, and what tensor parallelism adds.
    runtime_gib: float = 0.25
    peers_gib: float = 1.85
    old_peers_gib: float = 0.3


@dataclass(frozen=True)
class Vllm:
    version: tuple[int, ...] = NEWEST
    tuning: Tuning = Tuning()

    title: ClassVar[str] = "vLLM"
    flag_names: ClassVar[dict[str, str]] = {
        "tp": "--tensor-parallel-size",
        "pp": "--pipeline-parallel-size",
        "context": "--max-model-len",
        "fraction": "--gpu-memory-utilization",
        "kv_dtype": "--kv-cache-dtype",
        "overrides": "--hf-overrides",
    }
    fp8_cache: ClassVar[str] = "fp8"
    long_context_variable: ClassVar[str] = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
    allows_long_context: ClassVar[bool] = False
    needs_room_for_full_request: ClassVar[bool] = True

    @property
    def least_capability(self) -> float:
        return 7.5 if self.version >= _CUDA_13_SINCE else 0

    def read_launch(self, flags: Flags) -> Launch:
        adapts = flags.text("max-model-len") in ("auto", "-1")
        overrides = flags.mapping("hf-overrides")
        if flags.has("rope-scaling"):
            overrides["rope_scaling"] = flags.mapping("rope-scaling")
        task = flags.text("runner") or flags.text("task") or "auto"
        return Launch(
            tensor_parallel=flags.count("tensor-parallel-size", "tp") or 1,
            pipeline_parallel=flags.count("pipeline-parallel-size", "pp") or 1,
            expert_groups=flags.count("data-parallel-size", "dp") or 1,
            context_parallel=flags.count("decode-context-parallel-size", "dcp") or 1,
            context=None if adapts else flags.count("max-model-len"),
            context_adapts=adapts,
            memory_fraction=flags.number("gpu-memory-utilization", "device-memory-utilization"),
            dtype=flags.text("dtype") or "auto",
            kv_dtype=flags.text("kv-cache-dtype") or "auto",
            quantization=flags.text("quantization", "q")
            or ("bitsandbytes" if flags.text("load-format") == "bitsandbytes" else None),
            kv_bytes=flags.count("kv-cache-memory-bytes", "kv-cache-memory"),
            offloaded_bytes=max(flags.number("cpu-offload-gb") or 0, 0) * GIB,
            batch_tokens=flags.count("max-num-batched-tokens"),
            batch_requests=flags.count("max-num-seqs"),
            uses_graphs=not flags.has("enforce-eager"),
            trims_windows=not flags.has("disable-hybrid-kv-cache-manager"),
            pooling=task not in ("auto", "generate") or flags.text("convert") in ("embed", "classify"),
            speculates=flags.has("speculative-config", "sc", "spec-model", "speculative-model"),
            drops_encoders=flags.has("language-model-only", "limit-mm-per-prompt"),
            caveat=None if self.version >= _V1_SINCE else "vLLM before 0.8 reserves memory in another way",
            config_overrides=overrides,
            unmodelled=tuple(flags.matching(_UNMODELLED)),
            measures_after_warmup=not flags.has("disable-extensible-kv-cache", "no-enable-extensible-kv-cache"),
        )

    def budget(self, model: Model, launch: Launch, card: Card) -> Budget:
        tuning, is_lean = self.tuning, self.version >= LEAN_SAMPLER_SINCE
        sampler = logits(model, launch, card) * (tuning.logit_bytes if is_lean else tuning.old_logit_bytes)
        activations = max(sampler, _forward_bytes(model, launch, card))
        rest = tuning.runtime_gib
        if launch.tensor_parallel > 1:
            # The larger figure is for NVLink's buffers, which small cards do not have.
            rest += tuning.peers_gib if is_lean and _is_large(card) else tuning.old_peers_gib
        if launch.uses_graphs and self.version >= _COUNTS_GRAPHS_SINCE:
            rest += 1.0 if _is_large(card) else 0.5
        fraction = launch.memory_fraction or self._default_fraction(launch)
        # One start-up of an old release was logged with the lean sampler's peak, so no more than that is certain.
        least = 0.6 * logits(model, launch, card) * tuning.logit_bytes
        return Budget(fraction, card.usable_bytes * fraction, activations + rest * GIB, least)

    def _default_fraction(self, launch: Launch) -> float:
        if self.version >= _WHOLE_CARD_SINCE and launch.measures_after_warmup:
            return 1.0
        return 0.92 if self.version >= _FRACTION_092_SINCE else 0.9

    def context_limit(self, config: Config) -> ContextLimit | None:
        lengths = [length for key in _LENGTH_KEYS if (length := config.optional(key))]
        stated = config.optional("model_max_length")
        if not lengths and not stated:
            return None
        base = stated or min(lengths)
        kind, factor, original = rope_scaling(config)
        stretched = int((original or base) * factor)
        if kind in ("su", "longrope"):
            return ContextLimit(config.optional("original_max_position_embeddings") or base, base, base)
        if kind == "llama3" or "gemma3" in config.family:
            return ContextLimit(base, base, base)
        if "yarn" in kind:
            limit = base if self.version >= _YARN_UNSCALED_SINCE else stretched
            return ContextLimit(limit, limit, max(base, stretched))
        limit = int(base * factor)
        return ContextLimit(limit, limit, limit)

    def dtype_problem(self, config: Config, launch: Launch, card: Card) -> tuple[str, str] | None:
        if launch.dtype == "bfloat16" and (card.compute_capability or 8) < 8:
            problem = f"bfloat16 needs compute capability 8.0, and {card} has {card.compute_capability}"
            return problem, f"set --dtype {'float32' if config.family in _NO_FLOAT16 else 'float16'}"
        if launch.dtype in ("float16", "half") and config.family in _NO_FLOAT16 and self.version >= (0, 10):
            return f"vLLM refuses float16 for {config.family} models, which overflow in it", "remove --dtype"
        return None

    def request_bytes(self, model: Model, launch: Launch, card: Card, context: int) -> float:
        layers = model.layers
        if layers is None or not layers.attention:
            return 0
        # Layers of each kind are dealt into groups of one size, and the last group is padded.
        counts = [group.count for group in layers.attention]
        group_size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
        total = layers.state_bytes / launch.attention_parallel
        for group in layers.attention:
            tokens, count = context, group.count
            if group.window and launch.trims_windows:
                tokens = min(group.window - 1 + _batch_tokens(launch, card), context) + _BLOCK_TOKENS
            if launch.trims_windows:
                count = math.ceil(count / group_size) * group_size
            total += count * tokens * token_bytes(group, layers, model, launch)
        return total * stage_share(model, launch)


def logits(model: Model, launch: Launch, card: Card) -> int:
    if launch.pooling or not model.generates:
        return 0
    requests = launch.batch_requests or (1024 if _is_large(card) else 256)
    return min(requests, _batch_tokens(launch, card)) * model.vocabulary


def _forward_bytes(model: Model, launch: Launch, card: Card) -> float:
    """Returns the bytes of a full batch in the widest part of a layer.

    That part holds the feed-forward's three matrices and four copies of the stream.
    """
    hidden = model.config.hidden_size
    inner = model.config.text.get("intermediate_size")
    inner = inner if isinstance(inner, int) and 0 < inner < 1e9 else 4 * hidden
    return _batch_tokens(launch, card) * (3 * inner / launch.tensor_parallel + 4 * hidden) * compute_width(launch)


def _batch_tokens(launch: Launch, card: Card) -> int:
    if launch.batch_tokens:
        return launch.batch_tokens
    if card.usable_bytes >= 160 * GIB:
        return 16384
    return 8192 if _is_large(card) else 2048


def _is_large(card: Card) -> bool:
    """Tells whether vLLM gives this card larger batches by default."""
    return card.usable_bytes >= 70 * GIB and "a100" not in str(card).lower() and not card.unified
