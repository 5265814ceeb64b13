"""`command` gives the line that starts a template's engine. It touches no host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infdeploy.documents.text import quoted
from infdeploy.documents.tree import Table
from infdeploy.findings import NOWHERE, Findings, display_path
from infdeploy.formats.placeholders import fill_folders
from infdeploy.hostside.shared.layout import expand_home
from infdeploy.operations.reports.results import Report
from infdeploy.project import places
from infdeploy.project.extra_vars import read_extra_vars
from infdeploy.project.model.service import Service
from infdeploy.project.recipes.gpus import named_gpus
from infdeploy.project.services import ServiceReader
from infdeploy.project.variables import Variables


@dataclass(frozen=True)
class CommandReport(Report):
    engine: str = ""
    engine_version: str | None = None
    # The whole command, program first, as it is run in `image`, or on the host if there is none.
    argv: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    image: str | None = None
    gpus: int = 0

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "engine_version": self.engine_version, "env": dict(self.env), "image": self.image}


def command(
    template: str | Path,
    engine_version: str | None = None,
    extra_vars: Mapping[str, object] | Sequence[str] = (),
    *,
    gpu: str | None = None,
    gpus: int | None = None,
    recipe: Mapping[str, object] | None = None,
) -> CommandReport:
    """Raises `BadInput` if that version of the engine would refuse the template.

    `gpu` is the type of GPU that a recipe is read for. `gpus` and `recipe` are as a service's keys.
    """
    findings, folders = Findings(), [places.project_folder(Path(template)), Path.cwd()]
    path = places.find_template(str(template), NOWHERE, folders)
    lookup = Variables(None, None, Table(), read_extra_vars(extra_vars, findings)).text
    given = {"engine_version": engine_version or None, "gpus": gpus, "recipe": recipe}
    keys = {key: value for key, value in given.items() if value is not None}
    host_gpus = named_gpus(gpu, gpus)
    if gpu and not host_gpus.memory_gb:
        message = f"the GPU {quoted(gpu)} is not known, so nothing that a recipe says of its family applies"
        findings.warn("unknown-gpu", message, "name it as nvidia-smi does, or such as h100")
    service = ServiceReader(folders, findings).read_template_alone(path, lookup, host_gpus, **keys)
    findings.raise_errors()
    assert service
    engine = service.engine
    address = {"host": service.bind, "port": str(service.port)}
    env = {**{name: address[part] for part, name in engine.address_env.items()}, **engine.env, **service.template.env}
    return CommandReport(
        findings=tuple(findings),
        engine=engine.name,
        engine_version=service.command.engine_version,
        argv=tuple(_argv(service, path)),
        env=env,
        image=service.image,
        gpus=service.gpu_count,
    )


def _argv(service: Service, path: Path) -> list[str]:
    home = str(Path.home())
    if service.template.config is not None:
        # The engine reads the file itself, with its model, its address and its relative paths.
        return [service.command.words[0], str(service.command.key_file_flag), display_path(path)]
    words = service.command.argv(service.bind, service.port)
    return [expand_home(word, home) if word == service.model else fill_folders(word, home, ".", ".") for word in words]
