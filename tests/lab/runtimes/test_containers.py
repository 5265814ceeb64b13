"""A container's working folder, and its start when the GPUs are late."""

import pytest

from tests.harness.lab.commands import wait_until
from tests.harness.replicas import server, service_of

HOOK = "/usr/local/bin/nvidia-container-runtime-hook"
# Fails as NVIDIA's does while the driver is not loaded. /run is empty after a boot.
LATE_HOOK = """#!/bin/sh
[ -e /run/infdeploy-gpus ] && exit
echo >>/run/infdeploy-tries
exit 1
"""
IMPATIENT = """{% extends "builtin/systemd/unit.service.j2" %}
{% block service %}
RestartSec=100ms
{% endblock %}
"""


@pytest.mark.parametrize("kind", ["container", "compose"])
def test_shipped_files_lie_in_a_folder_that_can_be_written_to(project, lab, hosts, kind):
    project.write("chat.jinja", "shipped")
    project.write("more/inner.txt", "inner")
    project.playbook(service_of(kind, lab, files=["../chat.jinja", "../more"], user="1234:1234"))
    project.run("up")

    def inside(script):
        return hosts[0].run("docker", "exec", "infdeploy-chat-0", "sh", "-c", script, check=False)

    written = inside("echo >out && cat chat.jinja more/inner.txt")
    assert (written.stdout, written.stderr) == ("shippedinner", "")
    assert "Read-only" in inside("echo >more/new").stderr
    project.run("drift")


@pytest.mark.parametrize(("kind", "tries"), [("container", 8), ("compose", 2)])
def test_a_replica_comes_back_when_its_gpus_do(project, lab, hosts, kind, tries):
    host = hosts[0]
    project.write("roles/systemd/unit.service.j2", IMPATIENT)
    project.playbook(service_of(kind, lab, gpus=1))
    project.run("up")
    host.write(HOOK, LATE_HOOK, 0o755)
    host.reboot()

    def tried():
        return len(host.run("cat", "/run/infdeploy-tries", check=False).stdout)

    # More often than Docker would try, or the unit's limit would allow.
    wait_until(lambda: tried() >= tries, "further tries", timeout=120)
    assert host.run("systemctl", "is-active", "multi-user.target").stdout.strip() == "active"
    host.run("touch", "/run/infdeploy-gpus")
    wait_until(lambda: server(host), "the replica", timeout=120)
    project.run("drift")
    project.run("down", "--yes")
    assert host.run("find", "/etc/systemd", "-name", "infdeploy*").stdout == ""
