"""Each format deployed to a real host, and the flags checked there before anything stops."""

import json
import tomllib

import pytest

from tests.harness.lab import MODEL_PATH
from tests.harness.project import STANDIN, service
from tests.harness.replicas import ask, engine_pids, server, service_of
from tests.harness.templates import card, template_for

KEY = 'open "sesame" \\ 42'
PARIS = [{"prompt": "What is the capital of France?", "expect": "Paris"}]
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
NINFER = """
[model]
path = "weights/small.ninfer"
chat_template = "../shared/chat.jinja"
[engine]
max_context = 4096
[server]
port = 8100
[logging]
request_jsonl = "logs/requests.jsonl"
"""


def test_the_shipped_card_starts_the_real_llama_server(project, hosts):
    keys = {"template": "smollm2-135m-llama.cpp-cpu.yaml", "executable": "llama-server", "model": MODEL_PATH}
    args = {"mmap": False, "flash_attn": False, "n_batch": 256, "alias": "small"}
    project.playbook(service(**keys, args=args, checks=PARIS, api_key={"env": "KEY"}))
    assert "flags-unchecked" not in project.report("up", env={"KEY": "sesame"}).warnings
    assert ask(hosts[0], "/v1/chat/completions", CHAT) is None
    assert ask(hosts[0], "/v1/chat/completions", CHAT, key="sesame")["model"] == "small"
    assert ask(hosts[0], "/props", key="sesame")["default_generation_settings"]["n_ctx"] == 2048
    before = hosts[0].run("pgrep", "-a", "llama-server").stdout
    assert "sesame" not in before

    project.playbook(service(**keys, args={"not-a-flag": 1}))
    refused = project.report("up", status=1)
    assert refused.codes == ["flag-refused"]
    assert "invalid argument: --not-a-flag" in refused.stdout
    assert hosts[0].run("pgrep", "-a", "llama-server").stdout == before


def test_a_card_starts_the_real_llama_server_in_an_image(project, lab):
    serving = {"n_ctx": 512, "threads": 1, "speculative_decoding": {"method": "ngram", "num_speculative_tokens": 2}}
    template = card(framework="llama.cpp", hardware="cpu", model=MODEL_PATH, serving=serving)
    project.playbook(service(template=template, image=lab.image("llama-server"), runtime="compose", checks=PARIS))
    assert project.report("up").warnings == []


@pytest.mark.parametrize("framework", ["vllm", "sglang", "tgi"])
def test_a_card_shapes_the_requests_that_prove_its_server(project, hosts, framework):
    template = card(
        framework=framework,
        model="/opt/models",
        hardware="nvidia-h100",
        readiness={"warmup_requests": 2, "warmup_prompt": "Wake up.", "warmup_max_tokens": 3},
        sampling={"temperature": {"min": 0.1, "default": 0.7}},
        transforms=[{"type": "regex_strip", "pattern": "^Paris.*of "}],
    )
    checks = [{"prompt": "Where?", "expect": r"^France\.$"}]
    project.playbook(service(template=template, executable="standin-engine", checks=checks, api_key={"env": "KEY"}))
    project.run("up", env={"KEY": KEY})
    bodies = [request["body"] for request in server(hosts[0])["requests"] if request["body"]]
    sent = [(body["messages"][0]["content"], body["temperature"]) for body in bodies]
    # The third warm-up has no key, and shows that one is needed.
    assert sent[:4] == [("Wake up.", 0.7)] * 3 + [("Where?", 0.1)]
    *long_prompts, (timed_prompt, timed_temperature) = sent[4:]
    assert {(len(prompt.split()) > 256, temperature) for prompt, temperature in long_prompts} == {(True, 0.7)}
    assert "Tell a story" in timed_prompt and timed_temperature == 0.1
    assert bodies[0]["max_tokens"] == 3


@pytest.mark.parametrize("kind", ["systemd", "compose", "supervisor"])
def test_an_ninfer_file_keeps_its_meaning_on_the_host(project, lab, hosts, kind):
    host = hosts[0]
    project.write("templates/small.toml", NINFER)
    project.write("templates/weights/small.ninfer", "entry")
    project.write("templates/weights/small.ninfer.part1", "part")
    project.write("shared/chat.jinja", "{{ messages }}")
    keys = {"template": "small.toml", "api_key": {"env": "KEY"}, "args": {"max-concurrency": 2}}
    if kind == "compose":
        project.write("roles/ninfer/engine.yml", {"command": ["standin-engine"]})
    else:
        keys["executable"] = "standin-engine"
    project.playbook(service_of(kind, lab, **keys, config={"engine": {"kv_dtype": "fp8"}}))
    outcome = project.run("up", env={"KEY": KEY})

    process = server(host, 8100)
    config = tomllib.loads(process["config"])
    assert (config["server"], config["engine"]) == ({"api_key": KEY}, {"max_context": 4096, "kv_dtype": "fp8"})
    assert process["argv"][-4:-1] == ["--max-concurrency", "2", "--config"]
    assert host.testinfra.file(process["argv"][-1]).mode == 0o600
    read = host.run(
        "cat", config["model"]["chat_template"], config["model"]["path"], config["model"]["path"] + ".part1"
    )
    assert read.stdout == "{{ messages }}entrypart"
    assert config["logging"]["request_jsonl"].endswith("/8100-requests.jsonl")
    assert "sesame" not in outcome.output + str(process["argv"])
    assert ask(host, "/v1/chat/completions", CHAT, port=8100) is None

    project.playbook(service_of(kind, lab, **keys, config={"engine": {"kv_dtype": "int8"}}))
    planned = project.run("plan", "-v", env={"KEY": KEY}).output
    assert 'engine.kv_dtype "fp8" → "int8"' in planned
    assert "sesame" not in planned


@pytest.mark.parametrize("kind", ["systemd", "container"])
def test_the_engine_is_asked_about_its_flags_before_anything_stops(project, lab, hosts, kind):
    def deploy(status=0, **keys):
        template = {**template_for("vllm"), "model": "/opt/models"}
        program = {"executable": "standin-engine"} if kind == "systemd" else {}
        project.playbook(service_of(kind, lab, template=template, **program, **keys))
        return project.report("up", status=status)

    assert deploy(env={"STANDIN_FAULT": "no-help"}).warnings == ["flags-unchecked"]
    before = engine_pids(hosts[0])
    assert len(before) == 1
    refused = deploy(status=1, args={"seed": 1}, env={"STANDIN_LACKS": "--seed"})
    assert refused.codes == ["flag-refused"]
    assert engine_pids(hosts[0]) == before


def test_the_version_is_read_from_the_program_on_each_host(project, hosts):
    for host, version in zip(hosts, ["0.13.0+cu129", "0.35.0"], strict=False):
        host.write("/opt/venv/bin/vllm", STANDIN.read_text(), 0o755)
        host.write(f"/opt/venv/lib/python3.11/site-packages/vllm-{version}.dist-info/METADATA", "")
    template = card(model="/opt/models", hardware="nvidia-h100", framework="vllm>=0.13", serving={"swap_space": 4})
    project.playbook(service(template=template, executable="/opt/venv/bin/vllm"))
    assert project.report("plan").warnings == []

    project.inventory(hosts[:2])
    assert project.report("up").warnings == ["flag-dropped"]
    assert ["--swap-space" in server(host)["argv"] for host in hosts[:2]] == [True, False]

    project.playbook(service(template={**template, "framework": "vllm>=0.30"}, executable="/opt/venv/bin/vllm"))
    assert project.report("up", status=2).codes == ["wrong-version"]


def test_a_cards_home_paths_are_the_login_users_also_in_a_container(project, lab, hosts):
    for name in ("main", "head"):
        hosts[0].write(f"/home/deploy/models/{name}/config.json", name)
    speculation = {"method": "eagle3", "draft_model": "head", "num_speculative_tokens": 2}
    needs = {"models": [{"path": "~/models/head"}]}
    template = card(
        model="~/models/main", hardware="nvidia-h100", speculative_decoding=speculation, prerequisites=needs
    )
    project.playbook(service_of("compose", lab, template=template, engine_version="0.35.0"))
    project.run("up")
    argv = server(hosts[0])["argv"]
    draft = json.loads(argv[argv.index("--speculative-config") + 1])["model"]
    read = hosts[0].run("docker", "exec", "infdeploy-chat-0", "cat", f"{argv[2]}/config.json", f"{draft}/config.json")
    assert read.stdout == "mainhead"
