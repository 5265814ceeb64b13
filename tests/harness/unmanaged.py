"""Servers that somebody started by hand on a lab host."""

import contextlib

from tests.harness.lab.commands import wait_until
from tests.harness.project import STANDIN
from tests.harness.replicas import ask

VLLM = "/opt/by-hand/bin/vllm"


def install_vllm(host):
    host.write(VLLM, STANDIN.read_text(), 0o755)


def await_server(host, port):
    wait_until(lambda: ask(host, "/health", port=port) is not None, f"port {port} on {host.name}", interval=0.1)


def start_over_ssh(lab, host, line):
    """As a login's `nohup` does."""
    detached = f"{line} >>/tmp/infdeploy-by-hand.log 2>&1 </dev/null &"
    assert lab.run(["ssh", "-F", lab.ssh_config, f"deploy@{host.name}", detached]).returncode == 0


@contextlib.contextmanager
def unit(host, name, settings):
    """A host's reset removes only infdeploy's units."""
    text = f"[Service]\n{settings}\n[Install]\nWantedBy=multi-user.target\n"
    host.write(f"/etc/systemd/system/{name}.service", text)
    host.run("systemctl", "enable", "--now", name)
    try:
        yield
    finally:
        host.run("systemctl", "disable", "--now", name)
