"""Estimates how long a rollout will take, from how long its replicas' last switches took."""

from __future__ import annotations

import statistics
from collections.abc import Mapping

from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.rollout.availability import Forecast
from infdeploy.planning.rollout.turns import Turn
from infdeploy.project.model.project import Project


def roll_seconds(project: Project, facts: Mapping[str, HostFacts], forecast: Forecast) -> dict[str, float]:
    """Returns the seconds of each service that starts replicas, and has had a switch timed on one of these hosts."""
    batches: dict[str, dict[int, list[Turn]]] = {}
    for turn, number in forecast.batches.items():
        batches.setdefault(turn.service, {}).setdefault(number, []).append(turn)
    estimates = {}
    for service, own in batches.items():
        replicas = [one for host, seen in facts.items() for one in seen.replicas_of(service, project.hosts[host])]
        if timed := [one.switch_seconds for one in replicas if one.switch_seconds]:
            usual = statistics.median(timed)
            turns = sum(max(_seconds(turn) or usual for turn in batch) for batch in own.values())
            is_watched = any(turn.changes_release for turn in own[min(own)]) and any(one.is_working for one in replicas)
            estimates[service] = round(turns + (project.rollout_of(service).watch if is_watched else 0), 1)
    return estimates


def _seconds(turn: Turn) -> float | None:
    return turn.lead.deployed.switch_seconds if turn.lead.deployed else None
