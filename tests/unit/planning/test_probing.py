"""Which request proves a server, and which servers no request could reach."""

import json
from dataclasses import replace

import pytest

import infdeploy
from infdeploy.findings import Findings
from infdeploy.hostside.downloads.model_files import describe_path
from infdeploy.planning.probing import with_tasks
from tests.harness.paper_fleet import PaperFleet

CHAT = {"tokenizer_config.json": {"chat_template": "{{ messages }}"}}
BASE = {"tokenizer_config.json": {}}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}}


def served(engine="vllm", model="acme/m", **keys):
    return {"name": "chat", "hosts": "all", "template": {"engine": engine, "model": model}, **keys}


@pytest.fixture
def fleet(offline):
    return PaperFleet(offline)


@pytest.fixture
def describe(tmp_path_factory):
    def described(architecture, files=CHAT, **config):
        folder = tmp_path_factory.mktemp("model")
        index = {"metadata": {"total_size": 1000}}
        whole = {"config.json": {"architectures": [architecture], **config}, "model.safetensors.index.json": index}
        for name, content in {**whole, **files}.items():
            (folder / name).write_text(json.dumps(content))
        return describe_path(folder)

    return described


def settle(fleet, service, description=None):
    """The step, and the codes of the warnings."""
    findings = Findings()
    [*_, step] = with_tasks(fleet.plan(service), {("gpu1", "chat"): description}, findings)
    assert not fleet.errors
    return step, [finding.code for finding in findings]


def deploy(fleet, service, description=None):
    probe = settle(fleet, service, description)[0].spec.probe.to_json()
    fleet.up(service)
    fleet.replicas["gpu1"] = {name: replace(one, probe=probe) for name, one in fleet.replicas["gpu1"].items()}
    return probe


@pytest.mark.parametrize(
    ("engine", "args", "architecture", "files", "config", "task"),
    [
        ("vllm", {}, "Qwen3ForCausalLM", CHAT, {}, "chat"),
        ("vllm", {}, "Qwen3ForCausalLM", {**BASE, "chat_template.jinja": ""}, {}, "chat"),
        ("vllm", {}, "MistralForCausalLM", {**BASE, "tekken.json": {}}, {}, "chat"),
        ("vllm", {}, "ChatGLMModel", CHAT, {}, "chat"),
        ("vllm", {}, "InternVLChatModel", CHAT, {}, "chat"),
        ("vllm", {}, "GPT2LMHeadModel", BASE, {}, "completion"),
        ("tgi", {}, "LlamaForCausalLM", BASE, {}, "completion"),
        ("vllm", {"chat-template": "/t.jinja"}, "LlamaForCausalLM", BASE, {}, "chat"),
        ("vllm", {}, "BertModel", BASE, {}, "embedding"),
        ("sglang", {}, "XLMRobertaModel", BASE, {}, "embedding"),
        ("vllm", {}, "Qwen3ForCausalLM", {**CHAT, "modules.json": []}, {}, "embedding"),
        ("vllm", {"runner": "generate"}, "Qwen3ForCausalLM", {**CHAT, "modules.json": []}, {}, "chat"),
        ("sglang", {}, "Qwen3ForCausalLM", {**CHAT, "modules.json": []}, {}, "chat"),
        ("sglang", {"is-embedding": True}, "Qwen3ForCausalLM", CHAT, {}, "embedding"),
        ("vllm", {"runner": "pooling"}, "BertForSequenceClassification", BASE, ONE_LABEL, "rerank"),
        ("sglang", {"is-embedding": True}, "XLMRobertaForSequenceClassification", BASE, ONE_LABEL, "rerank"),
        (
            "vllm",
            {"hf-overrides": {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["a"]}},
            "Qwen3ForCausalLM",
            CHAT,
            {},
            "rerank",
        ),
        ("vllm", {}, "JinaVLForRanking", CHAT, {}, "rerank"),
        ("vllm", {}, "ColBERTModernBertModel", BASE, {}, "rerank"),
        ("vllm", {}, "WhisperForConditionalGeneration", BASE, {}, "transcription"),
        ("vllm", {}, "BertForSequenceClassification", BASE, {"id2label": {"0": "a", "1": "b"}}, "none"),
        ("sglang", {"skip-tokenizer-init": True}, "Qwen3ForCausalLM", CHAT, {}, "none"),
    ],
)
def test_the_task_follows_flags_and_config(fleet, describe, engine, args, architecture, files, config, task):
    step, warnings = settle(fleet, served(engine, args=args), describe(architecture, files, **config))
    assert (step.spec.probe.task, warnings) == (task, ["task-unknown"] if task == "none" else [])


@pytest.mark.parametrize(
    ("service", "task"),
    [
        (served("llama.cpp", args={"embedding": True}), "embedding"),
        (served("llama.cpp", args={"rerank": True}), "rerank"),
        (served("llama.cpp", env={"LLAMA_ARG_EMBEDDINGS": "1"}), "embedding"),
        (served("llama.cpp", env={"LLAMA_ARG_EMBEDDINGS": "false"}), "chat"),
        (served(model="openai/whisper-large-v3"), "transcription"),
        (served(model="acme/embedded-c-coder"), "chat"),
        (served(args={"runner": "pooling"}, readiness={"task": "rerank"}), "rerank"),
        (served("llama.cpp", args={"embeddings": True}, checks=[{"prompt": "?", "expect": "."}]), "chat"),
    ],
)
def test_without_a_config_flags_and_name_tell(fleet, service, task):
    assert settle(fleet, service)[0].spec.probe.task == task


def test_the_config_outweighs_the_name(fleet, describe):
    assert settle(fleet, served(model="acme/rerank-judge"), describe("Qwen3ForCausalLM"))[0].spec.probe.task == "chat"


@pytest.mark.parametrize("architecture", ["BertModel", "BertForTokenClassification"])
def test_a_run_that_changes_nothing_has_the_same_probe_without_reading_the_model(fleet, describe, architecture):
    stored = deploy(fleet, served(), describe(architecture))
    step, warnings = settle(fleet, served())
    assert (step.action, step.spec.probe.to_json(), warnings) == ("none", stored, [])


def test_a_chat_service_is_not_quietly_turned_into_something_else(fleet, describe):
    deploy(fleet, served(), describe("Qwen3ForCausalLM"))
    for replicas in (1, 2):
        step, warnings = settle(fleet, served(model="acme/base", replicas=replicas), describe("Qwen3ForCausalLM", BASE))
        assert (step.spec.probe.task, warnings) == ("chat", ["task-changed"])


def test_what_was_proven_outweighs_the_config(fleet, describe):
    deploy(fleet, served())
    step, warnings = settle(fleet, served(args={"seed": 1}), describe("Qwen3ForCausalLM", BASE))
    assert (step.action, step.spec.probe.task, warnings) == ("update", "chat", [])


def test_removing_task_none_brings_requests_back_and_restarts_nothing(fleet):
    deploy(fleet, served(readiness={"task": "none"}))
    step, _ = settle(fleet, served(checks=[{"prompt": "?", "expect": ".", "max_tokens": 9}]))
    assert (step.action, step.spec.probe.task) == ("none", "chat")
    assert settle(fleet, served())[0].spec.probe.task == "chat"


def test_a_plain_probe_has_only_the_keys_that_hosts_have_always_stored(fleet):
    assert set(deploy(fleet, served())) == {
        *("model", "model_is_certain", "busy_gauges", "drain_timeout", "checks", "health_endpoint", "timeout"),
        *("request_timeout", "task", "warmup_requests", "warmup_prompt", "warmup_max_tokens", "sampling"),
        *("greedy_sampling", "transforms", "max_slowdown", "max_concurrent", "has_gateway"),
    }


GATEWAY = {"gateway": {"port": 8080}}


@pytest.mark.parametrize(
    ("service", "flag"),
    [
        (served(args={"uds": "/tmp/v.sock"}), "--uds"),
        (served(args={"grpc": True}), "--grpc"),
        (served(args={"headless": True}), "--headless"),
        (served(args={"ssl-certfile": "/c.pem", "ssl-cert-reqs": 2}), "--ssl-cert-reqs"),
        (served("sglang", args={"grpc-mode": True}, engine_version="0.5.23"), "--grpc-mode"),
        (served("sglang", args={"ssl-certfile": "/c.pem"}, **GATEWAY), "--ssl-certfile"),
        (served("llama.cpp", args={"api-prefix": "/llm"}, **GATEWAY), "--api-prefix"),
        (served("llama.cpp", env={"LLAMA_ARG_API_PREFIX": "/llm"}, **GATEWAY), "--api-prefix"),
    ],
)
def test_a_server_that_cannot_be_probed_is_refused_with_its_flag(offline, service, flag):
    offline.playbook(service)
    with pytest.raises(infdeploy.BadInput) as refusal:
        infdeploy.validate(infdeploy.Fleet("prod.yml"))
    [finding] = [one for one in refusal.value.findings if one.severity == "error"]
    assert finding.code == "cannot-probe" and flag in finding.message


@pytest.mark.parametrize(
    "service",
    [
        served(args={"root-path": "/llm", "grpc-port": 9000, "ssl-cert-reqs": 0}, **GATEWAY),
        served("llama.cpp", args={"ssl-cert-file": "/c.pem"}, **GATEWAY),
        served("llama.cpp", args={"api-prefix": "/a"}, readiness={"task": "none"}, **GATEWAY),
    ],
)
def test_flags_that_leave_a_server_reachable_pass(offline, service):
    offline.playbook(service)
    assert infdeploy.validate(infdeploy.Fleet("prod.yml")).ok
