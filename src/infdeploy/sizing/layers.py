"""Works out what each of a model's layers keeps for a request: keys and values, a window of them, or a state."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from infdeploy.sizing.config import Config
from infdeploy.sizing.flags import CannotSize

_FULL, _WINDOW, _STATE, _NOTHING = "full", "window", "state", "nothing"
_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "deepseek_sparse_attention", "*"), _FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), _WINDOW),
    **dict.fromkeys(("linear_attention", "mamba", "M"), _STATE),
    **dict.fromkeys(("mlp", "moe", "-", "E"), _NOTHING),
}
# Keys that tell of a cache that is laid out in some other way.
_OTHER_LAYOUT = re.compile(
    r"compress_ratio|block_configs|attn_type_list|attn_config|cross_attention_layers|hybrid_layer|swa_|sparse_att"
    r"|per_layer_config|attn_layer_|full_attn_idxs|is_encoder_decoder|cla_share|use_cla|mixer_types"
)
_STATE_KEY = re.compile(r"mamba|ssm_|state_size|linear_(attn|key|num|conv)|layer_group_size")
_ENCODER = re.compile(r"bert|roberta|mpnet|electra|^new$|^gte")


@dataclass(frozen=True)
class Attention:
    """Describes a group of attention layers that are alike."""

    count: int
    kv_heads: int
    # Elements that one head keeps for one token: a key and a value, or one latent vector.
    width: int
    window: int | None = None


@dataclass(frozen=True)
class Layers:
    attention: tuple[Attention, ...]
    is_latent: bool = False
    # A sparse-attention indexer's keys, in each layer for each token.
    index_bytes: int = 0
    # Of all Mamba or linear-attention layers together, for one request.
    state_bytes: int = 0


def is_encoder(config: Config) -> bool:
    return bool(_ENCODER.search(config.family)) and not config.text.get("is_decoder")


def read_layers(config: Config) -> Layers:
    if is_encoder(config):
        return Layers(())
    for key, value in config.text.items():
        is_all_full = key == "attn_type_list" and isinstance(value, list) and all(kind == 1 for kind in value)
        if value and _OTHER_LAYOUT.match(key) and not is_all_full:
            raise CannotSize(f"the cache of {config.architecture} is laid out by {key}, which is not modelled")
    window = None if config.text.get("use_sliding_window") is False else config.optional("sliding_window")
    window = window or config.optional("attention_chunk_size")
    kinds = _kinds(config, window)
    # The last layers of some models read the cache of earlier ones.
    counts = Counter(kinds[: len(kinds) - (config.optional("num_kv_shared_layers") or 0)])
    if not counts[_STATE] and any(value and _STATE_KEY.match(key) for key, value in config.text.items()):
        raise CannotSize(f"{config.architecture} has recurrent layers of a kind that is not modelled")
    if not counts[_FULL] + counts[_WINDOW]:
        raise CannotSize(f"{config.architecture} has no attention layers")
    if config.has_latent_attention:
        heads, width = 1, config.required("kv_lora_rank") + config.required("qk_rope_head_dim")
    else:
        heads, width = config.kv_heads, config.head_size + (config.optional("v_head_dim") or config.head_size)
    full_heads = config.optional("num_global_key_value_heads") or heads
    full_width = 2 * (config.optional("global_head_dim") or 0) or width
    attention = (Attention(counts[_FULL], full_heads, full_width), Attention(counts[_WINDOW], heads, width, window))
    index_size = config.optional("index_head_dim") or 0
    return Layers(
        tuple(group for group in attention if group.count),
        is_latent=config.has_latent_attention,
        # FP8, with a four-byte scale for each 128.
        index_bytes=index_size + index_size // 32,
        state_bytes=counts[_STATE] and counts[_STATE] * _state_bytes(config),
    )


def _kinds(config: Config, window: int | None) -> list[str]:
    text, layers = config.text, config.layers
    listed = text.get("layer_types") or text.get("layers_block_type") or text.get("hybrid_override_pattern")
    if listed and isinstance(listed, list | str):
        for name in listed:
            if str(name) not in _KINDS:
                raise CannotSize(f'{config.architecture} has layers of the type "{name}", which is not modelled')
        return [_KINDS[name] for name in listed[:layers]]
    if interval := config.optional("full_attention_interval"):
        return [_STATE if (index + 1) % interval else _FULL for index in range(layers)]
    if not window:
        return [_FULL] * layers
    if period := config.optional("sliding_window_pattern", "_sliding_window_pattern"):
        return [_WINDOW if (index + 1) % period else _FULL for index in range(layers)]
    full = min(config.optional("max_window_layers") or 0, layers)
    return [_FULL] * full + [_WINDOW] * (layers - full)


def _state_bytes(config: Config) -> int:
    """Returns the bytes of one layer's recurrent state in float32. The convolution's few columns add under 5%."""
    sizes: list[tuple[str, ...]]
    if "linear_num_value_heads" in config.text:
        sizes = [("linear_num_value_heads",), ("linear_key_head_dim",), ("linear_value_head_dim",)]
    else:
        sizes = [
            ("mamba_num_heads", "mamba_n_heads"),
            ("mamba_head_dim", "mamba_d_head"),
            ("ssm_state_size", "mamba_d_state"),
        ]
    heads, rows, columns = (config.required(*keys) for keys in sizes)
    return 4 * heads * rows * columns
