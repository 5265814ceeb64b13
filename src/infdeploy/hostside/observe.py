"""Everything that the planner needs to know of a host, in one call that changes nothing."""

from __future__ import annotations

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

from . import accounts, disk, gateway_calls, gpus, machine, processes, staging, versions
from .calls import Call, HostError, Json
from .layout import API_KEY, expand_home
from .probe import Server
from .runtimes import runner_for
from .secrets import Secrets, fingerprint
from .store import Store, probe_of
from .weights import lost_models

_HEALTH_TIMEOUT = 25
_PORTS_PER_SERVICE = 256


def observe(call: Call, store: Store, needs: Json, nonce: str, holder: str | None = None) -> Json:
    """With a `holder`, the host is locked first, so that what is seen stays true."""
    store.check_format()
    if holder:
        store.lock(holder)
    with ThreadPoolExecutor(16) as pool:
        gpu_facts = pool.submit(gpus.observe) if needs["gpus"] else None
        docker_facts = pool.submit(_docker, needs["images"]) if needs["docker"] else None
        replicas = list(pool.map(lambda state: _replica(store, state, nonce), store.states()))
    return {
        "root": store.root,
        "privileged": os.geteuid() == 0,
        "login": accounts.login(),
        "systemd": os.path.isdir("/run/systemd/system"),
        "supervisor": staging.supervisor_version(store),
        "machine": machine.observe(expand_home(needs["model_cache"] or store.models, accounts.login()[1])),
        "gpus": gpu_facts.result() if gpu_facts else {"gpus": [], "problem": None},
        "docker": docker_facts.result() if docker_facts else None,
        "programs": [[name, path, shutil.which(name, path=path)] for name, path in needs["programs"]],
        "engine_versions": {service: versions.installed(*query) for service, query in needs["engines"].items()},
        "accounts": {account: _ids(account) for account in needs["accounts"]},
        "bundles": [digest for digest in needs["bundles"] if os.path.isdir(store.bundle(digest))],
        "listeners": _foreign_listeners(needs["ports"], replicas),
        "replicas": replicas,
        "gateways": gateway_calls.observe(store, needs["gateways"], nonce),
    }


def _docker(references: list[str]) -> Json:
    from . import docker

    return docker.observe(references)


def _replica(store: Store, state: Json, nonce: str) -> Json:
    seen: Json = {"state": state, "release": None, "running": False}
    installed = store.installed(state)
    if not installed:
        return seen
    release = installed[0]
    runner, secrets = runner_for(store, release), Secrets(store, state["name"])
    probe = probe_of(state, release["id"])
    names = [*release["secrets"], *([API_KEY] if release["api_key"] else [])]
    files = {**{path: disk.File(text) for path, text in release["files"].items()}, **secrets.files(release)}
    seen.update(
        release=release,
        probe=probe,
        lost_models=lost_models(release),
        secrets={name: fingerprint(nonce, secrets.values.get(name, "")) for name in names},
        edited=sorted(path for path, file in files.items() if not disk.is_intact(path, file)),
    )
    # A runtime that is down leaves its replicas not running; the other facts say why.
    with contextlib.suppress(HostError):
        status = runner.status()
        owns_port = status.running and runner.owns_port(status)
        server = Server(release, probe, secrets.api_key(release))
        seen.update(
            running=status.running,
            starts_at_boot=status.starts_at_boot,
            overrides=status.overrides,
            # Docker holds a container's port while the server inside is still loading.
            holds_port=owns_port or (status.running and bool(release["image"])),
            answering=owns_port and bool(probe) and server.health(_HEALTH_TIMEOUT) == 200,
        )
    return seen


def _foreign_listeners(first_ports: list[int], replicas: list[Json]) -> list[Json]:
    ours = {seen["release"]["port"] for seen in replicas if seen.get("holds_port")}
    found = [
        listener
        for listener in processes.listeners()
        if listener.port not in ours and any(0 <= listener.port - port < _PORTS_PER_SERVICE for port in first_ports)
    ]
    holders = processes.describe_holders(found) if found else {}
    return [{"address": found.address, "port": found.port, "holder": holder} for found, holder in holders.items()]


def _ids(account: str) -> tuple[int, int] | None:
    with contextlib.suppress(HostError):
        return accounts.ids(account)
    return None
