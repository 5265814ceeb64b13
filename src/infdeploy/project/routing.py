"""Reads a gateway's SGLang router, and pairs a prefill with a decode service behind it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from infdeploy.documents.tree import Table
from infdeploy.findings import Findings, did_you_mean
from infdeploy.formats.template import flag_key
from infdeploy.hostside.shared.likely_secrets import is_secret_name, looks_secret
from infdeploy.project.model.gateway import Gateway, Router
from infdeploy.project.model.service import Service

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import Pairing

_ADMIN_ROUTES = ("/workers", "/flush_cache", "/wasm", "/ha/", "/v1/tokenizers")
# What infdeploy sets, and what would put a key on the command line.
_OWN_FLAGS = (
    *("host", "port", "prometheus-host", "prometheus-port", "worker-urls", "pd-disaggregation", "prefill", "decode"),
    *("mini-lb", "service-discovery", "api-key", "control-plane-api-keys"),
    *("dp-aware", "enable-igw", "tls-cert-path", "tls-key-path"),
)
# 8998 for port 8000, which is SGLang's own default.
_BOOTSTRAP_OFFSET = 998


def read_router(keys: Table, service: Service, findings: Findings) -> Router | None:
    def refuse(table: Table, key: str, message: str, fix: str) -> None:
        findings.error("conflicting-keys", message, fix, table.origin_of(key))

    if keys.get("type") != "sglang":
        for key in keys.keys() & {"prefill", "router"}:
            refuse(keys, key, f"`{key}` is for SGLang's router", "add `type: sglang`")
        return None
    given, port = keys.get("router", Table(keys.origin)), keys.get("port", 8080)
    args = {flag_key(flag): value for flag, value in given.get("args", {}).items()}
    for flag in args.keys() & set(_OWN_FLAGS):
        refuse(given, "args", f"the router's {flag} is infdeploy's to set", "remove it")
    for flag in (flag for flag, value in args.items() if is_secret_name(flag) or looks_secret(str(value))):
        refuse(
            given, "args", f"the router's {flag} holds a secret, which every user of the host could read", "remove it"
        )
    if service.engine.command and not service.engine.disaggregation:
        message = f"the router drops those fields of a request that {service.engine.title} has and SGLang lacks"
        findings.warn(
            "router-rewrites", message, "use `type: haproxy` if clients send such fields", keys.origin_of("type")
        )
    if "executable" in given and "install" in given:
        refuse(given, "executable", "`install` and `executable` both say what runs", "keep one of them")
    for path in keys.get("paths", ()):
        start = path.rstrip("*")
        if opened := [
            one for one in _ADMIN_ROUTES if start.startswith(one) or (start != path and one.startswith(start))
        ]:
            refuse(keys, "paths", f"{path} would open the router's {opened[0]} to clients", "list narrower paths")
    if "--grpc-mode" in service.command.words:
        message = (
            "with grpc-mode a replica serves no HTTP, so it could be neither checked nor drained before clients meet it"
        )
        findings.error("unsupported", message, "remove grpc-mode", service.origin_of("args"))
    return Router(
        executable=given.get("executable"),
        install=given.get("install"),
        args=args,
        port=given.get("port", _beside(port, 10000)),
        metrics_port=given.get("metrics_port", _beside(port, 20000)),
        health_endpoint=service.probe.health_endpoint,
        prefill=keys.get("prefill"),
    )


def _beside(port: int, distance: int) -> int:
    """Returns a port at this distance, wrapped to stay below 32768, where the kernel's outgoing ports start."""
    return (port + distance - 1024) % (32768 - 1024) + 1024


def can_pair(name: str, gateway: Gateway, services: Mapping[str, Sequence[Service]], findings: Findings) -> bool:
    """Tells whether the service `name` can prefill for this gateway's service, and reports why not."""
    errors_before = findings.errors_reported

    def refuse(message: str, fix: str) -> None:
        findings.error("bad-pair", message, fix, gateway.origin)

    if name not in services or name == gateway.service:
        refuse(
            f'there is no other service "{name}" to prefill', did_you_mean(name, services.keys() - {gateway.service})
        )
        return False
    sides = [*(("prefill", one) for one in services[name]), *(("decode", one) for one in services[gateway.service])]
    for side, service in sides:
        words, flags = service.command.words, service.engine.disaggregation
        if not flags:
            refuse(f"{service.name} runs {service.engine.title}, which has no {side} mode here", "use SGLang for both")
        elif (mode := _value(words, flags["mode_flag"])) not in (None, side):
            refuse(f"{service.name} is to {side}, and its {flags['mode_flag']} is {mode}", "remove that flag")
        if service.probe.max_slowdown is not None:
            refuse(f"{service.name} cannot generate alone, so `max_slowdown` has nothing to time", "remove it")
        if "--grpc-mode" in words:
            refuse(f"with grpc-mode {service.name} serves no HTTP, so it could not be checked", "remove grpc-mode")
    # Hosts' variables can make the decode service differ, and a prefill replica may meet any of its forms.
    decodes = {tuple(_shared(one).items()): one for one in services[gateway.service]}.values()
    for prefill, decode in itertools.product(services[name], decodes):
        for message, fix in _mismatches(prefill, decode):
            refuse(message, fix)
    return findings.errors_reported == errors_before


def _mismatches(prefill: Service, decode: Service) -> Iterator[tuple[str, str]]:
    """Lists what keeps a prefill service from working for this decode service, each with its fix."""
    name = prefill.name
    if prefill.probe.has_gateway:
        yield f"{name} is behind another gateway", "a prefill service has none of its own, and one decode service"
    if prefill.api_keys not in ((), decode.api_keys):
        yield f"{name} and {decode.name} get the same request, and so one key", f"remove `api_key` from {name}"
    if not prefill.engine.disaggregation:
        return
    of_decode = _shared(decode)
    for what, value in _shared(prefill).items():
        if value != (other := of_decode.get(what)):
            message = f"{what} is {value or 'unset'} for {name}, and {other or 'unset'} for {decode.name}"
            yield message, "give both the same"


def as_side(service: Service, side: str, decode: Service) -> Service:
    """Returns the service as one side of a pair.

    Neither side generates alone, so its host asks only its health route. Other probes go through a router.
    """
    checks = service.probe.checks if side == "decode" else (*decode.probe.checks, *service.probe.checks)
    task = "chat" if decode.derives_task else decode.probe.task
    through_router = replace(decode.probe, checks=checks, task=task).to_json()
    pairing: Pairing = {"side": side, "probe": through_router, "shared": _shared(service)}
    if side == "prefill":
        assert service.engine.disaggregation
        given = _value(service.command.words, service.engine.disaggregation["bootstrap_port_flag"])
        pairing["bootstrap_port"] = int(given) if given and given.isdigit() else service.port + _BOOTSTRAP_OFFSET
    probe = replace(service.probe, task="none", checks=(), has_gateway=True, pairing=pairing)
    return replace(service, probe=probe, derives_task=False, api_key=decode.api_key, api_keys=decode.api_keys)


def warn_if_unpaired(service: Service, findings: Findings) -> None:
    flag = service.engine.disaggregation["mode_flag"] if service.engine.disaggregation else None
    if flag and not service.probe.pairing and _value(service.command.words, flag) in ("prefill", "decode"):
        message = f"with {flag}, {service.name} cannot answer a request alone"
        fix = "give the decode service `gateway: {type: sglang, prefill: NAME}`"
        findings.warn("unpaired", message, fix, service.origin_of("args"))


def _shared(service: Service) -> dict[str, str | None]:
    flags = service.engine.disaggregation.get("shared_flags", ()) if service.engine.disaggregation else ()
    return {"the model": service.probe.model, **{flag: _value(service.command.words, flag) for flag in flags}}


def _value(words: Sequence[str], flag: str) -> str | None:
    return words[words.index(f"--{flag}") + 1] if f"--{flag}" in words[:-1] else None
