"""Reads from a model's description the traits that its size depends on."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from infdeploy.sizing.config import Config
from infdeploy.sizing.flags import CannotSize
from infdeploy.sizing.layers import Layers, is_encoder, read_layers
from infdeploy.sizing.parameters import Parameters, Tower, count_parameters, read_tower

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.supplies import ModelDescription

_STORED_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "float32": 4, "float16": 2, "bfloat16": 2}
_POOLING = re.compile(r"Model$(?<!LMHeadModel)(?<!ChatModel)(?<!GLMModel)|Classification$|Reward|Embedding")
# No quantized checkpoint is as large as this share of its original.
_ORIGINAL_SHARE = 0.9
_SCALE_BITS = 0.3
_HOST_TABLES = re.compile(r"(^|_)(ple|engram|ngram)(_|$)")


@dataclass(frozen=True)
class Model:
    config: Config
    weight_bytes: int
    # Whether those bytes were counted from the config, in place of an index's total that cannot be right.
    is_size_counted: bool
    # Bytes for each stored weight. None for a quantized checkpoint, which loads as it is stored.
    stored_width: int | None
    vocabulary: int
    # None if the cache cannot be sized; `why_no_layers` then says why.
    layers: Layers | None
    why_no_layers: str
    generates: bool
    is_multimodal: bool
    tower: Tower | None
    parameters: Parameters
    # Layers for multi-token prediction, which are loaded only to speculate with.
    prediction_layers: int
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
    def quantization(self) -> str | None:
        method = self.config.table("quantization_config").get("quant_method")
        return str(method) if method else None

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
    vocabulary = config.optional("vocab_size", "padded_vocab_size") or 0
    model = Model(
        config=config,
        weight_bytes=description["weight_bytes"],
        is_size_counted=False,
        stored_width=None if is_quantized else _STORED_BYTES.get(stored),
        vocabulary=vocabulary,
        layers=layers,
        why_no_layers=why_no_layers,
        generates=not (description.get("pooling") or is_encoder(config) or _POOLING.search(config.architecture)),
        is_multimodal=any(key in config.whole for key in ("vision_config", "audio_config", "vision_encoder")),
        tower=read_tower(config),
        parameters=count_parameters(config),
        prediction_layers=min(config.optional("num_nextn_predict_layers", "mtp_num_hidden_layers") or 0, config.layers),
        has_host_tables=any(value and _HOST_TABLES.search(key) for key, value in config.text.items()),
    )
    return _with_plausible_size(model) if description.get("is_size_stated") else model


def _with_plausible_size(model: Model) -> Model:
    """Counts the size of a quantized model whose index states that of its 16-bit original."""
    bits = _weight_bits(model.config.table("quantization_config"))
    in_layers = model.parameters.in_layers * (1 + model.prediction_layers / model.config.layers)
    embeddings = model.embedding_weights * (1 if model.ties_embeddings else 2)
    unquantized = 2 * (embeddings + (model.tower.parameters if model.tower else 0))
    if not bits or model.weight_bytes < _ORIGINAL_SHARE * (2 * in_layers + unquantized):
        return model
    return replace(model, weight_bytes=int(in_layers * bits / 8 + unquantized), is_size_counted=True)


def _weight_bits(quantization: Mapping[str, object]) -> float | None:
    """Returns the bits for each quantized weight, scales included."""
    groups = quantization.get("config_groups")
    schemes = (
        [one.get("weights") for one in groups.values() if isinstance(one, dict)] if isinstance(groups, dict) else []
    )
    named = f"{quantization.get('quant_method')} {quantization.get('quant_algo')}".lower()
    stated = [quantization.get("bits"), *(one.get("num_bits") for one in schemes if isinstance(one, dict))]
    stated.append(4 if "fp4" in named else 8 if "fp8" in named else None)
    bits = next((one for one in stated if isinstance(one, int) and 1 < one <= 8), None)
    return bits if bits in (None, 8) else bits + _SCALE_BITS
