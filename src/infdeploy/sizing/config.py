"""Reads a model's config.json: finds the language model's part, and checks each number that is taken from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from infdeploy.sizing.flags import CannotSize, overlaid

_TEXT_PARTS = ("text_config", "llm_config", "language_config")
_GEMMA3 = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262208}
_FLOAT32_STATE = {"mamba_ssm_dtype": "float32"}
# What a family's config.json may leave out, because its class in Transformers supplies it.
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma2": {"sliding_window_pattern": 2},
    "gemma3": {"sliding_window_pattern": 6},
    "gemma3_text": {**_GEMMA3, "sliding_window_pattern": 6, "max_position_embeddings": 131072},
    "gpt_oss": {"sliding_window_pattern": 2},
    "cohere2": {"sliding_window_pattern": 4},
    "llama4_text": {"sliding_window_pattern": 4},
    # These families are published with a recurrent state in float32.
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "nemotron_h"), _FLOAT32_STATE),
}


class Config:
    def __init__(self, config: Mapping[str, object], overrides: dict[str, Any]) -> None:
        self.whole = overlaid(dict(config), overrides)
        part = next((self.whole[key] for key in _TEXT_PARTS if isinstance(self.whole.get(key), dict)), self.whole)
        self.family = str(part.get("model_type") or self.whole.get("model_type") or "")
        self.text: dict[str, Any] = {**_FAMILY_DEFAULTS.get(self.family, {}), **part}
        self.is_nested = part is not self.whole

    def optional(self, *keys: str) -> int | None:
        """Returns the first of these sizes that is set. Configs write "none" as null, 0 or -1."""
        for key in keys:
            value = self.text.get(key)
            if value in (None, 0, -1):
                continue
            if isinstance(value, list | dict):
                raise CannotSize(f"its {key} differs from layer to layer")
            if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < 1e12:
                raise CannotSize(f"its config has {key} = {str(value)[:40]!r}, which is no size")
            return int(value)
        return None

    def required(self, *keys: str) -> int:
        value = self.optional(*keys)
        if value is None:
            raise CannotSize(f"its config has no {keys[0]}")
        return value

    def table(self, *keys: str) -> dict[str, Any]:
        found = (part.get(key) for part in (self.text, self.whole) for key in keys)
        return next((value for value in found if value and isinstance(value, dict)), {})

    def part(self, key: str) -> Config:
        """Returns a table of the config, to be read as a config is. It is empty if there is none."""
        return Config(self.table(key), {})

    @property
    def architecture(self) -> str:
        names = self.whole.get("architectures")
        return str(names[0]) if names and isinstance(names, list) else self.family

    @property
    def dtype(self) -> str | None:
        found = (part.get(key) for part in (self.whole, self.text) for key in ("dtype", "torch_dtype"))
        return next((value for value in found if isinstance(value, str)), None)

    @property
    def layers(self) -> int:
        listed = self.text.get("layers_block_type")
        if listed and isinstance(listed, list):
            return len(listed)
        layers = self.required("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        if layers > 10_000:
            raise CannotSize(f"its config has {layers} layers")
        return layers

    @property
    def hidden_size(self) -> int:
        return self.required("hidden_size", "n_embd", "d_model", "dim")

    @property
    def heads(self) -> int:
        return self.required("num_attention_heads", "n_head", "n_heads")

    @property
    def kv_heads(self) -> int:
        if self.text.get("multi_query") and not self.text.get("new_decoder_architecture"):
            return 1
        stated = self.optional("num_key_value_heads", "n_head_kv", "num_kv_heads", "multi_query_group_num")
        return stated or self.optional("num_attention_groups") or self.heads

    @property
    def head_size(self) -> int:
        return self.optional("head_dim", "attention_head_dim", "kv_channels") or max(self.hidden_size // self.heads, 1)

    @property
    def has_latent_attention(self) -> bool:
        return bool(self.text.get("kv_lora_rank"))
