"""Reads from a model's description the traits that its size depends on."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from infdeploy.sizing.config import Config
from infdeploy.sizing.flags import CannotSize
from infdeploy.sizing.layers import Layers, is_encoder, read_layers

if TYPE_CHECKING:
    from infdeploy.hostside.shared.supplies import ModelDescription

_STORED_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "float32": 4, "float16": 2, "bfloat16": 2}
_POOLING = re.compile(r"Model$(?<!LMHeadModel)(?<!ChatModel)(?<!GLMModel)|Classification$|Reward|Embedding")
_HOST_TABLES = re.compile(r"(^|_)(ple|engram|ngram)(_|$)")


@dataclass(frozen=True)
class Model:
    config: Config
    weight_bytes: int
    # Bytes for each stored weight. None for a quantized checkpoint, which loads as it is stored.
    stored_width: int | None
    vocabulary: int
    # None if the cache cannot be sized; `why_no_layers` then says why.
    layers: Layers | None
    why_no_layers: str
    generates: bool
    is_multimodal: bool
    # The shares of the weights that are routed experts, and layers for multi-token prediction.
    expert_share: float
    prediction_share: float
    # Whether it has lookup tables that engines may keep in the host's memory.
    has_host_tables: bool

    @property
    def embedding_weights(self) -> int:
        return self.vocabulary * self.config.hidden_size

    @property
    def ties_embeddings(self) -> bool:
        config = self.config
        return bool(config.text.get("tie_word_embeddings", config.whole.get("tie_word_embeddings", True)))

    @property
    def checkpoint_kv_dtype(self) -> str | None:
        """Returns "fp8" for a checkpoint that was calibrated for an FP8 cache, which it then gets by default."""
        quantization = self.config.table("quantization_config")
        scheme = quantization.get("kv_cache_scheme")
        is_eight_bits = isinstance(scheme, dict) and scheme.get("num_bits") == 8
        return "fp8" if is_eight_bits or str(quantization.get("kv_cache_quant_algo")).upper() == "FP8" else None


def read_model(description: ModelDescription, config: Config) -> Model:
    try:
        layers, why_no_layers = read_layers(config), ""
    except CannotSize as reason:
        layers, why_no_layers = None, str(reason)
    is_quantized = description.get("format") == "gguf" or config.table("quantization_config", "compression_config")
    stored = description.get("stored_dtype") or config.dtype or "bfloat16"
    predicting = config.optional("num_nextn_predict_layers", "mtp_num_hidden_layers") or 0
    vocabulary = config.optional("vocab_size", "padded_vocab_size") or 0
    return Model(
        config=config,
        weight_bytes=description["weight_bytes"],
        stored_width=None if is_quantized else _STORED_BYTES.get(stored),
        vocabulary=vocabulary,
        layers=layers,
        why_no_layers=why_no_layers,
        generates=not (description.get("pooling") or is_encoder(config) or _POOLING.search(config.architecture)),
        is_multimodal=any(key in config.whole for key in ("vision_config", "audio_config", "vision_encoder")),
        expert_share=_expert_share(config, vocabulary),
        prediction_share=predicting / (config.layers + predicting),
        has_host_tables=any(value and _HOST_TABLES.search(key) for key, value in config.text.items()),
    )


def _expert_share(config: Config, vocabulary: int) -> float:
    experts = config.optional("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
    if not experts:
        return 0.0
    hidden, layers = config.hidden_size, config.layers
    expert_size = config.optional("moe_intermediate_size", "intermediate_size") or hidden
    dense_layers = min(config.optional("first_k_dense_replace") or 0, layers - 1)
    routed = (layers - dense_layers) * experts * 3 * hidden * expert_size
    if config.has_latent_attention:
        head_size = config.optional("v_head_dim") or config.head_size
        attention = config.heads * head_size * (hidden + 4 * config.required("kv_lora_rank")) * 1.25
    else:
        attention = 2 * hidden * config.head_size * (config.heads + config.kv_heads)
    shared = (config.optional("n_shared_experts") or 0) * 3 * hidden * expert_size
    return routed / (routed + layers * (attention + shared) + 2 * vocabulary * hidden)
