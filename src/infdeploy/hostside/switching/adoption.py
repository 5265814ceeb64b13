"""Enters a hand-run server as a replica's first release, so that an ordinary switch replaces it."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
from typing import TYPE_CHECKING

from ..probing.server import NotYet, Server
from ..runtimes.by_hand import record_path
from ..shared.layout import API_KEY, BY_HAND
from ..shared.wire import Call, HostError
from ..state.secrets import Secrets
from ..state.store import Store, new_state
from ..system import disk, processes
from ..unmanaged import find
from ..unmanaged.restarters import program_of

if TYPE_CHECKING:
    from ..shared.shapes.records import KeptRelease, Run, StoredProbe, StoredRelease
    from ..shared.shapes.unmanaged import AdoptedProcess, AdoptedServer, UnmanagedServer

_HEALTH_ROUTES = ("/health", "/v1/models", "/")


def enrol(
    call: Call,
    store: Store,
    pid: int,
    release: StoredRelease,
    probe: StoredProbe,
    api_key: str | None,
    source: str,
    run: Run,
) -> None:
    """Records how to start a hand-run server again, and makes it the replica's current release."""
    name = release["name"]
    earlier = store.find_state(name)
    if earlier and earlier["current"]:
        # The reply to this very call was lost.
        return
    entry = next((one for one in find.servers(store) if (one["pid"], one["port"]) == (pid, release["port"])), None)
    if entry is None:
        raise HostError("server-gone", "the hand-run server has ended since it was seen", "run the command again")
    release, probe, model = _as_it_answers(call, release, probe, api_key)
    disk.write_json(record_path(store, name), _record(entry), 0o600)
    if release["api_key"] and api_key:
        secrets = Secrets(store, name)
        secrets.merge({API_KEY: api_key})
        for path, file in secrets.stored().items():
            disk.write(path, file)
    store.add_release(release)
    state = new_state(release, source)
    now = state["created"]
    kept: KeptRelease = {"id": release["id"], "probe": probe, "run": run["run"], "at": now, "first_at": now}
    store.save({**state, "releases": [kept], "current": release["id"], "model": model})


def disown(call: Call, store: Store, name: str) -> None:
    """Gives a server that was not replaced after all back to its owner. One that is down keeps its record."""
    state = store.find_state(name)
    if not state or not state["current"] or state["pending"]:
        return
    release = store.current_release(state)
    if release["runtime"] == BY_HAND and release["port"] in {one["port"] for one in find.servers(store)}:
        disk.delete(store.state_file(name))
        shutil.rmtree(store.replica(name))


def _as_it_answers(
    call: Call, release: StoredRelease, probe: StoredProbe, api_key: str | None
) -> tuple[StoredRelease, StoredProbe, str]:
    """Returns a release, a probe and a model that ask no more of the server than it can do now."""
    answering = (
        route
        for route in (probe["health_endpoint"], *_HEALTH_ROUTES)
        if Server(release, {**probe, "health_endpoint": route}, api_key).health() == 200
    )
    if not (route := next(answering, None)):
        fix = "wait until it has loaded, or stop it and deploy without --adopt"
        raise HostError("not-ready", "the hand-run server does not answer, so it is nothing to go back to", fix)
    probe = {**probe, "health_endpoint": route, "checks": [], "model_is_certain": False, "warmup_requests": 1}
    model, problem = probe["model"], ""
    if probe["task"] == "none":
        return release, probe, model
    for key in dict.fromkeys([None, api_key]):
        server = Server(release, probe, key)
        try:
            model = server.model_name()
            server.warm_up(model)
        except (HostError, NotYet) as error:
            problem = str(error).partition(":")[0]
        else:
            return {**release, "api_key": {"by_hand": "its own"} if key else None}, probe, model
    fix = "if that is for its key, clients will need the service's `api_key` from now on"
    call.warn(HostError("old-server-unproven", f"the hand-run server ran no request of ours ({problem})", fix))
    return release, {**probe, "task": "none"}, model


def _record(entry: UnmanagedServer) -> AdoptedServer:
    record: AdoptedServer = {"unit": None, "container": None, "process": None}
    if unit := entry["unit"]:
        record["unit"] = {
            **unit,
            "is_enabled": find.show_unit(unit, "UnitFileState")["UnitFileState"] == "enabled",
        }
    if entry["container"]:
        found = find.inspect_container(entry["container"])
        if not found:
            raise HostError("server-gone", "its container has ended since it was seen", "run the command again")
        policy = found["HostConfig"]["RestartPolicy"]
        retries = f":{policy['MaximumRetryCount']}" if policy.get("MaximumRetryCount") else ""
        # With --rm, stopping deletes the container, and these make it again.
        settings = {**found["Config"], "Image": found["Image"], "HostConfig": found["HostConfig"]}
        record["container"] = {
            "name": entry["name"],
            "tool": entry["container"]["tool"],
            "settings": settings,
            "restart": (policy["Name"] or "no") + retries,
        }
    elif not unit:
        record["process"] = _process(entry["pid"])
    return record


def _process(pid: int) -> AdoptedProcess:
    with open(f"/proc/{pid}/status") as stream:
        status = {key: value.split() for key, _, value in (line.partition(":") for line in stream)}
    log, limits = "", []
    with contextlib.suppress(OSError):
        log = os.readlink(f"/proc/{pid}/fd/1") if os.path.isfile(f"/proc/{pid}/fd/1") else ""
        limits = [(one, resource.prlimit(pid, one)) for one in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK)]
    return {
        "pid": pid,
        "identity": processes.identity(pid),
        "program": program_of(pid),
        "argv": find.argv_of(pid),
        "env": find.environment_of(pid),
        "workdir": os.readlink(f"/proc/{pid}/cwd"),
        "uid": int(status["Uid"][0]),
        "gid": int(status["Gid"][0]),
        "groups": [int(group) for group in status["Groups"]],
        "log": log,
        "limits": limits,
    }
