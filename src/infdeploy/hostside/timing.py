"""Times one streamed generation, on the server's own host."""

from __future__ import annotations

import contextlib
import http.client
import json
import socket
import time
from typing import Any, NamedTuple

from .calls import Json
from .probe import ROUTES, request_body

_REJECTED = (400, 422)


class Sample(NamedTuple):
    tokens: int
    # Seconds from the request to its first and its last token.
    first: float
    last: float

    @property
    def tokens_per_second(self) -> float:
        """Without the wait for the first token, unless the server held them all back until the end."""
        if self.tokens > 1 and self.last - self.first > self.last / 10:
            return (self.tokens - 1) / (self.last - self.first)
        return self.tokens / self.last


class Target(NamedTuple):
    address: tuple[str, int]
    api_key: str | None
    task: str
    model: str
    sampling: Json

    @classmethod
    def of(cls, release: Json, probe: Json, api_key: str | None, model: str) -> Target:
        bind: str = release["bind"]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bind, bind)
        return cls((host, release["port"]), api_key, probe["task"], model, probe["greedy_sampling"])


def time_generation(target: Target, prompt: str, tokens: int, timeout: float) -> Sample | None:
    """None if nothing was generated. When time runs out, what has arrived by then counts."""
    plain = {**request_body(target.task, target.model, prompt, tokens), **target.sampling, "stream": True}
    # Not every engine knows the fields that fix an answer's length and have it counted.
    for body in ({**plain, "ignore_eos": True, "stream_options": {"include_usage": True}}, plain):
        status, sample = _stream(target, body, timeout)
        if status not in _REJECTED:
            return sample
    return None


def _stream(target: Target, body: Json, timeout: float) -> tuple[int | None, Sample | None]:
    headers = {"Content-Type": "application/json"}
    if target.api_key is not None:
        headers["Authorization"] = f"Bearer {target.api_key}"
    status, counted, arrivals, began = None, 0, [], time.perf_counter()
    connection = http.client.HTTPConnection(*target.address, timeout=timeout)
    try:
        with contextlib.closing(connection), contextlib.suppress(socket.timeout):
            connection.request("POST", ROUTES[target.task], json.dumps(body).encode(), headers)
            with connection.getresponse() as response:
                status = response.status
                while status == 200 and time.perf_counter() - began < timeout and (line := response.readline(1 << 20)):
                    has_text, usage = _read_event(line)
                    counted = usage or counted
                    if has_text:
                        arrivals.append(time.perf_counter() - began)
    except (OSError, http.client.HTTPException):
        return status, None
    # One event may carry several tokens, so the engine's own count is better.
    return status, Sample(counted or len(arrivals), arrivals[0], arrivals[-1]) if arrivals else None


def _read_event(line: bytes) -> tuple[bool, int]:
    """Whether it carries text, and the tokens so far if it says. A server that cannot stream sends one whole answer."""
    try:
        event: Any = json.loads(line[len(b"data:") :] if line.startswith(b"data:") else line)
        choice = (event.get("choices") or [{}])[0]
        parts = {**choice, **(choice.get("delta") or choice.get("message") or {})}
        has_text = any(parts.get(key) for key in ("text", "content", "reasoning_content", "reasoning"))
        return has_text, int((event.get("usage") or {}).get("completion_tokens") or 0)
    except (ValueError, AttributeError, LookupError, TypeError):
        return False, 0
