"""Configurations, bastions, agents and shells as real fleets have them, against real sshd and OpenSSH's own verdict."""

import contextlib
import os
import pty
import sys

import pytest

from tests.harness.lab.commands import wait_until
from tests.harness.project import read_until, service
from tests.harness.replicas import keygen


@pytest.fixture
def fleet(project, lab, hosts):
    """Its configuration is the test's own, and names no key."""
    project.playbook(service())
    project.config = project.folder / "config"
    project.inventory(hosts[:1], ansible_ssh_common_args=f"-F {project.config}")

    def configure(text):
        names = "".join(f"Host {host.name}\n  HostName {host.address}\n" for host in hosts)
        project.write(
            "config",
            f"{text}\n{names}Host *\n  User deploy\n  UserKnownHostsFile {lab.known_hosts}\n  IdentityFile none\n",
        )

    def agrees_with_openssh(text, status=0, env=None):
        configure(text)
        assert bool(lab.run(["ssh", "-F", project.config, "gpu1", "true"], env=env).returncode) == bool(status)
        return project.report("plan", status=status, env=env)

    project.configure, project.agrees_with_openssh = configure, agrees_with_openssh
    return project


@contextlib.contextmanager
def sshd_with(host, settings):
    def reload():
        host.run("systemctl", "reset-failed", "ssh")
        host.run("systemctl", "restart", "ssh")

    host.write("/etc/ssh/sshd_config.d/a-test.conf", settings + "\n")
    reload()
    try:
        yield
    finally:
        host.run("rm", "/etc/ssh/sshd_config.d/a-test.conf")
        reload()


@contextlib.contextmanager
def agent(lab, path, *keys):
    with lab.popen(["ssh-agent", "-D", "-a", path]) as process:
        try:
            wait_until(path.exists, "the agent")
            lab.run(["ssh-add", *keys], env={"SSH_AUTH_SOCK": path}, check=True)
            yield
        finally:
            process.terminate()


def logins(host):
    host.run("journalctl", "--sync")
    return host.run("journalctl", "-u", "ssh").stdout.count("Accepted ")


def askpass(project, answer):
    program = project.write("askpass", f"#!/bin/sh\necho \"$1\" >> {project.folder}/asked\necho '{answer}'\n")
    program.chmod(0o755)
    return {"SSH_ASKPASS": program, "SSH_ASKPASS_REQUIRE": "force"}


def test_include_match_and_ipv6(fleet, lab, hosts):
    fleet.write("conf.d/key.conf", f'Match originalhost gpu1 exec "true"\n  IdentityFile {lab.ssh_key} # a comment\n')
    include = f"Include {fleet.folder}/conf.d/*.conf\nMatch final all\n  ProxyJump none"
    fleet.agrees_with_openssh(include)
    fleet.agrees_with_openssh(f'Match exec "false"\n  IdentityFile {lab.ssh_key}', status=1)

    hosts[1].run("ip", "address", "add", "fd77::2/64", "dev", "eth0", "nodad")
    lab.run(["ip", "address", "replace", "fd77::1/64", "dev", "br0", "nodad"], check=True)
    try:
        known = fleet.write("known", f"fd77::2 {hosts[1].host_key}\n{hosts[0].address} {hosts[0].host_key}\n")
        login = f"IdentityFile {lab.ssh_key}\nUserKnownHostsFile {known}\nHost gpu1\n"
        fleet.agrees_with_openssh(f"{login}  HostName fd77::2")
        fleet.agrees_with_openssh(f"{login}  ProxyJump [fd77::2]:22")
        fleet.agrees_with_openssh(f"{login}  HostName fd77::2\n  AddressFamily inet", status=1)
    finally:
        hosts[1].run("ip", "address", "delete", "fd77::2/64", "dev", "eth0")
        lab.run(["ip", "address", "delete", "fd77::1/64", "dev", "br0"], check=True)


def test_agents_and_identities_only(fleet, lab):
    strangers = [fleet.folder / f"stranger{number}" for number in range(7)]
    for path in strangers:
        keygen("-t", "ed25519", "-N", "", "-f", path)
    socket, public = fleet.folder / "a", fleet.write("only.pub", lab.ssh_key.with_suffix(".pub").read_text())
    public.chmod(0o600)
    with agent(lab, socket, lab.ssh_key):
        fleet.agrees_with_openssh("", env={"SSH_AUTH_SOCK": socket})
        fleet.agrees_with_openssh(f"IdentityAgent {socket}")
        fleet.agrees_with_openssh("IdentityAgent none", status=1, env={"SSH_AUTH_SOCK": socket})
        fleet.agrees_with_openssh(f"IdentityAgent {socket}\nIdentitiesOnly yes", status=1)
    # More keys than sshd allows tries, and the right one last.
    with agent(lab, fleet.folder / "b", *strangers, lab.ssh_key):
        fleet.agrees_with_openssh(f"IdentityAgent {fleet.folder}/b\nIdentitiesOnly yes\nIdentityFile {public}")


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
def test_user_certificates(fleet, lab, hosts, kind):
    key, authority, away = (fleet.folder / name for name in ("key", "authority", "away.pub"))
    keygen("-t", "ed25519", "-N", "", "-f", authority)
    keygen("-t", kind, *["-b", "2048"] * (kind == "rsa"), "-N", "", "-f", key)
    keygen("-s", authority, "-I", "test", "-n", "deploy", f"{key}.pub")
    hosts[0].write("/etc/ssh/lab_authorized_keys", f"cert-authority {(fleet.folder / 'authority.pub').read_text()}")
    fleet.agrees_with_openssh(f"IdentityFile {key}")
    with agent(lab, fleet.folder / "a", key):
        (fleet.folder / "key-cert.pub").rename(away)
        lab.run(["ssh-add", "-k", "-d", key], env={"SSH_AUTH_SOCK": fleet.folder / "a"}, check=True)
        fleet.agrees_with_openssh(f"IdentityAgent {fleet.folder}/a")
    fleet.agrees_with_openssh(f"IdentityFile {key}", status=1)
    fleet.agrees_with_openssh(f"IdentityFile {key}\nCertificateFile {away}")
    with agent(lab, fleet.folder / "b", key):
        fleet.agrees_with_openssh(f"IdentityAgent {fleet.folder}/b\nCertificateFile {away}")


def test_an_encrypted_key_is_asked_for_once(fleet, lab, hosts):
    key = fleet.write("key", lab.ssh_key.read_text())
    key.chmod(0o600)
    keygen("-p", "-a", "1", "-P", "", "-N", "open sesame", "-f", key)
    fleet.inventory(hosts, ansible_ssh_common_args=f"-F {fleet.config}")
    assert "ssh-add" in fleet.agrees_with_openssh(f"IdentityFile {key}", status=1).stdout
    fleet.run("plan", env=askpass(fleet, "open sesame"))
    assert (fleet.folder / "asked").read_text() == f"Passphrase for {key}: \n"

    ours, theirs = pty.openpty()
    argv = ["setsid", "--wait", "--ctty", "infdeploy", "plan", "-i", "prod.yml"]
    with lab.popen(argv, fleet.folder, fleet.env, stdin=theirs, stderr=theirs, start_new_session=False) as process:
        os.close(theirs)
        with open(ours, "r+b", buffering=0) as terminal:
            for answer in (b"wrong\n", b"open sesame\n"):
                read_until(terminal, "Passphrase for")
                terminal.write(answer)
            with contextlib.suppress(OSError):
                while terminal.read(4096):
                    pass
            assert "3 to create" in process.stdout.read()


def test_forty_hosts_share_a_bastion_and_stay_under_its_limit(fleet, lab, hosts):
    bastion = hosts[1]
    fleet.inventory({f"behind{number}": None for number in range(40)}, ansible_ssh_common_args=f"-F {fleet.config}")
    login = f"IdentityFile {lab.ssh_key}\nHost Gate\n  HostName {bastion.address}\n"
    login += f"Host behind*\n  HostName {hosts[0].address}\n"
    with sshd_with(bastion, "MaxStartups 10\nMaxSessions 1"), sshd_with(hosts[0], "MaxStartups 10"):
        for count, way in enumerate(
            ("ProxyJump Gate", f"ProxyCommand ssh -q -W %h:%p -F {fleet.config} deploy@Gate"), 1
        ):
            fleet.configure(f"{login}  {way}")
            fleet.run("plan")
            assert logins(bastion) == count
        # A command that cannot be seen through runs for each host, a few at a time.
        fleet.configure(
            f"{login}  ProxyCommand env ssh -o KexAlgorithms=curve25519-sha256 -F {fleet.config} -W %h:%p Gate"
        )
        fleet.run("plan", "--limit", "all[0:13]")
        assert logins(bastion) == 2 + 14
    assert all("MaxStartups" not in host.run("journalctl", "-u", "ssh").stdout for host in hosts[:2])


def test_a_dropped_handshake_is_tried_again(fleet, lab, hosts):
    # Connections that never log in take all of sshd's places, until it has turned one more away.
    script = f"import socket, sys\nheld = socket.create_connection(('{hosts[0].address}', 22))\n"
    script += "print(held.recv(9), flush=True)\ninput()"
    fleet.configure(f"IdentityFile {lab.ssh_key}")
    with sshd_with(hosts[0], "MaxStartups 1"), lab.popen([sys.executable, "-c", script], stdin=-1) as holder:
        read_until(holder.stdout, "SSH")
        with fleet.start("plan") as plan:
            wait_until(lambda: "MaxStartups" in hosts[0].run("journalctl", "-u", "ssh").stdout, "a drop")
            holder.communicate("\n")
            assert plan.wait(60) == 0, plan.stderr.read()


def test_a_bastion_with_a_second_factor_asks_once(fleet, lab, hosts):
    fleet.inventory([hosts[0], hosts[2]], ansible_ssh_common_args=f"-F {fleet.config}")
    fleet.configure(f"IdentityFile {lab.ssh_key}\nHost gpu1 gpu3\n  ProxyJump admin@gpu2")
    with sshd_with(hosts[1], "KbdInteractiveAuthentication yes\nAuthenticationMethods publickey,keyboard-interactive"):
        assert set(fleet.report("plan", status=1).codes) == {"login-refused"}
        fleet.run("plan", env=askpass(fleet, lab.admin_password))
    assert len((fleet.folder / "asked").read_text().splitlines()) == 1


def test_watching_logs_in_once_and_again_after_a_cut(fleet, lab, hosts):
    host, bastion = hosts[:2]
    fleet.configure(f"IdentityFile {lab.ssh_key}")
    fleet.run("up")
    fleet.configure(f"IdentityFile {lab.ssh_key}\nHost gpu1\n  ProxyJump admin@gpu2")
    before, env = logins(host), askpass(fleet, lab.admin_password)
    with (
        sshd_with(bastion, "KbdInteractiveAuthentication yes\nAuthenticationMethods publickey,keyboard-interactive"),
        fleet.start("health", "--watch", "--interval", "0.1", env=env) as watching,
    ):
        try:
            for _ in range(3):
                read_until(watching.stdout, "Replicas: 1 healthy")
            assert logins(host) == before + 1
            host.run("kill", host.run("pgrep", "--oldest", "-f", "^sshd: deploy").stdout.strip())
            wait_until(lambda: logins(host) == before + 2, "a new login")
            host.run("systemctl", "stop", "infdeploy-chat-0")
            read_until(watching.stdout, "Replicas: 1 down")
        finally:
            watching.terminate()
    assert len((fleet.folder / "asked").read_text().splitlines()) == 1


def test_what_paramiko_lacks_goes_through_ssh_itself(fleet, lab, hosts):
    login = f"IdentityFile {lab.ssh_key}\n"
    with sshd_with(hosts[0], "Ciphers chacha20-poly1305@openssh.com"):
        fleet.configure(login)
        fleet.run("up")
        assert fleet.agrees_with_openssh(
            f"{login}BindAddress {lab.operator_address}\nUserKnownHostsFile /dev/null", 1
        ).codes == ["host-key-unknown"]
    fleet.agrees_with_openssh(f"{login}UserKnownHostsFile /dev/null\nKnownHostsCommand /bin/cat {lab.known_hosts}")
    fleet.configure(f"ControlPath {fleet.folder}/m")
    with lab.popen(["ssh", "-F", fleet.config, "-i", lab.ssh_key, "-M", "gpu1", "echo up; cat"], stdin=-1) as master:
        read_until(master.stdout, "up")
        fleet.run("plan")
        master.stdin.close()


def test_a_silent_connection_is_kept_alive(fleet, lab, hosts):
    fleet.configure(f"IdentityFile {lab.ssh_key}\nHost gpu1\n  ProxyJump gpu2")
    fleet.run("up")
    limits = "ChannelTimeout session:*=8s direct-tcpip=8s\nClientAliveInterval 2\nClientAliveCountMax 2"
    with sshd_with(hosts[0], limits), sshd_with(hosts[1], limits), fleet.start("logs", "-f") as following:
        try:
            read_until(following.stdout, "Listening")
            hosts[0].run("sh", "-c", "sleep 12; curl -s http://127.0.0.1:8000/still-here")
            read_until(following.stdout, "still-here")
        finally:
            following.terminate()


def test_other_login_shells(fleet, lab, hosts):
    fleet.inventory(hosts, ansible_user="admin", ansible_become_password=lab.admin_password)
    noisy = {"tcsh": ".tcshrc", "fish": ".config/fish/config.fish", "zsh": ".zshenv"}
    # As someone who deleted the account by hand may have left it.
    hosts[0].run("groupadd", "--system", "infdeploy")
    try:
        for host, (shell, startup) in zip(hosts, noisy.items(), strict=True):
            host.run("usermod", "--shell", f"/usr/bin/{shell}", "admin")
            host.write(f"/home/admin/{startup}", "printf 'infdeploy> no newline'\n")
        assert fleet.report("up").column("result") == ["done"] * 3
    finally:
        for host in hosts:
            host.run("usermod", "--shell", "/bin/bash", "admin")
