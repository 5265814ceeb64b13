"""Reads NInfer's TOML file, with a service's `config` and then its `args` laid over it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from infdeploy.documents.normalising import Normaliser
from infdeploy.documents.schema import check
from infdeploy.documents.toml_syntax import TomlTable
from infdeploy.documents.tree import Table
from infdeploy.findings import Findings, Origin, did_you_mean
from infdeploy.formats import ninfer_nodes, ninfer_rules
from infdeploy.formats.ninfer_fields import FieldPath, flag_fields, overlaid, schema, section, value_at, with_value
from infdeploy.formats.placeholders import FILES_MARK, PORT_MARK, STATE_MARK
from infdeploy.formats.template import Capacity, Overrides, Requirements, Setting, Template, flag_key

_INPUT_FILES = (("model", "chat_template"), ("context_cache", "cost_presets"))
_REQUEST_LOG = ("logging", "request_jsonl")
# The flags that a service has keys for. The command's builder explains that.
_SERVICE_FLAGS = ("host", "port", "api-key", "config")
# What a newer NInfer may well accept.
_OUTDATED = ("unknown-key", "unknown-value", "out-of-range")
_WAY_THROUGH = "if your NInfer is newer and takes it, set the service's `engine_version`"
_LARGEST_SHIPPED_ARTIFACT = 64 << 20

_Shipped = tuple[str, Path, Origin]


def read_ninfer(document: Table, overrides: Overrides, findings: Findings) -> Template | None:
    written = overlaid(document, overrides.config)
    flags, by_flag, passed_on = _read_flags(overrides, findings)
    effective = _checked(overlaid(_without_cleared_drafts(written, flags), flags), overrides, findings)
    # NInfer reads the whole file before any flag, so that has to be well formed too.
    config = _checked(written, overrides, findings)
    if effective is None or config is None:
        return None
    if isinstance(document, TomlTable):
        ninfer_rules.check_types_are_exact(document, overrides.config, config, findings)
    ninfer_rules.check_quantities(config, findings)
    ninfer_rules.check_quantities(effective, findings)
    ninfer_rules.check_across_fields(effective, overrides.has_own_version, findings)
    if not overrides.model and not value_at(config, ("model", "path")):
        fix = "add `path = ...` under [model], or set the service's `model`"
        findings.error("missing-key", "model.path is missing", fix, config.origin_of("model"))
        return None

    files: list[_Shipped] = []
    model = overrides.model or _artifact(config["model"], files, findings)
    # The server runs among the shipped files, and the file that it is given lies elsewhere.
    in_file = model if model.startswith(("/", "~/")) else f"{FILES_MARK}/{model.removeprefix('./')}"
    if overrides.model and "distributed" in config:
        config = _with_artifacts(config, overrides.model)
    config, host_paths = _with_paths_for_host(with_value(config, ("model", "path"), in_file), files)
    server, engine = section(effective, "server"), section(effective, "engine")
    if server.get("api_key"):
        fix = "remove it, and set the service's `api_key`"
        findings.warn("secret-in-template", "the API key is written in this file", fix, server.origin_of("api_key"))
    distributed = effective.get("distributed")
    if not distributed and "device" in section(config, "engine"):
        # A replica sees only its own GPU.
        config = with_value(config, ("engine", "device"), 0)
    for key in ("host", "port", "api_key"):
        config = with_value(config, ("server", key), None)
    return Template(
        origin=document.origin,
        format="ninfer-toml",
        engine="ninfer",
        engine_origin=document.origin,
        model=model,
        title=server.get("model_id", ""),
        config=config,
        settings=(*_settings(by_flag, effective), *passed_on),
        api_key=server.get("api_key") or None,
        bind=server.get("host"),
        port=server.get("port", 8080),
        gpus=_gpus(effective),
        files=tuple(files),
        requirements=Requirements(paths=host_paths),
        capacity=Capacity(engine.get("max_concurrency", 1), engine.get("max_context", 8192)),
        **(ninfer_nodes.template_fields(distributed) if distributed else {}),
    )


def _read_flags(overrides: Overrides, findings: Findings) -> tuple[Table, dict[str, FieldPath], list[Setting]]:
    """Returns the fields that `args` sets, the flags that set them, and the flags that are no field's."""
    fields, by_flag, passed_on, known = Table(), {}, [], flag_fields()
    for written, value in overrides.args.items():
        flag, origin, spelling = (
            flag_key(written),
            overrides.args.origin_of(written),
            overrides.args.spellings.get(written),
        )
        if flag.startswith("no-") and flag[3:] in known and isinstance(value, bool):
            flag, value, spelling = flag[3:], not value, None
        if flag in known:
            by_flag[flag] = known[flag]
            fields = with_value(fields, known[flag], value, origin, spelling, keep_null=True)
            continue
        passed_on.append(Setting(flag, value, origin, spelling))
        if flag not in _SERVICE_FLAGS:
            report = findings.warn if overrides.has_own_version else findings.error
            report("unknown-flag", f"ninfer-serve has no --{flag}", did_you_mean(flag, known, _WAY_THROUGH), origin)
    return fields, by_flag, passed_on


def _without_cleared_drafts(written: Table, flags: Table) -> Table:
    """Returns the configuration without the draft settings, if `--spec none` clears them."""
    if str(section(flags, "speculative").get("backend", "")).lower() != "none":
        return written
    return with_value(written, ("speculative",), None)


def _checked(merged: Table, overrides: Overrides, findings: Findings) -> Table | None:
    own = Findings()
    checked: Table | None = check(merged, "ninfer", own, origin=merged.origin)
    for finding in own:
        if finding.code in _OUTDATED and overrides.has_own_version:
            finding = replace(finding, severity="warning", fix="it is passed on for NInfer to judge")
        elif finding.code in _OUTDATED:
            finding = replace(finding, fix=f"{finding.fix.replace('use one of', 'known keys are')} ({_WAY_THROUGH})")
        findings.extend([finding])
    if checked is None and overrides.has_own_version and all(finding.code in _OUTDATED for finding in own):
        checked = Normaliser(lambda _: False).copy(merged, schema(), merged.origin)
    return checked


def _settings(by_flag: dict[str, FieldPath], effective: Table) -> Iterator[Setting]:
    for flag, path in by_flag.items():
        value, origin = value_at(effective, path), section(effective, *path[:-1]).origin_of(path[-1])
        if flag == "device" or value is None:
            continue
        # An optional switch takes its word only in this form.
        is_switch_word = value in ("model", "default") and flag in ("thinking", "preserve-thinking", "prefix-reuse")
        yield Setting(flag, value, origin, words=(f"--{flag}={value}",) if is_switch_word else None)


def _local(table: Table, key: str) -> Path:
    """Resolves a path against the file that it is written in. NInfer expands no `~`."""
    file = table.origin_of(key).file
    return Path(os.path.abspath((file.parent if file else Path()) / table[key]))


def _artifact(model: Table, files: list[_Shipped], findings: Findings) -> str:
    if model["path"].startswith("/"):
        return str(model["path"])
    entry, origin = _local(model, "path"), model.origin_of("path")
    # An artifact's parts lie beside its entry, and share its name.
    parts = [path for path in entry.parent.iterdir() if path.name.startswith(entry.stem)] if entry.is_file() else []
    parts = [path for path in parts if path.is_file() and path.suffix != ".toml"]
    if parts and sum(path.stat().st_size for path in parts) <= _LARGEST_SHIPPED_ARTIFACT:
        files += [(f"model/{path.name}", path, origin) for path in sorted(parts)]
        return f"./model/{entry.name}"
    message = f"model.path is relative to this file, so each host needs the artifact at {entry}"
    fix = "write its absolute path on the hosts, or set the service's `model`"
    findings.warn("relative-model", message, fix, origin)
    return str(entry)


def _with_artifacts(config: Table, model: str) -> Table:
    """Gives the replacement model to each node that had the old one at the coordinator's path."""
    replaced = value_at(config, ("model", "path"))
    nodes = config["distributed"]["nodes"]
    moved = [with_value(node, ("artifact",), model) if node["artifact"] == replaced else node for node in nodes]
    return with_value(config, ("distributed", "nodes"), moved)


def _with_paths_for_host(config: Table, files: list[_Shipped]) -> tuple[Table, tuple[str, ...]]:
    """Rewrites the file's paths for the host. Relative inputs ship with the release; absolute ones have to be there."""
    host_paths = []
    for name, key in _INPUT_FILES:
        table = section(config, name)
        if table.get(key, "").startswith("/"):
            host_paths.append(table[key])
        elif table.get(key):
            path = _local(table, key)
            files.append((f"{key}/{path.name}", path, table.origin_of(key)))
            config = with_value(config, (name, key), f"{FILES_MARK}/{key}/{path.name}")
    log: Any = value_at(config, _REQUEST_LOG)
    if log and not log.startswith("/"):
        # Shipped files are read-only, and a service's replicas share its folder.
        config = with_value(config, _REQUEST_LOG, f"{STATE_MARK}/{PORT_MARK}-{Path(log).name}")
    return config, tuple(host_paths)


def _gpus(effective: Table) -> int | tuple[int, ...]:
    if distributed := effective.get("distributed"):
        return sum(rank["node"] == distributed.get("coordinator_node", 0) for rank in distributed["ranks"])
    # Device 0 is the default, which files repeat without meaning that very GPU.
    device = section(effective, "engine").get("device", 0)
    return (device,) if device else 1
