"""`down`, `restart` and `logs`. They act on what the hosts have, and need no secrets."""

from __future__ import annotations

from infdeploy.operations.reports.results import Report
from infdeploy.operations.rollout import summary
from infdeploy.operations.rollout.rollout import Rollout
from infdeploy.operations.session.session import Session
from infdeploy.planning.batches import warn_of_downtime
from infdeploy.planning.groups import whole_groups, with_partners
from infdeploy.planning.plan import warn_of_orphans
from infdeploy.planning.steps import Action, Step


def deployed_steps(session: Session, action: Action, reason: str = "asked for") -> list[Step]:
    project = session.project
    steps = [
        Step.for_deployed(host.name, replica, action, reason)
        for host in project.hosts.values()
        # What maintenance has stopped is not to be started again.
        if host.name in session.facts and not (host.in_maintenance and action == "update")
        for replica in session.facts[host.name].replicas
        if project.selects(host.name, replica.service) and replica.is_ours(host, project)
    ]
    for name in project.selected_hosts & session.facts.keys():
        warn_of_orphans(project.hosts[name], session.facts[name], project, session.findings)
    if not steps and not session.gateways and session.facts:
        session.findings.warn("nothing-deployed", "the hosts have no such replica", "deploy with `infdeploy up`")
    return sorted(steps, key=lambda step: step.service)


def roll(session: Session, steps: list[Step]) -> Report:
    steps = whole_groups(session.project, with_partners(session.project, session.facts, steps), session.findings)
    warn_of_downtime(session.project, session.facts, steps, session.findings)
    rollout = Rollout(session, steps, {})
    rollout.run()
    return summary.of_rollout(session, rollout)
