"""`validate`, `render` and `inventory`. None of them touches a host or reads a secret."""

from __future__ import annotations

from infdeploy.findings import BadInput, Findings
from infdeploy.planning.facts.host import HostFacts, assume
from infdeploy.planning.gateways.plan import plan_gateways
from infdeploy.planning.plan import make_plan
from infdeploy.planning.probing import check_reachable
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.planning.steps import Step
from infdeploy.project.model import Project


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
