"""`validate`, `render` and `inventory`. None of them touches a host or reads a secret."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from infdeploy.documents.schema import check
from infdeploy.documents.tree import Items, Table
from infdeploy.findings import NOWHERE, BadInput, Findings, Origin, bad_input, display_path
from infdeploy.formats import read_template_document
from infdeploy.hostside.layout import Layout
from infdeploy.inventory import load_inventory
from infdeploy.operations.reports import Report
from infdeploy.planning.facts import HostFacts, assume
from infdeploy.planning.gateways import plan_gateways
from infdeploy.planning.plan import Step, make_plan
from infdeploy.planning.probing import check_reachable
from infdeploy.planning.role_files import RoleFiles
from infdeploy.project import places
from infdeploy.project.extra_vars import read_extra_vars
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import find_inventories, load_project
from infdeploy.project.model import Project
from infdeploy.project.services import ServiceReader
from infdeploy.project.variables import Variables, is_jinja

# Lists what a render wrote, so that the next one can remove what is no longer rendered, and nothing else.
_MANIFEST = ".infdeploy-render.json"


def validate(*given: Fleet | str | Path, extra_vars: Mapping[str, Any] | Sequence[str] = ()) -> Report:
    """Checks whole projects, and single templates or playbooks. Raises `BadInput` with every problem."""
    findings, source, files = Findings(), None, []
    for one in given:
        own = Findings()
        try:
            if isinstance(one, Fleet):
                project = load_project(one, own, is_only_checking=True)
                plan_offline(project, RoleFiles(project.folders), own)
                source = project.source
            else:
                files.append(display_path(_validate_file(one, read_extra_vars(extra_vars, own), own)))
        except BadInput as error:
            own.extend(error.findings)
        findings.extend(own)
    findings.raise_errors()
    return Report(tuple(findings), source, files=tuple(files))


def render(fleet: Fleet, folder: str | Path) -> Report:
    """Writes each host's files under `folder/HOST/`, at the paths that they would have there."""
    findings = Findings()
    project = load_project(fleet, findings)
    steps = plan_offline(project, RoleFiles(project.folders), findings)
    findings.raise_errors()
    files = {f"{step.host}{path}": text for step in steps if step.release for path, text in step.release.files.items()}
    files |= _gateway_files(project, steps, findings)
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


def list_inventory(fleet: Fleet, host: str | None = None, findings: Findings | None = None) -> dict[str, Any]:
    """What `ansible-inventory --list` gives, or `--host`. Warnings go to `findings`."""
    findings = Findings() if findings is None else findings
    playbook = places.find_given(fleet.playbook, "playbooks", "playbook") if fleet.playbook else None
    inventory = load_inventory(find_inventories(fleet), findings, playbook_folder=playbook and playbook.parent)
    findings.raise_errors()
    return inventory.host_listing(host) if host else inventory.listing()


def plan_offline(project: Project, roles: RoleFiles, findings: Findings) -> list[Step]:
    try:
        steps = make_plan(project, _assumed(project), roles, {}, findings)
        check_reachable(steps, findings)
        plan_gateways(project, _assumed(project), steps, roles, {}, findings)
        return steps
    except BadInput as error:
        findings.extend(error.findings)
        return []


def _assumed(project: Project) -> dict[str, HostFacts]:
    return {name: assume(host)[0] for name, host in project.hosts.items()}


def _gateway_files(project: Project, steps: Sequence[Step], findings: Findings) -> dict[str, str]:
    facts = _assumed(project)
    files: dict[str, str] = {}
    for step in plan_gateways(project, facts, steps, RoleFiles(project.folders), {}, findings):
        assert step.release
        if step.release.feeds:
            continue
        config = f"{Layout(facts[step.host].root).gateway_folder(step.name)}/haproxy.cfg"
        files |= {step.host + path: text for path, text in {**step.release.files, config: step.release.config}.items()}
    return files


def _validate_file(name: str | Path, extra: Table, findings: Findings) -> Path:
    folders = [places.project_folder(Path(name)), Path.cwd()]
    path = places.find_template(str(name), NOWHERE, folders)
    document = read_template_document(path, findings)
    if isinstance(document, Items):
        check(document, "playbook", findings, origin=Origin(path, 1), skip=is_jinja)
    elif isinstance(document, Table) and "all" in document and "engine" not in document:
        load_inventory([path], findings)
    else:
        ServiceReader(folders, findings).check_template(path, Variables(None, None, Table(), extra).text)
    return path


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
