"""Deploy LLM inference servers to your own GPU machines over SSH."""
