"""The gateway, with the real HAProxy."""

import json
import subprocess
import sys

import pytest

from tests.harness.gateways import PORT, losing_nothing, members, release, status, versions
from tests.harness.lab.commands import wait_until
from tests.harness.project import read_until, self_signed, service
from tests.harness.replicas import engine_pids
from tests.harness.templates import card

CHAT = ("/v1/chat/completions", "-d", '{"messages": []}')
# Text that HAProxy's configuration would otherwise take for its own.
OLD_KEY, NEW_KEY = 'old-k3y, 100% "#$HOME\\', "new-k3y-0123456789"


def bearer(key):
    return "-H", f"Authorization: Bearer {key}"


@pytest.mark.parametrize("kind", ["systemd", "container", "compose", "supervisor"])
def test_a_gateway_lives_and_goes_under_every_runtime(project, lab, hosts, kind):
    host, runtime = hosts[0], "systemd" if kind == "container" else kind
    project.inventory([host], infdeploy_runtime="supervisor" if kind == "supervisor" else "systemd")
    gateway = {"runtime": runtime, **({"image": lab.image("haproxy")} if kind in ("container", "compose") else {})}
    project.playbook(release(1, gateway))
    first = project.report("up")
    assert first.column("endpoint") == [f"http://{host.address}:{PORT}"]
    assert "Paris" in project.execute(["sh", "-c", first.column("curl")[0]]).stdout
    assert status(lab, host, "/metrics") == 404

    project.playbook(release(1, {**gateway, "paths": ["/metrics"]}, replicas=2))
    with losing_nothing(lab, host):
        changed = project.report("up")
    assert changed.json["gateways"][0]["reasons"] == ["paths (unset) → /metrics"]
    assert status(lab, host, "/metrics") == 200
    assert [one["action"] for one in project.report("plan", "--exit-code").json["gateways"]] == ["none"]
    assert "chat-gateway | " in project.run("logs").stdout

    project.run("down", "--yes")
    assert status(lab, host, "/health") == 0
    assert not host.run("pgrep", "haproxy", check=False).stdout


def test_neither_a_rollback_nor_a_limit_leaves_a_gateway_with_nothing(project, lab, hosts):
    edge, key = hosts[0], {"api_key": {"command": ["echo", NEW_KEY]}}
    project.inventory(hosts)
    project.playbook(service(hosts="gpu2"))
    project.run("up")
    project.playbook(release(1, hosts="gpu2"))
    assert "empty-gateway" in project.report("up", "--limit", "gpu1").warnings
    project.run("up")
    assert project.report("rollback", status=1).codes == ["beyond-the-gateway"]

    # The gateway misses the run that brings the key.
    project.playbook(release(1, hosts="gpu2", **key))
    project.inventory({"gpu1": {"ansible_port": 9}, "gpu2": None})
    assert "gateway-skipped" in project.report("up", "--skip-unreachable", status=1).warnings
    project.inventory(hosts)
    project.run("up", "--limit", "gpu1")
    assert status(lab, edge, *CHAT, *bearer(NEW_KEY)) == 200
    assert project.report("rollback", status=1).codes == ["key-not-enforced"]

    project.playbook(release(1, hosts="gpu3", **key))
    project.run("up", "--limit", "gpu1")
    assert status(lab, edge, *CHAT, *bearer(NEW_KEY)) == 200


def test_keys_are_checked_and_rotate_without_a_loss(project, lab, hosts):
    edge, keys = hosts[0], {"OLD": OLD_KEY, "NEW": NEW_KEY}
    project.inventory(hosts[:2])

    def up(*names):
        project.playbook(release(1, hosts="gpu2", replicas=2, api_key=[{"env": name} for name in names]))
        return project.report("up", "-v", env=keys)

    up("OLD")
    assert hosts[1].testinfra.socket(f"tcp://{hosts[1].address}:8000").is_listening
    assert [status(lab, edge, *CHAT, *given) for given in ((), bearer(NEW_KEY), bearer(OLD_KEY))] == [401, 401, 200]
    assert status(lab, edge, *CHAT, "-H", f"x-api-key: {OLD_KEY}") == 200
    assert status(lab, edge, "/health") == 200
    for path in ("/invocations", "/debug", "/v1/models/../../debug", "//debug"):
        assert status(lab, edge, path, *bearer(OLD_KEY)) == 404

    key_file = project.write("client.key", OLD_KEY)
    with losing_nothing(lab, edge, env={"KEY_FILE": key_file}):
        rolled = up("NEW", "OLD")
        project.write("next.key", NEW_KEY).replace(key_file)
        assert up("NEW").column("action") == ["none", "none"]
        # Neither of these has the keys.
        project.run("restart", "--limit", "gpu2")
        shown = project.run("logs").output
    assert rolled.column("action") == ["update", "update"]
    assert status(lab, edge, *CHAT, *bearer(OLD_KEY)) == 401
    assert "k3y" not in rolled.output + shown + edge.run("ps", "-eww", "-o", "args").stdout
    readable = edge.run("runuser", "-u", "plain", "--", "grep", "-rsE", "k3y|b64dec", "/var/lib/infdeploy", check=False)
    assert readable.stdout == ""


@pytest.mark.parametrize("waiting", ["to be sent", "in the queue"])
def test_a_request_that_waits_while_the_replicas_key_changes_is_answered(project, lab, hosts, waiting):
    keys = {"OLD": OLD_KEY, "NEW": NEW_KEY}
    template = card(framework="vllm", model="/opt/models", hardware="nvidia-h100", capacity={"max_concurrent": 1})
    limited = {"template": template, "executable": "standin-engine", "env": {"STANDIN_TOKEN_SECONDS": "0.02"}}
    settings, pause = (limited, "0") if waiting == "in the queue" else ({}, "4")
    project.inventory(hosts[:2])

    def up(*names):
        project.playbook(release(1, api_key=[{"env": name} for name in names], **settings))
        # In two runs, so that requests gather for each key's replica.
        project.run("up", "--limit", "gpu1", env=keys)
        project.run("up", env=keys)

    up("OLD")
    client = {"KEY_FILE": project.write("client.key", OLD_KEY), "PAUSE": pause}
    with losing_nothing(lab, hosts[0], clients=12, env=client):
        # Each way round, as the two groups of replicas are not alike to HAProxy: one is its default.
        up("NEW", "OLD")
        up("OLD", "NEW")


def test_health_is_answered_by_a_worker_that_a_reload_has_replaced(project, lab, hosts):
    project.playbook(release(1))
    project.run("up")
    script = (
        "import http.client, sys; c = http.client.HTTPConnection(sys.argv[1], timeout=60); c.connect();"
        "print('connected', flush=True); input(); c.request('GET', '/health'); print(c.getresponse().status)"
    )
    with lab.popen([sys.executable, "-c", script, f"{hosts[0].address}:{PORT}"], stdin=subprocess.PIPE) as client:
        read_until(client.stdout, "connected")
        project.playbook(release(1, {"timeout": "2h"}))
        project.run("up")
        assert client.communicate("\n", timeout=60)[0].split() == ["200"]


def test_tls_and_a_certificate_that_is_none(project, lab, hosts):
    host = hosts[0]
    cert, key = self_signed(project.folder, host.address)
    project.playbook(release(1, {"tls": {"cert": "../cert.pem", "key": "../key.pem"}}))
    assert project.report("up").column("endpoint") == [f"https://{host.address}:{PORT}"]
    assert not project.report("plan").json["gateways"][0]["reasons"]

    key.write_text("no key")
    assert project.report("up", status=1).codes == ["gateway-refused"]
    assert status(lab, host, *CHAT, "--cacert", cert, scheme="https") == 200


def test_a_stream_outlasts_a_reload_and_a_drain_outlasts_a_restart(project, lab, hosts):
    host, slow = hosts[0], {"STANDIN_TOKEN_SECONDS": "0.05"}
    keys = {"replicas": 2, "env": slow, "readiness": {"task": "none"}}
    project.playbook(release(1, **keys))
    project.run("up")
    body = json.dumps({"messages": [], "stream": True, "ignore_eos": True, "max_tokens": 160})
    curl = ["curl", "-sN", "--max-time", "60", "-d", body, f"http://{host.address}:{PORT}{CHAT[0]}"]
    with lab.popen(curl) as one, lab.popen(curl) as other:
        # Tokens arrive long before the stream ends.
        assert all("[DONE]" not in read_until(stream.stdout, "Paris") for stream in (one, other))
        # The reload comes first, so these streams are an earlier worker's when their replicas are drained.
        project.playbook(release(2, {"timeout": "2h"}, **keys))
        assert "draining" in project.run("up").stderr
        assert all("[DONE]" in stream.communicate(timeout=60)[0] for stream in (one, other))

    project.playbook(release(3, hooks={"before_stop": "kill -9 $PPID"}, **keys))
    project.run("up", status=-9)
    host.run("systemctl", "restart", "infdeploy-chat-gateway")
    wait_until(lambda: status(lab, host, "/health") == 200, "the gateway")
    assert members(host) == {"gpu1-0": "MAINT", "gpu1-1": "UP"}
    project.playbook(release(2, {"timeout": "2h"}, **keys))
    assert "gpu1-0 was left drained" in project.run("plan", "--exit-code", status=3).stdout
    pids = engine_pids(host)
    project.run("up")
    assert (members(host), engine_pids(host)) == ({"gpu1-0": "UP", "gpu1-1": "UP"}, pids)

    # A replica that dies unannounced: its requests are sent to the other.
    host.run("systemctl", "stop", "infdeploy-chat-0")
    assert [status(lab, host, *CHAT) for _ in range(3)] == [200] * 3


def test_ports_are_claimed_and_a_renamed_service_takes_its_gateway_over(project, lab, hosts):
    host = hosts[0]
    host.run("systemd-run", "--unit=infdeploy-stranger", "standin-engine", "--port", "8081")
    wait_until(lambda: host.testinfra.socket("tcp://127.0.0.1:8081").is_listening, "the other server")
    project.playbook(release(1, {"port": 8081}))
    assert project.report("up", status=1).codes == ["port-taken"]

    neighbour = release(1, {"port": 8082}, name="other", port=9000)
    project.playbook(release(1), neighbour)
    project.run("up")
    project.playbook(release(2, name="renamed"), neighbour)
    assert "port-overlap" in project.report("up", status=1).codes
    project.run("up", "--prune")
    assert (members(host, "renamed"), versions(host, 1)) == ({"gpu1-0": "UP"}, ["2"])

    project.playbook(service("renamed"), neighbour)
    project.run("up")
    assert [status(lab, host, "/health", port=port) for port in (PORT, 8082)] == [0, 200]


def test_a_cards_limit_queues_requests_and_maintenance_drains(project, lab, hosts):
    template = card(framework="vllm", model="/opt/models", hardware="nvidia-h100", capacity={"max_concurrent": 1})
    project.inventory(hosts[:2])
    project.playbook(release(1, template=template, executable="standin-engine", env={"STANDIN_TOKEN_SECONDS": "0.02"}))
    project.run("up")
    project.inventory({"gpu1": None, "gpu2": {"infdeploy_state": "maintenance"}})
    with losing_nothing(lab, hosts[0], clients=4):
        project.run("up")
        # Until the worker from before the reload has emptied its queue, each of the two has the limit to itself.
        wait_until(lambda: hosts[0].run("pgrep", "-c", "haproxy").stdout.strip() == "2", "the earlier worker to end")
        gauges = hosts[0].run("curl", "-s", *["http://127.0.0.1:8000/metrics"] * 21).stdout.splitlines()
    running = sorted(float(line.split()[-1]) for line in gauges if line.startswith("vllm:num_requests_running"))
    # The engine counts a request for a moment after its last byte, so the median is what tells.
    assert running[10] <= 1
    assert (members(hosts[0]), engine_pids(hosts[1])) == ({"gpu1-0": "UP"}, [])
