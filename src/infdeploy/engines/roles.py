"""Engine roles: `roles/NAME/engine.yml`, with a project's own laid over the built-in one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infdeploy.documents.reading import read_document
from infdeploy.documents.schema import check
from infdeploy.documents.tree import Table
from infdeploy.findings import BadInput, Findings, Origin, did_you_mean
from infdeploy.resources import data_folder


@dataclass(frozen=True)
class Engine:
    """`schemas/engine.schema.json` says what each field means."""

    name: str
    command: Sequence[str] = ()
    python_command: Sequence[str] = ()
    image: str | None = None
    model_flag: str | None = "model"
    host_flag: str = "host"
    port_flag: str = "port"
    served_name_flag: str | None = None
    args: Table = field(default_factory=Table)
    env: Mapping[str, str] = field(default_factory=dict)
    cache_env: Mapping[str, str] = field(default_factory=dict)
    address_env: Mapping[str, str] = field(default_factory=dict)
    internal_port_env: str | None = None
    negation_prefix: str | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    parallelism: Sequence[str] = ()
    shared_parallelism: Mapping[str, str] = field(default_factory=dict)
    api_key: Mapping[str, str] = field(default_factory=dict)
    open_routes: Sequence[str] = ()
    busy_gauges: Sequence[str] = ()
    readiness: Mapping[str, Any] = field(default_factory=dict)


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
                findings.error("unknown-engine", f'unknown engine "{name}"', did_you_mean(name, self.names()), origin)
                return None
            fields = self._read(name, findings)
            if fields is None:
                return None
            self._loaded[name] = Engine(name, **fields)
        return self._loaded[name]

    def _read(self, name: str, findings: Findings) -> Table | None:
        merged = Table()
        for path in filter(Path.is_file, (folder / name / "engine.yml" for folder in self._folders)):
            try:
                fields = check(read_document(path, findings), "engine", findings, origin=Origin(path, 1))
            except BadInput as error:
                findings.extend(error.findings)
                return None
            if fields is None:
                return None
            merged.origin = fields.origin
            merged.overlay(fields)
        if name != "custom" and "command" not in merged:
            findings.error("no-command", f'the role "{name}" has no command', "add `command: [...]`", merged.origin)
            return None
        return merged
