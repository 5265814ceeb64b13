import json
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import infdeploy
from tests.harness.lab.lab import operator_environment
from tests.harness.project import STANDIN, Project, local_service
from tests.harness.sizing import DENSE, indexed_model, safetensors

COMMIT = "a" * 40
SHARD_BYTES = 16_060_000_000


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        config = json.dumps(DENSE).encode()
        sizes = {"config.json": len(config), "model.safetensors": SHARD_BYTES}
        tree = [{"type": "file", "path": path, "size": size, "oid": COMMIT} for path, size in sizes.items()]
        body = {
            "/api/models/acme/dense/revision/main": json.dumps({"sha": COMMIT}).encode(),
            f"/api/models/acme/dense/tree/{COMMIT}?recursive=true": json.dumps(tree).encode(),
            f"/acme/dense/resolve/{COMMIT}/config.json": config,
            f"/acme/dense/resolve/{COMMIT}/model.safetensors": safetensors(),
        }.get(self.path, b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def run(tmp_path):
    template = {"name": "Dense", "engine": "vllm", "model": "${OWNER}/dense", "vllm": {"max_model_len": 65536}}
    (tmp_path / "dense.json").write_text(json.dumps(template))
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        project, env = Project(tmp_path), {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "OWNER": None}

        def run(words):
            outcome = project.execute(["infdeploy", "fit", *words.split()], env)
            return outcome.status, outcome.json if "--json" in words else outcome.output

        yield run
        hub.shutdown()


def test_a_template_is_sized_from_the_hub(run):
    status, report = run("dense.json -e OWNER=acme --gpu h100 --json")
    assert (status, report["ok"], report["fits"], report["weights_gib"]) == (0, True, True, 14.96)
    assert report["kv_tokens"] == pytest.approx(report["kv_gib"] * 8192, rel=0.001)


def test_a_misfit_exits_1_and_overrides_mend_it(run):
    words = "dense.json -e OWNER=acme --gpu l4"
    status, text = run(words)
    assert status == 1
    assert "It does not fit." in text and "it would fit with --max-model-len" in text and "[███" in text
    for override in ("--context 8192", "--kv-dtype fp8", "--tp 2"):
        assert run(f"{words} {override} --json")[1]["fits"] is True
    assert "on 2 x L4" in run(f"{words} --tp 2")[1]


def test_a_local_model_replaces_the_templates(run, tmp_path):
    indexed_model(tmp_path / "local", gib=5)
    assert run("dense.json -e OWNER=nobody --gpu l4 --model local --json")[1]["weights_gib"] == 5


def test_a_parameter_count_is_enough(run):
    status, report = run("--params 8B --precision awq --json")
    assert (status, report["fits"], report["weights_gib"], report["min_vram_gb"]) == (0, None, 4.1, 6)
    status, report = run("--params 70B --precision fp16 --gpu h100 --json")
    assert (status, report["fits"]) == (1, False)
    assert "--tp 2" in report["findings"][0]["fix"]


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("", "usage"),
        ("dense.json -e OWNER=acme", "usage"),
        ("dense.json -e OWNER=acme --gpu h1000", "unknown-gpu"),
        ("dense.json -e OWNER=nobody --gpu h100", "unknown-model"),
        ("--model ./nothing --gpu h100", "model-missing"),
        ("--model dense.json --gpu h100", "model-damaged"),
        ("--params many", "usage"),
        ("-s chat --gpu h100", "no-inventory"),
        ("--params 8B --precision fp7", "usage"),
        ("--params 8B --context 4096", "usage"),
    ],
)
def test_bad_input_exits_2(run, words, code):
    status, report = run(f"{words} --json")
    assert (status, [finding["code"] for finding in report["findings"]]) == (2, [code])


def test_python_api(tmp_path):
    report = infdeploy.fit(model=indexed_model(tmp_path), gpu="h100", engine="sglang", tp=2, context=8192)
    assert (report.ok, report.gpus, report.fit.weights_gib, report.fit.context) == (True, 2, 7.48, 8192)


def test_a_service_is_sized_from_what_its_engine_logged(local):
    gpus = local.write("gpus.json", json.dumps({"gpus": [{"name": "NVIDIA L40S", "memory.total": 46068}]}))
    logged = [
        "Model loading took 15.2 GiB memory",
        "Available KV cache memory: 9.0 GiB",
        "KV cache size: 73,728 tokens",
    ]
    programs = {
        "nvidia-smi": f'exec {sys.executable} {STANDIN.with_name("nvidia_smi.py")} "$@"',
        "vllm": "".join(f"echo {line}\n" for line in logged) + f'exec {sys.executable} {STANDIN} "$@"',
    }
    for name, script in programs.items():
        local.write(f"bin/{name}", f"#!/bin/sh\nexport STANDIN_GPUS_FILE={gpus}\n{script}\n").chmod(0o755)
    local.env["PATH"] = os.pathsep.join([str(local.folder / "bin"), operator_environment()["PATH"]])
    template = {"engine": "vllm", "model": str(indexed_model(local.folder / "model"))}
    chat = local_service(template=template, executable=str(local.folder / "bin/vllm"), engine_version="0.35.0")

    def with_context(tokens):
        local.playbook({**chat, "args": {"max-model-len": tokens, "gpu-memory-utilization": 0.9}})

    with_context(32768)
    before = local.report("fit", "-s", "chat").json
    assert (before["gpu"], before["host"], before["measured"]) == ("NVIDIA L40S", "localhost", None)
    assert before["kv_tokens"] > 150_000
    [release] = local.report("up").column("release")
    assert local.report("plan").column("release") == [release]

    with_context(131072)
    assert local.report("plan", status=1).codes == ["does-not-fit"]
    shown = local.run("fit", "-s", "chat", status=1).stdout
    assert re.search(r"weights, GiB +15\.20 +14\.96\n", shown) and re.search(r"tokens +73,728 +1\d\d,\d+\n", shown)
    gpus.write_text(json.dumps({"gpus": [{"name": "NVIDIA L40", "memory.total": 46068}]}))
    assert local.report("fit").json["measured"] is None
