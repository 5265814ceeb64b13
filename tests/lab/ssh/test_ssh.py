"""Logins, sudo and host keys, against real sshd."""

import pytest

from tests.harness.project import service
from tests.harness.replicas import keygen, server


@pytest.fixture
def project(project):
    project.playbook(service())
    return project


@pytest.fixture
def known_hosts(project, lab, hosts):
    """A known_hosts of the test's own. The host is reached by its address."""
    path = project.write("known_hosts", "")
    arguments = f"-o UserKnownHostsFile={path} -F {lab.ssh_config}"
    project.inventory({"gpu1": {"ansible_host": hosts[0].address}}, ansible_ssh_common_args=arguments)
    return path


def test_root_needs_no_sudo(project, hosts):
    hosts[0].write("/usr/bin/sudo", "#!/bin/sh\nexit 1\n", 0o755)
    project.inventory(hosts[:1], ansible_user="root")
    project.run("up")
    assert server(hosts[0])


def test_sudo_with_a_password(project, lab, hosts):
    project.inventory(hosts[:1], ansible_user="admin")
    missing = project.report("up", status=1)
    assert missing.codes == ["sudo-failed"] and "--ask-become-pass" in missing.stdout

    project.inventory(hosts[:1], ansible_user="admin", ansible_become_password="{{ lookup('env', 'SUDO') }}")
    wrong = project.report("up", status=1, env={"SUDO": "a-wrong-password"})
    assert "refused the password" in wrong.stdout and "a-wrong-password" not in wrong.output
    right = project.run("up", "-v", env={"SUDO": lab.admin_password})
    assert lab.admin_password not in right.output
    assert server(hosts[0])

    project.inventory(hosts[:1], ansible_user="admin")
    project.run("plan", "-K", input=lab.admin_password + "\n")
    # A password that sudo never asks for goes nowhere.
    project.inventory(hosts[:1], ansible_become_pass="unused")
    project.run("plan")


def test_supervisor_needs_no_sudo_and_systemd_says_that_it_does(project, hosts):
    project.inventory(hosts[:1], ansible_user="plain", ansible_become=False)
    assert project.report("plan", status=1).codes == ["needs-root"]
    project.inventory(hosts[:1], ansible_user="plain", infdeploy_runtime="supervisor")
    project.run("up")
    assert server(hosts[0])["uid"] == hosts[0].testinfra.user("plain").uid
    assert hosts[0].testinfra.file("/home/plain/.local/state/infdeploy/format.json").exists


def test_a_login_by_password_or_by_a_named_key(project, lab, hosts):
    bare = {
        "ansible_host": hosts[0].address,
        "ansible_ssh_common_args": f"-F none -o IdentityFile=none -o UserKnownHostsFile={lab.known_hosts}",
    }
    project.inventory(hosts[:1], **bare)
    assert project.report("plan", status=1).codes == ["login-refused"]
    project.inventory(hosts[:1], **bare, ansible_ssh_private_key_file=str(lab.ssh_key))
    project.run("plan")
    project.inventory(
        hosts[:1],
        **bare,
        ansible_user="admin",
        ansible_ssh_pass=lab.admin_password,
        ansible_become_pass=lab.admin_password,
    )
    project.run("plan")


def test_an_unknown_key_names_the_way_to_accept_it(project, hosts, known_hosts):
    refused = project.report("up", status=1)
    assert refused.codes == ["host-key-unknown"] and "--accept-new-host-keys" in refused.stdout
    assert not hosts[0].testinfra.file("/var/lib/infdeploy").exists

    project.run("plan", "--accept-new-host-keys")
    assert known_hosts.read_text().split()[:3] == [hosts[0].address, *hosts[0].host_key.split()[:2]]
    project.run("plan")


def test_a_changed_key_is_refused_whatever_the_options(project, hosts, known_hosts):
    known_hosts.write_text(f"# a comment\n{hosts[0].address} {hosts[1].host_key}\n")
    refused = project.report("plan", "--accept-new-host-keys", status=1)
    assert refused.codes == ["host-key-changed"] and "known_hosts:2" in refused.stdout


@pytest.mark.parametrize(
    ("lines", "hashed"),
    [
        (["{address} {key}"], True),
        (["10.*.*.?? {key}"], False),
        (["10.*,!{address} {key}"], False),
        (["[{address}]:2222 {key}"], False),
        (["{address} {other}", "{address} {key}"], False),
        (["not a key", "@cert-authority * {other}", "other,{address}\t{key} a comment\r"], False),
        (["{address} {key}", "@revoked * {key}"], False),
        (["@cert-authority * {key}"], False),
    ],
)
def test_known_hosts_reads_as_it_does_for_openssh(project, lab, hosts, known_hosts, lines, hashed):
    values = {"address": hosts[0].address, "key": hosts[0].host_key, "other": hosts[1].host_key}
    known_hosts.write_text("".join(line.format(**values) + "\n" for line in lines))
    if hashed:
        keygen("-H", "-f", known_hosts)
    options = ["-o", f"UserKnownHostsFile={known_hosts}", "-o", "BatchMode=yes", "-F", lab.ssh_config]
    openssh_accepts = lab.run(["ssh", *options, f"deploy@{hosts[0].address}", "true"]).returncode == 0
    project.run("plan", status=0 if openssh_accepts else 1)


def test_a_key_of_another_kind_and_a_certificate(project, lab, known_hosts):
    host = lab.add_host("keys", lazy_docker=True)
    try:
        folder = project.folder
        keygen("-t", "rsa", "-b", "2048", "-N", "", "-f", folder / "rsa")
        keygen("-t", "ed25519", "-N", "", "-f", folder / "authority")
        keygen("-s", folder / "authority", "-h", "-I", "test", "-n", host.address, folder / "rsa.pub")
        host.write("/etc/ssh/extra", (folder / "rsa").read_text(), 0o600)
        host.write("/etc/ssh/extra-cert.pub", (folder / "rsa-cert.pub").read_text())
        config = host.testinfra.file("/etc/ssh/sshd_config").content_string
        keys = (
            "HostKey /etc/ssh/ssh_host_ed25519_key\nHostKey /etc/ssh/extra\nHostCertificate /etc/ssh/extra-cert.pub\n"
        )
        host.write("/etc/ssh/sshd_config", keys + config)
        host.run("systemctl", "restart", "ssh")
        arguments = f"-o UserKnownHostsFile={known_hosts} -F {lab.ssh_config}"
        project.inventory([host], ansible_ssh_common_args=arguments)

        known_hosts.write_text(f"{host.address} {(folder / 'rsa.pub').read_text()}")
        project.run("plan")
        known_hosts.write_text(f"@cert-authority * {(folder / 'authority.pub').read_text()}")
        project.run("plan")
        project.inventory([host], ansible_ssh_common_args=f"{arguments} -o HostKeyAlias=someone-else")
        assert project.report("plan", status=1).codes == ["host-key-unknown"]
    finally:
        lab.remove_host(host)


def test_jump_hosts_are_used_in_order_and_verified(project, lab, hosts):
    project.inventory(hosts[:1], ansible_ssh_extra_args="-J deploy@gpu2,deploy@gpu3")
    project.run("plan")
    assert f"from {hosts[2].address}" in hosts[0].run("journalctl", "-u", "ssh").stdout

    project.inventory(
        hosts[:1], ansible_ssh_extra_args=f"-o 'ProxyCommand=ssh -F {lab.ssh_config} -W %h:%p deploy@gpu2'"
    )
    project.run("plan")
    assert f"from {hosts[1].address}" in hosts[0].run("journalctl", "-u", "ssh").stdout

    config = project.write("config", f"Host gpu2\n  UserKnownHostsFile /dev/null\nHost *\nInclude {lab.ssh_config}\n")
    project.inventory(hosts[:1], ansible_ssh_common_args=f"-F {config} -J deploy@gpu2")
    assert project.report("plan", status=1).codes == ["host-key-unknown"]


def test_one_login_and_one_channel_whatever_the_shell_prints(project, hosts):
    host = hosts[0]
    host.write("/etc/ssh/sshrc", "echo session >> /tmp/sessions; printf 'Welcome, no newline'; echo noise >&2\n")
    host.write("/tmp/sessions", "", 0o666)
    host.run("chown", "deploy", "/tmp/sessions")
    project.playbook(service(replicas=2), service("other", port=9000))
    project.run("up")
    assert host.testinfra.file("/tmp/sessions").content_string == "session\n"
    assert host.run("journalctl", "-u", "ssh").stdout.count("Accepted publickey") == 1


def test_an_unreachable_host_stops_up_before_any_change(project, lab, hosts):
    project.inventory({"gpu1": None, "gone": {"ansible_host": lab.unused_address}})
    assert project.report("up", status=1).codes == ["unreachable"]
    assert server(hosts[0]) is None

    assert project.report("up", "--skip-unreachable", status=1).column("result") == ["done"]
    assert server(hosts[0])
    project.run("up", "--limit", "gpu1")


def test_a_missing_python_is_named(project, hosts):
    project.inventory(hosts[:1], ansible_python_interpreter="/opt/none/python3")
    assert project.report("plan", status=1).codes == ["no-python"]
