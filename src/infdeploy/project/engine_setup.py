"""Works out what a service runs: its command, image and version, and the keys that its template supplies."""

from __future__ import annotations

import re
from dataclasses import replace

from packaging.version import Version

from infdeploy.documents.text import quoted
from infdeploy.documents.tree import Items, Table
from infdeploy.engines import dialects
from infdeploy.engines.command import Command, VersionGuess, build_command
from infdeploy.engines.images import split_image
from infdeploy.engines.roles import Engine
from infdeploy.findings import Finding, Findings
from infdeploy.formats import Overrides, Template
from infdeploy.formats.template import HostGpus, flag_key
from infdeploy.project.bundles import listed_files
from infdeploy.project.model.project import Project
from infdeploy.project.model.service import Nodes
from infdeploy.project.secrets import SecretSource


def overrides_of(keys: Table | None, host_gpus: HostGpus, parallel_size: int | None) -> Overrides:
    if keys is None:
        return Overrides()
    gpus, nodes = keys.get("gpus"), keys.get("nodes", 1)
    if isinstance(nodes, list):
        nodes = len(nodes[0] if isinstance(nodes[0], list) else nodes)
    return Overrides(
        model=keys.get("model"),
        args=keys.get("args", Table()),
        config=keys.get("config", Table()),
        has_own_version="engine_version" in keys,
        has_own_build=not {"engine_version", "image", "install", "executable"}.isdisjoint(keys),
        recipe=keys.get("recipe", Table()),
        gpus=len(gpus) if isinstance(gpus, list) else gpus,
        nodes=nodes,
        shipped=tuple(name for name, *_ in listed_files(keys["files"])) if keys.get("files") else (),
        host_gpus=HostGpus(count=0) if gpus in (0, []) else host_gpus,
        parallel_size=parallel_size,
    )


def with_template_defaults(keys: Table, template: Template, engine: Engine) -> Table:
    """Returns the service's keys over those that its template implies, so that both meet the same checks."""
    named_gpus = None
    if isinstance(template.gpus, tuple):
        named_gpus = Items(template.origin)
        named_gpus.extend(template.gpus)
    merged = Table(keys.origin)
    replicas = None if isinstance(keys.get("nodes"), list) else template.replicas
    for key, value in (("bind", template.bind), ("gpus", named_gpus), ("replicas", replicas)):
        if value is not None:
            merged.put(key, value, template.origin)
    merged.overlay(keys)
    is_given = not {"image", "executable"}.isdisjoint(keys)
    install = keys.get("install", None if is_given else engine.install)
    if install:
        merged.put("install", {**install, "pip": [*install["pip"], *template.packages]}, keys.origin_of("install"))
    return merged


def set_up_engine(
    keys: Table,
    template: Template,
    engine: Engine,
    model: str,
    nodes: Nodes | None,
    allows_forks: bool,
    findings: Findings,
) -> tuple[Command, str | None, VersionGuess | None]:
    """Returns the command, the image that it runs in, and what stays open until a host tells the engine's version."""
    declared = _declared_version(keys, findings)
    image = _image(keys, template, engine, declared, findings)
    _check_applies(keys, template, engine, findings)
    tellers = [key for key in ("engine_version", "image", "install", "executable") if key in keys]
    args, executable = _args(keys, engine, nodes, findings), keys.get("executable")

    def command_for(version: Version | None, found: Findings) -> Command:
        dialect = dialects.dialect_of(engine, version)
        dialects.warn_of_missing_table(dialect, keys.origin_of(tellers[0]) if tellers else template.origin, found)
        dialects.hold_to_template(dialect, template, found)
        return build_command(dialect, template, model, args, executable, image, found)

    # A custom engine's tag says nothing that infdeploy could use.
    tagged = dialects.version_in_image(engine, image) if image and engine.command else None
    version = declared or tagged or dialects.version_in_pins(engine, keys.get("install", {}).get("pip", ()))
    own = Findings()
    command = command_for(version, own)
    may_be_forked = allows_forks and template.may_need_fork
    findings.extend(as_warning(one) if may_be_forked and one.code == "bad-flag-value" else one for one in own)
    host_can_tell = not version and not image and "install" not in keys and engine.packages
    return command, image, VersionGuess(tuple(own), command_for) if host_can_tell else None


def key_in(template: Template) -> SecretSource | None:
    return SecretSource(template.origin, text=template.api_key) if template.api_key else None


def report_blockers(project: Project, is_only_checking: bool, findings: Findings) -> None:
    """Reports what keeps a template from being launched. When only checking, a template that lacks it is valid."""
    for host in project.hosts.values():
        for service in host.services.values():
            for blocker in service.template.blockers if project.selects(host.name, service.name) else ():
                findings.extend(
                    [as_warning(blocker) if is_only_checking and blocker.code == "not-launchable" else blocker]
                )


def as_warning(finding: Finding) -> Finding:
    """Turns an error that would stop a deployment into a warning, for a file that is only being checked."""
    return replace(finding, severity="warning")


def _args(keys: Table, engine: Engine, nodes: Nodes | None, findings: Findings) -> Table:
    """Returns the service's `args`, with the flags that its `nodes` and `gpu_share` set."""
    args = Table(keys.origin)
    args.overlay(keys.get("args", Table()))
    if "gpu_share" in keys and engine.memory_fraction_flag:
        if engine.memory_fraction_flag in map(flag_key, args):
            message = f"`gpu_share` sets {engine.memory_fraction_flag}, and so does `args`"
            findings.error("conflicting-keys", message, "keep `gpu_share` alone", keys.origin_of("gpu_share"))
        args.put(engine.memory_fraction_flag, keys["gpu_share"], keys.origin_of("gpu_share"))
    if nodes and engine.nodes_flag:
        if any(flag_key(flag) == engine.nodes_flag and str(args[flag]) != str(nodes.count) for flag in args):
            message = f"`nodes` sets {engine.nodes_flag} to {nodes.count}, and `args` to something else"
            findings.error("conflicting-keys", message, "keep `nodes` alone", keys.origin_of("nodes"))
        args.put(engine.nodes_flag, nodes.count, keys.origin_of("nodes"))
    return args


def _declared_version(keys: Table, findings: Findings) -> Version | None:
    if "engine_version" not in keys:
        return None
    version = dialects.parse_version(keys["engine_version"])
    if version is None:
        message = f"{quoted(keys['engine_version'])} is no version"
        findings.error("bad-version", message, 'write one such as "0.35.0"', keys.origin_of("engine_version"))
    return version


def _image(keys: Table, template: Template, engine: Engine, version: Version | None, findings: Findings) -> str | None:
    if "image" not in keys and ("executable" in keys or "install" in keys):
        return None
    gpus = keys.get("gpus", template.gpus if template.gpus is not None else len(template.gpu_types))
    default = engine.cpu_image if engine.cpu_image and not gpus and "gpu_share" not in keys else engine.image
    if default and version:
        default = dialects.image_of_version(engine, default, version)
    image: str | None = keys.get("image") or template.image or default
    if image is None:
        return None
    origin = keys.origin_of("image") if "image" in keys else template.origin
    parts = split_image(image)
    if parts is None:
        findings.error("bad-image", f'"{image}" is no image name', "write [REGISTRY/]NAME:TAG, in lower case", origin)
        return image
    repository, tag, digest = parts
    # The service's choice of version comes before the template's.
    is_chosen = ("image" in keys and (tag or digest)) or (version and image == default)
    if template.image_tag and not is_chosen:
        return f"{repository}:{template.image_tag}"
    if not tag and not digest:
        fix = "add one, or set the template's image_tag"
        findings.error("image-tag", f'the image "{image}" has no tag', fix, origin)
    return image


def _check_applies(keys: Table, template: Template, engine: Engine, findings: Findings) -> None:
    if "config" in keys and template.config is None:
        message = f"`config` is for an engine that is set by a file, and {engine.title} is set by flags"
        findings.error("conflicting-keys", message, "use `args`", keys.origin_of("config"))
    if "recipe" in keys and template.splitting is None:
        message = "`recipe` is for a template that is one of vLLM's recipes, and this is none"
        findings.error("conflicting-keys", message, "remove it", keys.origin_of("recipe"))
    if template.config is None and "." in engine.api_key.get("config_key", ""):
        message = f"{engine.title} is set by a file of its own"
        findings.error("wrong-format", message, "use that TOML file as the template", template.engine_origin)
    if "api_key" in keys and engine.api_key_caveat:
        findings.warn("key-exposed", engine.api_key_caveat, "trust the host's users", keys.origin_of("api_key"))
    for name, value in keys.get("env", {}).items():
        rule = engine.env_patterns.get(name)
        if rule and not re.fullmatch(rule["pattern"], value):
            findings.error("bad-env", f"{name} is {quoted(value)}", rule["fix"], keys["env"].origin_of(name))
