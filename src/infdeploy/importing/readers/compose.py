"""Reads the launches in a Compose file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from infdeploy.documents.reading import parse_document
from infdeploy.documents.tree import Items, Table
from infdeploy.findings import Findings, Origin, bad_input
from infdeploy.formats.placeholders import HOME_MARK
from infdeploy.hostside.shared.likely_secrets import is_secret_name
from infdeploy.importing.launch import Container, Devices, Launch, Mount, Published, with_home
from infdeploy.importing.placeholders import with_blanks
from infdeploy.importing.readers import containers
from infdeploy.importing.readers.env_files import interpolate, read_compose_env
from infdeploy.importing.readers.following import Follower
from infdeploy.importing.readers.options import split_command
from infdeploy.importing.unknowns import unset

_READ = {"image", "command", "entrypoint", "environment", "env_file", "volumes", "ports", "working_dir", "user"}
_READ |= {"deploy", "gpus", "extends", "profiles", "devices", "network_mode", "build"}
_JOINED = ("volumes", "ports", "env_file", "devices")


def read_compose(document: Table, follower: Follower, findings: Findings) -> list[Launch]:
    return _Compose(document, follower, findings).launches()


class _Compose:
    def __init__(self, document: Table, follower: Follower, findings: Findings) -> None:
        self._document, self._follower, self._findings = document, follower, findings
        self._sources = sources = follower.sources
        dotenv, start = sources.folder / ".env", {"HOME": HOME_MARK, "PWD": str(sources.folder)}
        written = read_compose_env(sources.read(dotenv), start | dict(sources.given)) if os.path.isfile(dotenv) else {}
        self._variables = {**start, **written, **sources.given}
        name = self._plain(document.get("name")) or self._variables.get("COMPOSE_PROJECT_NAME") or sources.folder.name
        self._project = re.sub(r"[^a-z0-9_-]", "", str(name).lower())

    def launches(self) -> list[Launch]:
        services, found = _mapping(self._document, "services"), []
        overrides = _mapping(self._override(), "services")
        if "include" in self._document:
            origin = self._document.origin_of("include")
            self._findings.warn("not-carried", "the included files are not read", "import them too", origin)
        for name in services:
            origin = services.origin_of(name)
            # It tells in which file, and where, each key was last written.
            written = Table(origin)
            keys = _merged(self._extended(services, name, written), self._plain(_mapping(overrides, name)))
            written.overlay(_mapping(overrides, name))
            around = Launch(origin, variables=self._variables, workdir=str(self._sources.folder), name=name)
            own = self._service(keys, written, around)
            if not own:
                message = f'the service "{name}" starts no inference server that infdeploy knows'
                self._findings.warn("not-a-server", message, "it stays with Compose", origin)
            found += own
        return found

    def _override(self) -> Table:
        file = self._sources.file
        if not file or file.stem not in ("compose", "docker-compose"):
            return Table()
        paths = (file.with_name(f"{file.stem}.override{suffix}") for suffix in (".yml", ".yaml"))
        return next(map(self._read, filter(os.path.isfile, paths)), Table())

    def _read(self, path: Path) -> Table:
        document = parse_document(self._sources.read(path), path, self._findings)
        return document if isinstance(document, Table) else Table()

    def _extended(self, services: Table, name: str, written: Table) -> dict[str, Any]:
        """Returns a service's keys, laid over those of the service that it extends. `written` gets their places."""
        self._sources.count_step()
        own = _mapping(services, name)
        keys = self._plain(own)
        base = {"service": keys["extends"]} if isinstance(keys.get("extends"), str) else keys.get("extends")
        if not isinstance(base, dict):
            written.overlay(own)
            return _merged({}, keys)
        origin = services.origin_of(name)
        if base.get("file"):
            services = _mapping(self._read((origin.file or Path("-")).parent / str(base["file"])), "services")
        if str(base.get("service")) not in services:
            raise bad_input("bad-compose", f'"{name}" extends a service that does not exist', "correct it", origin)
        inherited = self._extended(services, base["service"], written)
        written.overlay(own)
        return _merged(inherited, keys)

    def _plain(self, value: object, spelling: str | None = None) -> Any:
        """Returns a value with every scalar as text, filled in.

        Compose's YAML makes no number of `22:22`, and no boolean of `on`.
        """
        if isinstance(value, Table):
            return {key: self._plain(item, value.spellings.get(key)) for key, item in value.items()}
        if isinstance(value, Items):
            return [self._plain(item, value.spellings.get(at)) for at, item in enumerate(value)]
        return None if value is None else with_blanks(interpolate(spelling or str(value), self._variables))

    def _service(self, keys: dict[str, Any], written: Table, around: Launch) -> list[Launch]:
        others = {key for key in keys if key not in _READ and not key.startswith("x-")} - containers.NEEDLESS
        if any("nvidia" not in str(one) for one in _listed(keys.get("devices"))):
            others.add("devices")
        if keys.get("network_mode") not in (None, "host", "bridge"):
            others.add("network_mode")
        for key in sorted(others):
            fix = containers.ROLE_FIX if key != "networks" else "other containers now reach it at the host's port"
            around = around.leaving(f"Compose's `{key}` has no key in a service", fix, written.origin_of(key))
        deploy = keys.get("deploy")
        for key in ("replicas", "resources.limits"):
            if _at(deploy, *key.split(".")) not in (None, "1"):
                fix = "set the service's `replicas`" if key == "replicas" else containers.ROLE_FIX
                around = around.leaving(f"Compose's `deploy.{key}` is left out", fix, written.origin_of("deploy"))
        if "build" in keys:
            fix = "build it on the hosts, or push it and correct `image`"
            around = around.leaving("infdeploy does not build images", fix, written.origin_of("build"))
        env, around = self._environment(keys, around, written.origin_of("env_file"))
        mounts = [self._mount(volume, around) for volume in _listed(keys.get("volumes"))]
        if None in mounts:
            what = "an anonymous volume or a tmpfs has no key in a service"
            around = around.leaving(what, containers.ROLE_FIX, written.origin_of("volumes"))
        container = Container(
            _text(keys.get("image")) or f"{self._project}-{around.name}",
            tuple(filter(None, mounts)),
            tuple(port for one in _listed(keys.get("ports")) for port in _ports(one)),
            keys.get("network_mode") == "host",
            _gpus(keys),
        )
        name = self._project if self._project.startswith("infdeploy-") and around.name == "server" else around.name
        inside = replace(around, env=env, container=container, runtime="compose", name=name)
        inside = replace(inside, workdir=_text(keys.get("working_dir")), user=_text(keys.get("user")))
        entrypoint, command = (_words(keys.get(key), written.origin_of(key)) for key in ("entrypoint", "command"))
        if not (entrypoint or command or keys.get("image")):
            # The name that Compose gives a built image says nothing of what is in it.
            what = f'only the Dockerfile of "{around.name}" knows what it starts'
            self._sources.note_dead_end(what, "import the running container with -i", around)
            return []
        has_script = any("\n" in word for word in entrypoint or ()) or (entrypoint and not command)
        origin = written.origin_of("entrypoint" if has_script else "command")
        return self._follower.contained(entrypoint, command or (), replace(inside, origin=origin))

    def _environment(self, keys: dict[str, Any], around: Launch, origin: Origin) -> tuple[dict[str, str], Launch]:
        env: dict[str, str] = {}
        for entry in _listed(keys.get("env_file")):
            path = with_home(str(entry.get("path") if isinstance(entry, dict) else entry))
            if file := self._sources.find(path, around):
                env |= read_compose_env(self._sources.read(file), self._variables)
            else:
                around = around.lacking(path, origin)
        for name, value in keys.get("environment", {}).items():
            if value is not None or name in self._variables or is_secret_name(name):
                env[name] = str(self._variables.get(name, unset(name)) if value is None else value)
        return env, around

    def _mount(self, volume: object, around: Launch) -> Mount | None:
        if not isinstance(volume, dict):
            mount = containers.read_mount(str(volume), around)
        elif volume.get("source") and volume.get("target"):
            is_read_only = str(volume.get("read_only")).lower() == "true"
            mount = containers.mount_of(str(volume["source"]), str(volume["target"]), is_read_only, around)
        else:
            return None
        declared = self._plain(_mapping(self._document, "volumes"))
        if not mount or mount.source not in declared:
            return mount
        # Docker knows the volume, with the weights in it, by the project's name.
        own = declared[mount.source]
        default = mount.source if _at(own, "external") not in (None, "false") else f"{self._project}_{mount.source}"
        return mount._replace(source=_text(_at(own, "name")) or default)


def _mapping(table: Table, key: str) -> Table:
    value = table.get(key)
    if value is not None and not isinstance(value, Table):
        raise bad_input("bad-compose", f'"{key}" is not a mapping', "correct it", table.origin_of(key))
    return value or Table(table.origin_of(key))


def _merged(base: Mapping[str, Any], over: Mapping[str, object]) -> dict[str, Any]:
    merged = {**base, **over}
    given = over.get("environment") or {}
    if not isinstance(given, dict):
        entries = (str(entry).partition("=") for entry in _listed(given))
        given = {name: value if has_value else None for name, has_value, value in entries}
    merged["environment"] = {**base.get("environment", {}), **given}
    for key in filter(merged.__contains__, _JOINED):
        merged[key] = [*_listed(base.get(key)), *_listed(over.get(key))]
    return merged


def _listed(value: object) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def _at(value: object, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _words(value: object, origin: Origin) -> list[str] | None:
    if value is None:
        return None
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return value
    if not isinstance(value, str):
        raise bad_input("bad-compose", "a command is text, or a list of texts", "put JSON in single quotes", origin)
    return split_command(value, origin)


def _ports(entry: object) -> Iterator[Published]:
    if isinstance(entry, dict):
        yield Published(*(str(entry.get(key) or "") for key in ("host_ip", "published", "target")))
    else:
        yield from containers.read_ports(str(entry))


def _gpus(keys: Mapping[str, Any]) -> Devices | None:
    for request in _listed(keys.get("gpus") or _at(keys, "deploy", "resources", "reservations", "devices")):
        if _at(request, "driver") not in (None, "nvidia", "cdi"):
            continue
        if ids := _listed(_at(request, "device_ids")):
            return containers.devices_in(",".join(map(str, ids)).split(","))
        return containers.read_gpus(str(_at(request, "count")))
    return containers.implied_gpus(map(str, _listed(keys.get("devices"))), keys.get("runtime"))
