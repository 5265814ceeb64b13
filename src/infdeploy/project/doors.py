"""Reads a front door, and gives each of its services a gateway on the door's host."""

from __future__ import annotations

import re
import zlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from infdeploy.documents.tree import Table
from infdeploy.engines.model_names import model_names
from infdeploy.findings import Findings, did_you_mean
from infdeploy.project.gateways import check_gateway, read_listener
from infdeploy.project.model.gateway import Door, DoorKey, Gateway
from infdeploy.project.model.host import Host
from infdeploy.project.model.service import Service
from infdeploy.project.secrets import SecretSource

_DEFAULT_BODY, _SMALLEST_BODY, _LARGEST_BODY = 32 << 20, 1 << 10, 200 << 20
_BYTES = {"": 1, "k": 1000, "m": 1000**2, "ki": 1 << 10, "mi": 1 << 20}
# Above the ports that Linux gives to outgoing connections.
_INNER_PORTS = range(61000, 65536)
# A `gateway` with any of these is one that clients reach. Its other keys say how to treat the replicas.
_PUBLIC_KEYS = ("hosts", "port", "bind", "tls", "cors")
_PROGRAM_KEYS = ("image", "executable", "runtime")


def is_door(keys: Table) -> bool:
    return "services" in keys and "template" not in keys


def is_only_for_doors(gateway: Table) -> bool:
    """Tells whether the `gateway` of a service that a door lists only sets how that door's requests are balanced."""
    return gateway.keys().isdisjoint(_PUBLIC_KEYS)


def inner_gateway_keys(given: Table, doors: Sequence[Table], port: int) -> Table:
    """Returns the keys of the gateway that a service gets behind these doors, on a host where it has no other."""
    dropped = {*_PUBLIC_KEYS, *(() if is_only_for_doors(given) else ("metrics_port", "metrics_bind", *_PROGRAM_KEYS))}
    keys, door = Table(given.origin), doors[0]
    inherited = ["timeout", *(_PROGRAM_KEYS if (given.keys() - dropped).isdisjoint(_PROGRAM_KEYS) else ())]
    for key in filter(door.__contains__, inherited):
        keys.put(key, door[key], door.origin_of(key))
    for key in given.keys() - dropped:
        keys.put(key, given[key], given.origin_of(key))
    keys.put("bind", "127.0.0.1", door.origin)
    keys.put("port", port, door.origin_of("services"))
    return keys


def inner_port(service: str, host: Host, taken: Container[int]) -> int:
    """Chooses a port by the service's name, so that it stays when other services come and go."""
    first = zlib.crc32(f"{host.namespace}/{service}".encode())
    ports = (_INNER_PORTS[(first + step) % len(_INNER_PORTS)] for step in range(len(_INNER_PORTS)))
    return next(port for port in ports if port not in taken)


def as_inner(gateway: Gateway, doors: Sequence[Table]) -> Gateway:
    paths = dict.fromkeys([*gateway.paths, *(path for door in doors for path in door.get("paths", ()))])
    return replace(gateway, paths=tuple(paths), is_inner=True)


def read_door(
    keys: Table,
    host: Host,
    services: Mapping[str, Sequence[Service]],
    gateways: Mapping[str, Gateway],
    findings: Findings,
) -> Gateway | None:
    """Reads a door whose keys have passed the schema. `gateways` are those on its host."""
    errors_before, listed = findings.errors_reported, tuple(dict.fromkeys(keys["services"]))
    door = Door(
        models={name: _names_of(services.get(name, ())) for name in listed},
        keys=tuple(_key(name, given, listed, findings) for name, given in keys.get("keys", {}).items()),
        max_body=_max_body(keys, findings),
        longest_hold=max((gateways[name].hold for name in listed if name in gateways), default=0),
    )
    owners: dict[str, str] = {}
    for service, names in door.models.items():
        for name in names:
            if owners.setdefault(name, service) != service:
                message = f'{owners[name]} and {service} both answer to "{name}", so {keys["name"]} cannot choose'
                fix = "give one another name, as with `args: {served-model-name: ...}`"
                findings.error("duplicate-model", message, fix, keys.origin_of("services"))
    gateway = replace(read_listener(keys, keys["name"], host, findings), door=door)
    check_gateway(keys, gateway, findings)
    return gateway if findings.errors_reported == errors_before else None


def check_listed(keys: Table, known: Sequence[str], findings: Findings) -> None:
    for name in (name for name in keys["services"] if name not in known):
        message = f'{keys["name"]} lists "{name}", and there is no such service'
        findings.error("unknown-service", message, did_you_mean(name, known), keys.origin_of("services"))


def _names_of(on_hosts: Sequence[Service]) -> tuple[str, ...]:
    commands = {(tuple(one.command.words), one.probe.model): None for one in on_hosts}
    return tuple(dict.fromkeys(name for words, model in commands for name in model_names(words, model)))


def _key(name: str, given: Table, listed: Sequence[str], findings: Findings) -> DoorKey:
    services = tuple(dict.fromkeys(given.get("services", listed)))
    for service in (service for service in services if service not in listed):
        message = f'the key {name} may use "{service}", which its door does not list'
        findings.error("unknown-service", message, did_you_mean(service, listed), given.origin_of("services"))
    secret = SecretSource.from_table(given["secret"])
    return DoorKey(name, secret, services, given.get("requests_per_minute"), given.get("max_concurrent"))


def _max_body(keys: Table, findings: Findings) -> int:
    given = re.fullmatch(r"([\d.]+) ?(\w*?)b?", str(keys.get("max_body", _DEFAULT_BODY)).lower())
    size = round(float(given[1]) * _BYTES[given[2]]) if given else 0
    if not _SMALLEST_BODY <= size <= _LARGEST_BODY:
        message = f"max_body is {keys['max_body']}"
        findings.error("bad-size", message, "give between 1KiB and 200MiB", keys.origin_of("max_body"))
    return size
