"""`render` writes the files that hosts would get. It touches no host and reads no secret."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from infdeploy.findings import Findings, bad_input, display_path
from infdeploy.hostside.shared.layout import Layout
from infdeploy.monitoring.files import monitoring_files
from infdeploy.monitoring.targets import engine_targets, gateway_targets
from infdeploy.operations.reports.results import Report
from infdeploy.planning.facts.host import assume
from infdeploy.planning.gateways.plan import plan_gateways
from infdeploy.planning.offline import assume_facts, plan_offline
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.planning.steps import Step
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import load_project
from infdeploy.project.model.project import Project
from infdeploy.safe_text import without_concealed

# Lists what a render wrote, so that the next one can remove what is no longer rendered, and nothing else.
_MANIFEST = ".infdeploy-render.json"


def render(fleet: Fleet, folder: str | Path) -> Report:
    """Writes each host's files under `folder/HOST/`, at the paths that they would have there.

    The files for Prometheus and Grafana go under `folder/monitoring/`.
    """
    findings = Findings()
    project = load_project(fleet, findings, runs_nothing=True)
    steps = plan_offline(project, RoleFiles(project.folders), findings)
    findings.raise_errors()
    files = {f"{step.host}{path}": text for step in steps if step.release for path, text in step.release.files.items()}
    files |= _gateway_files(project, steps, findings)
    targets = [*gateway_targets(project), *engine_targets(project, steps)]
    files |= {f"monitoring/{path}": text for path, text in monitoring_files(targets).items()}
    files = {without_concealed(name): without_concealed(text) for name, text in files.items()}
    try:
        _write_preview(Path(folder), files)
    except OSError as error:
        raise bad_input(
            "cannot-write", f"cannot write {error.filename}: {error.strerror}", "choose another -o"
        ) from None
    return Report(
        tuple(findings),
        project.source,
        files=tuple(display_path(Path(folder, name)) for name in files),
        assumptions={name: tuple(assume(project.hosts[name])[1]) for name in dict.fromkeys(s.host for s in steps)},
    )


def _gateway_files(project: Project, steps: Sequence[Step], findings: Findings) -> dict[str, str]:
    facts = assume_facts(project)
    files: dict[str, str] = {}
    for step in plan_gateways(project, facts, steps, RoleFiles(project.folders), {}, findings):
        assert step.release
        if step.release.feeds:
            continue
        folder = Layout(facts[step.host].root).gateway_folder(step.name)
        own = {
            f"{folder}/{name}": text
            for name, text in {"haproxy.cfg": step.release.config, **step.release.scripts}.items()
        }
        files |= {step.host + path: text for path, text in {**step.release.files, **own}.items()}
    return files


def _write_preview(folder: Path, files: Mapping[str, str]) -> None:
    earlier = []
    with contextlib.suppress(FileNotFoundError, ValueError):
        earlier = json.loads((folder / _MANIFEST).read_text())
    for name in set(earlier) - files.keys():
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MANIFEST).write_text(json.dumps(sorted(files)))
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
