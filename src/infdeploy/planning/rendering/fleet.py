"""Renders every replica's release. A replica's ranks are rendered together, as each depends on the others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from infdeploy.planning.checks.ports import claimed_before_rendering
from infdeploy.planning.placement.gpus import HostPlacement, Spot
from infdeploy.planning.placement.internal_ports import assign_ranges
from infdeploy.planning.release import NEWEST_EDITION, Choices, Release, replica_name
from infdeploy.planning.rendering.group import Rank, group_id, in_group
from infdeploy.planning.rendering.replica import render_release
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.project.model.project import Project

# A replica, as its host and its name.
Key = tuple[str, str]


@dataclass(frozen=True)
class Rendered:
    """Holds a replica's release, and the one that it would have with the deployed choices."""

    # What the replica gets whenever it is started anew.
    release: Release
    # The same files under the choices of the release that it runs. If this is that release, the files are unchanged.
    with_deployed_choices: Release


def render_releases(placements: Mapping[str, HostPlacement], project: Project, roles: RoleFiles) -> dict[Key, Rendered]:
    """Renders the release of each replica and rank on the selected hosts."""
    newest = dict(_newest_choices(placements))
    deployed = {
        (host, one.name): one.release.choices
        for host, here in placements.items()
        for one in here.facts.replicas
        if one.release
    }
    earlier = {key: deployed.get(key, choices) for key, choices in newest.items()}
    rendered: dict[Key, Rendered] = {}
    for host, here in placements.items():
        if host not in project.selected_hosts:
            continue
        for spot in here.spots.values():
            if (host, spot.name) in rendered:
                continue
            releases = compared = _render_replica(host, spot, placements, newest, project, roles)
            if any(earlier[key] != newest[key] for key in releases):
                compared = _render_replica(host, spot, placements, earlier, project, roles)
            rendered |= {key: Rendered(release, compared[key]) for key, release in releases.items()}
    return rendered


def _newest_choices(placements: Mapping[str, HostPlacement]) -> Iterator[tuple[Key, Choices]]:
    for host, here in placements.items():
        ranges = assign_ranges(here, claimed_before_rendering(here))
        for name, spot in here.spots.items():
            load_seconds = math.ceil(spot.service.probe.timeout) if spot.service.engine.load_timeout_env else None
            yield (host, name), Choices(NEWEST_EDITION, ranges.get(name), load_seconds)


def _render_replica(
    host: str,
    spot: Spot,
    placements: Mapping[str, HostPlacement],
    choices: Mapping[Key, Choices],
    project: Project,
    roles: RoleFiles,
) -> dict[Key, Release]:
    """Renders one replica: its only release, or that of each of its ranks."""
    if not spot.nodes:
        here, key = placements[host], (host, spot.name)
        return {key: render_release(spot, here.host, here.facts, roles, choices[key])}
    hosts = [placements[name] for name in spot.nodes]
    spots = [one.spots[replica_name(spot.service.name, one.host.namespace, spot.slot)] for one in hosts]
    facts = [one.facts for one in hosts]
    keys = [(name, one.name) for name, one in zip(spot.nodes, spots, strict=True)]
    ranks = [
        render_release(spots[number], one.host, one.facts, roles, choices[keys[number]], Rank(number, spots, facts))
        for number, one in enumerate(hosts)
    ]
    identity = group_id(ranks)
    if not project.selected_hosts.issuperset(spot.nodes):
        # Only selected hosts have their pins, so the other ranks are taken to be unchanged.
        kept = (one.release for one in facts[0].replicas if one.name == spots[0].name)
        identity = next((one.group["id"] for one in kept if one and one.group), identity)
    return {key: in_group(one, identity) for key, one in zip(keys, ranks, strict=True)}
