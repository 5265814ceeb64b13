"""Works out which of a repository's files an engine loads, and where a cache has them."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Mapping, Sequence

if TYPE_CHECKING:
    from ..shared.shapes.records import StoredRelease
    from ..shared.shapes.supplies import HubFile

_WEIGHTS = r"\.(safetensors|bin|pt|pth|gguf|ckpt|h5|msgpack|ot|onnx|onnx_data|tflite|npz|nemo|engine)$"
_OF_NO_USE = r"\.(md|pdf|png|jpe?g|gif|svg|webp|mp4|wav|mp3|flac|ipynb|zip|tar|gz)$|(^|/)\.git|tfevents"
# Other builds of the same model, and what training left.
_OTHER_FOLDERS = r"(original|onnx|openvino|coreml|metal|mlx|gguf|runs|checkpoint-\d+)/"
_LARGEST_SIDE_WEIGHT = 64 << 20
_TRAINING_STATE = r"(training_args|optimizer|scheduler|scaler|rng_state)"


def repository_folder(hub_folder: str, repo: str) -> str:
    return f"{hub_folder}/models--{repo.replace('/', '--')}"


def pinned_models(release: StoredRelease) -> Mapping[str, str | None]:
    """Returns the commit of each model that a release names, by `owner/name` or `owner/name@revision`."""
    pins = release.get("pins")
    return pins.get("models", {}) if pins else {}


def lost_models(release: StoredRelease) -> list[str]:
    """Lists the models that were staged for this release, and that someone has deleted since."""
    pins = {reference.partition("@")[0]: pin for reference, pin in pinned_models(release).items()}
    folders = {repo: repository_folder(f"{release['model_cache']}/hub", repo) for repo in pins}
    return [repo for repo, pin in pins.items() if pin and not os.path.isdir(f"{folders[repo]}/snapshots/{pin}")]


def needed_files(files: Sequence[HubFile], load_format: str | None = None) -> list[HubFile]:
    """Chooses the configuration, tokenizer and code, and one copy of the weights. The format `dummy` has no weights."""
    usable = [file for file in files if _is_usable(file["path"])]
    weights = [file for file in usable if _is_model_weight(file["path"])]
    small = [file for file in usable if not re.search(_WEIGHTS, file["path"])]
    if load_format == "dummy":
        return small
    endings = {"pt": [".pt", ".bin"], "npcache": [".bin"], "gguf": [".gguf"]}
    for ending in endings.get(load_format or "", [".safetensors", ".bin", ".pt", ".pth", ".gguf"]):
        chosen = [file for file in weights if file["path"].endswith(ending)]
        if chosen:
            return small + _one_copy(chosen, load_format) + [file for file in weights if _is_side_weight(file, ending)]
    return small


def _is_usable(path: str) -> bool:
    return not re.search(_OF_NO_USE, path) and not re.match(_OTHER_FOLDERS, path)


def _is_model_weight(path: str) -> bool:
    return bool(re.search(_WEIGHTS, path)) and not re.search(_TRAINING_STATE, path)


def _is_side_weight(file: HubFile, main_ending: str) -> bool:
    """Returns whether a file holds small further weights.

    An embedding model's heads may be in PyTorch's format, whatever the rest is in.
    """
    path = file["path"]
    is_other_kind = path.endswith((".pt", ".pth", ".bin")) and not path.endswith(main_ending)
    is_other_copy = path.startswith(("pytorch_model", "consolidated", "adapter_model"))
    return is_other_kind and not is_other_copy and file["size"] <= _LARGEST_SIDE_WEIGHT


def _one_copy(files: list[HubFile], load_format: str | None) -> list[HubFile]:
    if files[0]["path"].endswith(".gguf"):
        # Of several quantizations there is no telling which is meant.
        builds = {re.sub(r"-\d{5}-of-\d{5}", "", file["path"]) for file in files if "mmproj" not in file["path"]}
        return files if len(builds) == 1 else []
    # Mistral publishes its own format beside the usual shards.
    own = [file for file in files if file["path"].startswith("consolidated")]
    usual = [file for file in files if file not in own]
    return own if own and (load_format == "mistral" or not usual) else usual
