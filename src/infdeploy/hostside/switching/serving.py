"""Answers the operator's questions about a replica that is meant to be serving. None of them restarts it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ..gpus import nvidia_smi
from ..probing import logs
from ..probing.generation import try_generation
from ..probing.server import Server
from ..runtimes import runner_for
from ..shared.wire import Call, HostError
from ..state.secrets import Secrets
from ..state.store import Store, find_kept, is_follower, kept, load_time_left
from ..system import disk, processes
from .readiness import Readiness

if TYPE_CHECKING:
    from ..shared.shapes.health import MetricNames
    from ..shared.shapes.records import StoredProbe
    from ..shared.shapes.switches import Contact, Verdict


def verify(call: Call, store: Store, name: str, probe: StoredProbe | None, source: str) -> str | None:
    """Proves a running server with a new probe, if one is given, and notes it and the source. Returns its model."""
    state = store.state(name)
    release = store.current_release(state)
    if probe and not is_follower(release):
        runner, key = runner_for(store, release), Secrets(store, name).api_key(release)
        uptime = processes.age(runner.status().pid)
        timeout = max(load_time_left(state, uptime, probe["timeout"]), probe["request_timeout"])
        try:
            proof = Readiness(call, runner, release, probe, key, state["created"]).wait(round(timeout, 1))
        except HostError as error:
            raise logs.explained(error, runner, state["created"])[0] from None
        state["model"] = proof["model"]
    if probe:
        entry = kept(state, release["id"])
        entry["probe"] = probe
        if release["gpus"] and nvidia_smi.last_seen_driver():
            entry.setdefault("launch", {})["driver"] = nvidia_smi.last_seen_driver()
    state["source"] = source
    store.save(state)
    return state.get("model")


def generates(call: Call, store: Store, name: str, metrics: MetricNames, patience: float | None) -> Verdict:
    """Has the replica generate now. `patience` shortens its probe's `request_timeout`."""
    state = store.find_state(name)
    if not state:
        return "mute"
    # After a switch that was cut short, either release may be the one that runs.
    for release in store.installed(state):
        proven = find_kept(state, release["id"]) or find_kept(state, state["current"])
        runner = runner_for(store, release)
        status = runner.status()
        if not proven or not status.running or not runner.owns_port(status):
            continue
        probe = proven["probe"].copy()
        probe["request_timeout"] = min(probe["request_timeout"], patience or probe["request_timeout"])
        key, model = Secrets(store, name).api_key(release), state.get("model") or probe["model"]
        outcome = try_generation(runner, release, probe, key, model, metrics).outcome
        if outcome in ("generates", "busy"):
            return "generates"
        return "unsure" if outcome == "occupied" else "mute"
    return "mute"


def contact(call: Call, store: Store, name: str, only_if_serving: bool) -> Contact | None:
    """Says what a gateway has to know of the release that runs now. None if it takes no requests."""
    state = store.find_state(name)
    if not state or not state["current"]:
        return None
    release, probe = store.current_release(state), kept(state, state["current"])["probe"]
    if is_follower(release):
        return None
    key = Secrets(store, name).api_key(release)
    if only_if_serving and (state["pending"] or Server(release, probe, key).health() != 200):
        return None
    return {
        "slot": release["slot"],
        "bind": release["bind"],
        "port": release["port"],
        "probe": probe,
        "key": key,
        "withdrawn": os.path.exists(store.withdrawn_mark(name)),
    }


def mark_withdrawn(call: Call, store: Store, name: str, withdrawn: bool) -> None:
    """Remembers whether an outside load balancer is still to be told that this replica is back."""
    if withdrawn:
        disk.write(store.withdrawn_mark(name), disk.File(""))
    else:
        disk.delete(store.withdrawn_mark(name))
