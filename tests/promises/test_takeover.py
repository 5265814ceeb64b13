"""This infdeploy takes over a fleet that the released commit deployed."""

import json
import sys

from tests.promises import fleets
from tests.promises.interface import key_paths
from tests.promises.support import as_released, engine_pids, losing_nothing, server

REPLICAS = "/var/lib/infdeploy/replicas"


def versions(hosts):
    ports = [(hosts[0], 8000, "127.0.0.1"), (hosts[1], 8000, hosts[1].address), (hosts[0], 8100, "127.0.0.1")]
    answers = [host.run("curl", "-s", f"http://{address}:{port}/debug").stdout for host, port, address in ports]
    return [one["environ"]["VERSION"] for one in (*map(json.loads, answers), server(hosts[0], 8200))]


def test_nothing_restarts_nothing_is_lost_and_rollback_reaches_the_release_before(project, lab, hosts):
    fleets.deploy_twice(project, lab, hosts, as_released())
    pids = [engine_pids(host) for host in hosts[:2]]
    assert list(map(len, pids)) == [3, 2]
    commands = ("plan", "up", "health", "drift", "history")
    released = {one: project.report(one, env={**fleets.KEYS, **as_released()}).json for one in commands}

    client = {"KEY_FILE": project.write("client.key", fleets.KEYS["CHAT_KEY"])}
    with losing_nothing(lab, hosts[0], env=client):
        project.run("health")
        now = {one: project.report(one, env=fleets.KEYS).json for one in commands}
        assert [one["action"] for one in now["up"]["replicas"]] == ["none"] * 5
        # A gateway's configuration changes by a reload.
        assert "crashed one replica" in now["plan"]["gateways"][0]["reasons"][0]
        project.run("plan", "--exit-code", env=fleets.KEYS)
        assert [engine_pids(host) for host in hosts[:2]] == pids
        assert versions(hosts) == ["2"] * 4
        project.run("rollback")
        assert versions(hosts) == ["1"] * 4
        project.run("up", env=fleets.KEYS)
        assert versions(hosts) == ["2"] * 4
    for command in commands:
        assert set(key_paths(released[command])) <= set(key_paths(now[command])), command
    # A colleague who has not upgraded yet can still look at the fleet.
    project.run("health", env=as_released())


def test_a_switch_that_was_cut_short_is_finished_and_unknown_keys_are_kept(project, lab, hosts):
    host = hosts[0]
    chat, _, small = fleets.lab_services(lab.image("standin"), 1)
    project.inventory(hosts[:2])
    project.write("notes.txt", "shipped")
    project.playbook(chat, small)
    env = {**fleets.KEYS, **as_released()}
    project.run("up", env=env)
    chat, _, small = fleets.lab_services(lab.image("standin"), 2)
    project.playbook(chat, small)
    assert project.execute([sys.executable, "-c", fleets.CUT_SHORT, lab.ssh_config], env).status == -9

    def read(path):
        return json.loads(host.run("cat", f"{REPLICAS}/{path}").stdout)

    def parts():
        gateway, state = read("infdeploy-chat-gateway/gateway.json"), read("infdeploy-small-0/state.json")
        release = f"infdeploy-small-0/releases/{state['current']}.json"
        files = {"infdeploy-chat-gateway/gateway.json": gateway, "infdeploy-small-0/state.json": state}
        files[release] = read(release)
        return files, [gateway, gateway["release"], gateway["members"]["gpu2-0"], state, files[release]["pins"]]

    files, extended = parts()
    for part in extended:
        part["added_later"] = [1]
    for path, record in files.items():
        host.run("tee", f"{REPLICAS}/{path}", input=json.dumps(record))

    assert "its last switch was cut short" in project.report("up", "--wait", env=fleets.KEYS).column("reasons")[-1]
    assert server(host, 8200)["environ"]["VERSION"] == "2"
    assert [part.get("added_later") for part in parts()[1]] == [[1]] * 5
    project.run("drift", env=fleets.KEYS)
