"""A lab: an operator's network, two registries and any number of hosts."""

import fcntl
import itertools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.harness.lab import cache, cleanup, host_files, network, parts, registry
from tests.harness.lab.commands import TEXT, LabError, run
from tests.harness.lab.host import Host
from tests.harness.lab.layers import rootfs


def operator_environment(changes=None):
    """Our environment with this Python's programs first on PATH. A change to None unsets a variable."""
    # The user's agent and proxies are not part of the lab.
    env = {k: v for k, v in os.environ.items() if k != "SSH_AUTH_SOCK" and not k.lower().endswith("_proxy")}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
    return {name: str(value) for name, value in {**env, **(changes or {})}.items() if value is not None}


class Lab:
    """Use as a context manager: `with Lab() as lab`."""

    operator_address = network.OPERATOR_ADDRESS
    unused_address = network.UNUSED_ADDRESS
    registry_username = registry.USERNAME
    registry_password = registry.PASSWORD
    admin_password = rootfs.ADMIN_PASSWORD

    def __init__(self, host_names=("gpu1", "gpu2", "gpu3")):
        self.hosts = []
        self._first_names = host_names
        self._numbers = itertools.count(1)
        self._processes = []

    def __enter__(self):
        self._parts = parts.prepare()
        self._claim_folder()
        try:
            self._start()
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, *error):
        if not (self.folder / cleanup.KEEP).exists():
            self._close()

    def keep(self):
        """Leave the lab running after this process ends."""
        (self.folder / cleanup.KEEP).touch()

    def add_host(self, name, lazy_docker=False, mounts=None):
        """`mounts` maps paths on the host to this machine's files and folders, which it may only read."""
        return self.add_hosts([name], lazy_docker, mounts)[0]

    def add_hosts(self, names, lazy_docker=False, mounts=None):
        """Boot hosts in parallel. With `lazy_docker`, dockerd starts on first use, which makes a large fleet cheap."""
        if taken := {host.name for host in self.hosts}.intersection(names):
            raise LabError(f"the lab already has {', '.join(sorted(taken))}")
        hosts = [self._create_host(name, lazy_docker, mounts) for name in names]
        self.hosts.extend(hosts)
        self._write_ssh_files()
        with ThreadPoolExecutor(max_workers=8) as pool:
            list(pool.map(Host.boot, hosts))
        return hosts

    def remove_host(self, host):
        host.power_off()
        self.hosts.remove(host)
        self._write_ssh_files()

    def image(self, name):
        return self._reference(registry.PUBLIC, name)

    def private_image(self, name):
        return self._reference(registry.PRIVATE, name)

    def run(self, argv, cwd=None, env=None, timeout=300, input=None, check=False):
        """Run a program in the operator's network. `env` is added to the environment."""
        # A new session has no terminal, so nothing can prompt the person who runs the tests.
        options = {"cwd": cwd, "env": operator_environment(env), "start_new_session": True}
        return run(*self._network.command(*argv), check=check, input=input, timeout=timeout, **options)

    def popen(self, argv, cwd=None, env=None, **options):
        """Like `run`, in the background. Output is piped unless `options` say otherwise."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {**pipes, **TEXT, "start_new_session": True, **options}
        return subprocess.Popen(
            self._network.command(*map(str, argv)), cwd=cwd, env=operator_environment(env), **options
        )

    def inside(self):
        """A context in which this thread, and those that it starts, are in the operator's network."""
        return self._network.entered()

    def _claim_folder(self):
        # Under one lock, so that no other run sees the new folder unclaimed and takes it for abandoned.
        with cache.locked("labs", timeout=300):
            cleanup.remove_abandoned()
            self.folder = Path(tempfile.mkdtemp(prefix="infdeploy-lab-", dir=cleanup.labs_folder()))
            self._claim = os.open(self.folder, os.O_RDONLY)
            fcntl.flock(self._claim, fcntl.LOCK_EX)
        self._cgroup = cleanup.cgroup_of(self.folder)
        self.ssh_key = self.folder / "id_ed25519"
        self.known_hosts = self.folder / "known_hosts"
        self.ssh_config = self.folder / "ssh_config"

    def _start(self):
        self._processes.append(cleanup.start_janitor(self.folder))
        holder = network.Network.hold(self._cgroup, self.folder / "log")
        self._processes.append(holder)
        self._network = network.Network(holder.pid)
        self._network.create_bridge()
        registries = {registry.PUBLIC: self.folder / "registry", registry.PRIVATE: self.folder / "private-registry"}
        for address, folder in registries.items():
            self._processes.append(registry.start(address, folder, self._parts, self._network, self._cgroup))
        self._public_key = host_files.generate_key(self.ssh_key)
        self.add_hosts(self._first_names)
        for address in registries:
            registry.wait_for(address, self._network)

    def _close(self):
        try:
            for host in self.hosts:
                host.power_off()
        finally:
            cleanup.remove(self.folder)
            for process in self._processes:
                process.kill()
                process.wait(timeout=60)
            os.close(self._claim)

    def _create_host(self, name, lazy_docker, mounts):
        number = next(self._numbers)
        return Host(
            name,
            network.host_address(number),
            folder=self.folder / f"host{number}",
            layers=self._parts.host_layers,
            network=self._network,
            cgroup=self._cgroup.child(f"host{number}"),
            authorized_key=self._public_key,
            lazy_docker=lazy_docker,
            mounts=mounts,
        )

    def _write_ssh_files(self):
        self.known_hosts.write_text("".join(f"{host.name},{host.address} {host.host_key}\n" for host in self.hosts))
        self.ssh_config.write_text(
            f'IdentityFile "{self.ssh_key}"\nIdentitiesOnly yes\nUserKnownHostsFile "{self.known_hosts}"\n'
            + "".join(f"\nHost {host.name}\n    HostName {host.address}\n" for host in self.hosts)
        )

    def _reference(self, address, name):
        if name not in self._parts.images:
            raise LabError(f"no image {name!r}; the lab has {', '.join(self._parts.images)}")
        return f"{address}/{name}:{registry.TAG}"
