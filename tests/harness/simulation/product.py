"""Puts the real operations on a simulation's clock and network, and spares them reading the same files again."""

import functools
import sys
import threading
import time

import infdeploy.operations.restart
import infdeploy.operations.rollback
import infdeploy.operations.up  # noqa: F401 - `_operations` has to find all that these import
from infdeploy.findings import Findings
from infdeploy.operations.session import opening
from infdeploy.operations.session.dialling import Dialler
from infdeploy.operations.session.session import Session
from infdeploy.planning.offline import plan_offline
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.project.loading import load_project
from tests.harness.simulation.threads import threading_on, time_on

_planned_offline = {}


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
    patch.setattr(Session, "metric_names", {})
    patch.setattr(Dialler, "prepare", lambda *_: None)
    patch.setattr(Dialler, "open", lambda _, host: simulation.network.dial(host.name))
    patch.setattr(opening, "load_project", _load_once)
    patch.setattr(opening, "plan_offline", _plan_offline_once)
    patch.setattr(opening, "RoleFiles", lambda _: _built_in_roles())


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
        plan_offline(project, roles, found := Findings())
        _planned_offline[id(project.hosts)] = list(found)
    findings.extend(_planned_offline[id(project.hosts)])


@functools.cache
def _built_in_roles():
    return RoleFiles(())
