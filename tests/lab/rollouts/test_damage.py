"""`up --force` rebuilds damaged records under every runtime, and no client notices."""

import json

import pytest

from tests.harness.gateways import ROUTER, SGLANG, losing_nothing, members, release, versions
from tests.harness.project import service
from tests.harness.replicas import engine_pids, server, service_of
from tests.harness.templates import template_for

REPLICAS = "/var/lib/infdeploy/replicas"
KEY = "k3y-0123456789"


def cut(host, *patterns):
    host.run("sh", "-ec", f"cd {REPLICAS}; truncate --no-create --size=20 {' '.join(patterns)}")


def records(host):
    """Returns what a rebuild has to give back exactly."""
    listed = host.run("sh", "-c", f"ls {REPLICAS}/*/releases/*.json {REPLICAS}/*/gateway.json", check=False).stdout
    found = {path: json.loads(host.run("cat", path).stdout) for path in listed.split()}
    return {path: {**record, "created": None} for path, record in found.items()}


@pytest.mark.parametrize("gateway", [{}, {"type": "sglang", "router": ROUTER}], ids=["haproxy", "router"])
def test_every_record_of_a_service_is_rebuilt_under_load(project, lab, hosts, gateway):
    pair = edge, other = hosts[:2]
    project.inventory(pair)
    project.env["KEY"] = KEY

    def ask_for(version):
        project.playbook(release(version, gateway, replicas=2, gpus=2, api_key={"env": "KEY"}))

    ask_for(1)
    project.run("up")
    before = [(engine_pids(host), records(host)) for host in pair]
    with losing_nothing(lab, edge, env={"KEY_FILE": project.write("key", KEY), "MODEL": "standin"}):
        cut(edge, "*/gateway.json")
        cut(other, "*/state.json", "*/secrets.json", "*/releases/*.json")
        assert set(project.report("up", status=1).codes) == {"state-damaged"}
        # Without the other host, the gateway would be given too few members.
        assert set(project.report("up", "--force", "--limit", "gpu1", status=1).codes) == {"state-damaged"}
        report = project.report("up", "--force")
        assert report.warnings == ["state-rebuilt"] * 4
        assert [(engine_pids(host), records(host)) for host in pair] == before
        project.run("drift")

        # Once the files have moved on, replicas with no record take their turns like any others.
        for host in pair:
            cut(host, "*/*.json", "*/releases/*.json")
        ask_for(2)
        project.run("up", "--force")
    for host in pair:
        assert "VERSION=2" in host.run("cat", f"/proc/{engine_pids(host)[0]}/environ").stdout.split("\0")
    assert set(members(edge).values()) == {"UP"}
    project.run("health")


@pytest.mark.parametrize("kind", ["container", "compose"])
def test_a_container_keeps_running_or_comes_back(project, lab, hosts, kind):
    host, secrets = hosts[0], {"api_key": {"env": "KEY"}}
    project.env["KEY"] = KEY
    neighbour = service_of(kind, lab, "first", gpus=1, port=9000)
    project.playbook(neighbour, service_of(kind, lab, gpus=2, env={"VERSION": "1"}, **secrets))
    project.run("up")
    before = engine_pids(host), records(host)
    cut(host, "*/*.json", "*/releases/*.json")
    project.run("up", "--force")
    assert (engine_pids(host), records(host)) == before

    cut(host, "*chat*/*.json", "*chat*/releases/*.json")
    project.playbook(neighbour, service_of(kind, lab, gpus=2, port=8100, env={"STANDIN_FAULT": "crash"}, **secrets))
    assert "rolled_back" in project.report("up", "--force", status=1).column("result")
    assert versions(host, 1) == ["1"]
    assert server(host)["environ"]["API_KEY"] == KEY


def test_a_rank_is_rebuilt_with_no_restart(project, hosts):
    pair = hosts[:2]
    template = {**template_for("vllm", tensor_parallel_size=3, pipeline_parallel_size=2), "model": "/opt/models"}
    project.inventory(pair)
    project.playbook(service(template=template, nodes=2, executable="standin-engine", engine_version="0.35.0"))
    project.run("up")
    before = [(engine_pids(host), records(host)) for host in pair]
    for host in pair:
        cut(host, "*/state.json", "*/releases/*.json")
        assert project.report("up", "--force").column("action") == ["none", "none"]
        assert [(engine_pids(host), records(host)) for host in pair] == before


def test_a_damaged_service_leaves_the_free_gpus_to_the_others(project, hosts):
    host, chat = hosts[0], service(gpus=2, replicas=2)
    project.playbook(chat)
    project.run("up")
    cut(host, "*chat-1/state.json")
    project.playbook(chat, service("other", gpus=4, port=9000))
    report = project.report("up", status=1)
    assert (report.codes, report.column("gpus"), report.column("result")) == (
        ["state-damaged"],
        [[4, 5, 6, 7]],
        ["done"],
    )
    report = project.report("health", status=1)
    assert (set(report.codes), report.column("state")) == ({"state-damaged"}, ["healthy", "degraded", "healthy"])


def test_both_records_of_a_prefill_and_decode_gateway_are_rebuilt(project, lab, hosts):
    edge, keys = hosts[0], {"template": SGLANG, "executable": "standin-engine", "readiness": {"warmup_requests": 1}}
    gateway = {"hosts": "gpu1", "type": "sglang", "prefill": "prefill", "router": ROUTER}
    project.inventory(hosts)
    project.playbook(service("prefill", hosts="gpu2", **keys), service(hosts="gpu3", gateway=gateway, **keys))
    project.run("up")
    with losing_nothing(lab, edge, clients=1, env={"MODEL": "/opt/models"}):
        for damaged in ("*prefill-gateway/gateway.json", "*/gateway.json"):
            cut(edge, damaged)
            report = project.report("plan", status=1)
            assert set(report.codes) == {"state-damaged"}
            assert all(
                "empty, cut short or gone" in one["message"]
                for one in report.json["findings"]
                if one["code"] == "state-damaged"
            )
            project.run("up", "--force")
            project.run("drift")
