"""Everything that the planner needs to know of a host, in one call that changes nothing."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from ..downloads.weights import lost_models
from ..gateway import facts
from ..gpus import nvidia_smi
from ..probing import process_drift
from ..probing.server import Server
from ..runtimes import runner_for
from ..shared.layout import API_KEY, INTERNAL_PORTS, expand_home
from ..shared.redaction import fingerprint
from ..shared.wire import Call, HostError, Json
from ..staging import packages
from ..state import file_drift
from ..state.secrets import Secrets
from ..state.store import Store, find_kept, is_follower
from ..system import accounts, commands, disk, machine, network, processes
from ..system.threads import meanwhile
from . import versions

if TYPE_CHECKING:
    from ..shared.records import ReplicaState, StoredRelease

_HEALTH_TIMEOUT = 25
_PORTS_PER_SERVICE = 256
# Until then a process that does not listen yet may still be the shell that starts it.
_LAUNCH_SECONDS = 5


def observe(
    call: Call, store: Store, needs: Json, nonce: str, holder: str | None = None, patience: float | None = None
) -> Json:
    """With a `holder`, the host is locked first, so that what is seen stays true."""
    store.check_format()
    if holder:
        store.lock(holder)
    gpu_facts = meanwhile(nvidia_smi.observe) if needs["gpus"] else None
    docker_facts = meanwhile(_docker, needs["images"]) if needs["docker"] else None
    replicas = [wait() for wait in [meanwhile(_replica, store, state, nonce, patience) for state in store.states()]]
    cards = gpu_facts() if gpu_facts else {"gpus": [], "problem": None}
    placed = [(seen["release"], seen["launch"], seen.pop("pids", set())) for seen in replicas if seen["release"]]
    strangers = process_drift.strangers(placed, cards["gpus"])
    for card in cards["gpus"]:
        del card["holders"]
        card["strangers"] = strangers.get(card["index"], [])
    listeners = processes.listeners()
    return {
        "root": store.root,
        "privileged": os.geteuid() == 0,
        "login": accounts.login(),
        "systemd": os.path.isdir("/run/systemd/system"),
        "supervisor": store.supervisor_version(),
        "machine": machine.observe(expand_home(needs["model_cache"] or store.models, accounts.login()[1])),
        "gpus": cards,
        "docker": docker_facts() if docker_facts else None,
        "programs": [[name, path, commands.which(name, path=path)] for name, path in needs["programs"]],
        "engine_versions": {service: versions.installed(*query) for service, query in needs["engines"].items()},
        "accounts": {account: _ids(account) for account in needs["accounts"]},
        "bundles": [digest for digest in needs["bundles"] if os.path.isdir(store.bundle(digest))],
        "listeners": _foreign_listeners(listeners, needs["ports"], replicas),
        "busy_internal_ports": [one.port for one in listeners if one.port in INTERNAL_PORTS],
        "replicas": replicas,
        "network": network.observe(needs["gateways"]["address"]) if needs.get("network") else None,
        "gateways": facts.observe(store, needs["gateways"], nonce),
    }


def _docker(references: list[str]) -> Json:
    from ..containers import docker

    return docker.observe(references)


def _replica(store: Store, state: ReplicaState, nonce: str, patience: float | None) -> Json:
    seen: Json = {"state": state, "release": None, "running": False}
    installed = store.installed(state)
    if not installed:
        return seen
    release = installed[0]
    runner, secrets = runner_for(store, release), Secrets(store, state["name"])
    probe = (find_kept(state, release["id"]) or {}).get("probe", {})
    names = [*release["secrets"], *([API_KEY] if release["api_key"] else [])]
    files = {**{path: disk.File(text) for path, text in release["files"].items()}, **secrets.files(release)}
    launch = (find_kept(state, release["id"]) or {}).get("launch", {})
    redact = secrets.redactor()
    found = [*file_drift.of_files(files, redact), *_of_environment(release)]
    seen.update(
        release=release,
        launch=launch,
        deviations=found,
        probe=probe,
        lost_models=lost_models(release),
        secrets={name: fingerprint(nonce, secrets.values.get(name, "")) for name in names},
    )
    # A runtime that is down leaves its replicas not running; the other facts say why.
    with contextlib.suppress(HostError):
        status = runner.status()
        owns_port = status.running and runner.owns_port(status)
        server = Server(release, probe, secrets.api_key(release))
        seen.update(
            running=status.running,
            starts_at_boot=status.starts_at_boot,
            incarnation=status.incarnation,
            is_masked=status.is_masked,
            pids=set(runner.pids(status)) if status.running and release["gpus"] else set(),
            # Docker holds a container's port while the server inside is still loading.
            holds_port=owns_port or (status.running and bool(release["image"])),
            answering=owns_port
            and bool(probe)
            and not is_follower(release)
            and server.health(min(patience or _HEALTH_TIMEOUT, _HEALTH_TIMEOUT)) == 200,
        )
        found += file_drift.of_overrides(status.overrides, redact)
        if status.running and (owns_port or processes.age(status.pid) > _LAUNCH_SECONDS):
            found += process_drift.of_process(runner, status, secrets, launch)
        if seen["answering"]:
            found += process_drift.of_model(server, launch)
    return seen


def _of_environment(release: StoredRelease) -> list[Json]:
    folder = release["environment"]
    try:
        changed = packages.changed(folder) if folder and not release["image"] else {}
    except (OSError, HostError):
        return [file_drift.deviation("package", folder, "present", "deleted or broken")]
    return [
        file_drift.deviation("package", f"the package {name}", *(version or "not installed" for version in versions))
        for name, versions in changed.items()
    ]


def _foreign_listeners(listeners: list[processes.Listener], first_ports: list[int], replicas: list[Json]) -> list[Json]:
    ours = {seen["release"]["port"] for seen in replicas if seen.get("holds_port")}
    found = [
        listener
        for listener in listeners
        if listener.port not in ours and any(0 <= listener.port - port < _PORTS_PER_SERVICE for port in first_ports)
    ]
    holders = processes.describe_holders(found) if found else {}
    return [{"address": found.address, "port": found.port, "holder": holder} for found, holder in holders.items()]


def _ids(account: str) -> tuple[int, int] | None:
    with contextlib.suppress(HostError):
        return accounts.ids(account)
    return None
