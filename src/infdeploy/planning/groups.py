"""Keeps the steps of a replica's ranks together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from infdeploy.findings import Findings
from infdeploy.planning.facts.host import HostFacts
from infdeploy.project.model.project import Project

if TYPE_CHECKING:
    from infdeploy.planning.steps import Step


def by_turn(steps: Sequence[Step]) -> list[list[Step]]:
    """Sorts steps into those that take one turn together: the ranks of a replica, as it is and as it will be.

    So two replicas on one host each, that become one on both, change whole or not at all.
    """
    places = {(step.host, step.service, step.slot): index for index, step in enumerate(steps)}
    joined = [[index] for index in range(len(steps))]
    for index, step in enumerate(steps):
        for host in step.nodes:
            own, other = joined[index], joined[places.get((host, step.service, step.slot), index)]
            if other is not own:
                own += other
                for member in other:
                    joined[member] = own
    return [[steps[member] for member in sorted(ranks)] for index, ranks in enumerate(joined) if min(ranks) == index]


def changing_together(steps: Sequence[Step]) -> list[Step]:
    """No rank can restart by itself."""
    aligned = {}
    for ranks in by_turn(steps):
        causes = [f"on {one.host}, {(*one.reasons, 'it is missing')[0]}" for one in ranks if one.action != "none"]
        for step in ranks if causes else ():
            aligned[step] = replace(step, action="update", reasons=(causes[0],)) if step.action == "none" else step
    return [aligned.get(step, step) for step in steps]


def whole_groups(project: Project, steps: Sequence[Step], findings: Findings) -> list[Step]:
    """The steps less those that would change only part of a replica, which are reported."""
    broken: set[Step] = set()
    for ranks in by_turn(steps):
        if any(step.nodes and step.action != "none" for step in ranks):
            for code, message, fix in _objections(project, ranks, findings):
                findings.error(code, message, fix)
                broken.update(ranks)
                break
    return [step for step in steps if step not in broken]


def _objections(project: Project, ranks: Sequence[Step], findings: Findings) -> Iterator[tuple[str, str, str]]:
    targets = {step.host: step.target for step in ranks}
    for step in ranks:
        replica = f"the replica of {step.service} on {', '.join(step.nodes)}"
        for host in (host for host in step.nodes if host not in targets):
            if host not in project.hosts:
                message = f"{host} has a rank of {replica}, and the files no longer put the service there"
                findings.warn("stray-rank", message, "stop it with `infdeploy up --prune`, or it may try to rejoin")
            elif host not in project.selected_hosts:
                yield "split-group", f"--limit leaves {host} out of {replica}", "name all of its hosts"
        wanted = step.target and step.target.group
        for host in wanted["hosts"] if wanted else ():
            other = targets.get(host)
            if wanted and not (other and other.group and other.group["id"] == wanted["id"]):
                message = f"{replica} cannot start, as {host} is out of reach or lacks its part of that release"
                yield "incomplete-group", message, "bring the host back, and run `infdeploy up`"


def with_partners(project: Project, facts: Mapping[str, HostFacts], steps: Sequence[Step]) -> list[Step]:
    """For steps made from what hosts have: the other ranks restart or go with them. Maintenance holds them all."""
    resting = {name for name, host in project.hosts.items() if host.in_maintenance}
    whole = [step for step in steps if step.is_leaving or resting.isdisjoint(step.nodes)]
    known = {(step.host, step.service, step.slot) for step in whole}
    for step in whole:
        for host in (host for host in step.nodes if host in facts and project.selects(host, step.service)):
            action = step.action if step.target and host in step.target.nodes else "remove"
            for one in facts[host].replicas:
                place = host, one.service, one.slot
                is_rank = (
                    (one.service, one.slot) == (step.service, step.slot)
                    and one.release
                    and step.host in one.release.nodes
                )
                if is_rank and place not in known and one.is_ours(project.hosts[host], project):
                    known.add(place)
                    whole.append(step.for_deployed(host, one, action, f"with its rank on {step.host}"))
    return sorted(whole, key=lambda step: step.service)


def check_ranks(steps: Sequence[Step], facts: Mapping[str, HostFacts], findings: Findings) -> None:
    """What a plan's ranks need of their hosts, and of the other steps."""
    replaced = {(one.host, one.name) for ranks in by_turn(steps) for one in ranks if _is_mixed(ranks)}
    for step in steps:
        for name in (name for name in step.displaces if (step.host, name) in replaced):
            message = f"{step.host}: {step.name} needs what {name} holds, whose other ranks are being rearranged"
            findings.error("port-overlap", message, "change `nodes` in a run of its own first")
        if not (step.spec and step.release and step.release.group):
            continue
        origin = step.spec.origin_of("nodes")
        if not facts[step.host].network.address:
            message = f"the name of {step.host} stands for no address of its own, so its peers have none to meet it at"
            findings.error("no-address", message, "set its infdeploy_address to one on their network", origin)


def _is_mixed(ranks: Sequence[Step]) -> bool:
    return len({step.action for step in ranks}) > 1
