"""Puts the real operations on a simulation's clock and network, and spares them reading the same files again."""

import copy
import functools
import sys
import threading
import time

import infdeploy.operations.maintain
import infdeploy.operations.plan
import infdeploy.operations.restart
import infdeploy.operations.rollback
import infdeploy.operations.up  # noqa: F401 - `_operations` has to find all that these import
from infdeploy.findings import Findings
from infdeploy.operations.rollout.late_failures import lookout
from infdeploy.operations.session import opening
from infdeploy.operations.session.dialling import Dialler
from infdeploy.operations.session.session import Session
from infdeploy.planning.gateways import plan as gateway_planning
from infdeploy.planning.offline import plan_offline
from infdeploy.planning.rendering import fleet as rendering
from infdeploy.planning.rendering.gateway import render_gateway
from infdeploy.planning.rendering.replica import render_release
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.project.loading import load_project
from tests.harness.simulation.threads import threading_on, time_on

_QUIET_SECONDS = 60
_planned_offline, _rendered = {}, {}


def connect(simulation, patch):
    """`patch` is a `pytest.MonkeyPatch`, which undoes all this."""
    for module in _operations(threading):
        patch.setattr(module, "threading", threading_on(simulation.clock))
    for module in _operations(time):
        patch.setattr(module, "time", time_on(simulation.clock))

    def enter(session):
        simulation.referee.begin_run(session.findings)
        return session

    patch.setattr(Session, "__enter__", enter)
    # Only a real engine has metrics, and reading their names means reading every role.
    patch.setattr(Session, "metric_names", {"responses": ()})
    # Each fault is tried at every call, so a service with no clients is seldom read.
    patch.setattr(lookout, "QUIET_SECONDS", _QUIET_SECONDS)
    patch.setattr(Dialler, "prepare", lambda *_: None)
    patch.setattr(Dialler, "open", lambda _, host: simulation.network.dial(host.name))
    patch.setattr(opening, "load_project", _load_once)
    patch.setattr(opening, "plan_offline", _plan_offline_once)
    patch.setattr(opening, "RoleFiles", lambda project_folders: _roles(tuple(project_folders)))
    patch.setattr(rendering, "render_release", _render_release_once)
    patch.setattr(gateway_planning, "render_gateway", _render_gateway_once)


@functools.cache
def _operations(imported):
    modules = (module for name, module in sys.modules.items() if name.startswith("infdeploy.operations."))
    return [module for module in modules if getattr(module, imported.__name__, None) is imported]


def _load_once(fleet, findings, prune=False):
    project, found = _loaded(fleet, prune)
    findings.extend(found)
    return project


@functools.cache
def _loaded(fleet, prune):
    findings = Findings()
    return load_project(fleet, findings, prune), list(findings)


def _plan_offline_once(project, roles, findings):
    if id(project.hosts) not in _planned_offline:
        # With roles of its own, so that what it renders from assumed facts is not used again.
        plan_offline(project, copy.copy(roles), found := Findings())
        _planned_offline[id(project.hosts)] = list(found)
    findings.extend(_planned_offline[id(project.hosts)])


_roles = functools.cache(RoleFiles)


def _render_release_once(spot, host, facts, roles, choices, rank=None):
    """`roles` stands for the files. Of a simulated host's facts, none that is rendered ever changes."""
    spots = tuple((one.name, one.gpus, one.nodes) for one in (rank.spots if rank else [spot]))
    key = roles, host.name, spots, choices
    if key not in _rendered:
        _rendered[key] = render_release(spot, host, facts, roles, choices, rank)
    return _rendered[key]


def _render_gateway_once(gateway, host, facts, old, roles):
    key = roles, host.name, gateway.service
    if key not in _rendered:
        _rendered[key] = render_gateway(gateway, host, facts, old, roles)
    return _rendered[key]
