"""How a host recognises a server that infdeploy did not start, and a loop that would restart it."""

import shlex

import pytest

from infdeploy.hostside.shared.server_commands import recognise
from infdeploy.hostside.unmanaged.restarters import repeats


@pytest.mark.parametrize(
    ("line", "engine"),
    [
        ("/opt/v/bin/python3.12 /opt/v/bin/vllm serve m", "vllm"),
        ("python -u -X faulthandler -m vllm.entrypoints.openai.api_server --model m", "vllm"),
        ("python3 -msglang.launch_server --model-path m", "sglang"),
        ("./server -m x.gguf", "llama.cpp"),
        ("transformers serve m", "custom"),
        ("./server --port 80", None),
        ("vllm serve --help=all", None),
        ("vllm bench serve", None),
        ("tail -f llama-server", None),
        ("docker run image vllm serve m", None),
        ("python -m", None),
    ],
)
def test_a_server_is_told_by_its_command(line, engine):
    assert getattr(recognise(shlex.split(line)), "engine", None) == engine


@pytest.mark.parametrize(
    ("script", "is_repeated"),
    [
        ("while true; do vllm serve m; sleep 5; done", True),
        ("while :\ndo\n  CUDA_VISIBLE_DEVICES=0 \\\n /opt/bin/vllm serve m 2>&1 | tee log\ndone", True),
        ("for ((;;)); do for x in a b; do rm $x; done; vllm serve m; done", True),
        ('until vllm serve m; do echo "crashed"; done', True),
        ("while ! python3 -m sglang.launch_server; do :; done", True),
        ("while sleep 5; do pgrep vllm || timeout 20 uv run vllm serve m; done", True),
        ("while true; do bash ./serve.sh; done", True),
        ("vllm serve m &\nuntil $(curl --fail localhost/health); do sleep 1; done", False),
        ('vllm serve m &\nwhile true; do if [[ "$code" == 200 && "$n" -gt 0 ]]; then break; fi; done', False),
        ('vllm serve m &\nwhile true; do $PYTHON watch.py; echo "up; vllm serve m"; done', False),
        ("until pip install vllm; do sleep 1; done; vllm serve m", False),
        ("cat <<END\nit's starting\nEND\nvllm serve m", False),
        ("vllm serve m &\nwhile true; do sleep 3600; done", False),
        ("vllm serve m &\nuntil pgrep vllm; do echo waiting for vllm; done; wait", False),
        ("while true; do curl -sf localhost && break; echo no vllm yet; done; vllm serve m", False),
        ("while read -r model; do vllm serve $model & done < models; wait", False),
        ("# while true; do\nvllm serve m\n# done", False),
    ],
)
def test_only_a_loop_that_starts_the_server_counts(script, is_repeated):
    assert repeats(script, ["serve.sh"]) is is_repeated
