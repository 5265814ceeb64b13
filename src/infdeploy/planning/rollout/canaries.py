"""Reports the canaries that `up --canary` has left."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from infdeploy.findings import Findings
from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.rollout.availability import takers_of_requests
from infdeploy.planning.steps import Step
from infdeploy.project.model.project import Project


def warn_of_canaries(project: Project, facts: Mapping[str, HostFacts], findings: Findings) -> None:
    for key, replica in takers_of_requests(project, facts):
        if replica.canary and project.selects(key.host, key.service):
            warn_of_canary(f"{key.host}: {key.name}", replica.canary.note["run"], findings)


def warn_of_canary(place: str, run: str, findings: Findings) -> None:
    message = f"{place} is the canary of run {run}, and the rest of its service waits"
    findings.warn("canary-held", message, "go on with `infdeploy up`, or take it back with `infdeploy rollback`")


def warn_of_restarted_canaries(steps: Iterable[Step], findings: Findings) -> None:
    """Warns of the canaries that these steps start anew. A canary's counts end with its process."""
    for step in steps:
        if step.deployed and step.deployed.canary:
            run = step.deployed.canary.note["run"]
            message = f"{step.host}: {step.name} keeps its release, but will no longer be the canary of run {run}"
            fix = "first go on with `infdeploy up`, or take it back with `infdeploy rollback`"
            findings.warn("canary-held", message, fix)
