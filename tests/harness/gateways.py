import contextlib
import json
import subprocess
import sys

from tests.harness.lab.layers import wheels
from tests.harness.project import CHECKOUT, service
from tests.harness.replicas import server
from tests.harness.templates import template_for

PORT = 8080
ROUTER = {"install": {"pip": [wheels.ROUTER], "find_links": [wheels.PATH], "index_url": "file:///nonexistent"}}
SGLANG = {**template_for("sglang"), "model": "/opt/models"}


def release(version, gateway=None, env=None, **keys):
    """The stand-in behind a gateway on gpu1. Its streams last long enough to be caught by a stop."""
    env = {"VERSION": str(version), "STANDIN_TOKEN_SECONDS": "0.004", **(env or {})}
    keys = {"readiness": {"warmup_requests": 1}, **keys}
    return service(env=env, gateway={"hosts": "gpu1", **(gateway or {})}, **keys)


def versions(host, count):
    return [(server(host, 8000 + slot) or {}).get("environ", {}).get("VERSION") for slot in range(count)]


def members(host, service="chat"):
    """Each server's status, as HAProxy itself gives it."""
    socket = f"/var/lib/infdeploy/replicas/infdeploy-{service}-gateway/haproxy/master.sock"
    script = (
        "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]);"
        "s.sendall(b'@1 show stat -1 4 -1\\n'); s.shutdown(1); print(s.makefile().read())"
    )
    rows = [line.split(",") for line in host.run("python3", "-c", script, socket).stdout.splitlines()[1:] if line]
    return {row[1]: row[17].split()[0] for row in rows}


def status(lab, host, path, *options, port=PORT, scheme="http"):
    curl = ["curl", "-s", "--path-as-is", "--max-time", "20", "-o", "/dev/null", "-w", "%{http_code}", *options]
    return int(lab.run([*curl, f"{scheme}://{host.address}:{port}{path}"]).stdout)


@contextlib.contextmanager
def load(lab, host, clients=3, env=None):
    """Streams through the gateway meanwhile. What it yields is filled in at the end."""
    argv = [sys.executable, CHECKOUT / "tests/harness/standins/load.py", host.address, PORT, clients, "Paris"]
    outcome = {}
    with lab.popen(argv, env=env, stdin=subprocess.PIPE) as process:
        try:
            yield outcome
        finally:
            outcome.update(json.loads(process.communicate(timeout=90)[0]))


@contextlib.contextmanager
def losing_nothing(lab, host, **options):
    with load(lab, host, **options) as outcome:
        yield
    print(outcome)
    assert outcome["lost"] == []
    assert outcome["completed"] >= 3
