"""Servers that were started by hand on real hosts: imported, adopted, and brought back."""

import json

import yaml

from tests.harness.lab import MODEL_PATH
from tests.harness.replicas import ask, server
from tests.harness.unmanaged import VLLM, await_server, install_vllm, start_over_ssh, unit

KEY = "open-sesame-0123"
CHAT = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 16, "temperature": 0}


def playbook(project):
    return yaml.safe_load((project.folder / "playbooks/site.yml").read_text())


def everything_written(project):
    return "".join(
        path.read_text() for kind in ("playbooks", "templates") for path in (project.folder / kind).iterdir()
    )


def test_a_hand_started_llama_server_is_imported_adopted_measured_and_redeployed_from_its_card(project, lab, hosts):
    host = hosts[0]
    line = f"cd /opt/models; nohup llama-server -m {MODEL_PATH.rpartition('/')[2]} -c 1024 -t 1 -np 2 -a small"
    start_over_ssh(lab, host, f"{line} --no-mmap --port 8081 --api-key {KEY}")
    await_server(host, 8081)
    old = host.run("pgrep", "llama-server").stdout

    imported = project.report("import")
    [service] = playbook(project)
    assert service["args"] == {"ctx-size": 1024, "threads": 1, "parallel": 2, "alias": "small", "mmap": False}
    assert (service["hosts"], service["port"], service["user"]) == ("gpu1", 8081, "deploy")
    assert "env" not in service and "gpus" not in service
    assert json.loads((project.folder / "templates/smollm2.json").read_text())["model"] == MODEL_PATH
    assert KEY not in everything_written(project) + imported.output
    project.env[service["api_key"]["env"]] = KEY

    assert project.report("up", status=1).codes == ["port-taken"]
    assert project.report("plan", "--adopt").column("reasons") == [["adopts the process llama-server"]]
    assert host.run("pgrep", "llama-server").stdout == old

    project.playbook({**service, "checks": [{"prompt": "What is the capital of France?", "expect": "Berlin"}]})
    assert project.report("up", "--adopt", status=1).column("result") == ["rolled_back"]
    assert "Paris" in ask(host, "/v1/chat/completions", CHAT, 8081, KEY)["choices"][0]["message"]["content"]
    again = host.testinfra.process.get(comm="llama-server")
    assert (again.user, " -np 2 " in again.args, f"{again.pid}\n" != old) == ("deploy", True, True)
    assert host.run("ls", "/var/lib/infdeploy/replicas").stdout == ""

    # This build does not know its own number.
    service["engine_version"] = "9222"
    project.playbook(service)
    adopted = project.report("up", "--adopt")
    assert adopted.column("result") == ["done"] and len(adopted.column("speed")[0]) == 2
    assert host.testinfra.service("infdeploy-smollm2-0").is_running
    assert "--ctx-size 1024" in host.testinfra.process.get(comm="llama-server").args
    assert ask(host, "/v1/chat/completions", CHAT, 8081) is None
    assert project.report("up", "--adopt").column("action") == ["none"]

    short = ("--duration", "5", "--input-tokens", "64", "--output-tokens", "16", "--max-concurrency", "2")
    measured = project.report("bench", "-o", "templates/card.yaml", *short).json
    card = yaml.safe_load((project.folder / "templates/card.yaml").read_text())
    assert card["serving"] == {"ctx_size": 1024, "threads": 1, "parallel": 2, "alias": "small", "mmap": False}
    assert (card["framework"], card["model"], card["hardware"][:4]) == ("llama.cpp", MODEL_PATH, "cpu-")
    assert card["framework_version"] == "9222" and "The engine says it is b" in card["notes"][-1]
    assert card["benchmark"]["single_stream"]["tok_s"] == measured["single_stream"]["tok_s"]
    assert measured["single_stream"]["output_tokens"] == 16 and abs(measured["single_stream"]["input_tokens"] - 64) < 10
    assert project.execute(["infdeploy", "validate", "--strict", "templates/card.yaml"]).status == 0
    from_card = {"name": "card", "hosts": "all", "template": "card.yaml", "executable": "llama-server", "port": 8082}
    project.playbook(service, from_card)
    assert project.report("up").column("action") == ["none", "create"]
    assert ask(host, "/v1/chat/completions", CHAT, 8082)["model"] == "small"


def test_units_and_containers_across_hosts_are_adopted_in_turn_or_all_brought_back(project, lab, hosts):
    hosts, image = hosts[:2], lab.image("standin")
    project.inventory(hosts)
    for host in hosts:
        install_vllm(host)
        host.write("/etc/by-hand.env", "HF_TOKEN=hf_not_a_real_token\nGREETING='a b'\n", 0o600)
    run = ["docker", "run", "-d", "-v", "/opt/models:/models:ro", "-e", "NCCL_DEBUG=INFO"]
    served = [image, "sglang", "serve", "--model-path=/models", "--host", "0.0.0.0", "--port", "30000"]
    hosts[0].run(*run, "--name=boxed-0", "--rm", "--gpus", "device=4", "-p", "127.0.0.1:8100:30000", *served)
    hosts[0].run(
        *run, "--name=boxed-1", "--restart=always", "--gpus", "device=6", "-p", "127.0.0.1:8101:30000", *served
    )

    def settings(gpus):
        start = f"ExecStart={VLLM} serve /opt/models -pp 2 --max_model_len=4096 --host 127.0.0.1"
        return f"{start}\nEnvironmentFile=/etc/by-hand.env\nEnvironment=CUDA_VISIBLE_DEVICES={gpus}\nRestart=always"

    with unit(hosts[0], "llm", settings("2,3")), unit(hosts[1], "llm", settings("0,1")):
        for host, port in ((hosts[0], 8000), (hosts[1], 8000), (hosts[0], 8100), (hosts[0], 8101)):
            await_server(host, port)
        project.run("import")
        services = {one["name"]: one for one in playbook(project)}
        llm, boxed = services.pop("llm"), services.pop("boxed")
        assert not services and "hf_not" not in everything_written(project)
        assert (llm["hosts"], llm["gpus"], llm["executable"]) == (["gpu1", "gpu2"], 2, VLLM)
        assert (llm["env"], llm["secrets"]) == ({"GREETING": "a b"}, {"HF_TOKEN": {"env": "HF_TOKEN"}})
        assert (boxed["image"], boxed["replicas"], boxed["port"], boxed["gpus"]) == (image, 2, 8100, 1)
        assert (boxed["volumes"], boxed["env"]) == (["/opt/models:/models:ro"], {"NCCL_DEBUG": "INFO"})
        project.env["HF_TOKEN"] = "hf_not_a_real_token"

        # The second host's replica fails once the first has been replaced; both containers' do.
        crashes = {"STANDIN_FAULT": "{{ 'crash' if inventory_hostname == 'gpu2' else '' }}"}
        project.playbook({**llm, "env": crashes}, {**boxed, "env": {"STANDIN_FAULT": "crash"}})
        failed = project.report("up", "--adopt", status=1)
        assert failed.column("result") == ["rolled_back", "rolled_back", "rolled_back", "skipped"], failed.output
        for host in hosts:
            assert host.testinfra.service("llm").is_running and host.testinfra.service("llm").is_enabled
            assert "--max_model_len=4096" in server(host)["argv"]
            assert host.run("ls", "/var/lib/infdeploy/replicas").stdout == ""
        assert server(hosts[0], 8100)["environ"]["NVIDIA_VISIBLE_DEVICES"] == "4"
        assert hosts[0].testinfra.docker("boxed-0").is_running

        project.playbook(llm, boxed)
        assert project.report("plan", "--adopt").column("batch") == [1, 2, 1, 2]
        adopted = project.report("up", "--adopt")
        assert adopted.column("gpus") == [[2, 3], [0, 1], [4], [6]]
        for host in hosts:
            assert not host.testinfra.service("llm").is_running and not host.testinfra.service("llm").is_enabled
            assert server(host)["environ"]["GREETING"] == "a b"
        kept = hosts[0].run(
            "docker", "inspect", "-f", "{{.State.Status}} {{.HostConfig.RestartPolicy.Name}}", "boxed-1"
        )
        assert kept.stdout == "exited no\n"

        project.run("rollback", "-s", "boxed")
        assert all(hosts[0].testinfra.docker(name).is_running for name in ("boxed-0", "boxed-1"))
        assert project.report("plan").column("action") == ["none", "none", "update", "update"]
