"""The order in which a service's running replicas are replaced."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from infdeploy.findings import Findings
from infdeploy.planning.plan import Step


def batches(updates: Sequence[Step], serial: Sequence[int | str], replicas: int) -> list[list[Step]]:
    """`serial` as in Ansible, of `replicas` in all. Broken replicas go first, since stopping them costs nothing."""
    waiting = sorted(updates, key=lambda step: (step.was_serving, step.slot))
    result = []
    for given in itertools.chain(serial, itertools.repeat(serial[-1])):
        if not waiting:
            break
        text = str(given)
        size = max(int(replicas * float(text[:-1]) / 100), 1) if text.endswith("%") else int(text)
        size = size if size > 0 else len(waiting)
        result.append(waiting[:size])
        waiting = waiting[size:]
    return result


def warn_of_downtime(
    service: str, steps: Sequence[Step], serial: Sequence[int | str], is_whole: bool, findings: Findings
) -> None:
    """`is_whole` is false if `--limit` left some of the service's hosts out; their replicas go on serving."""
    serving = {step for step in steps if step.was_serving}
    serving |= {step for step in steps if step.action == "create" and not step.follows and not step.displaces}
    staying = [step for step in steps if step.action != "remove"]
    for batch in batches([step for step in steps if step.action == "update"], serial, len(staying)):
        if serving and serving <= set(batch) and is_whole:
            fix = "lower `rollout.serial`" if len(serving) > 1 else "add a replica to avoid that"
            findings.warn("downtime", f"{service} will be down while the new release loads", fix)
            return
        serving |= set(batch)
