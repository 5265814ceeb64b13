"""A newer infdeploy takes over what format 1 left on a host, and restarts nothing."""

import json

import pytest

from infdeploy.findings import Findings
from infdeploy.operations.offline import plan_offline
from infdeploy.planning.facts import assume
from infdeploy.planning.gateways import plan_gateways
from infdeploy.planning.role_files import RoleFiles
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import load_project
from tests.support import local_service, service

# The keys of a replica's state, and of each of its releases there, when format 1 was first written.
STATE_KEYS = ("name", "service", "namespace", "slot", "source", "created", "releases", "current", "pending", "model")
ENTRY_KEYS = ("id", "probe", "run", "at", "first_at")


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ({"executable": "/opt/vllm"}, ("9e3bde18c588", "3a2f76592eb0")),
        ({}, ("bd8719da4d36", "3a2f76592eb0")),
        ({"runtime": "compose"}, ("b5f2dd15fe44", "3a2f76592eb0")),
        ({"runtime": "supervisor", "executable": "/opt/vllm"}, ("e7c36143bd1c", "a8bbd13fe6d1")),
    ],
)
def test_the_same_files_give_the_same_releases(offline, keys, ids):
    """A change of these ids rolls every user's fleet."""
    template = {"engine": "vllm", "model": "acme/chat"}
    offline.playbook(service(template=template, api_key={"env": "KEY"}, gateway={}, **keys))
    project = load_project(Fleet("prod.yml"), Findings())
    roles, facts = RoleFiles(project.folders), {"gpu1": assume(project.hosts["gpu1"])[0]}
    steps = plan_offline(project, roles, Findings())
    [gateway] = plan_gateways(project, facts, steps, roles, {}, Findings())
    assert (steps[0].release.id, gateway.release.id) == ids


def test_state_without_the_later_keys_is_sound(local):
    local.playbook(local_service())
    local.run("up")
    path = local.folder / "state/replicas/infdeploy-chat-0/state.json"
    state = {key: value for key, value in json.loads(path.read_text()).items() if key in STATE_KEYS}
    state["releases"] = [{key: entry[key] for key in ENTRY_KEYS} for entry in state["releases"]]
    path.write_text(json.dumps(state))
    local.run("drift")
    local.run("health")
    assert local.report("up").column("action") == ["none"]
