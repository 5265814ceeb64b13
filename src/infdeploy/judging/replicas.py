"""Judges replicas by what their hosts found, and against their benchmarks and each other."""

from __future__ import annotations

import ipaddress
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from infdeploy.hostside.shared.inference import LOOP_RESTARTS
from infdeploy.judging.hosts import gpu_troubles
from infdeploy.judging.model import HostStatus, ReplicaHealth, State, Trouble
from infdeploy.planning.facts.host import Deployed, HostFacts
from infdeploy.project.model.service import Service

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.health import ProbedReplica


_NOT_DEAD = ("loading", "busy", "switching")
# A server that has lasted this long is out of its loop.
_SETTLED_SECONDS = 600
_SLOW_SHARE = 0.5
_DEPARTURES = ("args", "model", "gpu_share")
# A difference of less than this for each token is the scheduler's doing.
_NOISE_SECONDS = 0.002
_NOT_ROUTED = Trouble("not-routed", "its gateway sends it no requests", "run `infdeploy up`")
_EJECTED = Trouble("ejected", "its gateway has taken it out, as it failed clients' requests", "see `infdeploy logs`")


def judge_replica(
    replica: Deployed,
    service: Service,
    host: HostStatus,
    facts: HostFacts,
    found: ProbedReplica,
    routed: bool | None,
    is_ejected: bool,
) -> ReplicaHealth:
    assert replica.release
    release, problem, figures = replica.release, found["condition"], found["figures"]
    other_model = next((one for one in replica.deviations if one.kind == "model"), None)
    own_gpus = tuple(gpu for gpu in host.gpus if gpu.index in release.gpus)
    # A lost GPU is its own replica's fault alone.
    is_elsewhere = any(gpu.is_missing for gpu in host.gpus)
    troubles = list(gpu_troubles(replace(facts, gpu_problem=None) if is_elsewhere else facts, own_gpus))
    if other_model:
        detail = f"it serves {other_model.actual} in place of {other_model.expected}"
        troubles.append(Trouble("wrong-model", detail, "run `infdeploy up`"))
    state: State = "degraded"
    if problem:
        troubles.append(Trouble(problem["code"], problem["message"], problem["fix"], tuple(problem["log"])))
        is_starting_again = problem["code"] == "crash-loop" and found["uptime_s"] is not None
        state = "degraded" if problem["code"] in _NOT_DEAD or is_starting_again else "down"
    else:
        troubles += _lesser_troubles(replica, found)
        if routed is False:
            troubles.append(_EJECTED if is_ejected else _NOT_ROUTED)
    serves_model = None
    if other_model or figures["ttft_ms"] is not None:
        serves_model = not other_model
    benchmark = next(iter(service.template.benchmarks), None)
    return ReplicaHealth(
        *(replica.service, host.host, replica.slot, replica.name),
        state=state if troubles else "healthy",
        troubles=tuple(troubles),
        release=release.id,
        port=None if release.is_follower else release.port,
        rank=release.group["rank"] if release.group else None,
        nodes=release.nodes,
        gpus=tuple(release.gpus),
        # With other flags, other weights or a share of a GPU, it is not what was measured.
        expected_tok_s=benchmark.tok_s
        if benchmark and service.origins.keys().isdisjoint(_DEPARTURES) and not release.is_follower
        else None,
        serves_model=serves_model,
        enforces_key=found["enforces_key"],
        routed=routed,
        uptime_s=_rounded(found["uptime_s"]),
        restarts=found["restarts"],
        ttft_ms=_rounded(figures["ttft_ms"], 1),
        tok_s=_rounded(figures["tok_s"], 1),
        running=_rounded(figures["running"]),
        waiting=_rounded(figures["waiting"]),
        kv_use=_rounded(figures["kv_use"], 3),
    )


def _rounded(figure: float | None, digits: int | None = None) -> float | None:
    return None if figure is None else round(figure, digits)


def _lesser_troubles(replica: Deployed, found: ProbedReplica) -> Iterator[Trouble]:
    assert replica.release
    if (found["restarts"] or 0) >= LOOP_RESTARTS and (found["uptime_s"] or 0) < _SETTLED_SECONDS:
        yield Trouble("crash-loop", "it serves now, but keeps crashing", "`infdeploy logs` says why")
    has_gateway = replica.probe and replica.probe["has_gateway"]
    is_shielded = has_gateway and ipaddress.ip_address(replica.release.bind).is_loopback
    if found["enforces_key"] is False and not is_shielded:
        yield Trouble("key-not-enforced", "it runs requests that have no API key", "see `infdeploy drift`")


def too_slow(idle: Sequence[ReplicaHealth], hosts: Mapping[str, HostStatus]) -> Iterator[tuple[ReplicaHealth, Trouble]]:
    """Yields the replicas that are much slower than their benchmark, or than their service's on like GPUs."""
    groups: defaultdict[tuple[str, tuple[str | None, ...]], list[ReplicaHealth]] = defaultdict(list)
    for one in idle:
        cards = tuple(gpu.name for gpu in hosts[one.host].gpus if gpu.index in one.gpus)
        groups[one.service, cards].append(one)
    for twins in groups.values():
        # The upper median, so that of two the slower is held against the faster.
        usual = statistics.median_high(one.tok_s or 0 for one in twins)
        for one in twins:
            for mark, whose in ((usual, "its twins"), (one.expected_tok_s, "its template's benchmark")):
                if mark and one.tok_s and one.tok_s < mark * _SLOW_SHARE and 1 / one.tok_s - 1 / mark > _NOISE_SECONDS:
                    fix = "look for throttling, another process on its GPUs, or a fall back to the CPU"
                    yield (
                        one,
                        Trouble("slow", f"it is less than half as fast as {whose} ({mark:.0f} tokens a second)", fix),
                    )
                    break
