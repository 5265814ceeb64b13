"""A project in a temporary folder, and the infdeploy command run on it."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import yaml

from tests.harness import effort, warm_start
from tests.harness.lab.lab import operator_environment

CHECKOUT = Path(__file__).parents[2]
STANDIN = CHECKOUT / "tests/harness/standins/engine.py"
# Above the ports that Linux gives to outgoing connections, which could take one before its server does. Each of
# pytest's workers has a share of its own, and begins at a place that another run is unlikely to be at.
_PORTS_EACH, _WORKER = 4, int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_OWN_PORTS = range(61000, 64400, _PORTS_EACH)[_WORKER :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))]
_FIRST_PORTS = itertools.islice(itertools.cycle(_OWN_PORTS), os.getpid() % len(_OWN_PORTS), None)


def custom(command="standin-engine", model="standin", **fields):
    return {"engine": "custom", "model": model, "custom": {"base_command": command, **fields}}


def service(name="chat", **keys):
    return {"name": name, "hosts": "all", "template": custom(), **keys}


def free_port():
    """Returns a port that is free, as are the three after it, for further slots."""
    for first in itertools.islice(_FIRST_PORTS, len(_OWN_PORTS)):
        with contextlib.suppress(OSError), contextlib.ExitStack() as trials:
            for port in range(first, first + _PORTS_EACH):
                trials.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise RuntimeError("no port is free")


class Outcome:
    def __init__(self, done):
        self.status, self.stdout, self.stderr = done.returncode, done.stdout, done.stderr
        self.output = done.stdout + done.stderr

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def codes(self):
        return [finding["code"] for finding in self.json["findings"] if finding["severity"] == "error"]

    @property
    def warnings(self):
        return [finding["code"] for finding in self.json["findings"] if finding["severity"] == "warning"]

    def column(self, key):
        return [replica.get(key) for replica in self.json["replicas"]]


class Project:
    """Runs in the lab's network if it is given the lab, else on this machine."""

    def __init__(self, folder, lab=None, timeout=300):
        self.folder, self.lab, self.timeout = folder, lab, timeout
        self.env = {"XDG_CACHE_HOME": folder / "cache", "HF_HOME": folder / "cache/huggingface", "HF_TOKEN": None}

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False))
        return path

    def inventory(self, hosts, **variables):
        """`hosts` is a list of the lab's, or a mapping of names to their variables."""
        if self.lab:
            variables = {"ansible_user": "deploy", "ansible_ssh_common_args": f"-F {self.lab.ssh_config}", **variables}
        listed = hosts if isinstance(hosts, dict) else {host.name: None for host in hosts}
        self.write("inventories/prod.yml", {"all": {"hosts": listed, "vars": variables}})

    def playbook(self, *services):
        self.write("playbooks/site.yml", list(services))

    def execute(self, argv, env=None, input=None):
        env = {**self.env, **(env or {})}
        if self.lab:
            return Outcome(self.lab.run(argv, cwd=self.folder, env=env, input=input, timeout=self.timeout))
        options = {"cwd": self.folder, "env": operator_environment(env), "input": input or "", "timeout": self.timeout}
        if effort.IS_QUICK and warm_start.can_run(argv, options["env"]):
            return Outcome(warm_start.run(argv, **options))
        return Outcome(subprocess.run(argv, capture_output=True, text=True, **options))

    def run(self, command, *arguments, status=0, env=None, input=None):
        outcome = self.execute(["infdeploy", command, "-i", "prod.yml", *arguments], env, input)
        assert outcome.status == status, outcome.output
        assert "infdeploy hit a" not in outcome.output, outcome.output
        return outcome

    def report(self, command, *arguments, **options):
        return self.run(command, "--json", *arguments, **options)

    def start(self, command, *arguments, env=None):
        argv, env = ["infdeploy", command, "-i", "prod.yml", *arguments], {**self.env, **(env or {})}
        if self.lab:
            return self.lab.popen(argv, cwd=self.folder, env=env)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(argv, cwd=self.folder, env=operator_environment(env), text=True, **pipes)


def local_service(name="chat", **keys):
    """The stand-in engine, on this machine."""
    return service(name, **{"template": custom(f"{sys.executable} {STANDIN}"), "port": free_port(), **keys})


def self_signed(folder, address):
    cert, key = folder / "cert.pem", folder / "key.pem"
    subject = ["-subj", "/CN=lab", "-addext", f"subjectAltName=IP:{address}"]
    openssl = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", cert, *subject]
    subprocess.run(openssl, check=True, capture_output=True, timeout=60)
    return cert, key


def read_until(stream, wanted):
    """The test's timeout is the deadline."""
    seen = ""
    while wanted not in seen:
        chunk = os.read(stream.fileno(), 65536).decode(errors="replace")
        assert chunk, f"the output ended without {wanted!r}:\n{seen}"
        seen += chunk
    return seen
