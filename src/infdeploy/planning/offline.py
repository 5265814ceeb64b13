"""Plans without observing, from facts that are assumed of each host. `validate` and `render` use it."""

from __future__ import annotations

from infdeploy.findings import BadInput, Findings
from infdeploy.planning.facts.host import HostFacts, assume
from infdeploy.planning.gateways.plan import plan_gateways
from infdeploy.planning.plan import make_plan
from infdeploy.planning.probing import check_reachable
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.planning.steps import Step
from infdeploy.project.model.project import Project


def plan_offline(project: Project, roles: RoleFiles, findings: Findings) -> list[Step]:
    try:
        steps = make_plan(project, assume_facts(project), roles, {}, findings)
        check_reachable(steps, findings)
        plan_gateways(project, assume_facts(project), steps, roles, {}, findings)
        return steps
    except BadInput as error:
        findings.extend(error.findings)
        return []


def assume_facts(project: Project) -> dict[str, HostFacts]:
    return {name: assume(host)[0] for name, host in project.hosts.items()}
