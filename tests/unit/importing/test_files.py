"""Files and lines as people write them."""

import subprocess

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import infdeploy
from infdeploy.findings import Findings
from infdeploy.importing.readers.files import read_launches
from tests.harness import effort
from tests.unit.importing.conftest import SECRET

COMPOSE = """\
x-gpu: &gpu
  image: vllm/vllm-openai:${TAG:-v0.35.0}
  ipc: host
  env_file: [tuning.env]
  environment:
    - HF_TOKEN=${HF_TOKEN}
    - NCCL_P2P_DISABLE=1
services:
  chat:
    <<: *gpu
    ports: ["127.0.0.1:${PORT:-9000}:8000"]
    volumes: [weights:/models:ro]
    mem_limit: 64g
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["2", "3"]}]}}}
    command: >
      --model ${MODEL} -tp 2 --max_model_len=8192 --no-enable-prefix-caching --api-key ${CHAT_KEY}
      --speculative-config '{"method": "ngram", "num_speculative_tokens": 3}' --served-model-name a b
  embed:
    image: lmsysorg/sglang:v1.0.1
    network_mode: host
    entrypoint: [bash, -lc]
    command:
      - |
        pip install something
        exec python3 -m sglang.launch_server --model acme/vectors --is-embedding --port $${P:-9100} --mem-frac 0.5
  web:
    image: nginx
    ports: [22:22]
volumes:
  weights:
"""
UNIT = """\
[Unit]
Description=by hand
[Service]
User=llm
WorkingDirectory=/srv/llm
Environment="OPTIONS=-c 4096 -ngl 99" CUDA_VISIBLE_DEVICES=1
EnvironmentFile=-/etc/default/by-hand-llama
Nice=5
ExecStart=/opt/llama/llama-server \\
  -m models/small.gguf $OPTIONS \\
# --verbose \\
  --chat-template-kwargs '{"share": "100%%"}' -fa --port ${LLAMA_PORT}
"""
SCRIPT = """\
#!/bin/bash
set -euo pipefail
HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
source "$HERE/settings.env"
source /opt/venv/bin/activate
[ -n "${MODEL:-}" ] || { echo "no model"; exit 1; }
ARGS=(
  --dtype bfloat16  # it's a comment
  --max-num-seqs "$((BATCH * 2))"
)
if [[ "${EAGER:-0}" == 1 ]]; then ARGS+=(--enforce-eager); else ARGS+=(-O3); fi
start() {
  for i in $(seq 0 1); do
    CUDA_VISIBLE_DEVICES=$i nohup python -m vllm.entrypoints.openai.api_server --model "$MODEL" \\
      --served-model-name "${MODEL##*/}" --port $((8000 + i)) "${ARGS[@]}" "$@" > "log-$i" 2>&1 &
  done
}
cat <<EOF
vllm serve not/this
EOF
case "$1" in
  start) start ;;
  *) echo "usage: $0 start" ;;
esac
"""


def test_a_compose_file(offline, imported):
    offline.write("stack/compose.yaml", COMPOSE)
    offline.write("stack/.env", f'MODEL="acme/big" # the model\nexport CHAT_KEY={SECRET}\nHF_TOKEN={SECRET}x\n')
    offline.write("stack/tuning.env", "OMP_NUM_THREADS=4\nNCCL_P2P_DISABLE=0\n")
    result = imported("stack/compose.yaml")
    assert result.services["chat"] == {
        "name": "chat",
        "hosts": "all",
        "template": "chat.json",
        "runtime": "compose",
        "gpus": [2, 3],
        "port": 9000,
        "image": "vllm/vllm-openai:v0.35.0",
        "args": {
            "speculative-config": {"method": "ngram", "num_speculative_tokens": 3},
            "served-model-name": ["a", "b"],
        },
        "env": {"OMP_NUM_THREADS": "4", "NCCL_P2P_DISABLE": "1"},
        "volumes": ["stack_weights:/models:ro"],
        "secrets": {"HF_TOKEN": {"env": "HF_TOKEN"}},
        "api_key": {"env": "CHAT_KEY"},
    }
    fields = {"tensor_parallel_size": 2, "max_model_len": 8192, "enable_prefix_caching": False}
    assert result.templates["chat"] == {"engine": "vllm", "model": "acme/big", "vllm": fields}
    assert result.templates["embed"]["sglang"] == {"is_embedding": True, "mem_fraction_static": 0.5}
    assert (result.services["embed"]["port"], result.services["embed"]["readiness"]) == (9100, {"task": "embedding"})
    for left in ("compose.yaml:13: Compose's `mem_limit`", "`pip install`", '"web" starts no inference server'):
        assert left in result.said
    assert infdeploy.validate(infdeploy.Fleet("prod.yml", "out/playbooks/site.yml")).ok


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_unit_with_its_drop_in_and_environment_file(offline, imported, encoding, newline):
    (offline.folder / "small.service").write_text(UNIT, encoding, newline=newline)
    offline.write("small.service.d/more.conf", "[Service]\nEnvironment=GGML_CUDA_NO_PINNED=1\n")
    offline.write("by-hand-llama", f"# the key\nLLAMA_API_KEY='{SECRET}'\nLLAMA_PORT=8090\n")
    result = imported("small.service")
    assert result.template == {"engine": "llama.cpp", "model": "/srv/llm/models/small.gguf"}
    assert result.service == {
        "name": "small",
        "hosts": "all",
        "template": "small.json",
        "runtime": "systemd",
        "gpus": [1],
        "port": 8090,
        "executable": "/opt/llama/llama-server",
        "user": "llm",
        "api_key": {"env": "LLAMA_API_KEY"},
        "args": {"ctx-size": 4096, "n-gpu-layers": 99, "chat-template-kwargs": {"share": "100%"}, "flash-attn": "on"},
        "env": {"GGML_CUDA_NO_PINNED": "1", "LLAMA_PORT": "8090"},
    }
    assert "small.service:8: the unit's Nice" in result.said


def test_a_script_that_starts_two_alike_servers(offline, imported):
    offline.write("bin/serve.sh", SCRIPT)
    offline.write("bin/settings.env", "MODEL=acme/Big-7B\nBATCH=16\n")
    result = imported("bin/serve.sh")
    assert result.template["vllm"] == {"served_model_name": "Big-7B", "dtype": "bfloat16", "max_num_seqs": 32}
    wanted = {"replicas": 2, "gpus": 1, "port": 8000, "executable": "/opt/venv/bin/python", "bind": "0.0.0.0"}
    assert wanted.items() <= result.service.items() and result.service["args"] == {"optimization-level": 3}


@pytest.mark.parametrize(
    ("line", "template", "keys"),
    [
        (
            "```sh\n$ sudo docker run -dit --gpus '\"device=4,5\"' -e CUDA_VISIBLE_DEVICES=1 -p8001:8000 \\\n"
            "> --mount type=bind,src=/m,dst=/m,ro \\ \n vllm/vllm-openai --model=/m/x -q fp8\n```",
            {"model": "/m/x", "quantization": "fp8"},
            {"image": "vllm/vllm-openai:latest", "gpus": [5], "port": 8001, "volumes": ["/m:/m:ro"]},
        ),
        # Plain data parallelism is not what a template's `dp` means.
        ("sglang serve a/b --tp 2 --dp 2", {"sglang": {"tp": 2}}, {"args": {"dp-size": 2}, "port": 30000}),
        ("vllm serve a/b --max-model-len 32k --seed -1", {"seed": -1}, {"args": {"max-model-len": "32k"}}),
        ("vllm serve a/b -cc.cudagraph_mode=FULL", {}, {"args": {"compilation-config.cudagraph_mode": "FULL"}}),
        ("vllm serve a/b --revision 0123456", {}, {"args": {"revision": "0123456"}}),
        ("vllm serve $1 --port $PORT", {"model": "${ARGUMENT_1}"}, {"port": "{{ PORT }}"}),
        ("llama-server -hf a/b:Q4_K_M -ot x -ot y", {"model": "a/b:Q4_K_M"}, {"args": {"override-tensor": ["x", "y"]}}),
        ("docker run -e LLAMA_ARG_MODEL=/x.gguf -p 81:8080 ggml/llama.cpp:server", {"model": "/x.gguf"}, {"port": 81}),
        ("docker run -p 8080:80 hf/text-generation-inference:3.3.5 --model-id a/b", {"engine": "tgi"}, {"port": 8080}),
        ("tmux new -d -s llm 'llama-server -m ~/x.gguf'", {"model": "~/x.gguf"}, {"executable": "llama-server"}),
        ("python3 /srv/own.py --model a/b --port 7000 --fast", {"engine": "custom", "model": "a/b"}, {"port": 7000}),
    ],
)
def test_a_pasted_line(imported, line, template, keys):
    result = imported(text=line)
    assert template.items() <= result.template.items() and keys.items() <= result.service.items()


def test_servers_on_one_gpu_get_shares(imported):
    line = "CUDA_VISIBLE_DEVICES=0 vllm serve a/{} --port {} --gpu-memory-utilization {} &\n"
    result = imported(text=line.format("x", 8000, 0.6) + line.format("y", 8001, 0.3))
    assert [one["gpu_share"] for one in result.services.values()] == [0.6, 0.3]
    assert infdeploy.validate(infdeploy.Fleet("prod.yml", "out/playbooks/site.yml")).ok


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve a/b --api-key={} --hf-token {}",
        "HTTPS_PROXY=http://me:{}@proxy MY_PASSWORD={} vllm serve a/b",
        "TOKEN={}; vllm serve a/b --root-path /$TOKEN",
        'vllm serve a/b --model-loader-extra-config \'{"access_token": "{}"}\'',
        "sglang serve a/b --admin-api-key {} --ssl-keyfile-password {}",
        "llama-server -m /x.gguf -hft {} \\\n  # gone \\\n  --api-key={}",
        "transformers serve a/b --api-key {} --auth-token={}",
        "docker login -p {}; docker run --label key={} -e AWS_SECRET_ACCESS_KEY={} vllm/vllm-openai a/b",
    ],
)
def test_a_secret_is_written_nowhere(imported, line):
    result = imported(text=line.replace("{}", SECRET))
    assert {"secrets", "api_key"} & result.service.keys() or "holds a secret" in result.said


def test_nothing_in_the_input_is_run(offline, imported):
    result = imported(text="touch ran; TP=$(touch ran; nproc); vllm serve `touch ran` -tp $TP")
    assert not (offline.folder / "ran").exists()
    assert result.service["args"]["tensor-parallel-size"] == "{{ TP }}" and "needs a value for TP" in result.said


def test_the_command_overwrites_nothing_and_is_a_fabric_task(offline):
    def run(*arguments, **options):
        return offline.execute(["infdeploy", "import", "--json", *arguments], **options)

    offline.write("playbooks/site.yml", "mine")
    refused = run("vllm serve a/b")
    assert (refused.status, refused.codes, (offline.folder / "templates").exists()) == (2, ["file-exists"], False)
    assert run("--playbook", "b", "--", "vllm", "serve", "a/b").json["files"] == ["templates/b.json", "playbooks/b.yml"]
    assert run("-", "-o", "new", "-e", "M=c/d", input="vllm serve $M").json["services"][0]["model"] == "c/d"
    assert (offline.folder / "playbooks/site.yml").read_text() == "mine"
    offline.write("fabfile.py", "from infdeploy.tasks import import_servers")
    assert "wrote f/" in offline.execute(["fab", "import", "--files", "vllm serve a/b", "--output", "f"]).stdout


@pytest.mark.parametrize(
    ("text", "code", "line"),
    [
        ("echo hello", "no-server", None),
        ("\nvllm serve 'a/b", "syntax", 2),
        ("if true; then\nvllm serve a/b", "syntax", 2),
        ("vllm serve a/b \u2013port 1", "typeset-text", 1),
        ("f() { f; f; }; f", "too-involved", None),
        ("services:\n  a: [1]", "bad-compose", 2),
        ("[Service]\nExecStart=vllm serve 'a", "bad-quoting", 2),
    ],
)
def test_bad_input_names_its_line_and_writes_nothing(offline, text, code, line):
    with pytest.raises(infdeploy.BadInput) as caught:
        infdeploy.import_servers(offline.write("input", text), folder="out")
    assert [(one.code, one.origin.line) for one in caught.value.findings] == [(code, line)]
    assert not (offline.folder / "out").exists()


PIECES = [
    *("a", " ", "'b c'", '"d $A"', "${A}", '"$A"', "${B:-e f}", '"${B:+g}"', "${E-h}", '"${L[@]}"', "${L[@]}", "\\$"),
    *('""', "${#L[@]}", "${A%y*}", "${A/x/z}", "$((N * 2))", '"\\""', "$'\\t'", '"$(echo "$A")"', "\\\n", '"${L[*]}"'),
]


@settings(max_examples=effort.examples(100), derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_words_are_expanded_as_bash_expands_them(words):
    start = "A='x  y'; B=; E=; N=21; L=(p 'q r')\n"
    real = subprocess.run(
        ["bash", "-c", f"{start}printf '%s\\0' - {words} -"], capture_output=True, text=True, check=True
    )
    [launch] = read_launches(f"{start}llama-server - {words} -", None, {}, Findings())
    assert list(launch.argv[1:]) == real.stdout.split("\0")[:-1]


@settings(max_examples=effort.examples(150), derandomize=True, deadline=None, database=None)
@given(st.sampled_from([COMPOSE, UNIT, SCRIPT]), st.data())
def test_a_damaged_file_is_imported_or_refused(tmp_path_factory, text, data):
    at, length = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 20))
    text = text[:at] + data.draw(st.text("\"'$(){}[]:;|&\\\n -=#0", max_size=3)) + text[at + length :]
    folder = tmp_path_factory.mktemp("damaged")
    try:
        assert infdeploy.import_servers(text=text, folder=folder).services
    except infdeploy.BadInput as error:
        assert error.findings and not list(folder.iterdir())


@pytest.mark.parametrize(
    ("line", "task"),
    [
        ("vllm serve openai/whisper-large-v3", "transcription"),
        ("vllm serve acme/m --runner pooling", "embedding"),
        ("vllm serve acme/bge-reranker --runner pooling", "rerank"),
        ("vllm serve acme/m --task score", "rerank"),
        ("llama-server -m /m.gguf --embedding --pooling rank", "rerank"),
        ("vllm serve acme/embedded-c-coder", None),
    ],
)
def test_a_server_that_does_not_chat_gets_its_task(offline, line, task):
    offline.write("serve.sh", line)
    assert offline.execute(["infdeploy", "import", "serve.sh", "-o", "out"]).status in (0, 1)
    [service] = yaml.safe_load((offline.folder / "out/playbooks/site.yml").read_text())
    assert service.get("readiness", {}).get("task") == task
