"""Estimates the weights on the fullest GPU from the size of a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass

from infdeploy.sizing.cache import compute_width, stage_share
from infdeploy.sizing.launch import Launch
from infdeploy.sizing.model import Model

# Bytes for each weight, scales included, when the engine quantizes while it loads. By the start of the method's name.
_QUANTIZED_WIDTHS = {
    **dict.fromkeys(("fp8", "w8a8", "int8", "mxfp8", "ptpc_fp8", "modelopt_fp8", "experts_int8"), 1.0),
    **dict.fromkeys(("bitsandbytes", "mxfp4", "nvfp4", "modelopt_fp4"), 0.55),
}


@dataclass(frozen=True)
class Weights:
    expected: float
    least: float
    most: float
    # Why even `least` may be too much.
    doubt: str | None = None


def weights_per_gpu(model: Model, launch: Launch) -> Weights:
    width = compute_width(launch)
    total = model.weight_bytes * (width / model.stored_width if model.stored_width else 1)
    embedding = min(model.embedding_weights * width, total / 2)
    embeddings = embedding * (1 if model.ties_embeddings else 2)
    body = total - embeddings
    if not launch.speculates:
        body *= 1 - model.prediction_share

    doubt = "engines may keep its lookup tables in the host's memory" if model.has_host_tables else None
    quantizes = bool(launch.quantization and model.stored_width)
    if quantizes:
        method = str(launch.quantization).lower()
        quantized = next((size for name, size in _QUANTIZED_WIDTHS.items() if method.startswith(name)), None)
        if quantized is None:
            doubt = f"what --quantization {method} saves is not known"
        body *= (quantized or width) / width
    elif "fp4" in str(launch.quantization) and model.config.table("quantization_config").get("quant_method") == "fp8":
        doubt = f"what --quantization {launch.quantization} saves on FP8 weights is not known"

    # Routed experts spread over every GPU. The rest is copied for each data-parallel rank.
    share = model.expert_share
    spread = launch.tensor_parallel * launch.expert_groups
    split = share / spread + (1 - share) / launch.attention_parallel if share else 1 / launch.tensor_parallel
    stages = launch.pipeline_parallel
    expected = (body * stage_share(model, launch) + (embeddings if stages == 1 else embedding)) * split

    # A tied output matrix is sometimes stored twice.
    certain = body + embeddings - (embedding if model.ties_embeddings else 0)
    certain *= _certain_share(model, launch) * (0.9 if quantizes else 1)
    least = certain * (share / spread + (1 - share) / launch.tensor_parallel) / stages
    # Kernels pad and repack quantized weights.
    most = expected * (1.01 if model.stored_width and not quantizes else 1.06)
    expected, least, most = (max(size - launch.offloaded_bytes, 0) for size in (expected, least, most))
    return Weights(expected, min(least, expected), most, doubt)


def _certain_share(model: Model, launch: Launch) -> float:
    """Returns the share of a checkpoint that is sure to be loaded.

    The rest may be encoders, or prediction layers that the config does not count.
    """
    if model.is_multimodal:
        return 0.7 if launch.drops_encoders else 0.96
    return 0.97 if model.expert_share else 0.99
