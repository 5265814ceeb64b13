"""Builds the requests that inference servers take, for each task that a model may have."""

from __future__ import annotations

ROUTES = {
    "chat": "/v1/chat/completions",
    "completion": "/v1/completions",
    "embedding": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "transcription": "/v1/audio/transcriptions",
}
GENERATING = ("chat", "completion")
# A server that has crashed this often since its last switch is in a crash loop.
LOOP_RESTARTS = 2


def request_body(task: str, model: str, prompt: str, max_tokens: int) -> dict[str, object]:
    if task == "embedding":
        return {"model": model, "input": prompt}
    if task == "rerank":
        return {"model": model, "query": prompt, "documents": [prompt, "Something else."]}
    if task == "chat":
        return {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
    return {"model": model, "prompt": prompt, "max_tokens": max_tokens}
