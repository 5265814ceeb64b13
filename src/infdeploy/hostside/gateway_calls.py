"""What the operator asks of a host's gateways."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import shutil
import socket
import threading
import time
from collections import defaultdict

from . import commands, disk, haproxy, processes, staging
from .calls import Call, HostError, Json
from .gateway import Gateway
from .secrets import fingerprint
from .store import Store

_REACH_TIMEOUT = 5
_UP_TIMEOUT = 40
# The replicas of one batch leave and return at the same time.
_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


def observe(store: Store, needs: Json, nonce: str) -> Json:
    found = [listener for listener in processes.listeners() if listener.port in needs["ports"]]
    holders = processes.describe_holders(found) if found else {}
    return {
        "deployed": [_seen(Gateway(store, record), nonce) for record in store.gateways()],
        "programs": {name: shutil.which(name) for name in needs["programs"]},
        "listeners": [[one.address, one.port, holder] for one, holder in holders.items()],
        "address": needs["address"],
        "own_address": _own_address(needs["address"]) if needs["binds_address"] else None,
        "withdrawn": [name for name in store.names() if os.path.exists(store.withdrawn_mark(name))],
    }


def stage_gateway(
    call: Call, store: Store, release: Json, keys: list[str], pem: str | None, supervisor: Json | None
) -> Json:
    """Has this host's own HAProxy judge the configuration, while the one before it still serves."""
    if not processes.can_bind(release["bind"]):
        fix = "set `gateway.bind` to one of the host's addresses, or to 0.0.0.0"
        raise HostError("bad-bind", f"{release['bind']} is not an address of this host", fix)
    gateway = Gateway(store, {"name": release["name"], "release": release, "keys": keys, "pem": pem, "members": {}})
    staging.ensure_supervisor(store, supervisor)
    trial = f"{store.root}/.trial-{release['name']}"
    program = [release["program"], "-c", "-f", haproxy.CONFIG]
    argv = ["sh", "-c", 'cd "$0" && exec "$@"', trial, *program]
    if release["image"]:
        from . import docker

        docker.ensure_image(call, release["image"], None)
        options = ["--rm", "--network=none", "--user=0:0", f"--volume={trial}:/trial", "--workdir=/trial"]
        argv = ["docker", "run", *options, f"--entrypoint={program[0]}", release["image"], *program[1:]]
    try:
        disk.make_folder(trial, 0o700)
        for path, file in gateway.private_files(trial).items():
            disk.write(path, file)
        status, output = commands.run(argv, 120)
    finally:
        shutil.rmtree(trial, ignore_errors=True)
    if status:
        fix = "it has to be version 2.6 or newer, built with OpenSSL; its output says more"
        raise HostError("gateway-refused", "HAProxy refuses the configuration", fix, [*map(gateway.redactor(), output)])
    return {}


def apply_gateway(
    call: Call, store: Store, release: Json, keys: list[str], pem: str | None, source: str, run: Json
) -> Json:
    """Creates or changes a gateway, and keeps its members. If the change does not take, what was there returns."""
    name = release["name"]
    with _locks[name]:
        before = store.gateway(name)
        record = {"name": name, "members": {}, "created": time.time(), **before}
        new = Gateway(store, {**record, "release": release, "keys": keys, "pem": pem, "source": source})
        old = Gateway(store, before) if before else None
        backups = [store.back_up(path, name, run["run"]) for path in (_edited(old) if old else ())]
        try:
            _change(call, old, new)
        except (HostError, OSError):
            with contextlib.suppress(HostError, OSError):
                if old:
                    _change(call, new, old)
                else:
                    new.take_down()
                    shutil.rmtree(store.replica(name))
            store.record(run, release, "gateway", "failed", release["id"])
            raise
    store.record(run, release, "gateway", "done", release["id"])
    return {"backups": backups}


def remove_gateway(call: Call, store: Store, name: str, run: Json) -> Json:
    with _locks[name]:
        if record := store.gateway(name):
            call.progress("stopping")
            Gateway(store, record).take_down()
            shutil.rmtree(store.replica(name))
            store.record(run, record["release"], "remove", "done")
    return {}


def withdraw(call: Call, store: Store, name: str, members: list[str], needs_another: bool) -> Json:
    """Sends these replicas no more requests."""
    with _locks[name]:
        gateway = Gateway(store, store.gateway(name))
        if gateway.record["members"].keys().isdisjoint(members):
            return {}
        if needs_another and gateway.master.version():
            ready = {member for member, server in gateway.master.servers().items() if server.is_up}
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
    gateway, deadline = Gateway(store, store.gateway(name)), time.monotonic() + timeout
    count = reported = 0
    while not call.operator_gone.is_set():
        try:
            with _locks[name]:
                count = gateway.master.open_requests(members)
        except OSError:
            count = max(count, 1) if gateway.runner.status().running else 0
        if not count or time.monotonic() > deadline:
            break
        if count != reported:
            call.progress("draining", f"requests still running: {count}")
        reported = count
        time.sleep(0.05)
    return {"open": count}


def admit(call: Call, store: Store, name: str, members: dict[str, Json | None]) -> Json:
    """Adds or returns these replicas, and forgets those that are None."""
    joining = {key: {**one, "address": _reach(one), "out": False} for key, one in members.items() if one}
    with _locks[name]:
        gateway = Gateway(store, store.gateway(name))
        staying = {key: one for key, one in gateway.record["members"].items() if key not in members}
        gateway.record["members"] = {**staying, **joining}
        try:
            gateway.save()
        except OSError:
            # A full disk is no reason to keep a replica idle.
            if gateway.is_loaded():
                gateway.apply_drains()
            raise
        gateway.settle()
        deadline = time.monotonic() + _UP_TIMEOUT
        while gateway.master.version() and (down := _not_up(gateway, joining)):
            if time.monotonic() > deadline:
                message = f"HAProxy's health check fails for {', '.join(down)}"
                raise HostError("gateway-failed", message, "look at the gateway's log")
            time.sleep(0.05)
    return {}


def _not_up(gateway: Gateway, members: Json) -> list[str]:
    return [name for name, server in gateway.master.servers().items() if name in members and not server.is_up]


def _change(call: Call, old: Gateway | None, new: Gateway) -> None:
    files = new.runtime_files()
    is_same_program = old and old.runtime_files() == files and all(disk.is_intact(*item) for item in files.items())
    if is_same_program and new.master.version() and new.runner.status().starts_at_boot:
        call.progress("reloading")
        new.save()
        new.settle()
        return
    if old:
        call.progress("stopping")
        if old.runtime_files().keys() == files.keys():
            old.runner.halt()
        else:
            old.take_down()
    call.progress("starting")
    new.save()
    new.start()


def _edited(gateway: Gateway) -> list[str]:
    files = {**gateway.runtime_files(), **gateway.private_files(gateway.folder)}
    return [path for path, file in files.items() if os.path.isfile(path) and not disk.is_intact(path, file)]


def _seen(gateway: Gateway, nonce: str) -> Json:
    record, servers, running, starts_at_boot = gateway.record, {}, False, False
    with contextlib.suppress(HostError, OSError):
        starts_at_boot = gateway.runner.status().starts_at_boot
        servers, running = gateway.master.servers(), True
    files = {**gateway.runtime_files(), **gateway.private_files(gateway.folder)}
    return {
        "release": record["release"],
        "source": record["source"],
        "running": running,
        "intact": starts_at_boot and gateway.is_loaded() and all(disk.is_intact(*item) for item in files.items()),
        "keys": [fingerprint(nonce, key) for key in record["keys"]],
        "pem": record["pem"] and fingerprint(nonce, record["pem"]),
        "members": {
            name: {
                **member,
                "key": member["key"] and fingerprint(nonce, member["key"]),
                "out": member["out"] or (name in servers and servers[name].is_out),
            }
            for name, member in record["members"].items()
        },
    }


def _reach(member: Json) -> str:
    """The IP address at which the replica takes connections from here. A firewall shows now, not to clients."""
    try:
        with socket.create_connection((member["target"], member["port"]), _REACH_TIMEOUT) as connection:
            return str(connection.getpeername()[0])
    except OSError as error:
        message = f"the gateway cannot reach {member['target']} port {member['port']}: {error}"
        raise HostError("gateway-unreachable", message, "open that port to it, or set infdeploy_address") from None


def _own_address(name: str) -> str | None:
    """None if the name stands for none of this host's interfaces, as behind NAT."""
    with contextlib.suppress(OSError, UnicodeError):
        for address in sorted(
            {str(found[4][0]) for found in socket.getaddrinfo(name, None)}, key=lambda a: (":" in a, a)
        ):
            is_loopback = ipaddress.ip_address(address.partition("%")[0]).is_loopback
            # Debian maps a host's own name to 127.0.1.1, which is of no use to others.
            if (address == name or not is_loopback) and processes.can_bind(address):
                return address
    return None
