"""Renders the release for one gateway on one host."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from infdeploy.hostside.shared.addresses import haproxy_address, reachable_locally
from infdeploy.hostside.shared.layout import HAPROXY_ARGUMENTS, LATER_GATEWAY_KEYS, Layout
from infdeploy.planning.facts.gateway import GatewayRelease
from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.release import digest, qualified
from infdeploy.planning.rendering.role_files import RoleFiles, runtime_sources
from infdeploy.planning.rendering.router import PROGRAM, render_router
from infdeploy.project.model.gateway import Door, Gateway
from infdeploy.project.model.host import Host

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import StoredDoor

DEFAULT_IMAGE = "haproxy:3.2"
# How long open requests may take when HAProxy itself has to stop.
_STOP_SECONDS = 300
_RETRY_AFTER_SECONDS = 10
_DOOR_SCRIPTS = ["model_name.lua", "token_counts.lua", "usage.lua", "door.lua"]


def gateway_name(service: str, namespace: str | None) -> str:
    return f"infdeploy-{qualified(service, namespace)}-gateway"


def haproxy_arguments(gateway: Gateway) -> tuple[str, ...]:
    # HAProxy 2.6 would otherwise map and unmap each of a door's large buffers for every request.
    return (*HAPROXY_ARGUMENTS, "-dMglobal") if gateway.door else HAPROXY_ARGUMENTS


def find_program(name: str, facts: HostFacts) -> str | None:
    if facts.gateways.programs is None:
        return name if name.startswith("/") else f"/usr/{'sbin' if name == 'haproxy' else 'bin'}/{name}"
    return facts.gateways.programs.get(name)


def render_gateway(
    gateway: Gateway, host: Host, facts: HostFacts, old: GatewayRelease | None, roles: RoleFiles
) -> GatewayRelease:
    layout, name = Layout(facts.root), gateway_name(gateway.service, host.namespace)
    image, wanted = _image(gateway, facts, old), gateway.executable or "haproxy"
    release = GatewayRelease(
        name=name,
        service=gateway.service,
        namespace=host.namespace,
        runtime="systemd" if gateway.runtime == "compose" and not image else gateway.runtime,
        image=image,
        program=wanted if image else find_program(wanted, facts) or wanted,
        bind=gateway.bind,
        port=gateway.port,
        tls=bool(gateway.tls),
        checks_key=bool(gateway.client_keys) or gateway.is_inner,
        paths=list(gateway.paths),
        timeout=gateway.timeout,
        cors=list(gateway.cors),
        hold=gateway.hold,
        max_held=gateway.max_held if gateway.hold else 0,
        metrics_port=gateway.metrics_port,
        metrics_bind=gateway.metrics_bind if gateway.metrics_port else None,
        affinity=gateway.affinity,
        door=_stored_door(gateway.door) if gateway.door else None,
        is_behind_door=gateway.is_behind_door and not gateway.feeds,
        is_inner=gateway.is_inner,
    )
    if gateway.feeds:
        return _named(replace(release, image=None, program="", feeds=gateway_name(gateway.feeds, host.namespace)))
    context = {
        **vars(release),
        "address": haproxy_address(gateway.bind, gateway.port),
        "own_address": haproxy_address(reachable_locally(gateway.bind), gateway.port),
        "metrics_address": gateway.metrics_port and haproxy_address(gateway.metrics_bind, gateway.metrics_port),
        "hold_ms": round(gateway.hold * 1000),
        "retry_after": _RETRY_AFTER_SECONDS,
        "timeout_ms": max(round(gateway.timeout * 1000), 1),
        "argv": [release.program, *haproxy_arguments(gateway)],
        "folder": layout.gateway_folder(name),
        "docker": find_program("docker", facts) or "docker",
        "privileged": facts.privileged,
        "stop_seconds": _STOP_SECONDS,
        "launcher": layout.launcher(name),
        "log_file": layout.program_log(name),
    }
    sources = runtime_sources(layout, name, release.runtime)
    files = {path: roles.render(f"haproxy/{source}", context) for path, source in sources.items()}
    if gateway.router:
        prefill = gateway.router.prefill and gateway_name(gateway.router.prefill, host.namespace)
        programs = {one: find_program(one, facts) for one in gateway.programs}
        # Installing one later restarts nothing.
        if old and old.router and old.router["install"]:
            programs[PROGRAM] = None
        running = old.router["command"] if old and old.router else ()
        render = partial(render_router, gateway, name, prefill, programs, context, layout, roles, running)
        router, own = render(retries=True)
        # A router takes new flags only by a restart, so one that still retries is left until it has to restart anyway.
        if not old or old.files != {**files, **own}:
            router, own = render()
        release, files = replace(release, router=router), {**files, **own}
    config = roles.render("haproxy/door.cfg.j2" if gateway.door else "haproxy/haproxy.cfg.j2", context)
    loaded = _DOOR_SCRIPTS if gateway.door else ["ejection.lua", *(["hold.lua"] if gateway.hold else [])]
    scripts = {script: roles.render(f"haproxy/{script}", context) for script in loaded}
    return _named(replace(release, config=config, files=files, scripts=scripts))


def _stored_door(door: Door) -> StoredDoor:
    return {
        "format": 1,
        "models": {service: list(names) for service, names in door.models.items()},
        "keys": {
            key.name: {
                "services": list(key.services),
                "requests_per_minute": key.requests_per_minute,
                "max_concurrent": key.max_concurrent,
            }
            for key in door.keys
        },
        "max_body": door.max_body,
        "longest_hold_ms": round(door.longest_hold * 1000),
    }


def _named(release: GatewayRelease) -> GatewayRelease:
    # A gateway that has none of them keeps the id that it had before these fields existed.
    optional = ("router", "feeds", "scripts", *LATER_GATEWAY_KEYS)
    content = {key: value for key, value in vars(release).items() if value or key not in optional}
    return replace(release, id=digest(content)[:12])


def _image(gateway: Gateway, facts: HostFacts, old: GatewayRelease | None) -> str | None:
    """Chooses a gateway's image, or None for the host's own HAProxy, which is preferred as it needs no registry.

    A gateway that runs from the image keeps it, so installing HAProxy later restarts nothing.
    """
    if gateway.image or gateway.executable or gateway.runtime == "supervisor":
        return gateway.image
    needs_image = gateway.runtime == "compose" and (gateway.must_use_runtime or not facts.systemd)
    keeps_image = old is not None and old.image == DEFAULT_IMAGE
    # One that already runs on an old HAProxy has a role that suits it.
    is_too_old = facts.gateways.old_haproxy and (old is None or old.image)
    return DEFAULT_IMAGE if needs_image or keeps_image or is_too_old or not find_program("haproxy", facts) else None
