"""The one way from the tests of the two promises to infdeploy's inside and to the harness, which may both move."""

import functools
import io
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from infdeploy.findings import Findings
from infdeploy.planning.facts.host import Deployed, assume
from infdeploy.planning.plan import make_plan
from infdeploy.planning.release import Release
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.project.loading import load_project
from tests.harness.gateways import losing_nothing
from tests.harness.project import CHECKOUT, Project, custom, local_service
from tests.harness.replicas import engine_pids, server

__all__ = ["CHECKOUT", "Project", "custom", "engine_pids", "local_service", "losing_nothing", "server"]

COMMIT = "49f76b8"
RECORDED = Path(__file__).with_name(COMMIT)


@functools.cache
def _released_checkout():
    exported = subprocess.run(["git", "-C", CHECKOUT, "archive", COMMIT], capture_output=True, timeout=60)
    if exported.returncode:
        pytest.skip(f"this copy of the project has no commit {COMMIT}")
    folder = tempfile.TemporaryDirectory()
    with tarfile.open(fileobj=io.BytesIO(exported.stdout)) as archive:
        archive.extractall(folder.name, filter="data")
    subprocess.run([sys.executable, "-m", "compileall", "-q", f"{folder.name}/src"], check=True, timeout=120)
    return folder


def as_released():
    """Returns the variables under which `infdeploy` is the released commit's."""
    return {"PYTHONPATH": f"{_released_checkout().name}/src"}


def plan_over(fleet, stored, running=True):
    """Plans offline for hosts that have these releases. `stored` lists each one's host and its JSON."""
    findings = Findings()
    project = load_project(fleet, findings)
    facts = {}
    for name, host in project.hosts.items():
        releases = [Release.from_json(release) for where, release in stored if where == name]
        replicas = [
            Deployed(one.name, one.service, one.namespace, one.slot, project.source, one, running=running)
            for one in releases
        ]
        facts[name] = replace(assume(host)[0], replicas=tuple(replicas))
    steps = make_plan(project, facts, RoleFiles(project.folders), {}, findings)
    findings.raise_errors()
    return steps
