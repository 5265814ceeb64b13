"""Replicas that span the lab's hosts. Their stand-in ranks serve only after they have really met."""

import json
import sys

from tests.harness.gateways import losing_nothing, members, release
from tests.harness.lab.commands import wait_until
from tests.harness.project import service
from tests.harness.replicas import ask, engine_pids, server
from tests.harness.templates import load, template_for

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
PICKY = '#!/bin/sh\n[ "$PORT" = 8000 ] && exec standin-engine "$@"\n'
# Runs `up`, and is killed when a rank reaches the phase that is named.
KILLED_UP = """
import os, signal, sys, infdeploy
on_event = lambda event: event.phase == sys.argv[1] and os.kill(os.getpid(), signal.SIGKILL)
infdeploy.up(infdeploy.Fleet("prod.yml", wait=60), on_event=on_event)
"""


def vllm(version, **env):
    template = {**template_for("vllm", tensor_parallel_size=3, pipeline_parallel_size=2), "model": "/opt/models"}
    keys = {"executable": "standin-engine", "engine_version": "0.35.0", "readiness": {"warmup_requests": 1}}
    return service(template=template, nodes=2, env={"VERSION": str(version), **env}, **keys)


def process_of(host):
    """The words and the environment of its one engine."""
    (pid,) = engine_pids(host)
    argv, environ = (host.run("cat", f"/proc/{pid}/{name}").stdout.split("\0")[:-1] for name in ("cmdline", "environ"))
    return " ".join(argv), dict(entry.split("=", 1) for entry in environ)


def drift(project):
    return [(row["host"], row["kind"]) for row in project.report("drift", status=3).json["drift"]]


def serving_version(pair):
    assert ask(pair[0], "/v1/chat/completions", CHAT)
    (version,) = {process_of(host)[1]["VERSION"] for host in pair}
    return version


def test_two_ranks_live_as_one_replica(project, hosts):
    pair = first, second = hosts[1:]
    hosts[0].set_gpus(gpus=[{"name": "NVIDIA H200", "memory.total": 143771}] * 8)
    project.inventory(hosts)
    project.playbook(vllm(1))
    created = project.report("up")
    assert "idle-hosts" in created.warnings
    assert [created.column(key) for key in ("host", "rank", "port")] == [["gpu2", "gpu3"], [0, 1], [8000, None]]
    assert created.column("gpus") == [[0, 1, 2]] * 2
    argv, env = process_of(second)
    assert f"--nnodes 2 --node-rank 1 --master-addr {first.address} --master-port 28944 --headless" in argv
    assert [env[name] for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")] == ["eth0", "eth0"]
    assert env["VLLM_HOST_IP"] == second.address
    assert serving_version(pair) == "1"
    assert project.report("up").column("action") == ["none", "none"]
    assert project.report("plan", "--limit", "gpu3").column("action") == ["none"]
    project.run("drift")
    assert project.report("health").column("state") == ["healthy", "healthy"]

    # Rank 0's health route goes on answering.
    second.run("systemctl", "stop", "infdeploy-chat-0")
    sick = project.report("health", status=1)
    assert sick.column("state") == ["down", "down"]
    assert "rank 1 on gpu3 is down" in str(sick.column("troubles")[0])
    assert "rank-down" in project.report("health", "--limit", "gpu2", status=1).codes
    assert drift(project) == [("gpu3", "stopped")]
    assert project.report("health", "--heal").column("healed") == [True, True]
    assert serving_version(pair) == "1"

    # Only the follower is at fault, and rank 0 would wait for it for half an hour.
    project.playbook(vllm(2, STANDIN_FAULT="{{ 'crash' if inventory_hostname == 'gpu3' else '' }}"))
    failed = project.report("up", status=1)
    assert failed.column("result") == ["rolled_back", "rolled_back"]
    (error,) = (one for one in failed.json["findings"] if one["severity"] == "error")
    assert error["message"].startswith("gpu3: ")
    assert "CUDA out of memory" in json.dumps(error)
    assert serving_version(pair) == "1"

    project.playbook(vllm(2))
    before = [engine_pids(host) for host in pair]
    assert project.report("up", "--limit", "gpu2", status=2).codes == ["split-group"]
    assert project.report("restart", "--limit", "gpu3", status=1).codes == ["split-group"]
    block = ["INPUT", "--source", first.address, "--protocol", "tcp", "--jump", "REJECT"]
    second.run("iptables", "--insert", *block)
    try:
        assert project.report("up", status=1).codes == ["peer-unreachable"] * 2
    finally:
        second.run("iptables", "--delete", *block)
    assert [engine_pids(host) for host in pair] == before

    project.run("up")
    assert serving_version(pair) == "2"
    project.run("rollback")
    assert serving_version(pair) == "1"
    before = engine_pids(second)
    project.run("restart")
    assert serving_version(pair) == "1"
    assert engine_pids(second) != before
    outcomes = [run["outcome"] for run in project.report("history").json["history"]]
    assert outcomes == ["done", "done", "rolled_back", "done", "done", "done"]
    assert "gpu3 chat-0 | INFO Rank 1 of 2" in project.run("logs").stdout

    project.playbook(vllm(3))
    assert project.execute([sys.executable, "-c", KILLED_UP, "stopping"]).status < 0
    assert drift(project) == [("gpu2", "unfinished"), ("gpu3", "unfinished")]
    # What ran before the cut is still what a failure returns to.
    project.playbook(vllm(4, STANDIN_FAULT="no-tokens"))
    assert project.report("up", "--wait", status=1).column("result") == ["rolled_back", "rolled_back"]
    assert serving_version(pair) == "1"
    project.playbook(vllm(1))
    project.run("drift")

    project.run("down", "--yes")
    assert not any(map(engine_pids, hosts))


def test_a_rank_that_restarts_alone_is_noticed_with_no_request_to_tell(project, hosts):
    pair = first, second = hosts[:2]
    project.inventory(pair)
    project.playbook({**vllm(1), "readiness": {"task": "none"}})
    project.run("up")
    project.run("health")

    second.run("systemctl", "restart", "infdeploy-chat-0")
    sick = project.report("health", status=1)
    assert sick.column("state") == ["down", "down"]
    assert "rank-restarted" in sick.codes
    assert project.report("health", "--heal").column("healed") == [True, True]
    assert serving_version(pair) == "1"

    # As after a power cut: they come back one after the other, and meet.
    second.run("systemctl", "stop", "infdeploy-chat-0")
    first.run("systemctl", "restart", "infdeploy-chat-0")
    second.run("systemctl", "start", "infdeploy-chat-0")
    wait_until(
        lambda: project.execute(["infdeploy", "health", "-i", "prod.yml"]).status == 0, "a healthy replica", interval=1
    )
    assert serving_version(pair) == "1"


def test_force_sets_a_followers_drop_in_aside_and_restarts_both_ranks(project, hosts):
    pair = first, second = hosts[:2]
    project.inventory(pair)
    project.playbook(vllm(1))
    project.run("up")
    before, drop_in = engine_pids(first), "/etc/systemd/system/infdeploy-chat-0.service.d/mine.conf"
    second.write(drop_in, "[Service]\nNice=5\n")
    assert drift(project) == [("gpu2", "override")]
    assert project.report("up", "--force").column("result") == ["done", "done"]
    assert engine_pids(first) != before and serving_version(pair) == "1"
    assert "Nice=5" in second.run("grep", "-r", "Nice", "/var/lib/infdeploy/backups").stdout
    project.run("drift")


def test_containers_meet_on_the_hosts_network_with_its_infiniband(project, lab, hosts):
    pair = first, second = hosts[:2]
    project.inventory({"gpu1": {"infdeploy_runtime": "compose"}, "gpu2": {"infdeploy_runtime": "systemd"}})
    project.write("roles/sglang/engine.yml", {"command": ["standin-engine", "serve"]})
    template = {**template_for("sglang", pipeline_parallel_size=2), "model": "/opt/models"}
    keys = {"image": lab.image("standin"), "engine_version": "1.0.1", "rendezvous_port": 5000}
    project.playbook(service(template=template, nodes=[["gpu2", "gpu1"]], api_key={"env": "KEY"}, **keys))
    try:
        for host in pair:
            host.run("sh", "-c", "mkdir /dev/infiniband && mknod /dev/infiniband/uverbs0 c 1 3")
        project.run("up", env={"KEY": "sesame"})
        for host in pair:
            host.run("docker", "exec", "infdeploy-chat-0", "sh", "-c", "test -c /dev/infiniband/uverbs0")
        project.run("drift")
        project.run("health")
    finally:
        for host in pair:
            host.run("rm", "-rf", "/dev/infiniband")
    assert f"--node-rank 1 --dist-init-addr {second.address}:5000" in " ".join(server(first)["argv"])
    assert ask(second, "/v1/chat/completions", CHAT, key="sesame")
    assert lab.run(["curl", "-s", f"http://{second.address}:8000/health"]).returncode == 7
    measured = project.report("bench", "--duration", "2", "--runs", "1", "-o", "card.yaml")
    assert measured.json["target"].startswith("gpu2: ")
    assert load(project.folder, project.folder / "card.yaml").service.nodes.count == 2


def test_groups_roll_behind_a_gateway_and_lose_no_request(project, lab, hosts):
    def up(version, status=0, nodes=2, replicas=2, **keys):
        project.playbook(release(version, nodes=nodes, replicas=replicas, **keys))
        return project.report("up", status=status)

    project.inventory(hosts[:2])
    up(1, nodes=1, replicas=4)
    with losing_nothing(lab, hosts[0], clients=2):
        # Four replicas become two that span both hosts.
        assert up(2).column("action") == ["update"] * 4
        assert members(hosts[0]) == {"gpu1-0": "UP", "gpu1-1": "UP"}
        project.run("health")
        project.run("drift")
        # The second fails after the first has changed, which is taken back.
        hosts[1].write("/usr/local/bin/picky", PICKY, 0o755)
        picky = "{{ 'picky' if inventory_hostname == 'gpu2' else 'standin-engine' }}"
        assert up(3, status=1, executable=picky).column("result") == ["rolled_back"] * 4
        assert [server(hosts[0], port)["environ"]["VERSION"] for port in (8000, 8001)] == ["2", "2"]
        project.run("rollback")
    assert members(hosts[0]) == dict.fromkeys(["gpu1-0", "gpu1-1", "gpu2-0", "gpu2-1"], "UP")


def test_a_replica_changes_its_hosts_whole_or_not_at_all(project, hosts):
    def up(status=0, nodes=2, state="active", fault=""):
        project.inventory({"gpu1": None, "gpu2": {"infdeploy_state": state}, "gpu3": None})
        env = {"VERSION": "1", "STANDIN_FAULT": fault}
        project.playbook(service(runtime="supervisor", nodes=nodes, replicas=1, env=env))
        return project.report("up", status=status)

    def counts():
        return [len(engine_pids(host)) for host in hosts]

    up(nodes=1)
    assert up().column("action") == ["update", "create"]
    assert project.report("rollback").column("action") == ["update", "remove"]
    assert counts() == [1, 0, 0]
    up()
    assert up(state="maintenance").column("reasons") == [["stopped for maintenance"]] * 2
    project.run("restart")
    project.run("health")
    assert counts() == [0, 0, 0]
    up()
    assert up(status=1, state="absent", fault="no-tokens").column("result") == ["rolled_back"] * 3
    assert (serving_version(hosts[:2]), counts()) == ("1", [1, 1, 0])
    assert up(state="absent").column("action") == ["update", "remove", "create"]
    assert (serving_version(hosts[::2]), counts()) == ("1", [1, 0, 1])
    project.run("drift")
