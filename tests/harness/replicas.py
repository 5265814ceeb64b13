import json
import subprocess

from tests.harness.project import service

# Every way to run a server: under each runtime, and under systemd as a program and as a container.
KINDS = ["systemd", "container", "compose", "supervisor"]


def service_of(kind, lab, name="chat", **keys):
    image = {"image": lab.image("standin")} if kind in ("container", "compose") else {}
    return service(name, **{"runtime": "systemd" if kind == "container" else kind, **image, **keys})


def ask(host, path, body=None, port=8000, key=None, address="127.0.0.1"):
    """The JSON that a server on the host answers, or None if there is none."""
    options = [] if body is None else ["-H", "Content-Type: application/json", "-d", json.dumps(body)]
    options += ["-H", f"Authorization: Bearer {key}"] if key else []
    done = host.run("curl", "-sf", "--max-time", "60", *options, f"http://{address}:{port}{path}", check=False)
    return json.loads(done.stdout or "{}") if done.returncode == 0 else None


def server(host, port=8000, address="127.0.0.1"):
    """What the stand-in engine says of itself."""
    return ask(host, "/debug", port=port, address=address)


def keygen(*arguments):
    subprocess.run(["ssh-keygen", "-q", *map(str, arguments)], check=True, capture_output=True, timeout=60)


def engine_pids(host):
    """As the host sees them; in a container every server has the same."""
    return host.run("pgrep", "-f", r"^[^ ]*python3 [^ ]*(standin-engine|vllm|sglang)", check=False).stdout.split()
