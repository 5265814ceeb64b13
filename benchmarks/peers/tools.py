"""Each tool, set up to do the same job on the same hosts."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.harness.lab import cache
from tests.harness.lab.commands import run
from tests.harness.project import Project, custom, service

PEERS = ["ansible-core>=2.19,<2.20", "mitogen>=0.3.27", "pyinfra>=3.5,<4"]


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def install_peers():
    """In an environment of their own, since pyinfra asks for another Paramiko."""
    folder = cache.folder().with_name("infdeploy-peers")
    if not (folder / "versions").exists():
        run(sys.executable, "-m", "venv", "--clear", folder)
        run(folder / "bin/pip", "install", "--quiet", *PEERS, timeout=1800)
        listed = run(folder / "bin/pip", "list", "--format=freeze").stdout.split()
        (folder / "versions").write_text(
            ", ".join(one for one in listed if one.startswith(("ansible", "mitogen", "pyinfra")))
        )
    return folder


def measure(start):
    """The whole process that `start(**streams)` starts, which has to succeed."""
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = start(stdout=output, stderr=subprocess.STDOUT)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, status
        output.seek(0)
        assert status == 0, f"{process.args} failed:\n{output.read()[-3000:]}"
    return Cost(seconds, usage.ru_maxrss / 1024)


class Tools:
    """`addresses` maps each host's name to the address and port at which its sshd is reached."""

    def __init__(self, lab, folder, addresses, peers=None, **keys):
        self._lab, self._folder, self._addresses, self._peers, self._keys = lab, folder, addresses, peers, keys
        shutil.copytree(Path(__file__).with_name("job"), folder)
        self.project = project = Project(folder, lab)
        keys = {host.name: host.host_key for host in lab.hosts}
        names = {name: at if port == 22 else f"[{at}]:{port}" for name, (at, port) in addresses.items()}
        self._known_hosts = project.write("known_hosts", "".join(f"{names[name]} {keys[name]}\n" for name in names))
        lines = [f"User deploy\nIdentityFile {lab.ssh_key}\nIdentitiesOnly yes\nUserKnownHostsFile {self._known_hosts}"]
        lines += [f"Host {name}\n  HostName {at}\n  Port {port}" for name, (at, port) in addresses.items()]
        self._config = project.write("ssh_config", "\n".join(lines) + "\n")
        variables = {"ansible_ssh_common_args": f"-F {self._config}", "ansible_python_interpreter": "/usr/bin/python3"}
        project.inventory(dict.fromkeys(addresses), **variables)

    def run(self, tool, level=1, command="up"):
        argv, env = getattr(self, f"_{tool}")(level, command)
        return measure(lambda **streams: self._lab.popen(["timeout", 900, *argv], self._folder, env, **streams))

    def _infdeploy(self, level, command):
        template = custom(f"standin-engine --level {level}")
        self.project.playbook(service(template=template, rollout={"serial": "100%"}, **self._keys))
        return ["infdeploy", command, "-i", "prod.yml"], self.project.env

    def _ansible(self, level, _):
        env = {
            "ANSIBLE_PIPELINING": "true",
            "ANSIBLE_FORKS": len(self._addresses),
            "ANSIBLE_HOME": self._folder / "ansible",
            # Its connections last for the whole run, and none is left from the run before.
            "ANSIBLE_SSH_CONTROL_PATH_DIR": tempfile.mkdtemp(dir=self._folder, prefix="c"),
            "ANSIBLE_SSH_ARGS": "-o ControlMaster=auto -o ControlPersist=30s",
        }
        return [
            self._peers / "bin/ansible-playbook",
            "-i",
            "inventories/prod.yml",
            "-e",
            f"level={level}",
            "ansible.yml",
        ], env

    def _mitogen(self, level, command):
        argv, env = self._ansible(level, command)
        [plugins] = self._peers.glob("lib/python*/site-packages/ansible_mitogen/plugins/strategy")
        own = {"ANSIBLE_STRATEGY": "mitogen_linear", "ANSIBLE_STRATEGY_PLUGINS": plugins, "ANSIBLE_SSH_ARGS": "-T"}
        return argv, {**env, **own}

    def _pyinfra(self, level, _):
        login = {
            "ssh_user": "deploy",
            "ssh_key": str(self._lab.ssh_key),
            "ssh_known_hosts_file": str(self._known_hosts),
        }
        login |= {"ssh_allow_agent": False, "ssh_look_for_keys": False, "level": level}
        hosts = [
            (name, {"ssh_hostname": at, "ssh_port": port, **login}) for name, (at, port) in self._addresses.items()
        ]
        self.project.write("hosts.py", f"gpu = {hosts!r}\n")
        # With -y it does not gather every fact twice.
        return [self._peers / "bin/pyinfra", "-y", "--parallel", len(hosts), "hosts.py", "pyinfra_deploy.py"], {}

    def _ssh(self, *_):
        script = 'config=$1; shift; printf "%s\\n" "$@" | xargs -P $# -I {} ssh -F "$config" {} true'
        return ["sh", "-c", script, "sh", self._config, *self._addresses], {}
