"""One thing goes wrong during a rollout, or is wrong before it, while clients stream through a gateway."""

import json

import pytest

from tests.harness.gateways import PORT, losing_nothing, members, release, status
from tests.harness.lab.commands import wait_until
from tests.harness.replicas import engine_pids, server

FAULTS = "/etc/faults"


def chat(version, gateway="gpu3", **keys):
    """Two replicas that take a while to load, and a gateway on a host of its own."""
    env = {"STANDIN_LOAD_SECONDS": "3" if version > 1 else "0", "STANDIN_FAULT_FILE": f"{FAULTS}-{version}"}
    readiness = {"warmup_requests": 1, "request_timeout": "3s"}
    return release(version, {"hosts": gateway}, env, hosts="gpu1,gpu2", readiness=readiness, **keys)


def version_on(host, port=8000, address=None):
    """A replica whose gateway is on another host listens on its own host's address."""
    return (server(host, port, address or host.address) or {}).get("environ", {}).get("VERSION")


def await_loading(host, port=8000):
    wait_until(lambda: version_on(host, port) == "2", f"{host.name} to load the new release", timeout=120)


def await_a_drain(edge):
    """Returns the members that are out of service, once there is one."""
    return wait_until(lambda: [name for name, state in members(edge).items() if state != "UP"], "a drain", timeout=120)


def cut_connections(host):
    host.run("pkill", "-KILL", "-u", "deploy", "sshd")


def ending(process, status):
    stdout, stderr = process.communicate(timeout=280)
    assert process.returncode == status, stdout + stderr
    report = json.loads(stdout)
    findings = {(one["severity"], one["code"]) for one in report["findings"] if one["code"] != "open-listener"}
    return [one["result"] for one in report["replicas"]], findings, stderr


@pytest.fixture
def deployed(project, hosts):
    project.inventory(hosts)
    project.playbook(chat(1))
    project.run("up")
    return hosts


def test_lost_connections_are_made_again_and_the_roll_ends(project, lab, deployed):
    first, second, edge = deployed
    project.playbook(chat(2))
    with losing_nothing(lab, edge), project.start("up", "--json") as rolling:
        await_loading(first)
        cut_connections(second)
        cut_connections(edge)
        await_loading(second)
        loading = engine_pids(second)
        cut_connections(second)
        results, findings, progress = ending(rolling, 0)
    assert results == ["done", "done"] and not findings
    assert progress.count("reconnected") == 3
    assert engine_pids(second) == loading
    assert members(edge) == {"gpu1-0": "UP", "gpu2-0": "UP"}


def test_the_survivor_keeps_serving_when_a_host_dies_in_its_turn(project, lab, deployed):
    first, second, edge = deployed
    project.playbook(chat(2))
    with losing_nothing(lab, edge):
        with project.start("up", "--json", "--reconnect-timeout=1") as rolling:
            await_loading(second)
            second.power_off()
            try:
                results, findings, _ = ending(rolling, 1)
            finally:
                second.boot()
        assert results == ["done", "failed"]
        assert findings == {("error", "connection-lost"), ("warning", "last-healthy")}
        assert version_on(first) == "2"
        assert project.report("up").column("action") == ["none", "update"]
    assert members(edge) == {"gpu1-0": "UP", "gpu2-0": "UP"}


# A sick replica fails the requests that it gets until it is drained, so the count begins then.
@pytest.mark.parametrize("fault", ["hang", "error"])
def test_a_sick_replica_goes_first(project, lab, deployed, fault):
    _, second, edge = deployed
    second.write(f"{FAULTS}-1", fault)
    project.playbook(chat(2))
    assert project.report("plan").column("batch") == [2, 1]
    with project.start("up", "--json") as rolling:
        assert await_a_drain(edge) == ["gpu2-0"]
        with losing_nothing(lab, edge):
            assert ending(rolling, 0)[0] == ["done", "done"]


@pytest.mark.parametrize(("sick", "good"), [(0, 1), (1, 0)])
def test_scaling_down_keeps_the_replica_that_works(project, lab, deployed, sick, good):
    edge, pids = deployed[2], engine_pids(deployed[good])
    deployed[sick].write(f"{FAULTS}-1", "hang")
    project.playbook(chat(1, replicas=1, hooks={"before_stop": "sleep 3"}))
    with project.start("up", "--json") as rolling:
        assert await_a_drain(edge) == [f"{deployed[sick].name}-0"]
        with losing_nothing(lab, edge):
            ending(rolling, 0)
    assert (engine_pids(deployed[good]), version_on(deployed[sick])) == (pids, None)
    assert members(edge) == {f"{deployed[good].name}-0": "UP"}


@pytest.mark.parametrize("wanted", [(2, 9000), (1, 8000)], ids=["forward", "back"])
def test_up_converges_after_a_power_cut_in_a_change_of_port(project, lab, deployed, wanted):
    first, second, edge = deployed
    version, port = wanted
    project.playbook(chat(2, port=9000))
    with losing_nothing(lab, edge):
        with project.start("up") as cut_short:
            await_loading(first, 9000)
            first.power_cut()
            cut_short.kill()
        project.playbook(chat(version, port=port))
        project.run("up", "--wait")
    assert [version_on(host, port) for host in (first, second)] == [str(version)] * 2
    project.run("plan", "--exit-code")


def test_the_other_gateway_serves_from_every_good_replica_when_one_is_lost(project, lab, hosts):
    first, _, edge = hosts
    keys = {"gateway": "gpu1,gpu3", "replicas": 4, "rollout": {"serial": [1, 2]}}
    project.inventory(hosts)
    project.playbook(chat(1, **keys))
    project.run("up")
    # The hook holds the run between its first batch and its second.
    hook = "touch first-batch-done; while [ ! -e go-on ]; do sleep 0.1; done"
    project.playbook(chat(2, hooks={"after_ready": hook}, **keys))
    with losing_nothing(lab, first):
        with project.start("up", "--json", "--reconnect-timeout=1") as rolling:
            wait_until((project.folder / "playbooks/first-batch-done").exists, "the first batch", timeout=120)
            edge.power_off()
            try:
                project.write("playbooks/go-on", "")
                results, findings, _ = ending(rolling, 1)
            finally:
                edge.boot()
        assert results.count("done") == 1 and findings == {("error", "connection-lost")}
        assert list(members(first).values()) == ["UP"] * 4
        project.run("up")
    assert list(members(edge).values()) == ["UP"] * 4
    assert {version_on(host, port) for host in hosts[:2] for port in (8000, 8001)} == {"2"}


def test_under_limit_another_hosts_replica_vouches_and_is_left_alone(project, hosts):
    first, second, _ = hosts
    project.inventory(hosts[:2])
    bare = [{key: value for key, value in chat(version).items() if key != "gateway"} for version in (1, 2)]
    project.playbook(bare[0])
    project.run("up")
    pids = engine_pids(second)
    project.playbook(bare[1])
    second.write(f"{FAULTS}-1", "error")
    assert project.report("plan", "--limit", "gpu1").warnings == ["downtime"]
    second.write(f"{FAULTS}-1", "")
    assert project.report("up", "--limit", "gpu1").warnings == []
    assert (version_on(first, address="127.0.0.1"), engine_pids(second)) == ("2", pids)


def test_a_gateway_that_a_change_of_key_left_out_is_reported(project, lab, hosts):
    def up(key, *options):
        project.playbook(chat(1, api_key={"command": ["echo", key]}))
        return project.report("up", *options)

    def answer(key):
        return status(lab, hosts[2], "/v1/models", "-H", f"Authorization: Bearer {key}", port=PORT)

    old, new = "old-key-0123456789", "new-key-0123456789"
    project.inventory(hosts)
    up(old)
    assert up(new, "--limit", "gpu1,gpu2").warnings == ["gateway-skipped"]
    assert (answer(old), answer(new)) == (200, 401)
    assert project.report("health", status=1).codes == ["old-key"]
    up(new)
    assert answer(new) == 200
    project.run("health")
