"""Whether a model fits a GPU under an engine's flags. Pure: descriptions in, numbers and findings out."""

SIZED_ENGINES = ("vllm", "sglang")
