"""A switch survives a bug of ours on the host, and a rollback survives a switch that was killed there."""

import json
import os
import re
import signal
import threading

import pytest

from infdeploy.hostside import calls
from infdeploy.hostside.shared.wire import Call
from infdeploy.hostside.state.store import Store
from infdeploy.hostside.switching.replica import Replica
from tests.harness.project import local_service, read_until

NAME = "infdeploy-chat-0"


def deploy(project, keys, *versions):
    """Deploys these versions in turn, and returns the host's store."""
    for version in versions:
        project.playbook({**keys, "env": {"VERSION": version}})
        project.run("up")
    return Store(str(project.folder / "state"))


def version(project, port):
    answer = project.execute(["curl", "-s", "--noproxy", "*", f"http://127.0.0.1:{port}/debug"])
    return json.loads(answer.stdout)["environ"]["VERSION"]


@pytest.mark.parametrize("step", ["launch", "prove", "commit"])
def test_an_unexpected_exception_during_a_switch_restores(local, monkeypatch, step):
    keys = local_service()
    store = deploy(local, keys, "A", "B")
    first, second = (entry["id"] for entry in store.state(NAME)["releases"])
    real = getattr(Replica, step)

    def fail_once(*_):
        monkeypatch.setattr(Replica, step, real)
        raise KeyError("s3cret")

    monkeypatch.setattr(Replica, step, fail_once)
    run = {"run": "by-the-test", "by": "me", "command": "up"}
    order = {"name": NAME, "run": run, "target": first, "new": None, "drain": 0, "judges_speed": False}
    order["comparing"] = None
    ending = calls.switch(Call(lambda _: None, threading.Event()), store, order, "ticket")

    assert (ending["kind"], ending["failure"]["code"], ending["is_restored"]) == ("not switched", "internal", True)
    assert "s3cret" not in json.dumps(ending)
    assert version(local, keys["port"]) == "B"
    assert (store.state(NAME)["current"], store.state(NAME)["pending"]) == (second, None)
    assert store.history()[-1]["outcome"] == "rolled_back"
    local.run("drift", "-s", "chat")


@pytest.mark.parametrize("replicas", [1, 2])
def test_after_a_switch_was_killed_on_the_host_rollback_goes_to_the_release_before_it(local, replicas):
    keys = local_service(replicas=replicas, gpus=0)
    deploy(local, keys, "A", "B")
    # It never becomes ready, so the switch is still under way whenever the signal arrives.
    local.playbook({**keys, "env": {"VERSION": "C", "STANDIN_FAULT": "never-ready"}})
    with local.start("up") as operator:
        read_until(operator.stderr, "starting")
        # The operator goes too, or it would connect again and finish the run.
        operator.send_signal(signal.SIGSTOP)
        os.kill(int(re.search(r"process (\d+)", (local.folder / "state/lock").read_text())[1]), signal.SIGKILL)
        operator.kill()
    assert local.report("history").json["history"][-1]["outcome"] == "interrupted"

    ports = range(keys["port"], keys["port"] + replicas)
    local.run("rollback", "--wait")
    assert [version(local, port) for port in ports] == ["B"] * replicas
    local.run("rollback")
    assert [version(local, port) for port in ports] == ["A"] * replicas
