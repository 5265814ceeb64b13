"""Works out which kind of request a server takes, from its flags and its model."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from infdeploy.engines.roles import Engine
from infdeploy.engines.serving import holds

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.supplies import ModelDescription

_TRANSCRIBES = re.compile(r"Whisper|CohereAsr|FireRed|FunASR|MossTranscribe")
# Late-interaction models give a vector for each token, which only the scoring routes take.
_RANKS = re.compile(r"ForRanking$|Col(BERT|Pali|Qwen|ModernVBert)")
_EMBEDS = re.compile(r"(Model|ForTextEncoding|ForMaskedLM)$|^Contriever$")
# These generate, though their names end as an embedder's does.
_GENERATES = re.compile(r"(Chat|LMHead|LM|Omni|Audio|Ultravox|Aquila|NVLM_D_)Model$")
_CLASSIFIES = re.compile(r"Classification(Model)?$|RewardModel(ing)?$")
_TASKS_BY_NAME = {
    "rerank": r"rerank|^ms-marco-",
    "transcription": r"whisper(?!er)",
    "embedding": r"embed(?!ded)|^(bge|e5|gte|all-minilm|all-mpnet)-",
}


def task_of(
    engine: Engine, flags: Mapping[str, str], model: str, description: ModelDescription | None = None
) -> str | None:
    """Returns a `readiness.task`, or None if nothing tells. Without a description, the model's name is a hint."""
    flagged = next((task for one, task in engine.tasks.get("flags", {}).items() if holds(one, flags)), None)
    if not engine.tasks.get("follows_model"):
        return flagged
    of_model = _task_in_config(engine, description) if description else _task_in_name(model)
    if of_model == "completion" and not flags.keys().isdisjoint(engine.tasks.get("chat_flags", ())):
        of_model = "chat"
    # A flag says only whether the model generates or pools. The model says what comes of that.
    if flagged == "chat" and of_model in ("completion", "transcription"):
        return of_model
    if flagged == "embedding" and of_model in ("rerank", "none"):
        return of_model
    return flagged or of_model


def _task_in_config(engine: Engine, description: ModelDescription) -> str:
    config = description["config"]
    architectures = config.get("architectures")
    architecture = str(architectures[0]) if isinstance(architectures, list) and architectures else ""
    if _TRANSCRIBES.match(architecture):
        return "transcription"
    if _RANKS.search(architecture) or (architecture.endswith("ForSequenceClassification") and _gives_one_score(config)):
        return "rerank"
    if _CLASSIFIES.search(architecture):
        # No route for these is common to the engines.
        return "none"
    if _EMBEDS.search(architecture) and not _GENERATES.search(architecture):
        return "embedding"
    if description.get("pooling") and engine.tasks.get("pools_packaged_models"):
        return "embedding"
    # Engines have templates of their own for several models that see or hear.
    is_multimodal = "vision_config" in config or "audio_config" in config
    return "completion" if description.get("lacks_chat_template") and not is_multimodal else "chat"


def _gives_one_score(config: Mapping[str, object]) -> bool:
    labels = config.get("id2label")
    has_one_label = config.get("num_labels") == 1 or (isinstance(labels, dict) and len(labels) == 1)
    return has_one_label or "classifier_from_token" in config


def _task_in_name(model: str) -> str | None:
    name = posixpath.basename(model.rstrip("/")).lower()
    return next((task for task, pattern in _TASKS_BY_NAME.items() if re.search(pattern, name)), None)
