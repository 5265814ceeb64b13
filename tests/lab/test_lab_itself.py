"""The lab's own promises, which the other integration tests rely on."""

import json

import pytest

from tests.harness.lab import ADMIN_PASSWORD
from tests.harness.lab.commands import wait_until


def ssh(lab, login, command, *options, **keywords):
    return lab.run(["ssh", "-F", lab.ssh_config, *options, f"{login}@{lab.hosts[0].address}", command], **keywords)


def destinations(routes):
    return {route["dst"] for route in json.loads(routes.stdout)}


def test_the_operator_has_no_route_out(lab):
    assert destinations(lab.run(["ip", "-json", "route"])) == {"10.77.0.0/16"}
    assert destinations(lab.run(["ip", "-6", "-json", "route"])) <= {"fe80::/64"}
    links = {link["ifname"] for link in json.loads(lab.run(["ip", "-json", "link", "show", "up"]).stdout)}
    assert len(links - {"lo", "br0"}) == sum(host.is_up for host in lab.hosts)


def test_hosts_have_no_route_out(lab):
    for host in lab.hosts[:3]:
        routes = json.loads(host.run("ip", "-json", "route").stdout)
        assert [route["dst"] for route in routes if route["dev"] == "eth0"] == ["10.77.0.0/16"]
        assert not any("gateway" in route for route in routes)


def test_each_host_has_its_own_key(lab):
    assert len({host.host_key for host in lab.hosts}) == len(lab.hosts)


@pytest.mark.parametrize("login", ["root", "deploy", "admin", "plain"])
def test_the_key_opens_every_login(lab, login):
    assert ssh(lab, login, "id -un").stdout == f"{login}\n"


@pytest.mark.parametrize(("login", "allowed"), [("deploy", True), ("admin", False), ("plain", False)])
def test_sudo_without_a_password(lab, login, allowed):
    assert (ssh(lab, login, "sudo -n true").returncode == 0) == allowed


def test_admins_password_works_for_sudo_and_ssh(lab, tmp_path):
    askpass = tmp_path / "askpass"
    askpass.write_text(f"#!/bin/sh\necho {ADMIN_PASSWORD}\n")
    askpass.chmod(0o700)
    env = {"SSH_ASKPASS": askpass, "SSH_ASKPASS_REQUIRE": "force"}
    done = ssh(lab, "admin", "sudo -S id -un", "-oPubkeyAuthentication=no", env=env, input=f"{ADMIN_PASSWORD}\n")
    assert done.stdout == "root\n"


def test_reset_removes_what_a_test_left(lab, hosts):
    host = hosts[0]
    host.write("/etc/systemd/system/infdeploy-left.service", "[Service]\nExecStart=standin-engine\nRestart=always\n")
    host.run("systemctl", "start", "infdeploy-left")
    ssh(lab, "plain", "mkdir -p .local/state/infdeploy; setsid standin-engine --port 8001 >/dev/null 2>&1 &")
    wait_until(lambda: len(host.run("ss", "-Hltn", "( sport 8000 or sport 8001 )").stdout.splitlines()) == 2, "both")
    host.set_gpus(gpus=0)

    host.reset()

    assert host.run("pgrep", "-f", "standin-engine", check=False).stdout == ""
    assert host.run("systemctl", "list-units", "--all", "--no-legend", "infdeploy*").stdout == ""
    assert not host.testinfra.file("/home/plain/.local/state/infdeploy").exists
    assert len(host.run("nvidia-smi", "-L").stdout.splitlines()) == 8
