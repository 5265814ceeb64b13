"""Measures the distances in docs/comparing.md: `python -m scripts.answer_distances [SERIES ...]`.

Each series starts a real engine on loopback, once as it is and once for each change, and compares as a rollout does.
It needs what `make test-engines` installs.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from infdeploy.hostside.comparing.asking import Asker
from infdeploy.hostside.comparing.baseline import Baseline
from infdeploy.hostside.probing.server import Server
from infdeploy.project.model.service import Probe
from scripts.real_engines import QUIET_AND_OFFLINE, installing, serving
from tests.harness import chat_templates
from tests.harness.lab import hub_models, model
from tests.harness.lab.layers import programs
from tests.harness.project import free_port
from tests.harness.real_servers import ENGINES

_PATIENCE_SECONDS = 900


@dataclass(frozen=True)
class Series:
    task: str
    command: Sequence[str]
    # The flags that each change adds. Of a repeated flag, the last counts.
    changes: Mapping[str, Sequence[str]]


def llama_series(folder: Path) -> Series:
    def weights(kind: str) -> list[str]:
        model.convert(model.download(), folder / kind / "model.gguf", kind)
        return ["--model", str(folder / kind / "model.gguf")]

    program = programs.build_llama_server(model.build() / model.GGUF) / "opt/llama/bin/llama-server"
    changes = {
        "a longer context": ["--ctx-size", "4096"],
        "smaller batches": ["--ubatch-size", "8"],
        "no flash attention": ["--flash-attn", "off"],
        "an 8-bit cache": ["--cache-type-k", "q8_0", "--cache-type-v", "q8_0"],
        "8-bit weights": weights("Q8_0"),
        "5-bit weights": weights("Q5_1"),
        "4-bit weights": weights("Q4_0"),
        "a 4-bit cache": ["--cache-type-k", "q4_0", "--cache-type-v", "q4_0"],
        "a wrong RoPE base": ["--rope-freq-base", "10000"],
        **_template_changes(folder, "--chat-template-file"),
        "no tool parser": ["--no-jinja"],
    }
    return Series("chat", [str(program), *weights("F16"), "--threads", "1", "--ctx-size", "1024"], changes)


def vllm_series(folder: Path) -> Series:
    changes = {
        "a longer context": ["--max-model-len", "1536"],
        "bfloat16, in small uncached batches": [
            *("--dtype", "bfloat16", "--no-enable-prefix-caching"),
            *("--max-num-batched-tokens", "16", "--max-num-seqs", "4"),
        ],
        **_template_changes(folder, "--chat-template"),
    }
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    return Series("chat", [*_vllm(hub_models.CHAT), "--max-model-len", "1024", *tools], changes)


def embedder_series(folder: Path) -> Series:
    changes = {
        "bfloat16": ["--dtype", "bfloat16"],
        "CLS pooling": ["--pooler-config", json.dumps({"pooling_type": "CLS"})],
        "no normalising": ["--pooler-config", json.dumps({"use_activation": False})],
    }
    return Series("embedding", [*_vllm(hub_models.EMBEDDER), "--runner", "pooling"], changes)


def reranker_series(folder: Path) -> Series:
    changes = {
        "bfloat16": ["--dtype", "bfloat16"],
        "a wrong activation": ["--hf-overrides", json.dumps({"hidden_act": "silu"})],
    }
    return Series("rerank", [*_vllm(hub_models.RERANKER), "--runner", "pooling"], changes)


SERIES = {"llama": llama_series, "vllm": vllm_series, "embedder": embedder_series, "reranker": reranker_series}


def _template_changes(folder: Path, flag: str) -> dict[str, list[str]]:
    templates = {"no default system prompt": chat_templates.BARE, "another model's template": chat_templates.WRONG}
    for number, text in enumerate(templates.values()):
        (folder / f"{number}.jinja").write_text(text)
    return {name: [flag, str(folder / f"{number}.jinja")] for number, name in enumerate(templates)}


def _vllm(served: hub_models.HubModel) -> list[str]:
    python = installing.home_of(serving.SERVERS["vllm"].package_folders[0]) / "bin/python"
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in ENGINES["vllm"].args.items()]
    weights = str(served.download()["config.json"].parent)
    return [str(python), "-m", "vllm.entrypoints.cli.main", "serve", weights, *flags]


@contextlib.contextmanager
def running(task: str, command: Sequence[str]) -> Iterator[Asker]:
    port, probe = free_port(), Probe("", False, (), 0, (), task=task).to_json()
    settings = {**QUIET_AND_OFFLINE, **ENGINES["vllm"].env, "OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
    env = {**os.environ, **{name: str(value) for name, value in settings.items()}}
    server, deadline = Server({"bind": "127.0.0.1", "port": port}, probe, None), time.monotonic() + _PATIENCE_SECONDS
    argv = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(argv, env=env, stdout=log, stderr=log, start_new_session=True) as process,
    ):
        try:
            while server.health() != 200:
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{log.read()[-3000:]}\nthis did not start: {' '.join(argv)}")
                time.sleep(0.2)
            yield Asker(server, probe, server.model_name(), _PATIENCE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def measure(name: str, series: Series) -> None:
    with running(series.task, series.command) as asker:
        baseline = Baseline(asker)
    for change, flags in series.changes.items():
        with running(series.task, [*series.command, *flags]) as asker:
            seen = baseline.compare(asker, is_other_model=False, redact=str)
        distance = f"{seen['distance']['value']:.3f}" if seen["distance"] else seen["gaps"]
        abilities = f"kept {seen['kept']}, lost {[loss['name'] for loss in seen['lost']]}"
        print(name, change, distance, abilities, f"{seen['input_tokens']}+{seen['output_tokens']} tokens", sep=" | ")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or SERIES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(chosen, SERIES[chosen](Path(scratch)))
