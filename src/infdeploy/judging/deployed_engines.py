"""Reads back from a release which engine and model it runs. The files may have moved on since."""

from __future__ import annotations

from dataclasses import dataclass

from infdeploy.engines import dialects
from infdeploy.engines.roles import Engine, Engines
from infdeploy.findings import NOWHERE, Findings
from infdeploy.hostside.shared.server_commands import CUSTOM, option, recognise
from infdeploy.planning.facts.host import Deployed, HostFacts
from infdeploy.planning.release import Release
from infdeploy.project.model.project import Project
from infdeploy.project.model.service import Service


@dataclass(frozen=True)
class DeployedEngine:
    name: str
    version: str | None
    model: str | None


class DeployedEngines:
    def __init__(self, project: Project) -> None:
        self._project, self._roles = project, Engines(project.folders)

    def of(self, host: str, replica: Deployed, facts: HostFacts) -> DeployedEngine | None:
        release, service = replica.release, self._project.hosts[host].services.get(replica.service)
        if not release or release.is_claim:
            return None
        name, command = service.engine.name if service else None, recognise(release.argv)
        if command and name != CUSTOM:
            name = command.engine
        engine = self._roles.get(name or CUSTOM, NOWHERE, Findings())
        in_files = service if service and service.engine.name == name else None
        version = _version_of(release, engine) if engine else None
        if not version and in_files:
            version = facts.engine_versions.get(in_files.name) or in_files.command.engine_version
        return DeployedEngine(name or CUSTOM, version, _model_of(release, engine, in_files, facts) or replica.model)

    def in_the_files(self, name: str) -> DeployedEngine | None:
        service = next((host.services[name] for host in self._project.hosts.values() if name in host.services), None)
        return DeployedEngine(service.engine.name, service.command.engine_version, service.model) if service else None


def _version_of(release: Release, engine: Engine) -> str | None:
    # A pinned image runs under a tag of ours, and its pin has the name that the files gave.
    images = (
        [*(release.pins["images"] if release.pins else ()), *filter(None, [release.image])] if engine.command else []
    )
    version = next(filter(None, (dialects.version_in_image(engine, image) for image in images)), None)
    version = version or dialects.version_in_pins(engine, release.install["pip"] if release.install else ())
    return str(version) if version else None


def _model_of(release: Release, engine: Engine | None, service: Service | None, facts: HostFacts) -> str | None:
    argv = list(release.argv)
    if service and service.model in service.command.words:
        # The model stands where it does in the files' command, as long as the same word comes before it.
        at = service.command.words.index(service.model)
        if at < len(argv) and (at == 1 or argv[at - 1] == service.command.words[at - 1]):
            return service.model if argv[at] == facts.expand(service.model) else argv[at]
    flags = [f"--{flag}" for flag in (engine.model_flag, engine.hub_model_flag) if flag] if engine else []
    command = recognise(argv)
    positional = [word for word in argv[command.arguments :][:1] if not word.startswith("-")] if command else []
    if release.config is not None:
        return service.model if service and facts.expand(service.model) in release.config else release.model_path
    return option(argv, *flags) or next(iter(positional), None) or release.model_path
