"""Renders SGLang's router for a gateway, and the flags of the prefill and decode replicas behind one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from infdeploy.engines.flag_order import FlagOrder
from infdeploy.hostside.shared.layout import Layout
from infdeploy.planning.release import digest
from infdeploy.planning.rendering.role_files import RoleFiles, runtime_sources
from infdeploy.project.model.gateway import Gateway
from infdeploy.project.model.service import Service

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import Install, Pairing, StoredRouter

PROGRAM = "sglang-router"
_DEFAULT_INSTALL: Install = {"pip": ["sglang-router==0.3.2"]}
_STOP_SECONDS = 10
NO_RETRIES = "disable-retries"
# The router would send a request that crashed one replica on to four more. It cannot be told to retry only a refused
# connection, so it has to notice a dead replica quickly.
_WITHOUT_RETRIES = {NO_RETRIES: True, "health-check-interval-secs": 1, "health-failure-threshold": 1}


def render_router(
    gateway: Gateway,
    name: str,
    prefill: str | None,
    programs: Mapping[str, str | None],
    context: Mapping[str, object],
    layout: Layout,
    roles: RoleFiles,
    deployed_command: Sequence[str],
    retries: bool = False,
) -> tuple[StoredRouter, dict[str, str]]:
    """Returns what the host stores of a router, and its files.

    `name` is the gateway's, and `prefill` is that of its prefill list. With `retries`, the router is as the first
    released infdeploy started it.
    """
    router = gateway.router
    assert router
    own, runtime = (
        name.removesuffix("gateway") + "router",
        "supervisor" if gateway.runtime == "supervisor" else "systemd",
    )
    found = programs[router.executable or PROGRAM]
    install = router.install or (None if router.executable or found else _DEFAULT_INSTALL)
    environment = layout.environment(digest(install)) if install else None
    program = f"{environment}/bin/{PROGRAM}" if environment else found or router.executable
    settings = {
        "policy": "cache_aware",
        "pd-disaggregation": bool(prefill),
        "request-timeout-secs": math.ceil(gateway.timeout),
        # SGLang's health route generates a token, and may take twenty seconds over it.
        "health-check-timeout-secs": 30,
        "health-check-interval-secs": 5,
        "health-check-endpoint": router.health_endpoint,
        "health-success-threshold": 1,
        # It takes a client's mistakes for a replica's failures, and would shut everyone out for a minute.
        "disable-circuit-breaker": True,
        "worker-startup-timeout-secs": 30,
        # HAProxy has let the open requests end by then.
        "shutdown-grace-period-secs": 1,
        "log-level": "warn",
        **({} if retries else _WITHOUT_RETRIES),
        **router.args,
    }
    wrapper = [programs["python3"] or "/usr/bin/python3", "-I", f"{layout.replica(own)}/keeper.py"]
    command = [program or PROGRAM, "launch", *_words(settings)]
    if FlagOrder({f"--{flag}": flag for flag in settings}).is_same(command, deployed_command):
        command = list(deployed_command)
    argv = [
        *wrapper,
        f"{layout.gateway_folder(name)}/workers.json",
        str(router.port),
        str(router.metrics_port),
        *command,
    ]
    values = {**context, "name": own, "argv": argv, "stop_seconds": _STOP_SECONDS}
    values |= {"launcher": layout.launcher(own), "log_file": layout.program_log(own)}
    sources = {**runtime_sources(layout, own, runtime), wrapper[-1]: "keeper.py"}
    files = {path: roles.render(f"sglang-router/{source}", values) for path, source in sources.items()}
    described: StoredRouter = {
        "name": own,
        "runtime": runtime,
        "image": None,
        "prefill": prefill,
        "keeper": wrapper,
        "command": command,
        "port": router.port,
        "metrics_port": router.metrics_port,
        "install": install,
        "environment": environment,
    }
    return described, files


def _words(settings: Mapping[str, object]) -> Iterator[str]:
    for flag, value in settings.items():
        if value is not None and value is not False:
            yield f"--{flag}"
            if value is not True:
                yield from map(str, value if isinstance(value, list) else [value])


def pairing_of(pairing: Pairing | None, slot: int) -> Pairing | None:
    """Returns a service's pairing for one of its replicas, each of which has its own bootstrap port."""
    if pairing and "bootstrap_port" in pairing:
        return {**pairing, "bootstrap_port": pairing["bootstrap_port"] + slot}
    return pairing


def with_side(argv: Sequence[str], service: Service, slot: int, before: int) -> list[str]:
    """Sets the flags of a prefill or decode replica. Those that `argv` lacks go ahead of its last `before` words."""
    words, flags = list(argv), service.engine.disaggregation
    pairing = pairing_of(service.probe.pairing, slot)
    if not pairing:
        return words
    assert flags
    values = {f"--{flags['mode_flag']}": pairing["side"]}
    if "bootstrap_port" in pairing:
        values[f"--{flags['bootstrap_port_flag']}"] = str(pairing["bootstrap_port"])
    for flag, value in values.items():
        if flag in words:
            at = words.index(flag)
            words[at : at + 2] = flag, value
        else:
            at = len(words) - before
            words[at:at] = flag, value
    return words
