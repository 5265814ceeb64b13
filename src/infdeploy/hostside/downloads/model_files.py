"""Describes a model for sizing, from a path or a hub repository, without reading its weights."""

from __future__ import annotations

import collections
import json
import os
import re
from typing import TYPE_CHECKING, Any, Callable, Mapping, Protocol

from ..shared.wire import HostError, Json
from .gguf_header import read_gguf_config

if TYPE_CHECKING:
    from ..shared.shapes.supplies import HubListing, ModelDescription, Weights


_LONGEST_JSON = 1 << 27
_MOST_ITEMS = 256
_GGUF_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
# In the order that engines prefer them: the format, its index, and its files where there is no index.
_FORMATS = (
    ("safetensors", "model.safetensors.index.json", r"(?!consolidated|adapter_)[^/]*\.safetensors"),
    ("safetensors", "consolidated.safetensors.index.json", r"consolidated[^/]*\.safetensors"),
    ("pytorch", "pytorch_model.bin.index.json", r"pytorch_model[^/]*\.bin|consolidated[^/]*\.pth?"),
)
_MISTRAL_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "hidden_dim": "intermediate_size",
}


class FileReader(Protocol):
    def read(self, repo: str, commit: str, path: str, limit: int) -> bytes: ...


def describe_path(path: str | os.PathLike[str]) -> ModelDescription:
    """Describes a folder with config.json and weights (or only their index), or a GGUF file or any of its parts."""
    path = os.path.expanduser(path)
    if not os.path.exists(path):
        raise HostError("model-missing", f"there is no model at {path}", "correct the path, or put the model there")
    folder, chosen = (path, None) if os.path.isdir(path) else os.path.split(path)

    def read(name: str, limit: int) -> bytes:
        with open(os.path.join(folder, name), "rb") as file:
            return file.read(limit)

    try:
        sizes = {entry.name: entry.stat().st_size for entry in os.scandir(folder or ".") if entry.is_file()}
        files = _Files(folder, sizes, read)
        if chosen is not None and chosen not in sizes:
            raise files.damaged(chosen, "it is not a regular file")
        return files.describe() if chosen in (None, "config.json") else files.describe_gguf(str(chosen))
    except OSError as error:
        message = f"cannot read {error.filename or path}: {error.strerror}"
        raise HostError("model-unreadable", message, "let this account read the model") from None


def describe_repository(
    hub: FileReader, repo: str, listing: HubListing, variant: str | None = None
) -> ModelDescription:
    """Describes a model on a hub.

    `variant` picks among a repository's GGUF files, as the Q4_K_M of `owner/name:Q4_K_M` does.
    """
    sizes = {file["path"]: file["size"] for file in listing["files"]}
    return _Files(repo, sizes, lambda name, limit: hub.read(repo, listing["commit"], name, limit)).describe(variant)


class _Files:
    def __init__(self, place: str, sizes: Mapping[str, int], read: Callable[[str, int], bytes]) -> None:
        self._place, self._sizes, self._read = place, sizes, read

    def damaged(self, name: str, why: str) -> HostError:
        message = f"cannot use {os.path.join(self._place, name)}: {why}"
        return HostError("model-damaged", message, "download or copy the model again")

    def describe(self, variant: str | None = None) -> ModelDescription:
        config = None if variant else self._config()
        weights = None if config is None else self._weights()
        if config is not None and weights:
            described = _description(config, weights, pooling="modules.json" in self._sizes)
            if self._lacks_chat_template():
                described["lacks_chat_template"] = True
            return described
        ggufs = sorted({_first_part(name) for name in self._sizes if name.endswith(".gguf") and "mmproj" not in name})
        wanted = [name for name in ggufs if not variant or _is_variant(name, variant)]
        if len(wanted) == 1:
            return self.describe_gguf(wanted[0])
        if ggufs:
            message = f"{self._place} has {len(wanted)} GGUF models" + (f' of the kind "{variant}"' if variant else "")
            raise HostError("model-ambiguous", message, "name one of " + ", ".join((wanted or ggufs)[:8]))
        lacking = "config.json and no GGUF file" if config is None else "weights and no index of them"
        raise HostError("model-incomplete", f"{self._place} has no {lacking}", "name a folder that holds a whole model")

    def describe_gguf(self, name: str) -> ModelDescription:
        split = _GGUF_PART.search(name)
        count = int(split[2]) if split else 0
        parts = [_GGUF_PART.sub(f"-{part + 1:05}-of-{count:05}.gguf", name) for part in range(count)] or [name]
        for part in parts:
            if part not in self._sizes:
                raise self.damaged(name, f"its part {part} is missing")
        try:
            config = read_gguf_config(lambda limit: self._read(parts[0], limit), self._sizes[parts[0]])
        except ValueError as error:
            raise self.damaged(parts[0], str(error)) from None
        weights: Weights = {
            "weight_bytes": sum(self._sizes[part] for part in parts),
            "format": "gguf",
            "stored_dtype": None,
        }
        return _description(config, weights, pooling=False)

    def _lacks_chat_template(self) -> bool:
        """Returns whether the tokenizer's files leave no doubt that the model has no chat template."""
        # Mistral's tokenizers and DeepSeek's `encoding` folder have code in place of a template.
        others = r"chat_template\.|tekken\.json|tokenizer\.model\.v|encoding/"
        if "tokenizer_config.json" not in self._sizes or any(re.match(others, name) for name in self._sizes):
            return False
        try:
            tokenizer = self._json("tokenizer_config.json")
        except HostError:
            # The size of the model is still worth knowing.
            return False
        return not tokenizer.get("chat_template") and not tokenizer.get("auto_map")

    def _config(self) -> Json | None:
        if "config.json" not in self._sizes:
            if "params.json" not in self._sizes:
                return None
            return {_MISTRAL_KEYS.get(key, key): value for key, value in self._json("params.json").items()}
        config = self._json("config.json")
        if "hf_quant_config.json" in self._sizes and not config.get("quantization_config"):
            settings = self._json("hf_quant_config.json").get("quantization")
            if isinstance(settings, dict):
                config["quantization_config"] = {"quant_method": "modelopt", **settings}
        return config

    def _weights(self) -> Weights | None:
        for kind, index_name, pattern in _FORMATS:
            names = [name for name in self._sizes if re.fullmatch(pattern, name)]
            total = sum(self._sizes[name] for name in names)
            if index_name in self._sizes:
                names, total = self._indexed(index_name, names)
            if total:
                largest = max(names, key=self._sizes.__getitem__) if names and kind == "safetensors" else None
                weights: Weights = {
                    "weight_bytes": total,
                    "format": kind,
                    "stored_dtype": self._dtype(largest) if largest else None,
                }
                if total != sum(self._sizes[name] for name in names):
                    weights["is_size_stated"] = True
                return weights
        return None

    def _indexed(self, index_name: str, present: list[str]) -> tuple[list[str], int]:
        """Returns the weight files that an index names, and their size.

        Files' sizes come first: a quantized model often carries the index, or the total, of its original.
        """
        index = self._json(index_name)
        shards, metadata = index.get("weight_map"), index.get("metadata")
        named = {str(name) for name in shards.values()} if isinstance(shards, dict) else set()
        found = sorted(named & self._sizes.keys())
        if len(found) == len(named) and found:
            return found, sum(self._sizes[name] for name in found)
        if present and not found:
            return present, sum(self._sizes[name] for name in present)
        total = metadata.get("total_size") if isinstance(metadata, dict) else None
        if isinstance(total, str) and total.isdecimal() and len(total) < 19:
            total = int(total)
        if not isinstance(total, (int, float)) or not 0 < total < 1 << 60:
            raise self.damaged(index_name, "files that it names are missing, and it gives no total_size")
        return found, int(total)

    def _dtype(self, name: str) -> str | None:
        length = int.from_bytes(self._read(name, 8), "little")
        # A file with no header at all is a placeholder of the right size, which is enough to size a model by.
        if not length:
            return None
        if length > min(self._sizes[name] - 8, _LONGEST_JSON):
            raise self.damaged(name, "it is cut short, or is a Git LFS pointer in place of the weights")
        header = self._parsed(name, self._read(name, 8 + length)[8:])
        header.pop("__metadata__", None)
        by_dtype: collections.Counter[str] = collections.Counter()
        try:
            for tensor in header.values():
                start, end = tensor["data_offsets"]
                by_dtype[str(tensor["dtype"])] += end - start
                if 8 + length + end > self._sizes[name]:
                    raise self.damaged(name, "it ends before its last tensor does")
        except (KeyError, TypeError, ValueError):
            raise self.damaged(name, "its header does not list tensors") from None
        return by_dtype.most_common(1)[0][0] if by_dtype else None

    def _json(self, name: str) -> Json:
        return self._parsed(name, self._read(name, _LONGEST_JSON))

    def _parsed(self, name: str, data: bytes) -> Json:
        try:
            # Configs do hold Infinity, which strict JSON could not carry on.
            value = json.loads(data, parse_constant=lambda _: None)
        except (ValueError, RecursionError) as error:
            raise self.damaged(name, f"it is not valid JSON ({error})") from None
        if not isinstance(value, dict):
            raise self.damaged(name, "it holds no JSON object")
        return value


def _description(config: Json, weights: Weights, pooling: bool) -> ModelDescription:
    described: ModelDescription = {
        "config": _trimmed(config),
        "weight_bytes": weights["weight_bytes"],
        "format": weights["format"],
        "stored_dtype": weights["stored_dtype"],
        "pooling": pooling,
    }
    if weights.get("is_size_stated"):
        described["is_size_stated"] = True
    return described


def _first_part(name: str) -> str:
    return _GGUF_PART.sub(r"-00001-of-\2.gguf", name)


def _is_variant(name: str, variant: str) -> bool:
    return name == variant or bool(re.search(rf"(^|[-./]){re.escape(variant)}[-./]", name, re.IGNORECASE))


def _trimmed(value: object, depth: int = 0) -> Any:
    """Returns a config without its long lists and maps.

    Label maps and lists of modules can be megabytes, and say nothing about size.
    """
    if not isinstance(value, (dict, list)):
        return value
    if depth > 6 or (depth and len(value) > _MOST_ITEMS):
        return None
    if isinstance(value, list):
        return [_trimmed(item, depth + 1) for item in value]
    return {key: _trimmed(item, depth + 1) for key, item in value.items()}
