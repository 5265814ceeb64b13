"""Whether each replica can generate right now, and if not, why. Nothing here changes anything."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import TYPE_CHECKING

from ..probing import logs
from ..probing.server import GENERATING, NotYet, Server, samples
from ..probing.timing import Sample, Target, time_generation
from ..runtimes import Runner, Status, runner_for
from ..shared.wire import Call, HostError, Json
from ..state.secrets import Secrets
from ..state.store import Store, find_kept, is_follower
from ..system import processes
from ..system.threads import meanwhile
from . import hardware
from .host import observe

if TYPE_CHECKING:
    from ..shared.records import ReplicaState

LOOP_RESTARTS = 2
_TOKENS = 24
_FURTHER_TRIES = 2
_PATIENCE_WHILE_LOADING = 3
_WATCHING_SECONDS = 15
_MORE_ROOM = "add `replicas`, or raise `readiness.request_timeout`"


def examine(call: Call, store: Store, needs: Json, nonce: str, holder: None, asked: Json) -> Json:
    """`observe`, with `extra`. All runs at once, so that the slowest thing alone is waited for."""
    store.check_format()
    states = [
        state
        for state in store.states()
        if state["current"] and state["service"] in asked["services"] and state["namespace"] == asked["namespace"]
    ]
    cards = meanwhile(hardware.of_gpus) if needs["gpus"] else None
    verdicts = {state["name"]: meanwhile(_Examination(store, state, asked).run) for state in states}
    seen = observe(call, store, needs, nonce, patience=asked["timeout"])
    replicas = {name: verdict() for name, verdict in verdicts.items()}
    disks = hardware.of_disks([store.root, needs["model_cache"] or store.models])
    return {**seen, "extra": {"replicas": replicas, "gpus": cards() if cards else {}, "disks": disks}}


def measure_again(call: Call, store: Store, names: list[str], asked: Json) -> Json:
    """Each one's best speed, with the host to itself. None if it was not idle."""
    speeds = {}
    for name in names:
        tries = [_Examination(store, store.state(name), asked).run() for _ in range(_FURTHER_TRIES)]
        speeds[name] = max((one["tok_s"] for one in tries if one.get("tok_s") and one.get("is_idle")), default=None)
    return speeds


class _Examination:
    def __init__(self, store: Store, state: ReplicaState, asked: Json) -> None:
        self._state, self._metrics = state, asked["metrics"]
        self._release = store.release(state["name"], state["current"])
        self._entry = find_kept(state, state["current"]) or {}
        # What happened before the last switch ended, as in a release that was taken back, is not held against it.
        self._settled_at: float = state.get("settled_at") or self._entry["at"]
        self._timeout: float = asked["timeout"] or self._entry["probe"]["request_timeout"]
        self._probe = {**self._entry["probe"], "request_timeout": self._timeout}
        self._runner: Runner = runner_for(store, self._release)
        self._key = Secrets(store, state["name"]).api_key(self._release)
        self._server = Server(self._release, self._probe, self._key)
        self._found: Json = {}
        self._since: float | None = None

    def run(self) -> Json:
        """`problem` has the condition as its code, if there is one."""
        try:
            self._examine()
        except HostError as error:
            self._found["problem"] = logs.explained(error, self._runner, self._since)[0].to_json()
        return self._found

    def _examine(self) -> None:
        status = self._runner.status()
        uptime = processes.age(status.pid) if status.running else None
        restarts = self._runner.restarts(status, self._settled_at)
        self._found.update(uptime_s=uptime, restarts=restarts, incarnation=status.incarnation)
        self._found["settled_s"] = time.time() - self._settled_at
        if self._state["pending"]:
            fix = "wait for that run; if there is none, run `infdeploy up`"
            raise HostError("switching", "a switch is under way, or was cut short", fix)
        if uptime is None:
            raise self._not_running(status, restarts)
        if is_follower(self._release):
            # It takes no requests. That rank 0 generates shows that it works.
            self._found["uptime_s"] = uptime if status.pid else None
            return
        started = time.time() - uptime
        # Only the process that a run started is known to have been ready once.
        may_be_loading = started > self._settled_at and uptime < self._probe["timeout"]
        try:
            if not self._runner.owns_port(status):
                raise NotYet(f"it does not hold port {self._release['port']}")
            self._exercise()
        except (NotYet, HostError) as error:
            if may_be_loading and self._is_unready(status):
                raise self._loading(restarts, started) from None
            self._since = None if getattr(error, "code", "") == "busy" else started - 1
            raise _as_failure(error) from None

    def _is_unready(self, status: Status) -> bool:
        return not self._runner.owns_port(status) or self._server.health(_PATIENCE_WHILE_LOADING) != 200

    def _not_running(self, status: Status, restarts: int) -> HostError:
        if not status.has_crashed:
            return HostError("stopped", "it is stopped", "run `infdeploy up`, or `infdeploy health --heal`")
        self._since, ending = self._settled_at, f" ({status.ending})" if status.ending else ""
        if restarts >= LOOP_RESTARTS:
            return HostError("crash-loop", f"it keeps crashing{ending}", "its log says why")
        return HostError("crashed", f"it has crashed{ending}", "its log says why")

    def _loading(self, restarts: int, started: float) -> HostError:
        if restarts >= LOOP_RESTARTS:
            self._since = self._settled_at
            return HostError("crash-loop", "it keeps crashing", "its log says why")
        if restarts:
            self._since = self._settled_at
            return HostError("loading", "it is loading again after a crash", "wait for it; its log says why it crashed")
        said = logs.latest_line(self._runner, started - 1)
        return HostError("loading", "it is still loading", "wait for it", [said] if said else [])

    def _exercise(self) -> None:
        if self._probe["task"] == "none":
            if (answer := self._server.health()) != 200:
                raise NotYet(f"{self._probe['health_endpoint']} answers {answer or 'nothing'}")
            return
        before = self._server.metrics()
        running, waiting, kv_use = (self._gauge(before, name) for name in ("running", "waiting", "kv_use"))
        self._found.update(running=running and sum(running), waiting=waiting and sum(waiting))
        self._found.update(kv_use=kv_use and max(kv_use), is_idle=not any([*(running or ()), *(waiting or ())]))
        # Half way, since our own request may move the counters once before the engine hangs.
        earlier = [before]
        timer = threading.Timer(self._timeout / 2, lambda: earlier.append(self._server.metrics()))
        timer.daemon = True
        timer.start()
        try:
            self._request()
        except (HostError, NotYet) as error:
            if isinstance(error, NotYet) and error.status == 429:
                raise HostError("busy", "it turns further requests away", _MORE_ROOM) from None
            if isinstance(error, NotYet) and error.status and not self._found["is_idle"]:
                # A refusal comes at once, and the counters need time to move.
                time.sleep(min(self._timeout, _WATCHING_SECONDS))
            if isinstance(error, NotYet) or error.code == "hung":
                self._raise_if_busy(earlier[-1])
            raise
        finally:
            timer.cancel()
        if self._key is not None:
            self._found["enforces_key"] = self._enforces_key()

    def _request(self) -> None:
        model, began, sample = self._state["model"], time.monotonic(), None
        if self._probe["task"] in GENERATING:
            sample = self._generate(model)
            if not sample and time.monotonic() - began >= self._timeout:
                raise HostError("hung", "", "")
        if sample:
            self._found.update(ttft_ms=sample.first * 1000, tok_s=sample.tokens_per_second)
            return
        # A plain request says what is wrong, if anything is.
        began = time.monotonic()
        self._server.warm_up(model)
        self._found["ttft_ms"] = (time.monotonic() - began) * 1000

    def _generate(self, model: str) -> Sample | None:
        # A prompt that the prefix cache has seen would flatter the first token.
        prompt = f"Note {os.urandom(3).hex()}. Tell a story about a lighthouse keeper."
        return time_generation(Target.of(self._release, self._probe, self._key, model), prompt, _TOKENS, self._timeout)

    def _raise_if_busy(self, earlier: str) -> None:
        before, after = (samples(text, self._metrics["progress"]) for text in (earlier, self._server.metrics()))
        if before and after and before != after:
            raise HostError("busy", "it is generating for others, and had no room for one more request", _MORE_ROOM)
        if not before and (not self._found["is_idle"] or (self._found["running"] is None and self._has_clients())):
            raise HostError("busy", "it has other requests, and no counter that tells whether they advance", _MORE_ROOM)

    def _has_clients(self) -> bool:
        """For an engine with no metrics at all."""
        pid = next(iter(self._runner.pids(self._runner.status())), 0)
        return processes.has_clients(pid, self._release["port"]) and self._server.health(_PATIENCE_WHILE_LOADING) == 200

    def _enforces_key(self) -> bool | None:
        with contextlib.suppress(NotYet):
            try:
                self._server.check_key_is_enforced(self._state["model"])
            except HostError:
                return False
            return True
        return None

    def _gauge(self, metrics: str, kind: str) -> list[float] | None:
        """An engine may give one figure under two names."""
        return max(filter(None, (samples(metrics, [name]) for name in self._metrics[kind])), key=sum, default=None)


def _as_failure(error: NotYet | HostError) -> HostError:
    fix = "restart it with `infdeploy health --heal`"
    if isinstance(error, NotYet):
        return HostError("not-answering", f"it runs, but {error}", fix)
    if error.code == "hung":
        return HostError("hung", "it runs, but generates nothing in the time allowed", fix)
    return error if error.code == "busy" else HostError("failing", error.message, fix)
