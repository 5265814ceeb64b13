import pytest

from tests.harness.lab.commands import wait_until
from tests.harness.lab.host_files import MODEL_PATH
from tests.harness.project import custom, service
from tests.harness.replicas import engine_pids, server, service_of
from tests.harness.reports import troubled, verdicts

XID = "NVRM: Xid (PCI:0000:20:00): 79, pid=1, GPU has fallen off the bus."


def faulty(name, **keys):
    return service(name, env={"STANDIN_FAULT_FILE": f"/etc/{name}.faults"}, readiness={"warmup_requests": 1}, **keys)


def test_a_hung_engine_a_crash_loop_a_dead_host_and_a_lost_gpu_are_told_apart(project, lab, hosts):
    first, second, third = hosts
    variables = {"infdeploy_gpus": {"count": 8}, "infdeploy_root": "/var/lib/infdeploy"}
    project.inventory(hosts, ansible_ssh_extra_args="-o ConnectTimeout=5", **variables)
    project.env["KEY"] = "s3cret"
    chat = faulty("chat", gpus=1, api_key={"env": "KEY"}, gateway={"hosts": "gpu2"})
    project.playbook(chat, faulty("code", gpus=1, port=8100, runtime="supervisor"))
    project.run("up")
    project.env["KEY"] = None
    sound = project.report("health")
    assert all(
        one["tok_s"] and one["ttft_ms"] and one["serves_model"] and one["release"] for one in sound.json["replicas"]
    )
    assert sound.column("enforces_key") == sound.column("routed") == [True] * 3 + [None] * 3
    assert [(one["state"], one["routed"]) for one in sound.json["gateways"]] == [("healthy", 3)]

    first.write("/etc/chat.faults", "hang")
    first.write("/etc/code.faults", "crash")
    first.run("kill", str(server(first, 8100)["pid"]))
    second.set_gpus(lost=[1])
    third.power_off()
    log = "/var/lib/infdeploy/supervisor/logs/supervisord.log"
    wait_until(lambda: "FATAL" in first.run("cat", log).stdout, "supervisord to give up", interval=0.5)
    report = project.report("health", "--timeout", "2", status=1)
    assert troubled(report) == {
        "gpu1/chat-0": ("down", "hung"),
        "gpu1/code-0": ("down", "crash-loop"),
        "gpu2/code-0": ("degraded", "gpu-lost"),
        "gpu3/chat-0": ("unreachable", "unreachable"),
        "gpu3/code-0": ("unreachable", "unreachable"),
    }
    [loop] = [finding for finding in report.json["findings"] if finding["code"] == "crash-loop"]
    assert "it ran out of GPU memory" in loop["message"]
    assert [gpu["index"] for gpu in report.json["hosts"][1]["gpus"] if gpu["is_missing"]] == [1]
    assert project.report("drift", status=1).codes == ["unreachable"]

    # The hung engine is cured by its restart, and the dead host does not stand in the way.
    first.write("/etc/code.faults", "")
    first.write(
        "/etc/systemd/system/infdeploy-chat-0.service.d/a.conf", "[Service]\nExecStopPost=+rm /etc/chat.faults\n"
    )
    first.run("systemctl", "daemon-reload")
    untouched = engine_pids(second)
    healed = project.report("health", "--heal", "--timeout", "2", status=1)
    assert set(troubled(healed)) == {"gpu2/code-0", "gpu3/chat-0", "gpu3/code-0"}
    assert [one["host"] for one in healed.json["replicas"] if one["healed"]] == ["gpu1", "gpu1"]
    assert engine_pids(second) == untouched
    assert "healed: hung" in project.run("history", "--skip-unreachable", status=1).stdout


def test_gpu_faults_and_drivers(project, hosts):
    host = hosts[0]
    project.playbook(service(gpus=1, replicas=5, readiness={"warmup_requests": 1}))
    project.run("up")
    throttles = "clocks_throttle_reasons.active"
    cards = [
        {"ecc.errors.uncorrected.volatile.total": 2},
        {},
        {throttles: "0x48", "temperature.gpu": 93},
        {throttles: "0x4"},
        {},
    ]
    host.set_gpus(gpus=cards, compute_apps=[{"gpu": 4, "pid": 4242, "process_name": "miner", "used_memory": 512}])
    events = [XID, "NVRM: Xid (PCI:0000:38:00): 31, pid=2, name=python3, MMU Fault"]
    script = "".join(f"print(f'[{{time.monotonic():.6f}}] {event}')\n" for event in events)
    host.write("/usr/local/bin/dmesg", f"#!/usr/bin/python3\nimport time\n{script}", 0o755)
    report = project.report("health", status=1)
    assert troubled(report) == {f"gpu1/chat-{slot}": ("degraded", "gpu-fault") for slot in (0, 1, 2)}
    gpus = report.json["hosts"][0]["gpus"]
    assert [gpu["xids"] for gpu in gpus] == [[], [79], [], [], [31]]
    assert (gpus[2]["temperature"], gpus[3]["throttling"]) == (93, ["power cap"])
    assert (gpus[4]["foreign_processes"], gpus[4]["used_mib"]) == (["miner (process 4242)"], 512)

    # Nothing could start again, so nothing is healed.
    host.run("rm", "/usr/local/bin/dmesg")
    host.set_gpus(driver_mismatch=True)
    host.run("systemctl", "stop", "infdeploy-chat-0")
    report = project.report("health", "--heal", status=1)
    assert set(verdicts(report).values()) == {("down", "driver-mismatch", "stopped"), ("degraded", "driver-mismatch")}
    assert report.warnings == ["not-healed"]


@pytest.mark.parametrize("kind", ["container", "compose"])
def test_a_crash_in_a_container_is_explained(project, lab, hosts, kind):
    host = hosts[0]
    host.write("/tmp/infdeploy-faults/now", "")
    env = {"STANDIN_FAULT_FILE": "/faults/now", "STANDIN_FAULT": "leak"}
    project.playbook(service_of(kind, lab, env=env, volumes=["/tmp/infdeploy-faults:/faults"], api_key={"env": "KEY"}))
    project.run("up", env={"KEY": "s3cret"})
    if kind == "container":
        host.write("/etc/systemd/system/infdeploy-chat-0.service.d/a.conf", "[Service]\nRestartSec=0\n")
        host.run("systemctl", "daemon-reload")
    host.write("/tmp/infdeploy-faults/now", "crash")
    host.run("kill", "-9", *engine_pids(host))

    def looping():
        report = project.execute(["infdeploy", "health", "-i", "prod.yml", "--json"])
        return report if report.codes == ["crash-loop"] else None

    report = wait_until(looping, "a crash loop")
    assert "out of GPU memory" in report.json["findings"][0]["message"]
    assert "s3cret" not in report.output


def test_real_llama_server(project, hosts):
    template = {"engine": "llama.cpp", "model": MODEL_PATH}
    project.playbook(service(template=template, executable="llama-server", gpus=0, api_key={"env": "KEY"}))
    project.run("up", env={"KEY": "s3cret"})
    [replica] = project.report("health").json["replicas"]
    assert (replica["running"], replica["waiting"], replica["enforces_key"]) == (0, 0, True)
    assert replica["tok_s"] > 0
    project.run("drift")
    hosts[0].run("systemctl", "kill", "--signal=STOP", "infdeploy-chat-0")
    assert verdicts(project.report("health", "--timeout", "1", status=1)) == {"gpu1/chat-0": ("down", "hung")}


def test_a_replica_far_slower_than_its_twin_is_degraded(project, hosts):
    project.inventory(hosts)
    project.playbook(faulty("chat"))
    project.run("up", "--limit", "gpu1,gpu2")
    hosts[1].write("/etc/chat.faults", "slow")
    assert troubled(project.report("health", status=1)) == {
        "gpu2/chat-0": ("degraded", "slow"),
        "gpu3/chat-0": ("down", "missing"),
    }


def test_two_namespaces_with_one_service_name_each_see_their_own(project, hosts):
    def enter(namespace, port):
        project.inventory(hosts[:1], infdeploy_namespace=namespace)
        # With a name of its own, the stand-in refuses requests for any other model.
        template = custom(f"standin-engine --served-model-name {namespace}-model", f"{namespace}-model")
        project.playbook(service(template=template, port=port, gateway={"hosts": "gpu1", "port": port + 80}))

    environments = {"blue": 8000, "green": 9000}
    for environment in environments.items():
        enter(*environment)
        project.run("up")
    for namespace, port in environments.items():
        enter(namespace, port)
        report = project.report("health")
        assert (report.column("name"), report.column("state")) == ([f"infdeploy-{namespace}_chat-0"], ["healthy"])
        assert [(one["state"], one["port"]) for one in report.json["gateways"]] == [("healthy", port + 80)]
    hosts[0].run("systemctl", "stop", "infdeploy-blue_chat-0")
    project.run("health")
    enter("blue", 8000)
    assert project.report("health", status=1).column("state") == ["down"]
