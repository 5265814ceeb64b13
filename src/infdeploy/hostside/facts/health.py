"""Finds out whether each replica can generate right now, and if not, why. It changes nothing."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Sequence

from ..probing import logs
from ..probing.generation import Generation, no_figures, try_generation
from ..probing.server import NotYet, Server
from ..runtimes import Status, runner_for
from ..shared.inference import LOOP_RESTARTS
from ..shared.wire import Call, HostError
from ..state.secrets import Secrets
from ..state.store import Store, is_follower, kept, load_time_left, settled_at
from ..system import processes
from ..system.threads import meanwhile
from . import hardware
from .host import observe

if TYPE_CHECKING:
    from ..shared.shapes.facts import Question, SeenHost
    from ..shared.shapes.health import HealthQuestion, HostHealth, MetricNames, ProbedReplica
    from ..shared.shapes.records import ReplicaState, StoredProbe


_FURTHER_TRIES = 2
_PATIENCE_WHILE_LOADING = 3


def observe_with_health(
    call: Call, store: Store, needs: Question, nonce: str, asked: HealthQuestion
) -> tuple[SeenHost, HostHealth]:
    """Returns the host's facts and its health. All runs at once, so that only the slowest thing is waited for."""
    store.check_format()
    states = [
        state
        for state in store.states()
        if state["current"] and state["service"] in asked["services"] and state["namespace"] == asked["namespace"]
    ]
    gpus = meanwhile(hardware.of_gpus) if needs["gpus"] else None
    probing = {state["name"]: meanwhile(_probe_for(store, state, asked).run) for state in states}
    facts = observe(call, store, needs, nonce, patience=asked["timeout"])
    replicas = {name: result() for name, result in probing.items()}
    disks = hardware.of_disks([store.root, needs["model_cache"] or store.models])
    return facts, {"replicas": replicas, "gpus": gpus() if gpus else None, "disks": disks}


def measure_again(call: Call, store: Store, names: Sequence[str], asked: HealthQuestion) -> dict[str, float | None]:
    """Returns each replica's best speed, measured one at a time. It is None if the replica was never idle."""
    speeds = {}
    for name in names:
        tries = [_probe_for(store, store.state(name), asked).run()["figures"] for _ in range(_FURTHER_TRIES)]
        speeds[name] = max((one["tok_s"] for one in tries if one["tok_s"] and one["is_idle"]), default=None)
    return speeds


def _probe_for(store: Store, state: ReplicaState, asked: HealthQuestion) -> ReplicaProbe:
    return ReplicaProbe(store, state, asked["metrics"], asked["timeout"], checks_key=True)


class ReplicaProbe:
    """Probes one replica. Its methods raise the condition that they find as a `HostError`."""

    def __init__(
        self, store: Store, state: ReplicaState, metrics: MetricNames, timeout: float | None, checks_key: bool
    ) -> None:
        self._state, self._metrics, self._checks_key = state, metrics, checks_key
        self._release, current = store.current_release(state), kept(state, state["current"])
        # What happened before the last switch ended, as in a release that was taken back, is not held against it.
        self._settled_at = settled_at(state)
        timeout = timeout or current["probe"]["request_timeout"]
        self._probe: StoredProbe = {**current["probe"], "request_timeout": timeout}
        self._model = state.get("model") or self._probe["model"]
        self._runner = runner_for(store, self._release)
        self._key = Secrets(store, state["name"]).api_key(self._release)
        self._server = Server(self._release, self._probe, self._key)
        # From when on the log may explain the condition. None leaves the log unread.
        self._log_since: float | None = None
        self._found: ProbedReplica = {
            "condition": None,
            "uptime_s": None,
            "settled_s": 0,
            "restarts": None,
            "incarnation": "",
            "figures": no_figures(),
            "enforces_key": None,
        }

    def run(self) -> ProbedReplica:
        try:
            self._probe_replica()
        except HostError as error:
            self._found["condition"] = logs.explained(error, self._runner, self._log_since)[0].to_json()
        return self._found

    def _probe_replica(self) -> None:
        status = self._runner.status()
        uptime = processes.age(status.pid) if status.running else None
        restarts = self._runner.restarts(status, self._settled_at)
        self._found.update({"uptime_s": uptime, "restarts": restarts, "incarnation": status.incarnation})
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
        may_be_loading = load_time_left(self._state, uptime, self._probe["timeout"]) > 0
        generation = self._try_generation(status)
        self._found["figures"] = generation.figures
        if generation.outcome == "generates":
            self._found["enforces_key"] = self._enforces_key()
            return
        if may_be_loading and self._is_unready(status):
            raise self._loading(restarts, started)
        if generation.outcome in ("busy", "occupied"):
            raise HostError("busy", generation.detail, "add `replicas`, or raise `readiness.request_timeout`")
        self._log_since = started - 1
        raise HostError(generation.outcome, generation.detail, "restart it with `infdeploy health --heal`")

    def _try_generation(self, status: Status) -> Generation:
        try:
            owns_port = self._runner.owns_port(status)
        except HostError as error:
            return Generation("failing", error.message, no_figures())
        if not owns_port:
            detail = f"it runs, but it does not hold port {self._release['port']}"
            return Generation("not-answering", detail, no_figures())
        return try_generation(self._runner, self._release, self._probe, self._key, self._model, self._metrics)

    def _is_unready(self, status: Status) -> bool:
        return not self._runner.owns_port(status) or self._server.health(_PATIENCE_WHILE_LOADING) != 200

    def _not_running(self, status: Status, restarts: int) -> HostError:
        if not status.has_crashed:
            return HostError("stopped", "it is stopped", "run `infdeploy up`, or `infdeploy health --heal`")
        self._log_since = self._settled_at
        ending = f" ({status.ending})" if status.ending else ""
        if restarts >= LOOP_RESTARTS:
            return HostError("crash-loop", f"it keeps crashing{ending}", "its log says why")
        return HostError("crashed", f"it has crashed{ending}", "its log says why")

    def _loading(self, restarts: int, started: float) -> HostError:
        if restarts >= LOOP_RESTARTS:
            self._log_since = self._settled_at
            return HostError("crash-loop", "it keeps crashing", "its log says why")
        if restarts:
            self._log_since = self._settled_at
            return HostError("loading", "it is loading again after a crash", "wait for it; its log says why it crashed")
        said = logs.latest_line(self._runner, started - 1)
        return HostError("loading", "it is still loading", "wait for it", [said] if said else [])

    def _enforces_key(self) -> bool | None:
        """Tells whether the server refuses a request with no key. None does not apply, or could not be told."""
        if not self._checks_key or self._key is None or self._probe["task"] == "none":
            return None
        try:
            self._server.check_key_is_enforced(self._model)
        except HostError:
            return False
        except NotYet:
            return None
        return True
