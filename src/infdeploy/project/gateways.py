"""Reads a service's `gateway` and `hooks`."""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import replace

from infdeploy.documents.schema import check
from infdeploy.documents.tree import Table
from infdeploy.engines.images import split_image
from infdeploy.findings import Findings
from infdeploy.project.model.gateway import Gateway
from infdeploy.project.model.host import Host
from infdeploy.project.model.service import Hooks, Service
from infdeploy.project.places import beside
from infdeploy.project.routing import as_side, can_pair, read_router, warn_if_unpaired
from infdeploy.project.secrets import SecretSource
from infdeploy.project.values import read_bind, seconds


def read_gateway(given: Table, host: Host, service: Service, findings: Findings) -> Gateway | None:
    """Reads the gateway on `host`. `given` has that host's variables filled in."""
    errors_before = findings.errors_reported
    keys: Table | None = check(given, "playbook", findings, origin=given.origin, pointer="/$defs/gateway")
    if keys is None:
        return None
    gateway = replace(
        read_listener(keys, service.name, host, findings),
        api_keys=service.api_keys,
        router=read_router(keys, service, findings),
        hold=seconds(keys.get("hold", 0)),
        max_held=keys.get("max_held", Gateway.max_held),
        affinity=keys.get("affinity", False),
    )
    check_gateway(keys, gateway, findings)
    return gateway if findings.errors_reported == errors_before else None


def read_listener(keys: Table, name: str, host: Host, findings: Findings) -> Gateway:
    """Reads the keys that a service's gateway and a front door both have."""
    return Gateway(
        service=name,
        origin=keys.origin_of("port"),
        port=keys.get("port", 8080),
        bind=read_bind(keys, findings, "0.0.0.0"),
        paths=tuple(keys.get("paths", ())),
        timeout=seconds(keys.get("timeout", 3600)),
        runtime=keys.get("runtime", host.runtime),
        image=keys.get("image"),
        executable=keys.get("executable"),
        must_use_runtime="runtime" in keys,
        api_keys=(),
        tls=tuple(_file_or_secret(keys["tls"], part) for part in ("cert", "key") if part in keys.get("tls", ())),
        cors=_origins(keys.get("cors", ())),
        metrics_port=keys.get("metrics_port"),
        metrics_bind=read_bind(keys, findings, key="metrics_bind"),
    )


def facing_gateways(service: Service, host: Host, gateway_hosts: Sequence[Host], findings: Findings) -> Service:
    """Returns the service with the `bind` that it needs on `host` for gateways on other machines to reach it."""
    elsewhere = [other.name for other in gateway_hosts if not host.is_same_machine(other)]
    if not elsewhere:
        return service
    if "bind" in service.origins:
        if ipaddress.ip_address(service.bind).is_loopback:
            message = f"the gateway on {elsewhere[0]} cannot reach {service.bind} on {host.name}"
            findings.error("bad-bind", message, "remove `bind`", service.origin_of("bind"))
        return service
    if host.login.local and not host.address:
        message = f"the gateway on {elsewhere[0]} has no address for {host.name}"
        findings.error("bad-bind", message, "set its infdeploy_address", service.origin_of("gateway"))
    if not service.api_key or service.engine.open_routes:
        how = f"through {', '.join(service.engine.open_routes)}" if service.api_key else "directly"
        message = f"the replicas of {service.name} listen for the gateway, and run inference {how} without a key"
        fix = "let only the gateway reach their ports" + ("" if service.api_keys else ", or set `api_key`")
        findings.warn("open-listener", message, fix, service.origin_of("gateway"))
    try:
        bind = str(ipaddress.ip_address(host.address or host.login.address))
    except ValueError:
        bind = "0.0.0.0"
    return replace(service, bind=bind, binds_own_address=True)


def with_pairs(hosts: Mapping[str, Host], findings: Findings) -> dict[str, Host]:
    """Marks both sides of each prefill and decode pair, and joins the prefill service to the decode's gateways."""
    paired = dict(hosts)
    fronts = [
        (host, one) for host in hosts.values() for one in host.gateways.values() if one.router and one.router.prefill
    ]
    for gateway in {one.service: one for _, one in fronts}.values():
        assert gateway.router and gateway.router.prefill
        name, services = gateway.router.prefill, _by_service(paired)
        if not can_pair(name, gateway, services, findings):
            continue
        decode = services[gateway.service][0]
        # Decode replicas fetch from prefill ones, which therefore listen for those hosts too.
        callers = [host for host in hosts.values() if gateway.service in (*host.services, *host.gateways)]
        callers += [host for host in hosts.values() if name in host.services and host.services[name].nodes]
        for host in list(paired.values()):
            own, gateways = dict(host.services), dict(host.gateways)
            if name in own:
                own[name] = facing_gateways(as_side(own[name], "prefill", decode), host, callers, findings)
            if decode.name in own:
                own[decode.name] = as_side(own[decode.name], "decode", own[decode.name])
            if decode.name in gateways:
                gateways[name] = replace(gateways[decode.name], service=name, router=None, feeds=decode.name)
            paired[host.name] = replace(host, services=own, gateways=gateways)
    for service, *_ in _by_service(paired).values():
        warn_if_unpaired(service, findings)
    return paired


def _by_service(hosts: Mapping[str, Host]) -> dict[str, list[Service]]:
    found: dict[str, list[Service]] = {}
    for host in hosts.values():
        for name, service in host.services.items():
            found.setdefault(name, []).append(service)
    return found


def read_hooks(keys: Table) -> Hooks | None:
    def command(name: str) -> tuple[str, ...]:
        given = keys["hooks"].get(name, ())
        return ("sh", "-c", given) if isinstance(given, str) else tuple(given)

    if not (hooks := keys.get("hooks")):
        return None
    folder = beside(keys.origin_of("hooks"), ".")
    return Hooks(command("before_stop"), command("after_ready"), seconds(hooks.get("timeout", 300)), folder)


def _origins(given: str | Sequence[str]) -> tuple[str, ...]:
    """Writes each origin as a browser sends it: in lower case, with no last slash and no default port."""
    origins = []
    for text in [given] if isinstance(given, str) else given:
        origin = text.lower().removesuffix("/")
        origins.append(origin.removesuffix(":443" if origin.startswith("https:") else ":80"))
    return ("*",) if "*" in origins else tuple(origins)


def _file_or_secret(tls: Table, part: str) -> SecretSource:
    given = tls[part]
    origin = tls.origin_of(part)
    return (
        SecretSource(origin, file=beside(origin, given)) if isinstance(given, str) else SecretSource.from_table(given)
    )


def check_gateway(keys: Table, gateway: Gateway, findings: Findings) -> None:
    def refuse(key: str, message: str, fix: str, code: str = "conflicting-keys") -> None:
        findings.error(code, message, fix, keys.origin_of(key))

    if gateway.image and gateway.executable:
        refuse("executable", "`image` and `executable` both say what runs", "keep one of them")
    if gateway.image and not split_image(gateway.image):
        refuse("image", f'"{gateway.image}" is no image name', "write [REGISTRY/]NAME:TAG", "bad-image")
    if gateway.image and gateway.runtime == "supervisor":
        refuse("image", f"supervisor cannot run the image {gateway.image}", "install HAProxy, and remove `image`")
    if gateway.executable and keys.get("runtime") == "compose":
        refuse("executable", "compose needs an image", "remove `executable`, or `runtime`")
    if not gateway.timeout:
        refuse("timeout", "timeout is zero", "give it time, such as 1h", "bad-duration")
    if gateway.hold and gateway.router:
        refuse("hold", "behind SGLang's router, HAProxy cannot see that no replica is ready", "remove `type` or `hold`")
    if gateway.affinity and gateway.router:
        refuse("affinity", "SGLang's router chooses the replica, by what each has cached", "remove `affinity`")
    if "max_held" in keys and "hold" not in keys:
        refuse("max_held", "`max_held` limits the requests that `hold` keeps", "add `hold: 10m`, or remove it")
    if "metrics_bind" in keys and not gateway.metrics_port:
        refuse("metrics_bind", "`metrics_bind` is the address of `metrics_port`", "add that, or remove it")
    if not gateway.client_keys and not ipaddress.ip_address(gateway.bind).is_loopback:
        message = f"anyone who reaches the gateway can run inference on {gateway.service} without a key"
        findings.warn(
            "open-listener", message, "set `keys`" if gateway.door else "set `api_key`", keys.origin_of("bind")
        )
