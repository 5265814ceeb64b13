"""Requests to one server, made on its own host."""

from __future__ import annotations

import json
import re
import socket
from typing import Any, Sequence

from . import web
from .calls import HostError, Json

ROUTES = {
    "chat": "/v1/chat/completions",
    "completion": "/v1/completions",
    "embedding": "/v1/embeddings",
    "rerank": "/v1/rerank",
}
GENERATING = ("chat", "completion")
_CHECK_MAX_TOKENS = 256
_BUSY = (429, 503)


class NotYet(Exception):
    """The server may still come round."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


def local_address(release: Json) -> tuple[str, int]:
    bind: str = release["bind"]
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bind, bind), release["port"]


def request_headers(api_key: str | None) -> dict[str, str]:
    headers = {"Content-Type": "application/json"}
    if api_key is not None:
        headers["Authorization"] = f"Bearer {api_key}"
    return headers


def request_body(task: str, model: str, prompt: str, max_tokens: int) -> Json:
    if task == "embedding":
        return {"model": model, "input": prompt}
    if task == "rerank":
        return {"model": model, "query": prompt, "documents": [prompt, "Something else."]}
    given = {"messages": [{"role": "user", "content": prompt}]} if task == "chat" else {"prompt": prompt}
    return {"model": model, **given, "max_tokens": max_tokens}


def samples(metrics: str, names: Sequence[str]) -> list[float]:
    """The values of these metrics, whatever their labels."""
    pattern = rf"^(?:{'|'.join(map(re.escape, names)) or '(?!)'})(?:\{{.*\}})? (\d+\.?\d*(?:e[+-]?\d+)?)"
    return list(map(float, re.findall(pattern, metrics, re.MULTILINE)))


class Server:
    def __init__(self, release: Json, probe: Json, api_key: str | None) -> None:
        self._address = local_address(release)
        self._probe, self._api_key, self._tls = probe, api_key, web.OWN if release.get("tls") else None

    def health(self, timeout: float | None = None) -> int | None:
        """The health route's status, or None if there is no answer."""
        try:
            return self._exchange(self._probe["health_endpoint"], timeout=timeout).status
        except OSError:
            return None

    def accepts_connections(self) -> bool:
        try:
            web.connect(self._address, self._probe["request_timeout"]).close()
        except OSError:
            return False
        return True

    def running_requests(self) -> float:
        """Zero if the engine does not say."""
        return sum(samples(self.metrics(), self._probe["busy_gauges"])) if self._probe["busy_gauges"] else 0

    def metrics(self) -> str:
        try:
            return self._exchange("/metrics", timeout=5).text
        except OSError:
            return ""

    def served_models(self) -> list[str]:
        """Empty if the server does not say."""
        try:
            return [str(entry["id"]) for entry in self._exchange("/v1/models", timeout=10).json()["data"]]
        except (OSError, LookupError, TypeError):
            return []

    def model_name(self) -> str:
        """The name that requests must carry. Only a custom engine has to be asked."""
        wanted: str = self._probe["model"]
        if self._probe["model_is_certain"]:
            return wanted
        served = self.served_models()
        return served[0] if served and wanted not in served else wanted

    def warm_up(self, model: str) -> None:
        """Makes one request, which has to produce something."""
        task = self._probe["task"]
        answer = self._infer(self._warm_up_body(model))
        if task in ("embedding", "rerank"):
            produced = bool(answer.get("data") or answer.get("results"))
        else:
            usage = answer.get("usage")
            produced = bool(_text(answer) or (isinstance(usage, dict) and usage.get("completion_tokens")))
        if not produced:
            fix = "look at its log, or set `readiness.task` to what this model does"
            raise HostError("no-tokens", f"the server answered a {task} request with nothing in it", fix)

    def check(self, model: str, prompt: str, expect: str) -> str:
        body = request_body(self._probe["task"], model, prompt, _CHECK_MAX_TOKENS)
        answer = _text(self._infer({**body, **self._probe.get("greedy_sampling", {"temperature": 0})}))
        for pattern, replacement in self._probe.get("transforms", ()):
            answer = re.sub(pattern, replacement, answer, flags=re.DOTALL)
        if not re.search(expect, answer):
            message = f"asked {prompt!r}, it answered {answer[:300]!r}, which does not match {expect!r}"
            raise HostError("check-failed", message, "correct the release, or the check's `expect`")
        return answer

    def check_key_is_enforced(self, model: str) -> None:
        if self._api_key is None:
            return
        try:
            status = self._exchange(ROUTES[self._probe["task"]], self._warm_up_body(model), with_key=False).status
        except OSError as error:
            raise NotYet(str(error)) from None
        if status == 200:
            fix = "make the engine enforce the variable API_KEY, or remove `api_key`"
            raise HostError("key-not-enforced", "the server ran a request that had no API key", fix)

    def _warm_up_body(self, model: str) -> Json:
        probe = self._probe
        body = request_body(probe["task"], model, probe["warmup_prompt"], probe["warmup_max_tokens"])
        return {**body, **probe.get("sampling", {})} if "max_tokens" in body else body

    def _infer(self, body: Json) -> Json:
        route = ROUTES[self._probe["task"]]
        try:
            reply = self._exchange(route, body)
        except socket.timeout:
            message = f"the server looks healthy but did not answer {route} in {self._probe['request_timeout']:g}s"
            raise HostError("hung", message, "look at its log, or raise `readiness.request_timeout`") from None
        except OSError as error:
            raise NotYet(f"{route}: {error}") from None
        if reply.status in _BUSY:
            raise NotYet(f"{route} answers {reply.status}", reply.status)
        answer = reply.json()
        if self._probe["task"] == "rerank" and isinstance(answer, list):
            # SGLang answers with the bare list that other engines put under `results`.
            answer = {"results": answer}
        if reply.status != 200 or not isinstance(answer, dict):
            fix = "if this model does not do that, set `readiness.task`"
            if reply.status in (401, 403):
                fix = "give the service the engine's key as `api_key`"
            raise HostError("request-failed", f"{route} answered {reply.status}: {reply.text.strip()[:400]}", fix)
        return answer

    def _exchange(
        self, path: str, body: Json | None = None, timeout: float | None = None, with_key: bool = True
    ) -> web.Reply:
        headers = request_headers(self._api_key if with_key else None)
        encoded = None if body is None else json.dumps(body).encode()
        return web.exchange(self._address, path, timeout or self._probe["request_timeout"], encoded, headers, self._tls)


def _text(answer: Any) -> str:
    try:
        choice = answer["choices"][0]
        message = choice.get("message") or {}
        # A reasoning model may spend every token that it was given on thinking.
        parts = choice.get("text"), message.get("content"), message.get("reasoning_content"), message.get("reasoning")
    except (LookupError, TypeError, AttributeError):
        return ""
    return next((part for part in parts if isinstance(part, str) and part), "")
