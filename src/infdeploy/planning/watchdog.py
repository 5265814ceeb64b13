"""Plans which replicas each host's watchdog is to watch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from infdeploy.hostside.shared.layout import WATCHDOG_FORMAT
from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.steps import Step
from infdeploy.project.model.service import Service
from infdeploy.project.secrets import SecretSource

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.health import MetricNames
    from infdeploy.hostside.shared.shapes.watchdog import SeenWatchdog, WatchdogSettings


@dataclass(frozen=True, eq=False)
class WatchdogStep:
    """Says how the watching of one replica changes. It never restarts the replica."""

    replica: Step
    action: Literal["create", "update", "remove"]
    reasons: tuple[str, ...] = ()


def concerns_a_watchdog(steps: Sequence[Step], facts: Mapping[str, HostFacts]) -> bool:
    return any(step.spec and (step.spec.watchdog or facts[step.host].watchdog) for step in steps)


def plan_watchdog(
    steps: Sequence[Step],
    facts: Mapping[str, HostFacts],
    metrics: MetricNames,
    program: str,
    fingerprints: Mapping[SecretSource, str],
) -> Iterator[WatchdogStep]:
    """Yields a step for each replica whose watching changes. One that goes takes its settings with it."""
    for step in steps:
        if not step.spec or step.is_leaving:
            continue
        seen = facts[step.host].watchdog
        found = seen["settings"].get(step.name) if seen else None
        if not step.spec.watchdog:
            if found:
                yield WatchdogStep(step, "remove")
        elif not seen or not found:
            yield WatchdogStep(step, "create")
        else:
            # A secret that cannot be read is taken to be unchanged.
            notify = fingerprints.get(step.spec.notify, found["notify"] or "unknown") if step.spec.notify else None
            wanted = settings_for(step.spec, step.host, metrics, notify)
            if reasons := tuple(_reasons(wanted, found, seen, program)):
                yield WatchdogStep(step, "update", reasons)


def settings_for(service: Service, host: str, metrics: MetricNames, notify: str | None) -> WatchdogSettings:
    assert service.watchdog
    return {
        "format": WATCHDOG_FORMAT,
        "interval": service.watchdog.interval,
        "failures": service.watchdog.failures,
        "metrics": metrics,
        "host": host,
        "notify": notify,
    }


def _reasons(wanted: WatchdogSettings, found: WatchdogSettings, seen: SeenWatchdog, program: str) -> Iterator[str]:
    if wanted["interval"] != found["interval"]:
        yield f"interval {found['interval']:g}s → {wanted['interval']:g}s"
    if wanted["failures"] != found["failures"]:
        yield f"failures {found['failures']} → {wanted['failures']}"
    if wanted["notify"] != found["notify"]:
        yield "the webhook changed"
    if wanted["host"] != found["host"]:
        yield "the host's name changed"
    if not seen["running"]:
        yield "it is not running"
    elif seen["program"] != program or wanted["metrics"] != found["metrics"]:
        yield "it is from another version of infdeploy or of the roles"
