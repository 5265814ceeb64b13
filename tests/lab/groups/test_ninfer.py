"""NInfer's distributed mode, with a stand-in coordinator that starts its workers over real SSH."""

import json
import tomllib

from tests.harness.project import CHECKOUT, service
from tests.harness.replicas import ask, server

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
PROGRAM = (CHECKOUT / "tests/harness/standins/ninfer.py").read_text()
FILE = """
[model]
path = "/srv/a.ninfer"
[distributed]
control_host = "192.0.2.10"
parallel = {tp = 3}
nodes = [
  {id = 1, ssh = "user@192.0.2.11", worker = "/opt/ninfer-worker", artifact = "/srv/a.ninfer"},
  {id = 0, worker = "/opt/ninfer-worker", artifact = "/srv/a.ninfer"},
]
ranks = [{rank = 0, node = 0}, {rank = 1, node = 1}, {rank = 2, node = 1, device = 1}]
"""


def test_the_coordinator_starts_its_workers_on_the_gpus_that_were_claimed(project, lab, hosts):
    def up(status=0, **keys):
        ninfer = service(template="pair.toml", executable="/opt/ninfer-serve", user="plain", **keys)
        project.playbook(service("other", hosts="gpu2", gpus=[0]), ninfer)
        return project.report("up", status=status)

    def workers():
        return second.run("pgrep", "-f", "python3 /opt/ninfer-worker", check=False).stdout.split()

    first, second = hosts[:2]
    project.inventory(hosts[:2])
    project.write("templates/pair.toml", FILE)
    for path in ("/opt/ninfer-serve", "/opt/ninfer-worker"):
        first.write(path, PROGRAM, 0o755)
    for host in (first, second):
        host.write("/srv/a.ninfer", "weights")
        host.write("/srv/b.ninfer", "corrupt" if host is second else "weights")
    assert up(status=1).codes == ["no-worker-login"]
    first.write("/home/plain/.ssh/id_ed25519", lab.ssh_key.read_text(), 0o600)
    first.write("/home/plain/.ssh/known_hosts", lab.known_hosts.read_text())
    first.run("chown", "plain", "/home/plain/.ssh/id_ed25519")
    assert "on gpu2, plain@" in up(status=1).stdout
    second.write("/opt/ninfer-worker", PROGRAM, 0o755)

    assert up().column("gpus") == [[0], [0], [2, 3]]
    assert ask(first, "/v1/chat/completions", CHAT, port=8080)
    distributed = tomllib.loads(server(first, 8080)["config"])["distributed"]
    assert (distributed["control_host"], distributed["nodes"][1]["ssh"]) == (first.address, f"plain@{second.address}")
    told = [json.loads(second.run("cat", f"/tmp/infdeploy-worker-{rank}.json").stdout) for rank in (1, 2)]
    assert [(one["device"], one["environment"]["NCCL_SOCKET_IFNAME"]) for one in told] == [(2, "eth0"), (3, "eth0")]
    assert not second.testinfra.file("/etc/systemd/system/infdeploy-chat-0.service").exists
    assert up().column("action") == ["none"] * 3
    project.run("drift")

    failed = up(status=1, model="/srv/b.ninfer")
    assert failed.column("result") == ["done", "rolled_back", "rolled_back"]
    assert "the artifact is corrupt" in failed.stdout
    assert ask(first, "/v1/chat/completions", CHAT, port=8080)

    second.run("kill", *workers())
    assert project.report("health", status=1).column("state") == ["healthy", "down", "down"]
    assert project.report("health", "--heal").column("healed") == [False, True, True]
    assert len(workers()) == 2
    project.run("down", "--yes")
    assert not workers()
