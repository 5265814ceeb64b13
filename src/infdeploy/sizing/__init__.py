"""Estimates whether a model fits a GPU under an engine's flags. It takes descriptions, and does no I/O."""

SIZED_ENGINES = ("vllm", "sglang")
