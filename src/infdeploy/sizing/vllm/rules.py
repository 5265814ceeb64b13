"""Reads vLLM's flags, and holds its defaults and limits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from infdeploy.sizing.cards import GIB, Card
from infdeploy.sizing.config import Config
from infdeploy.sizing.flags import Flags
from infdeploy.sizing.launch import Budget, CacheLayout, ContextLimit, Launch, Speculation, rope_scaling
from infdeploy.sizing.model import Model
from infdeploy.sizing.vllm import releases
from infdeploy.sizing.vllm.batches import batch_for
from infdeploy.sizing.vllm.blocks import lay_out
from infdeploy.sizing.vllm.overhead import Tuning, measures_after_warmup, overhead

# A cache that is sized after warm-up leaves CUDA's context alone, and a margin: this share of a batch's peak, or 1 GiB.
_CUDA_CONTEXT_BYTES, _MARGIN_SHARE = 0.4 * GIB, 0.75
_INPUTS = frozenset({"image", "video", "audio"})
# The layers that a separate drafter usually has, by its method. Others may read the model's own cache.
_DRAFTER_LAYERS = {"eagle": 1, "eagle3": 1, "dflash": 5}
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
_UNMODELLED = (
    r"config|hf-config-path|offload-(group-size|params)|num-gpu-blocks-override|quantization-config|engram-config"
    r"|disable-sliding-window|prefill-context-parallel-size|kv-cache-dtype-skip-layers"
)


@dataclass(frozen=True)
class Vllm:
    version: tuple[int, ...] = releases.NEWEST
    tuning: Tuning = field(default_factory=Tuning)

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
    expert_parallel_flag: ClassVar[str] = "--enable-expert-parallel"
    long_context_variable: ClassVar[str] = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
    allows_long_context: ClassVar[bool] = False
    needs_room_for_full_request: ClassVar[bool] = True

    @property
    def least_capability(self) -> float:
        return 7.5 if self.version >= releases.CUDA_13_SINCE else 0

    @property
    def refuses_split_fp8_experts(self) -> bool | None:
        if self.version >= releases.SPLITS_FP8_BLOCKS_SINCE:
            return False
        return True if self.version <= releases.REFUSES_SPLIT_FP8_BLOCKS_UNTIL else None

    def read_launch(self, flags: Flags, env: Mapping[str, str]) -> Launch:
        adapts = flags.text("max-model-len") in ("auto", "-1")
        overrides = flags.mapping("hf-overrides")
        if flags.has("rope-scaling"):
            overrides["rope_scaling"] = flags.mapping("rope-scaling")
        task = flags.text("runner") or flags.text("task") or "auto"
        graphs = _compilation(flags)
        graph_mode = "NONE" if flags.has("enforce-eager") else str(graphs.get("cudagraph_mode") or "FULL").upper()
        state_dtypes = (flags.text("mamba-ssm-cache-dtype"), flags.text("mamba-cache-dtype"))
        return Launch(
            tensor_parallel=flags.count("tensor-parallel-size", "tp") or 1,
            pipeline_parallel=flags.count("pipeline-parallel-size", "pp") or 1,
            expert_groups=flags.count("data-parallel-size", "dp") or 1,
            context_parallel=flags.count("decode-context-parallel-size", "dcp") or 1,
            splits_by_expert=bool(flags.switch("enable-expert-parallel")) or flags.has("ep"),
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
            schedules_ahead=flags.switch("async-scheduling") is not False,
            block_tokens=flags.count("block-size"),
            uses_graphs=graph_mode != "NONE",
            graphs_whole_steps="FULL" in graph_mode,
            graph_tokens=flags.count("max-cudagraph-capture-size") or _count(graphs.get("max_cudagraph_capture_size")),
            counts_graphs=env.get("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS") != "0",
            trims_windows=not flags.has("disable-hybrid-kv-cache-manager"),
            pooling=task not in ("auto", "generate") or flags.text("convert") in ("embed", "classify"),
            caches_prefixes=flags.switch("enable-prefix-caching"),
            state_dtype=next((dtype for dtype in state_dtypes if dtype not in (None, "auto")), None),
            caches_every_state=flags.text("mamba-cache-mode") == "all",
            speculation=_speculation(flags),
            refused_inputs=_refused_inputs(flags),
            profiles_encoders=not flags.switch("skip-mm-profiling"),
            splits_encoders=flags.text("mm-encoder-tp-mode") != "data",
            most_pixels=_count(flags.mapping("mm-processor-kwargs").get("max_pixels")),
            caveat=None if self.version >= releases.V1_SINCE else "vLLM before 0.8 reserves memory in another way",
            config_overrides=overrides,
            unmodelled=tuple(flags.matching(_UNMODELLED)),
            measures_after_warmup=not flags.has("disable-extensible-kv-cache", "no-enable-extensible-kv-cache"),
        )

    def budget(self, model: Model, launch: Launch, card: Card) -> Budget:
        used = overhead(model, launch, card, batch_for(launch, card, self.version), self.version, self.tuning)
        fraction = launch.memory_fraction or self._default_fraction(launch)
        allowed, margin = card.usable_bytes * fraction, 0.0
        if measures_after_warmup(launch, self.version):
            free = card.usable_bytes - _CUDA_CONTEXT_BYTES - max(GIB, _MARGIN_SHARE * used.peak)
            margin = max(allowed - free, 0)
        return Budget(fraction, allowed, used.peak + used.resident + margin, used.least, used.compiling, margin)

    def logs_final_cache_size(self, launch: Launch) -> bool:
        return not measures_after_warmup(launch, self.version)

    def _default_fraction(self, launch: Launch) -> float:
        if measures_after_warmup(launch, self.version):
            return 1.0
        return 0.92 if self.version >= releases.FRACTION_092_SINCE else 0.9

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
            limit = base if self.version >= releases.YARN_UNSCALED_SINCE else stretched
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

    def lay_out_cache(self, model: Model, launch: Launch, card: Card, context: int) -> CacheLayout:
        return lay_out(model, launch, batch_for(launch, card, self.version), context, self.version)


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and 0 < value < 1e12 else None


def _compilation(flags: Flags) -> dict[str, Any]:
    # The flag once took a bare level, which says nothing of graphs.
    is_level = (flags.text("compilation-config", "cc") or "").isdecimal()
    return {} if is_level else flags.mapping("compilation-config", "cc")


def _speculation(flags: Flags) -> Speculation | None:
    settings = flags.mapping("speculative-config", "sc")
    method = str(settings.get("method") or flags.text("spec-method") or "")
    drafter = settings.get("model") or flags.text("spec-model", "speculative-model")
    if not method and not drafter:
        return None
    tokens = _count(settings.get("num_speculative_tokens")) or flags.count("spec-tokens", "num-speculative-tokens") or 1
    if method.startswith(("ngram", "suffix")) or "ngram" in str(drafter):
        return Speculation("none", tokens)
    return Speculation("separate", tokens, _DRAFTER_LAYERS.get(method, 0)) if drafter else Speculation("own", tokens)


def _refused_inputs(flags: Flags) -> frozenset[str]:
    if flags.switch("language-model-only"):
        return _INPUTS
    # Old releases took `image=0,video=0`.
    if "=" in (text := flags.text("limit-mm-per-prompt") or ""):
        return _INPUTS & {part.removesuffix("=0") for part in text.split(",")}
    return _INPUTS & {
        kind for kind, limit in flags.mapping("limit-mm-per-prompt").items() if limit in (0, {"count": 0})
    }
