"""`validate` checks the files. It touches no host and reads no secret."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from infdeploy.documents.schema import check
from infdeploy.documents.tree import Items, Table
from infdeploy.findings import NOWHERE, BadInput, Findings, Origin, display_path
from infdeploy.formats import read_template_document
from infdeploy.inventory import load_inventory
from infdeploy.operations.reports.results import Report
from infdeploy.planning.offline import plan_offline
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.project import places
from infdeploy.project.extra_vars import read_extra_vars
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import load_project
from infdeploy.project.services import ServiceReader
from infdeploy.project.variables import Variables, is_jinja


def validate(*given: Fleet | str | Path, extra_vars: Mapping[str, object] | Sequence[str] = ()) -> Report:
    """Checks whole projects, and single templates or playbooks. Raises `BadInput` with every problem."""
    findings, source, files = Findings(), None, []
    for one in given:
        own = Findings()
        try:
            if isinstance(one, Fleet):
                project = load_project(one, own, is_only_checking=True, runs_nothing=True)
                plan_offline(project, RoleFiles(project.folders), own)
                source = project.source
            else:
                files.append(display_path(_validate_file(one, read_extra_vars(extra_vars, own), own)))
        except BadInput as error:
            own.extend(error.findings)
        findings.extend(own)
    findings.raise_errors()
    return Report(tuple(findings), source, files=tuple(files))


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
