"""Reads a GGUF file's header, and gives what it says in the keys of a config.json."""

from __future__ import annotations

import math
import struct
from typing import Any, Callable

from ..shared.wire import Json

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_FIRST_READ, _LONGEST_HEADER = 1 << 20, 1 << 27
# Bits for each weight of the plain tensor types, by their numbers. No other type takes less than one.
_TENSOR_BITS = {0: 32, 1: 16, 2: 4.5, 3: 5, 6: 5.5, 7: 6, 8: 8.5, 12: 4.5, 13: 5.5, 14: 6.5625, 30: 16}
_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.sliding_window": "sliding_window",
    "rope.dimension_count": "qk_rope_head_dim",
    "expert_count": "num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "ssm.state_size": "ssm_state_size",
}


class _Cursor:
    """Walks a file of which only a prefix can be asked for, asking for a longer one when it runs out."""

    def __init__(self, read_prefix: Callable[[int], bytes], size: int) -> None:
        self._read_prefix, self._size, self._data, self.position = read_prefix, size, b"", 0

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if len(self._data) < self.position <= min(self._size, _LONGEST_HEADER):
            self._data = self._read_prefix(min(max(self.position, 8 * len(self._data), _FIRST_READ), _LONGEST_HEADER))
        if self.position > len(self._data):
            raise ValueError("its header is cut short")
        return self._data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode("utf-8", "replace")

    def value(self, kind: int, nested: bool = False) -> Any:
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY or nested:
            raise ValueError(f"its header has a value of the unknown type {kind}")
        item_kind, count = self.number("I"), self.number("Q")
        if count > self._size - self.position:
            raise ValueError("its header is cut short")
        return [self.value(item_kind, nested=True) for _ in range(count)]


def read_gguf_config(read_prefix: Callable[[int], bytes], size: int) -> Json:
    """Returns the model's configuration. Raises ValueError, saying what is wrong with the file."""
    cursor = _Cursor(read_prefix, size)
    if cursor.take(4) != b"GGUF":
        raise ValueError("it does not start as a GGUF file does")
    version = cursor.number("I")
    if version not in (2, 3):
        raise ValueError(f"it has the GGUF version {version}, not 2 or 3")
    tensors, entries = cursor.number("Q"), cursor.number("Q")
    metadata = {}
    for _ in range(entries):
        key = cursor.text()
        metadata[key] = cursor.value(cursor.number("I"))
    data_bytes = max((_tensor_end(cursor) for _ in range(tensors)), default=0)
    if cursor.position + data_bytes > size:
        raise ValueError("it ends before its last tensor does")
    return _as_config(metadata)


def _tensor_end(cursor: _Cursor) -> int:
    cursor.text()
    dimensions = cursor.number("I")
    if dimensions > 8:
        raise ValueError(f"it has a tensor of {dimensions} dimensions")
    weights = math.prod(cursor.number("Q") for _ in range(dimensions))
    kind, offset = cursor.number("I"), cursor.number("Q")
    return int(offset + weights * _TENSOR_BITS.get(kind, 1) / 8)


def _as_config(metadata: Json) -> Json:
    family = metadata.get("general.architecture")
    if not isinstance(family, str):
        raise ValueError("its header names no architecture")
    config = {ours: metadata[f"{family}.{key}"] for key, ours in _CONFIG_KEYS.items() if f"{family}.{key}" in metadata}
    tokens = metadata.get("tokenizer.ggml.tokens")
    config["vocab_size"] = len(tokens) if isinstance(tokens, list) else metadata.get(f"{family}.vocab_size")
    return {"model_type": family.replace("-", "_"), **config}
