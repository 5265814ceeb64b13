"""Loads engine roles from `roles/NAME/engine.yml`, and lays a project's own over the built-in one."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from infdeploy.documents.reading import parse_document, read_text
from infdeploy.documents.schema import check
from infdeploy.documents.tree import Table
from infdeploy.engines.role_parts import (
    Disaggregation,
    Exporter,
    ListeningFlags,
    RankWiring,
    RemovedFlag,
    SpeculationFlags,
    TaskRules,
)
from infdeploy.findings import BadInput, Finding, Findings, Origin, did_you_mean
from infdeploy.resources import data_folder

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import Install

# The name that a role's launcher has among the shipped files.
LAUNCHER = "infdeploy_launcher.py"


@dataclass(frozen=True)
class Engine:
    """Holds an engine's role. `schemas/engine.schema.json` says what each field means."""

    name: str
    command: Sequence[str] = ()
    python_command: Sequence[str] = ()
    image: str | None = None
    model_flag: str | None = "model"
    host_flag: str | None = "host"
    port_flag: str | None = "port"
    served_name_flag: str | None = None
    memory_fraction_flag: str | None = None
    revision_flag: str | None = None
    tokenizer_revision_flag: str | None = None
    default_load_format: str | None = None
    load_format_by_name: Mapping[str, str] = field(default_factory=dict)
    repository_flags: Mapping[str, str] = field(default_factory=dict)
    args: Table = field(default_factory=Table)
    env: Mapping[str, str] = field(default_factory=dict)
    cache_env: Mapping[str, str] = field(default_factory=dict)
    compile_caches: Sequence[str] = ()
    address_env: Mapping[str, str] = field(default_factory=dict)
    internal_port_env: str | None = None
    internal_address: Mapping[str, Sequence[str]] = field(default_factory=dict)
    load_timeout_env: str | None = None
    negation_prefix: str | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    parallelism: Sequence[str] = ()
    shared_parallelism: Mapping[str, str] = field(default_factory=dict)
    api_key: Mapping[str, str] = field(default_factory=dict)
    open_routes: Sequence[str] = ()
    busy_gauges: Sequence[str] = ()
    disaggregation: Disaggregation | None = None
    metrics: Mapping[str, Sequence[str]] = field(default_factory=dict)
    exporter: Exporter = field(default_factory=Exporter)
    readiness: Mapping[str, object] = field(default_factory=dict)
    tasks: TaskRules = field(default_factory=TaskRules)
    listening: ListeningFlags = field(default_factory=ListeningFlags)
    flag_env_prefix: str | None = None
    other_hub_env: str | None = None
    title: str = ""
    other_names: Sequence[str] = ()
    packages: Sequence[str] = ()
    command_since: str | None = None
    cpu_image: str | None = None
    image_program: str | None = None
    moved_image_env: Mapping[str, str] = field(default_factory=dict)
    image_advice: Mapping[str, str] = field(default_factory=dict)
    version_pattern: str = r"^v?(\d+\.\d+\.\d+(?:rc\d+|\.post\d+)?)"
    hub_model_flag: str | None = None
    model_has_parts: bool = False
    help_flag: str | None = None
    help_skips_parsing: bool = False
    boolean_values: Sequence[str] = ()
    ordered_flags: Sequence[Sequence[str]] = ()
    preset_flags: Sequence[str] = ()
    nodes_flag: str | None = None
    uses_every_gpu: bool = False
    divisors: Mapping[str, str] = field(default_factory=dict)
    fractions: Sequence[str] = ()
    requires: Mapping[str, str] = field(default_factory=dict)
    plugin_flags: Mapping[str, str] = field(default_factory=dict)
    api_key_caveat: str | None = None
    env_patterns: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    removed_flags: Mapping[str, RemovedFlag] = field(default_factory=dict)
    removed_values: Mapping[str, Mapping[str, Mapping[str, str]]] = field(default_factory=dict)
    speculation: SpeculationFlags = field(default_factory=SpeculationFlags)
    ranks: RankWiring = field(default_factory=RankWiring)
    install: Install | None = None
    # The file that `ranks.launcher` names.
    launcher: Path | None = None
    # The role's `flags/VERSION.json` files, by version.
    flag_tables: Mapping[str, Path] = field(default_factory=dict)


class Engines:
    def __init__(self, project_folders: Sequence[Path]) -> None:
        # Weakest first.
        self._folders = [data_folder("roles"), *(folder / "roles" for folder in reversed(project_folders))]
        self._loaded: dict[str, Engine] = {}

    def names(self) -> list[str]:
        return sorted({path.parent.name for folder in self._folders for path in folder.glob("*/engine.yml")})

    def get(self, name: str, origin: Origin, findings: Findings) -> Engine | None:
        if name not in self._loaded:
            if name not in self.names():
                return self._by_other_name(name, origin, findings)
            fields = self._read(name, findings)
            if fields is None:
                return None
            tables = {path.stem: path for folder in self._folders for path in (folder / name).glob("flags/*.json")}
            script = fields.get("ranks", {}).get("launcher")
            places = [folder / name / script for folder in self._folders] if script else []
            launcher = max(reversed(places), key=Path.is_file, default=None)
            self._loaded[name] = Engine(name, **{"title": name, **fields}, flag_tables=tables, launcher=launcher)
        return self._loaded[name]

    def _by_other_name(self, name: str, origin: Origin, findings: Findings) -> Engine | None:
        for known in self.names():
            engine = self.get(known, origin, Findings())
            if engine and name in engine.other_names:
                return engine
        findings.error("unknown-engine", f'unknown engine "{name}"', did_you_mean(name, self.names()), origin)
        return None

    def _read(self, name: str, findings: Findings) -> Table | None:
        merged = Table()
        for path in filter(Path.is_file, (folder / name / "engine.yml" for folder in self._folders)):
            try:
                fields, found = _checked(read_text(path), path)
            except BadInput as error:
                findings.extend(error.findings)
                return None
            findings.extend(found)
            if fields is None:
                return None
            merged.origin = fields.origin
            merged.overlay(fields)
        if name != "custom" and "command" not in merged:
            findings.error("no-command", f'the role "{name}" has no command', "add `command: [...]`", merged.origin)
            return None
        return merged


@functools.lru_cache(maxsize=64)
def _checked(text: str, path: Path) -> tuple[Table | None, tuple[Finding, ...]]:
    """Parses and checks a role's file. `import` and `health --watch` read the same ones many times."""
    findings = Findings()
    try:
        fields = check(parse_document(text, path, findings), "engine", findings, origin=Origin(path, 1))
    except BadInput as error:
        return None, (*findings, *error.findings)
    return fields, tuple(findings)
