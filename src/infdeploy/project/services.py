"""Turns one service's keys, with one host's variables filled in, into a `Service`."""

from __future__ import annotations

import copy
import functools
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from infdeploy.documents.schema import check
from infdeploy.documents.tree import Items, Table
from infdeploy.engines import serving
from infdeploy.engines.command import Command
from infdeploy.engines.roles import LAUNCHER, Engine, Engines
from infdeploy.engines.tasks import task_of
from infdeploy.findings import BadInput, Findings, Origin
from infdeploy.formats import Overrides, Template, read_template, read_template_document
from infdeploy.formats.placeholders import Lookup
from infdeploy.formats.template import HostGpus
from infdeploy.project import bundles, engine_setup
from infdeploy.project.gateways import read_hooks
from infdeploy.project.model.service import Probe, RegistryLogin, Rereading, Rollout, Runtime, Service, Watchdog
from infdeploy.project.nodes import check_nodes, read_nodes
from infdeploy.project.places import find_template
from infdeploy.project.secrets import SecretSource
from infdeploy.project.values import read_bind, seconds

_SECRET_LOOKING = re.compile(r"(^|_)(TOKEN|API_KEY|PASSWORD|SECRET|SECRET_ACCESS_KEY)$")
_PLANE_ENDS = "".join(chr(plane << 16 | end) for plane in range(17) for end in (0xFFFE, 0xFFFF))
_NONCHARACTER = re.compile(f"[\ufdd0-\ufdef{_PLANE_ENDS}]")


class ServiceReader:
    def __init__(self, folders: Sequence[Path], findings: Findings, allows_forks: bool = False) -> None:
        self._folders, self._findings, self._allows_forks = folders, findings, allows_forks
        self._engines = Engines(folders)
        self._documents: dict[Path, Any] = {}
        self._bundles: dict[tuple[tuple[str, Path, Origin], ...], bundles.Bundle] = {}

    def read(
        self, given: Table, host_runtime: Runtime, lookup: Lookup, host_gpus: HostGpus | None = None
    ) -> Service | None:
        """Reads a service. One from a recipe can be read again, once its host's GPUs are known."""

        # Hosts that are alike share one service, and so they share its readings.
        @functools.cache
        def reading(gpus: HostGpus, parallel_size: int | None) -> tuple[Service | None, Findings]:
            # The copy shares the files that have been read.
            reader = copy.copy(self)
            own = reader._findings = Findings()
            service = reader._read(given, host_runtime, lookup, gpus, parallel_size)
            if service and service.template.splitting:
                service = replace(service, rereading=Rereading(tuple(own), service_for))
            return service, own

        def service_for(gpus: HostGpus, parallel_size: int | None, findings: Findings) -> Service | None:
            service, own = reading(gpus, parallel_size)
            findings.extend(own)
            return service

        return service_for(host_gpus or HostGpus(), None, self._findings)

    def _read(
        self, given: Table, host_runtime: Runtime, lookup: Lookup, host_gpus: HostGpus, parallel_size: int | None
    ) -> Service | None:
        findings, errors_before = self._findings, self._findings.errors_reported
        keys: Table | None = check(given, "playbook", findings, origin=given.origin, pointer="/$defs/service")
        # The template's problems are listed in the same run as the service's own.
        overrides = engine_setup.overrides_of(keys, host_gpus, parallel_size)
        template = self._template(given.get("template"), given.origin_of("template"), lookup, overrides)
        engine = self._engines.get(template.engine, template.engine_origin, findings) if template else None
        if keys is None or template is None or engine is None:
            return None
        keys = engine_setup.with_template_defaults(keys, template, engine)
        service = self._build(keys, template, engine, keys.get("runtime", host_runtime))
        _check_keys_apply(keys, service, findings)
        _check_secrets(keys, service, findings)
        check_nodes(keys, service, findings)
        return service if findings.errors_reported == errors_before else None

    def read_template_alone(
        self, path: Path, lookup: Lookup, host_gpus: HostGpus | None = None, **further_keys: object
    ) -> Service | None:
        """Reads the service that a playbook with nothing but this template would give."""
        keys = Table(Origin(path, 1))
        for key, value in {
            "name": "template",
            "hosts": "all",
            "template": str(path.absolute()),
            **further_keys,
        }.items():
            keys.put(key, value, keys.origin)
        service = self.read(keys, "systemd", lookup, host_gpus)
        if service:
            self._findings.extend(map(engine_setup.as_warning, service.template.blockers))
        return service

    def check_template(self, path: Path, lookup: Lookup) -> Service | None:
        """Reads a template alone to judge the file itself. One that may be for a fork can use the fork's values."""
        return ServiceReader(self._folders, self._findings, allows_forks=True).read_template_alone(path, lookup)

    def _template(self, reference: object, origin: Origin, lookup: Lookup, overrides: Overrides) -> Template | None:
        try:
            if isinstance(reference, str) and reference:
                path = find_template(reference, origin, self._folders)
                if path not in self._documents:
                    self._documents[path] = read_template_document(path, self._findings)
                return read_template(self._documents[path], Origin(path, 1), lookup, self._findings, overrides)
            is_inline = isinstance(reference, Table)
            return read_template(reference, origin, lookup, self._findings, overrides) if is_inline else None
        except BadInput as error:
            self._findings.extend(error.findings)
            return None

    def _build(self, keys: Table, template: Template, engine: Engine, runtime: Runtime) -> Service:
        findings, model = self._findings, keys.get("model", template.model)
        nodes = read_nodes(keys, template, engine, findings)
        command, image, guess = engine_setup.set_up_engine(
            keys, template, engine, model, nodes, self._allows_forks, findings
        )
        gpus = keys.get("gpus", command.gpus or int("gpu_share" in keys))
        rollout, login = keys.get("rollout", {}), keys.get("registry_auth")
        serial, api_keys = rollout.get("serial", 1), _api_keys(keys, template)
        return Service(
            name=keys["name"],
            origins=keys.origins,
            template=template,
            engine=engine,
            command=command,
            model=model,
            runtime=runtime,
            image=image,
            install=keys.get("install"),
            registry_login=login and RegistryLogin(_text_or_secret(login["username"]), _secret(login["password"])),
            replicas=keys.get("replicas"),
            gpu_count=len(gpus) if isinstance(gpus, list) else gpus,
            named_gpus=tuple(gpus) if isinstance(gpus, list) else None,
            port=keys.get("port", template.port or 8000),
            may_move_port="port" not in keys,
            bind=read_bind(keys, findings),
            env=keys.get("env", {}),
            bundle=self._bundle(keys.get("files"), template, engine),
            volumes=tuple(keys.get("volumes", ())),
            user=keys.get("user"),
            secrets={name: _secret(source) for name, source in keys.get("secrets", {}).items()},
            # An engine that cannot check a key leaves that to its gateway.
            api_key=api_keys[0] if api_keys and (engine.api_key or "gateway" not in keys) else None,
            api_keys=api_keys,
            hooks=read_hooks(keys),
            probe=_probe(keys, template, engine, command, model, findings),
            rollout=Rollout(
                tuple(serial) if isinstance(serial, list) else (serial,),
                rollout.get("on_failure", "rollback"),
                seconds(rollout.get("watch", 0)),
                _share(rollout.get("max_errors", Rollout.max_errors)),
                rollout.get("compare", "warn"),
                rollout.get("warm_weights", True),
                rollout.get("share_caches", True),
            ),
            keep_releases=keys.get("keep_releases", 5),
            guess=guess,
            gpu_share=keys.get("gpu_share"),
            prefetch=tuple(keys.get("prefetch", ())),
            nodes=nodes,
            derives_task="task" not in _readiness(keys, template, engine),
            watchdog=_watchdog(keys.get("watchdog", False)),
            notify=_secret(keys["notify"]) if "notify" in keys else None,
        )

    def _bundle(self, files: Table | Items | None, template: Template, engine: Engine) -> bundles.Bundle | None:
        listed = (*template.files, *(bundles.listed_files(files) if files else ()))
        if engine.launcher:
            listed += ((LAUNCHER, engine.launcher, template.origin),)
        try:
            if listed and listed not in self._bundles:
                self._bundles[listed] = bundles.read_bundle(listed)
        except BadInput as error:
            self._findings.extend(error.findings)
        return self._bundles.get(listed)


_secret = SecretSource.from_table


def _text_or_secret(value: str | Table) -> str | SecretSource:
    return value if isinstance(value, str) else _secret(value)


def _api_keys(keys: Table, template: Template) -> tuple[SecretSource, ...]:
    if "api_key" not in keys:
        return tuple(filter(None, [engine_setup.key_in(template)]))
    return tuple(map(_secret, keys["api_key"] if isinstance(keys["api_key"], list) else [keys["api_key"]]))


def _watchdog(given: bool | Table) -> Watchdog | None:
    if isinstance(given, bool):
        return Watchdog() if given else None
    return Watchdog(seconds(given.get("interval", Watchdog.interval)), given.get("failures", Watchdog.failures))


def _readiness(keys: Table, template: Template, engine: Engine) -> dict[str, Any]:
    return {**engine.readiness, **template.readiness, **keys.get("readiness", {})}


def _probe(keys: Table, template: Template, engine: Engine, command: Command, model: str, findings: Findings) -> Probe:
    readiness = _readiness(keys, template, engine)
    for key in readiness.keys() & {"timeout", "request_timeout"}:
        readiness[key] = seconds(readiness[key])
        if not readiness[key]:
            findings.error("bad-duration", f"{key} is zero", "give it time, such as 60s", keys.origin_of("readiness"))
    if "long_prompt" in readiness:
        readiness["long_prompt"] = seconds(readiness["long_prompt"])
    checks = keys.get("checks", ())
    for one in checks:
        try:
            re.compile(one["expect"])
        except (re.error, OverflowError) as error:
            message = f"expect is no regular expression: {error}"
            findings.error("bad-check", message, "put a backslash before any of ( [ * + ?", one.origin_of("expect"))
    if checks and readiness.get("task", "chat") not in ("chat", "completion"):
        message = f"checks need generated text, and readiness.task is {readiness['task']}"
        findings.error("bad-check", message, "remove the checks", keys.origin_of("checks"))
    slowdown = keys.get("rollout", {}).get("max_slowdown")
    flags = serving.flags_in(engine, command.words, {**engine.env, **template.env, **keys.get("env", {})})
    prefix = serving.route_prefix(engine, flags)
    readiness.setdefault("health_endpoint", f"{prefix}/health")
    readiness.setdefault("tls", serving.tls_flag(engine, flags) is not None)
    if not checks and slowdown is None:
        readiness.setdefault("task", task_of(engine, flags, model) or "chat")
    return Probe(
        prefix=prefix,
        max_slowdown=None if slowdown is None else _share(slowdown),
        max_concurrent=template.capacity.max_concurrent if "gateway" in keys and not engine.launcher else None,
        has_gateway="gateway" in keys,
        model=command.served_name or model,
        model_is_certain=command.served_name is not None,
        busy_gauges=tuple(engine.busy_gauges),
        drain_timeout=seconds(keys.get("rollout", {}).get("drain_timeout", 300)),
        checks=tuple(checks),
        sampling=template.sampling.ordinary,
        greedy_sampling=template.sampling.greedy,
        transforms=template.transforms,
        **readiness,
    )


def _check_keys_apply(keys: Table, service: Service, findings: Findings) -> None:
    def refuse(key: str, message: str, fix: str, code: str = "conflicting-keys") -> None:
        findings.error(code, message, fix, service.origin_of(key))

    if service.probe.max_slowdown is not None and service.probe.task not in ("chat", "completion"):
        refuse("rollout", f"`max_slowdown` times tokens, and readiness.task is {service.probe.task}", "remove it")
    if service.watchdog and service.watchdog.interval < 1:
        refuse("watchdog", "the watchdog's interval is under a second", "give it time, such as 30s", "bad-duration")
    if len(service.api_keys) > 1 and "gateway" not in keys:
        refuse("api_key", "only a gateway can accept several keys", "keep one key, or add a `gateway`")
    for key in ("executable", "install"):
        if key in keys and "image" in keys:
            refuse(key, f"`image` and `{key}` both say what runs", "keep one of them")
    if service.image and service.runtime == "supervisor":
        refuse("runtime", f"supervisor cannot run the image {service.image}", "set `install` or `executable`")
    if not service.image:
        if service.runtime == "compose":
            refuse("runtime", "compose needs an image", "set `image`, or `runtime: systemd` for a program on the host")
        for key in ("volumes", "registry_auth"):
            if keys.get(key):
                refuse(key, f"`{key}` applies only to an image", "remove it")
        if service.user and service.user[0].isdigit():
            refuse("user", "a program on the host runs as a named account", "write the account's name")
    if service.engine.parallelism and 0 < service.gpu_count != service.command.gpus:
        message = f"`gpus` gives {service.gpu_count} and the engine's parallelism uses {service.command.gpus}"
        if service.gpu_count < service.command.gpus:
            refuse("gpus", message, "make them agree, or remove `gpus`")
        else:
            findings.warn("idle-gpus", message, "raise the parallelism, or `replicas`", service.origin_of("gpus"))
    if service.replicas == "max" and not service.gpu_count:
        refuse("replicas", "`replicas: max` fills GPUs, and this service uses none", "write a number, or set `gpus`")
    if service.own_cache_setting:
        message = f"with {service.own_cache_setting} set, weights are neither staged nor pinned"
        findings.warn("own-cache", message, "set the host's infdeploy_model_cache instead", service.origin_of("env"))
    if service.gpu_share and not service.gpu_count:
        refuse("gpu_share", "`gpu_share` is a share of a GPU, and `gpus` gives none", "remove one of them")
    if service.gpu_count and "CUDA_VISIBLE_DEVICES" in service.env:
        refuse("env", "CUDA_VISIBLE_DEVICES is set by infdeploy", "name the GPUs with `gpus: [...]`")
    for name in service.env.keys() & set(service.engine.address_env.values()):
        refuse("env", f"{name} is set by infdeploy", "use `bind` and `port`")
    for key, texts in (("args", service.command.words), ("env", service.env.values())):
        if any(map(_NONCHARACTER.search, texts)):
            refuse(key, f"`{key}` has a Unicode noncharacter, which is no text to systemd", "remove it", "bad-text")
    if not service.image and re.search(r"[\x00-\x1f\"'\\]", service.command.words[0]):
        refuse("executable", "a program's path cannot hold quotes or backslashes", "correct it, or link to it")


def _check_secrets(keys: Table, service: Service, findings: Findings) -> None:
    engine = service.engine
    for name, value in service.env.items():
        origin = keys["env"].origin_of(name)
        if name in service.secrets:
            findings.error("conflicting-keys", f"{name} is in both `env` and `secrets`", "keep one of them", origin)
        elif value and _SECRET_LOOKING.search(name):
            message = f"{name} looks like a secret, and every user of the host can read `env`"
            findings.warn("secret-in-env", message, "move it to `secrets`", origin)
    for name in {*service.env, *service.secrets} & {engine.api_key.get("env")}:
        if service.api_key or engine.command:
            message = f"{name} is the engine's API key, which infdeploy's own requests need too"
            findings.error("conflicting-keys", message, "set it with `api_key`", service.origin_of("secrets"))
    if service.api_key and not engine.api_key:
        message = f'the role "{engine.name}" has no way to enforce a key'
        findings.error("key-not-enforced", message, "add `api_key` to its engine.yml", service.origin_of("api_key"))
    if service.api_key and service.command.key_file_flag in service.command.words:
        message = f"the API key needs {service.command.key_file_flag} for itself"
        findings.error("conflicting-keys", message, "write that file's settings as `args`", service.origin_of("args"))
    if not ipaddress.ip_address(service.bind).is_loopback and (not service.api_key or engine.open_routes):
        how = f"through {', '.join(engine.open_routes)}, which takes no key" if service.api_key else "without a key"
        fix = "bind to a private address, or firewall the port" if service.api_key else "set `api_key`"
        message = f"anyone who reaches {service.bind} can run inference on {service.name} {how}"
        findings.warn("open-listener", message, fix, service.origin_of("bind"))


def _share(written: str | float) -> float:
    return float(written[:-1]) / 100 if isinstance(written, str) else written
