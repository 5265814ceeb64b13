"""A newer infdeploy takes over what format 1 left on a host, and restarts nothing."""

import json

from tests.harness.project import local_service

# The keys of a replica's state, and of each of its releases there, when format 1 was first written.
STATE_KEYS = ("name", "service", "namespace", "slot", "source", "created", "releases", "current", "pending", "model")
ENTRY_KEYS = ("id", "probe", "run", "at", "first_at")


def test_state_without_the_later_keys_is_sound(local):
    local.playbook(local_service())
    local.run("up")
    path = local.folder / "state/replicas/infdeploy-chat-0/state.json"
    state = {key: value for key, value in json.loads(path.read_text()).items() if key in STATE_KEYS}
    state["releases"] = [{key: entry[key] for key in ENTRY_KEYS} for entry in state["releases"]]
    path.write_text(json.dumps(state))
    local.run("drift", "-s", "chat")
    local.run("health")
    assert local.report("up").column("action") == ["none"]
