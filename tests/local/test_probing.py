"""Servers that are healthy in an unusual way, under the real supervisord on this machine."""

import json
import socket
import subprocess
import sys

import pytest

from tests.harness.lab.commands import wait_until
from tests.harness.project import STANDIN, custom, free_port, local_service, self_signed


def as_engine(local, engine, model, **keys):
    program = local.write("engine", f'#!/bin/sh\nexec {sys.executable} {STANDIN} "$@"\n')
    program.chmod(0o755)
    return local_service(template={"engine": engine, "model": str(model)}, executable=str(program), gpus=0, **keys)


def model_folder(local, architecture):
    local.write("model/model.safetensors.index.json", json.dumps({"metadata": {"total_size": 1000}}))
    return local.write("model/config.json", json.dumps({"architectures": [architecture]})).parent


def certificate_flags(local):
    cert, key = self_signed(local.folder, "127.0.0.1")
    return {"ssl-certfile": str(cert), "ssl-keyfile": str(key)}


def proves_itself(local):
    """Returns the command that `up` prints, once that and `health` have both got an answer."""
    curl = local.report("up").column("curl")[0]
    assert "error" not in json.loads(local.execute(["sh", "-c", curl]).stdout)
    assert local.report("health").column("state") == ["healthy"]
    return curl


def test_an_https_server_is_probed_over_https(local):
    local.playbook(as_engine(local, "vllm", model_folder(local, "Qwen3ForCausalLM"), args=certificate_flags(local)))
    assert "https://" in proves_itself(local)


def test_https_that_no_flag_tells_of_is_named_without_the_wait(local):
    chat = local_service(template=custom(f"{sys.executable} {STANDIN}"), args=certificate_flags(local))
    local.playbook(chat)
    [finding] = [one for one in local.report("up", status=1).json["findings"] if one["severity"] == "error"]
    assert finding["message"].endswith("only over HTTPS") and "`readiness.tls: true`" in finding["fix"]
    local.playbook({**chat, "readiness": {"tls": True}})
    local.run("up")


def test_routes_under_a_prefix_are_probed_there(local):
    local.playbook(as_engine(local, "llama.cpp", local.write("m.gguf", ""), args={"api-prefix": "/llm"}))
    assert "/llm/v1/chat/completions" in proves_itself(local)


def test_an_embedder_is_known_by_its_config_and_stays_one(local):
    local.playbook(as_engine(local, "vllm", model_folder(local, "BertModel")))
    assert "/v1/embeddings" in proves_itself(local)
    again = local.report("up")
    assert again.column("action") == ["none"] and "/v1/embeddings" in again.column("curl")[0]


@pytest.fixture
def empty_hub(tmp_path):
    port = free_port()

    def listens():
        with socket.socket() as trial:
            return trial.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, STANDIN.with_name("hub.py"), "127.0.0.1", str(port), tmp_path]) as hub:
        try:
            wait_until(listens, "the hub")
            yield f"http://127.0.0.1:{port}"
        finally:
            hub.kill()


@pytest.mark.parametrize(("engine", "variable"), [("vllm", "VLLM_USE_MODELSCOPE"), ("sglang", "SGLANG_USE_MODELSCOPE")])
def test_hugging_face_has_no_say_over_a_model_on_modelscope(local, empty_hub, engine, variable):
    def play(model, value):
        local.playbook({**chat, "model": model, "env": {"HF_ENDPOINT": empty_hub, variable: value}})

    chat = as_engine(local, engine, "acme/first")
    play("acme/first", "false")
    assert local.report("plan", status=1).codes == ["unknown-model"]
    for model in ("acme/first", "acme/second"):
        play(model, "True")
        assert "not-pinned" in local.report("up").warnings
