"""Answers the operator's calls: a line of JSON each way, several calls at once."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import json
import os
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

from .shared.layout import expand_home
from .shared.wire import Call, HostError, Json
from .state.store import Store
from .system import accounts
from .system.threads import exclusively

if TYPE_CHECKING:
    from .loader import Sources

# Starts every line that is ours, so that whatever a login shell prints is ignored.
MARK = "infdeploy> "
HEARTBEAT_SECONDS = 5
# The operator sends an empty line as often. A cut network closes nothing, and would keep the host locked.
_OPERATOR_SILENCE_LIMIT = 60
_MODULES = {
    "observe": "observe",
    **dict.fromkeys(("examine", "measure_again"), "examining"),
    "stage_gateway": "gateway_staging",
    "try_gateway": "gateway_trial",
    "audit": "auditing",
    **dict.fromkeys(("prepare", "stage"), "staging"),
    **dict.fromkeys(("describe_image", "is_insecure", "survey_image"), "images"),
    **dict.fromkeys(("pull_image", "missing_layers", "load_image"), "images"),
    **dict.fromkeys(("resolve_model", "inspect_model", "survey_models", "fetch_model", "receive"), "models"),
    **dict.fromkeys(("models_in_use", "collect"), "garbage"),
    "stream": "logs",
    **dict.fromkeys(("switch", "reinstate", "verify", "suspend", "remove"), "switching"),
    **dict.fromkeys(("contact", "mark_withdrawn", "history"), "switching"),
    **dict.fromkeys(("apply_gateway", "remove_gateway"), "gateway_calls"),
    **dict.fromkeys(("withdraw", "await_idle", "admit"), "gateway_calls"),
    "await_unlock": "locking",
    "switch_rank": "ranks",
    **dict.fromkeys(("await_peers", "reach_peers", "stop_awaiting", "check_workers"), "peers"),
    "inspect_servers": "inspecting",
    **dict.fromkeys(("enrol", "disown"), "adoption"),
    "bench_replica": "bench",
}


def serve(sources: Sources) -> None:
    # Losing the operator must not end a switch half way. Unlike SIG_IGN, a handler is not inherited by servers.
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    os.umask(0o022)
    os.chdir("/")
    os.environ["PATH"] = os.environ.get("PATH", os.defpath) + ":/usr/local/bin:/usr/sbin:/sbin"
    agent = _Agent(sources)
    threading.Thread(target=agent.beat, daemon=True).start()
    threading.Thread(target=agent.watch_operator, daemon=True).start()
    try:
        agent.listen()
    finally:
        agent.leave()


class _Agent:
    def __init__(self, sources: Sources) -> None:
        self._sources, self._holds_lock = sources, False
        self.operator_gone = threading.Event()
        self._writing = threading.Lock()
        self._last_heard = time.monotonic()

    def listen(self) -> None:
        pieces: list[bytes] = []
        stream: Any = sys.stdin.buffer
        for chunk in itertools.chain(self._sources.early, iter(lambda: stream.read1(1 << 20), b"")):
            if self.operator_gone.is_set():
                return
            self._last_heard = time.monotonic()
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                line, pieces = b"".join([*pieces, end]), []
                if line:
                    request = json.loads(line)
                    # Merely watching a server is no reason to keep the host locked once the operator has gone.
                    threading.Thread(target=self.answer, args=(request,), daemon=request["call"] == "verify").start()
            pieces.append(rest)

    def watch_operator(self) -> None:
        while time.monotonic() - self._last_heard < _OPERATOR_SILENCE_LIMIT:
            time.sleep(1)
        self.leave()

    def leave(self) -> None:
        """Once every switch has ended. Python's own tidying up would only keep the host locked for longer."""
        self.operator_gone.set()
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.main_thread():
                thread.join()
        os._exit(0)

    def beat(self) -> None:
        while not self.operator_gone.wait(HEARTBEAT_SECONDS):
            self._send({})

    def answer(self, request: Json) -> None:
        number = request["id"]
        call = Call(lambda event: self._send({"id": number, "event": event}), self.operator_gone)
        try:
            module = importlib.import_module(f"{__package__}.{_MODULES[request['call']]}")
            store = Store(_root(request["root"]))
            result = getattr(module, request["call"])(call, store, **request["arguments"])
            self._holds_lock |= bool(request["arguments"].get("holder"))
            if self._holds_lock:
                with exclusively("sources"):
                    self._sources.keep(store.root)
            self._send({"id": number, "result": result})
        except Exception as error:
            self._send({"id": number, "error": _as_host_error(error).to_json()})

    def _send(self, message: Any) -> None:
        if self.operator_gone.is_set():
            return
        data = memoryview(f"\n{MARK}{json.dumps(message)}\n".encode())
        with self._writing, contextlib.suppress(OSError):
            while data:
                data = data[os.write(1, data) :]


def _root(given: str | None) -> str:
    """With none given, the account's own state folder."""
    if given is None:
        return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "infdeploy")
    return expand_home(given, accounts.login()[1])


def _as_host_error(error: Exception) -> HostError:
    if isinstance(error, HostError):
        return error
    if isinstance(error, OSError):
        return HostError.from_os_error(error)
    import traceback

    # The error's own text is left out, as it could quote a secret.
    frames = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in traceback.extract_tb(error.__traceback__)]
    return HostError(
        "internal", f"infdeploy hit a bug: {type(error).__name__} on the host", "please report this", frames
    )
