"""Makes the paths in a server's settings whole, because a replica has a working folder of its own."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from infdeploy.importing.launch import Launch, is_rooted, with_home
from infdeploy.importing.unknowns import UNKNOWN

_URL = re.compile(r"[A-Za-z][\w+.-]*://")
_FILE = re.compile(r"\.\.?(/.*)?|[^\s:=,{]+\.(gguf|jinja2?|j2|json|ya?ml|py|pem|txt|ninfer)")
_NOT_PATHS = ("hf-file", "hf-file-v", "served-model-name", "alias")
# After `NAME=` as for an adapter, or as a text in JSON.
_INNER_PATH = re.compile(r'(^[\w.-]+=|:\s*")(\.\.?/[^"]*)')
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(:\w+)?")
# These begin a path far more often than they name an owner on the hub.
_USUAL_FOLDERS = re.compile(r"(models?|checkpoints?|ckpts?|weights|outputs?|saves|data|pretrained\w*|hf_models)/")
# The hub's oldest models have no owner.
_OWNERLESS = re.compile(r"(distil)?(gpt2|bert|roberta)(-[\w-]+)?|(t5|albert|xlm|xlnet|camembert)-[\w-]+|openai-gpt")
_HOLDS_MODELS = re.compile(r"model|weight|checkpoint|ckpt", re.IGNORECASE)


def placed(launch: Launch, name: str, value: object, is_path: bool = False) -> Any:
    """Makes the value of a flag or a variable absolute, if it is a relative path or holds one."""
    if isinstance(value, list):
        return [placed(launch, name, item) for item in value]
    if not isinstance(value, str) or not value or name in _NOT_PATHS or _URL.match(value):
        return value
    if is_rooted(value := with_home(value)):
        return value
    if launch.host:
        return launch.absolute(value) if value in launch.relative_paths else value
    is_here = name == "model" and launch.workdir and os.path.isdir(Path(launch.workdir, value))
    if is_path or is_here or name.endswith("-dir") or _FILE.fullmatch(value):
        return launch.absolute(value)
    return _INNER_PATH.sub(lambda found: found[1] + launch.absolute(found[2]), value)


def placed_model(launch: Launch, model: str, start: Path) -> tuple[str, Launch]:
    """Returns a model as a hub id, a URL or a whole path, and the launch with a warning if it might be another.

    An engine takes a name for a folder if there is one. `start` is where a script begins, unless it moves.
    """
    if UNKNOWN.search(model) or _OWNERLESS.fullmatch(model) or launch.host:
        return placed(launch, "model", model), launch
    is_bare, is_hub_id = "/" not in model, _HUB_ID.fullmatch(model) and not _USUAL_FOLDERS.match(model)
    has_moved = launch.workdir not in (None, "/", str(start))
    whole = placed(launch, "model", model, is_path=has_moved if is_bare else not is_hub_id)
    if is_rooted(whole) or _URL.match(whole):
        return whole, launch
    if not is_hub_id:
        message = f"{model} is no hub id, so it was a path from the server's working folder, which is not known"
        return whole, launch.leaving(message, "set `model` to its whole path", code="guessed")
    if has_moved and _HOLDS_MODELS.search(os.path.basename(launch.workdir or "")):
        message = f"{model} is taken for a hub id, and may be a folder in {launch.workdir}"
        return whole, launch.leaving(message, "if it is one, set `model` to its whole path", code="guessed")
    return whole, launch
