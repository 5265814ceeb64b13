"""Changes what a replica runs. A switch that has begun commits or restores, with or without the operator."""

from __future__ import annotations

import contextlib
import os
import shutil
from typing import TYPE_CHECKING, Sequence

from ..downloads.weights import lost_models
from ..gpus import nvidia_smi
from ..probing import logs
from ..probing.server import Server
from ..runtimes import runner_for
from ..shared.inference import GENERATING
from ..shared.wire import Call, HostError, Json
from ..state import overrides
from ..state.secrets import Secrets
from ..state.store import Store, find_kept, is_follower, new_state
from ..system import disk, processes
from .readiness import Readiness
from .replica import Replica
from .speed_gate import SpeedGate

if TYPE_CHECKING:
    from ..shared.records import ReplicaState, Run, StoredProbe, StoredRelease


def switch(
    call: Call,
    store: Store,
    release: StoredRelease,
    probe: StoredProbe,
    secrets: dict[str, str],
    source: str,
    keep: int,
    run: Run,
    drain: float | None = None,
    judges_speed: bool = True,
    set_aside: Sequence[str] = (),
) -> Json:
    """Returns what the new server proved, or `error` and whether the old release is `restored`."""
    name = release["name"]
    state = store.find_state(name) or new_state(release, source)
    replica, previous_id = Replica(call, store, state, run), state["current"]
    previous = store.release(name, previous_id) if previous_id else None
    was_running = previous is not None and runner_for(store, previous).status().running
    check_it_can_start(store, state, release)
    store.add_release(release)
    replica.keep_hand_edits(release)
    is_another = previous_id != release["id"] or set_aside or replica.hand_edits
    fallback = previous if was_running and is_another else None
    replica.drain(probe["drain_timeout"] if drain is None else drain)
    gate = speed_gate_for(call, store, replica, fallback, probe) if fallback and judges_speed else None
    with contextlib.closing(replica.drafts):
        replica.prepare(release, fallback, secrets)
        store.record(run, state, "switch", "interrupted", release["id"], previous_id)
        with nvidia_smi.starting_on(release["gpus"]):
            copies = {}
            try:
                copies = overrides.set_aside(store, set_aside, name, run["run"])
                proof = replica.change_to(release, probe, gate)
                state["source"] = source
                replica.commit(release, probe, proof, keep)
            except (HostError, OSError) as caught:
                error = caught if isinstance(caught, HostError) else HostError.from_os_error(caught)
                overrides.bring_back(copies)
                restored = replica.restore(fallback)
                outcome = "rolled_back" if restored else "failed"
                store.record({**run, "cause": error.message}, state, "switch", outcome, release["id"], previous_id)
                return {"error": error.to_json(), "restored": restored, **replica.report}
    store.record(run, state, "switch", "done", release["id"], previous_id)
    replica.report["backups"] += copies.values()
    return {**proof, **replica.report}


def reinstate(call: Call, store: Store, name: str, release_id: str, run: Run, drain: float | None = None) -> Json:
    """Switches to a release that the host has kept: a rollback, or a restart if it is the current one."""
    state = store.find_state(name) or {}
    release, probe = store.release(name, release_id), (find_kept(state, release_id) or {}).get("probe", {})
    return switch(call, store, release, probe, {}, state["source"], len(state["releases"]), run, drain, False)


def verify(call: Call, store: Store, name: str, probe: StoredProbe | None, source: str) -> Json:
    """Proves a running server without touching it, and notes the probe and source that now apply to it."""
    state = store.find_state(name) or {}
    release = store.release(name, state["current"])
    if probe and not is_follower(release):
        runner, key = runner_for(store, release), Secrets(store, name).api_key(release)
        # It may be loading after a reboot. One that has had its time to load gets only a request's.
        timeout = max(probe["timeout"] - processes.age(runner.status().pid), probe["request_timeout"])
        try:
            proof = Readiness(call, runner, probe, key, state["created"]).wait(round(timeout, 1))
        except HostError as error:
            return {"error": logs.explained(error, runner, state["created"])[0].to_json()}
        state["model"] = proof["model"]
    if probe:
        entry = find_kept(state, release["id"]) or {}
        entry["probe"] = probe
        if release["gpus"] and nvidia_smi.last_seen_driver():
            entry.setdefault("launch", {})["driver"] = nvidia_smi.last_seen_driver()
    state["source"] = source
    store.save(state)
    return {"model": state["model"]}


def suspend(call: Call, store: Store, name: str, run: Run, drain: float | None = None) -> Json:
    """Takes a replica off its GPUs and port, and keeps all that `reinstate` needs to bring it back."""
    state = store.find_state(name) or {}
    report = _take_down(call, store, state, run, drain)
    store.record(run, state, "stop", "done", None, state["current"])
    return report


def remove(call: Call, store: Store, name: str, run: Run, drain: float | None = None) -> Json:
    """Weights, images, environments and compile caches stay."""
    state = store.find_state(name) or {}
    if not state:
        return {}
    report = _take_down(call, store, state, run, drain)
    # First, so that a power cut cannot leave a state whose releases are gone.
    disk.delete(store.state_file(name))
    shutil.rmtree(store.replica(name))
    store.record(run, state, "remove", "done", None, state["current"])
    return report


def contact(call: Call, store: Store, name: str, check: bool) -> Json:
    """What a gateway has to know of the release that runs now. With `check`, nothing unless that is serving."""
    state = store.find_state(name) or {}
    if not state or not state["current"]:
        return {}
    release, probe = store.release(name, state["current"]), (find_kept(state, state["current"]) or {}).get("probe", {})
    key = Secrets(store, name).api_key(release)
    if is_follower(release) or (check and (state["pending"] or Server(release, probe, key).health() != 200)):
        return {}
    place = {field: release[field] for field in ("slot", "bind", "port")}
    return {**place, "probe": probe, "key": key, "withdrawn": os.path.exists(store.withdrawn_mark(name))}


def mark_withdrawn(call: Call, store: Store, name: str, withdrawn: bool) -> Json:
    """Remembers that an outside load balancer is still to be told of this replica."""
    if withdrawn:
        disk.write(store.withdrawn_mark(name), disk.File(""))
    else:
        disk.delete(store.withdrawn_mark(name))
    return {}


def history(call: Call, store: Store) -> Json:
    kept = [store.release(state["name"], entry["id"]) for state in store.states() for entry in state["releases"]]
    return {"entries": store.history(), "kept": kept}


def check_it_can_start(store: Store, state: ReplicaState, release: StoredRelease) -> None:
    """A restart or a rollback stages nothing, so what it needs has to be there still."""
    name = release["name"]
    if not store.installed(state) and runner_for(store, release).status().running:
        message = f"{name} is running, and {store.root} has no record of it"
        raise HostError("name-taken", message, "if infdeploy_root was changed, run `down` with the old one first")
    lost = lost_models(release)
    if release["image"]:
        from ..containers import docker

        lost += [] if docker.image(release["image"]) else [release["image"]]
    if lost:
        raise HostError("not-staged", f"the host no longer has {', '.join(lost)}", "stage it again with `infdeploy up`")


def _take_down(call: Call, store: Store, state: ReplicaState, run: Run, drain: float | None) -> Json:
    replica = Replica(call, store, state, run)
    replica.keep_hand_edits()
    replica.drain(drain)
    replica.take_down()
    return replica.report


def speed_gate_for(
    call: Call, store: Store, replica: Replica, old: StoredRelease, probe: StoredProbe
) -> SpeedGate | None:
    state = store.state(old["name"])
    old_probe = (find_kept(state, old["id"]) or {}).get("probe", {})
    if probe["task"] not in GENERATING or old_probe["task"] not in GENERATING:
        return None
    gate = SpeedGate(call, probe["max_slowdown"])
    # After a switch that was cut short, what answers may be the new release already.
    if not state["pending"] and Server(old, old_probe, Secrets(store, old["name"]).api_key(old)).health() == 200:
        gate.measure_old(replica.measurer(old, old_probe, state["model"]))
    return gate
