"""`plan` and `up`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from infdeploy.hostside.shared.redaction import fingerprint
from infdeploy.operations.rollout.gateways import gateway_fingerprints
from infdeploy.operations.session.session import Session
from infdeploy.operations.staging.pinning import choose_pins, warn_of_gaps
from infdeploy.operations.staging.preflight import Supplies, list_supplies
from infdeploy.operations.staging.upstream import Upstream
from infdeploy.planning.batches import warn_of_downtime
from infdeploy.planning.checks.renames import warn_of_renames
from infdeploy.planning.found_versions import with_found_versions
from infdeploy.planning.gateways.plan import plan_gateways
from infdeploy.planning.plan import make_plan
from infdeploy.planning.probing import with_tasks
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.planning.steps import Step
from infdeploy.project.lock_file import Lock
from infdeploy.project.secrets import SecretSource

if TYPE_CHECKING:
    from infdeploy.operations.unmanaged.adoption import Adoption


def _adoption(session: Session) -> Adoption:
    # It brings in all of `import`, which other runs are spared.
    from infdeploy.operations.unmanaged.adoption import Adoption

    return Adoption(session)


class _Planned(NamedTuple):
    steps: Sequence[Step]
    pins: Lock
    upstream: Upstream
    supplies: Sequence[Supplies]


def _plan(session: Session, roles: RoleFiles, secrets: Mapping[SecretSource, str], refresh: bool) -> _Planned:
    upstream = Upstream(session, secrets)
    steps, pins = plan_steps(session, roles, secrets, upstream, refresh)
    supplies = list_supplies(session, upstream, steps)
    descriptions = {(one.step.host, one.step.service): one.description for one in supplies}
    return _Planned(with_tasks(steps, descriptions, session.findings), pins, upstream, supplies)


def plan_steps(
    session: Session, roles: RoleFiles, secrets: Mapping[SecretSource, str], upstream: Upstream, refresh: bool
) -> tuple[list[Step], Lock]:
    """The gateways' steps go into the session."""
    project = session.project = with_found_versions(session.project, session.facts, session.findings)
    pins = choose_pins(session, upstream, refresh)
    if project.lock and not refresh:
        warn_of_gaps(project.lock, pins, session.findings)
    steps = make_plan(project, session.facts, roles, fingerprints(session, secrets), session.findings)
    warn_of_downtime(project, session.facts, steps, session.findings)
    warn_of_renames(steps, session.findings)
    prints = gateway_fingerprints(project, session.nonce, secrets)
    session.gateways = plan_gateways(project, session.facts, steps, roles, prints, session.findings)
    return steps, pins


def fingerprints(session: Session, secrets: Mapping[SecretSource, str]) -> dict[SecretSource, str]:
    return {source: fingerprint(session.nonce, value) for source, value in secrets.items()}
