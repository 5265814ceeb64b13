"""Whatever ends a rollout, each host keeps a whole release and the next `up` converges."""

import random
import sys

import pytest

from tests.harness.gateways import losing_nothing, members, release, versions
from tests.harness.lab.commands import wait_until
from tests.harness.project import read_until
from tests.harness.replicas import service_of

SEED = 20261225
# Runs `up` and prints each step as it begins. At the one named it ends: by Ctrl-C, by kill -9, or by kill -9 of its
# process on the host as well, which leaves the switch half done.
INTERRUPTED_UP = """
import os, signal, subprocess, sys, infdeploy
step, ending, ssh_config = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)

def on_event(event):
    print(now := f"{event.subject}: {event.phase}", flush=True)
    if now == step:
        if ending == "both":
            kill = "kill -9 $(sed 's/.*process //; s/ .*//' /var/lib/infdeploy/lock)"
            subprocess.run(["ssh", "-F", ssh_config, "root@gpu1", kill], check=True, timeout=60)
        os.kill(os.getpid(), signal.SIGINT if ending == "ctrl-c" else signal.SIGKILL)

sys.exit(not infdeploy.up(infdeploy.Fleet("prod.yml", wait=60), on_event=on_event).ok)
"""


def test_up_converges_wherever_it_is_interrupted(project, lab, hosts):
    def up(version, step="", ending=""):
        project.playbook(release(version, {"timeout": 600 + version}, replicas=2))
        return project.execute([sys.executable, "-c", INTERRUPTED_UP, step, ending, lab.ssh_config])

    host, chance = hosts[0], random.Random(SEED)
    up(0)
    steps = list(dict.fromkeys(up(1).stdout.splitlines()))
    # Which replica is hit is left to chance; each kind of step is hit once.
    kinds = {}
    for step in chance.sample(steps, len(steps)):
        kinds.setdefault(step.replace("chat-1", "chat-0"), step)
    assert len(kinds) >= 12, steps
    with losing_nothing(lab, host, clients=1):
        for version, step in enumerate(kinds.values(), start=2):
            assert up(version, step, chance.choice(["ctrl-c", "kill", "both"])).status < 0, step
            print(step)
            # The operator goes on, or thinks better of it.
            wanted = chance.choice([version, version - 1])
            assert (again := up(wanted)).status == 0, step + again.output
            assert versions(host, 2) == [str(wanted)] * 2, step
            assert members(host) == {"gpu1-0": "UP", "gpu1-1": "UP"}, step
    project.run("plan", "--exit-code")


def test_under_compose_the_old_release_returns_after_a_power_cut(project, lab, hosts):
    host = hosts[0]
    project.playbook(service_of("compose", lab, env={"VERSION": "1"}))
    project.run("up")
    # The switch is held between its stop and its start, by a stranger on the port that it moves to.
    squat = ["systemd-run", "--unit=infdeploy-stranger", "standin-engine", "--port", "9000"]
    hook = ["ssh", "-F", str(lab.ssh_config), "deploy@gpu1", "sudo", *squat]
    project.playbook(service_of("compose", lab, env={"VERSION": "2"}, port=9000, hooks={"before_stop": hook}))
    with project.start("up") as cut_short:
        read_until(cut_short.stderr, "stopping")
        stack = "/var/lib/infdeploy/replicas/infdeploy-chat-0/compose.yaml"
        wait_until(lambda: "9000" in host.run("cat", stack).stdout, "the stop to end")
        assert versions(host, 1) == [None]
        host.power_cut()
        cut_short.kill()
    wait_until(lambda: versions(host, 1) == ["1"], "the old release to return by itself")
    assert project.report("history").json["history"][-1]["outcome"] == "interrupted"

    project.playbook(service_of("compose", lab, env={"VERSION": "2"}))
    project.run("up")
    assert versions(host, 1) == ["2"]


@pytest.fixture
def small_disk(project, hosts):
    hosts[0].run("sh", "-ec", "mkdir -p /mnt/small; mount -t tmpfs -o size=8m tmpfs /mnt/small")
    project.inventory(hosts[:1], infdeploy_root="/mnt/small")
    yield lambda: hosts[0].run("sh", "-c", "cat /dev/zero >>/mnt/small/filler", check=False)
    hosts[0].run("umount", "--lazy", "/mnt/small")


def test_a_full_disk_leaves_the_old_release_serving(project, lab, hosts, small_disk):
    host, secret = hosts[0], {"api_key": {"command": ["echo", "k3y-0123456789"]}}
    project.playbook(service_of("systemd", lab, env={"VERSION": "1"}, **secret))
    project.run("up")

    # It fills up while a release loads that will crash, so the way back has no room either.
    doomed = {"VERSION": "2", "STANDIN_LOAD_SECONDS": "2", "STANDIN_FAULT": "crash"}
    project.playbook(service_of("systemd", lab, env=doomed, **secret))
    with project.start("up") as failing:
        read_until(failing.stderr, "starting")
        small_disk()
        assert "rolled back" in failing.communicate(timeout=60)[0]
    assert versions(host, 1) == ["1"]

    small_disk()
    project.playbook(service_of("systemd", lab, env={"VERSION": "3"}, **secret))
    assert project.report("up", status=1).codes == ["disk-full"]
    assert versions(host, 1) == ["1"]
    host.run("rm", "/mnt/small/filler")
    project.run("up")
    assert versions(host, 1) == ["3"]
