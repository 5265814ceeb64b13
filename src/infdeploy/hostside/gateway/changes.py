"""What the operator asks of a host's gateways."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import threading
import time
from collections import defaultdict
from typing import TYPE_CHECKING

from ..shared.wire import Call, HostError, Json
from ..state import overrides
from ..state.store import Store
from ..system import disk
from .proxy import Gateway, gateway_of

if TYPE_CHECKING:
    from ..shared.records import Run, StoredGatewayRelease, StoredMember

_REACH_TIMEOUT = 5
_UP_TIMEOUT = 40
# The replicas of one batch leave and return at the same time.
_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


def apply_gateway(
    call: Call,
    store: Store,
    release: StoredGatewayRelease,
    keys: list[str],
    pem: str | None,
    source: str,
    run: Run,
    force: bool,
) -> Json:
    """Creates or changes a gateway, and keeps its members. If the change does not take, what was there returns."""
    name = release["name"]
    with _locks[release.get("feeds") or name]:
        before = store.find_gateway(name) or {}
        record = {"name": name, "members": {}, "created": time.time(), **before}
        # Keys that a later infdeploy stored are kept.
        release = {**before.get("release", {}), **release}
        if not release["cors"]:
            # The first released infdeploy cannot read a record that has this key, and a colleague may still run it.
            del release["cors"]
        new = gateway_of(store, {**record, "release": release, "keys": keys, "pem": pem, "source": source})
        old = gateway_of(store, before) if before else None
        backups = [store.back_up(path, name, run["run"]) for path in (_edited(old) if old else ())]
        copies = overrides.set_aside(store, old.status().overrides, name, run["run"]) if old and force else {}
        try:
            _change(call, old, new, must_restart=bool(copies))
        except (HostError, OSError):
            overrides.bring_back(copies)
            with contextlib.suppress(HostError, OSError):
                if old:
                    _change(call, new, old, must_restart=bool(copies))
                else:
                    new.take_down()
                    shutil.rmtree(store.replica(name))
            store.record(run, release, "gateway", "failed", release["id"])
            raise
    store.record(run, release, "gateway", "done", release["id"])
    return {"backups": [*backups, *copies.values()]}


def remove_gateway(call: Call, store: Store, name: str, run: Run) -> Json:
    with _lock(store, name):
        if record := (store.find_gateway(name) or {}):
            call.progress("stopping")
            gateway_of(store, record).take_down()
            shutil.rmtree(store.replica(name))
            store.record(run, record["release"], "remove", "done")
    return {}


def withdraw(call: Call, store: Store, name: str, members: list[str], needs_another: bool) -> Json:
    """Sends these replicas no more requests."""
    with _lock(store, name):
        gateway = gateway_of(store, (store.find_gateway(name) or {}))
        if gateway.record["members"].keys().isdisjoint(members):
            return {}
        if needs_another and gateway.is_serving():
            ready = {member for member, server in gateway.servers().items() if server.is_up}
            if ready and ready <= set(members):
                fix = "run the command again: replicas that are down go first"
                raise HostError("last-healthy", "no other replica is ready any more, so this one was left serving", fix)
        for member in gateway.record["members"].keys() & members:
            gateway.record["members"][member]["out"] = True
        gateway.save()
        gateway.settle()
    return {}


def await_idle(call: Call, store: Store, name: str, members: list[str], timeout: float) -> Json:
    """`open` is the number of requests that outlasted the timeout."""
    gateway, deadline = gateway_of(store, (store.find_gateway(name) or {})), time.monotonic() + timeout
    count = reported = 0
    counter = None
    while not call.operator_gone.is_set():
        try:
            with _lock(store, name):
                counter = counter or gateway.open_requests(members)
                count = counter()
        except OSError:
            count = max(count, 1) if gateway.status().running else 0
        if not count or time.monotonic() > deadline:
            break
        if count != reported:
            call.progress("draining", f"requests still running: {count}")
        reported = count
        time.sleep(0.05)
    return {"open": count}


def admit(call: Call, store: Store, name: str, members: dict[str, Json | None], is_proven: bool = False) -> Json:
    """Adds or returns these replicas, and forgets those that are None."""
    joining = {key: {**one, "address": _reach(one), "out": False} for key, one in members.items() if one}
    with _lock(store, name):
        gateway = gateway_of(store, (store.find_gateway(name) or {}))
        gateway.prove({} if is_proven else joining)
        staying = {key: one for key, one in gateway.record["members"].items() if key not in members}
        for key, member in joining.items():
            # Keys that a later infdeploy stored are kept.
            earlier = gateway.record["members"].get(key, {})
            staying[key] = {**{field: earlier[field] for field in earlier if field != "is_unproven"}, **member}
        gateway.record["members"] = staying
        try:
            gateway.save()
        except OSError:
            # A full disk is no reason to keep a replica idle.
            if gateway.is_loaded():
                gateway.apply_drains()
            raise
        gateway.settle()
        deadline = time.monotonic() + _UP_TIMEOUT
        while gateway.is_serving() and (down := gateway.not_up(joining)):
            if time.monotonic() > deadline:
                message = f"the gateway's health check fails for {', '.join(down)}"
                raise HostError("gateway-failed", message, "look at the gateway's log")
            time.sleep(0.05)
    return {}


def _lock(store: Store, name: str) -> threading.Lock:
    """A prefill service's list changes its decode service's gateway."""
    return _locks[(store.find_gateway(name) or {}).get("release", {}).get("feeds") or name]


def _change(call: Call, old: Gateway | None, new: Gateway, must_restart: bool) -> None:
    files = new.runtime_files()
    is_same_program = old and old.runtime_files() == files and all(disk.is_intact(*item) for item in files.items())
    if is_same_program and not must_restart and new.is_serving() and new.status().starts_at_boot:
        call.progress("reloading")
        new.save()
        # It may be running a configuration that was edited by hand, under the same version.
        new.settle(must_reload=True)
        return
    if old:
        call.progress("stopping")
        if old.runtime_files().keys() == files.keys():
            old.halt()
        else:
            old.take_down()
    call.progress("starting")
    new.save()
    new.start()


def _edited(gateway: Gateway) -> list[str]:
    files = {**gateway.runtime_files(), **gateway.private_files(gateway.folder)}
    return [path for path, file in files.items() if os.path.isfile(path) and not disk.is_intact(path, file)]


def _reach(member: StoredMember) -> str:
    """The IP address at which the replica takes connections from here. A firewall shows now, not to clients."""
    try:
        with socket.create_connection((member["target"], member["port"]), _REACH_TIMEOUT) as connection:
            return str(connection.getpeername()[0])
    except OSError as error:
        message = f"the gateway cannot reach {member['target']} port {member['port']}: {error}"
        raise HostError("gateway-unreachable", message, "open that port to it, or set infdeploy_address") from None
