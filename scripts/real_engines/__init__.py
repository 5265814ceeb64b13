"""Asks vLLM's and SGLang's own argument parsers, with no GPU."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from scripts.real_engines.installing import environment_of

_TIMEOUT = 600
# No GPU, no hub, no usage reports, and no looking for an outside address.
QUIET_AND_OFFLINE = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
}


def flags_of(engine: str, version: str) -> dict[str, Any]:
    """The entries of a flag table."""
    flags: dict[str, Any] = _ask(engine, version, None)
    return flags


def parse(engine: str, version: str, commands: list[list[str]]) -> list[dict[str, Any]]:
    """For each list of the words after `serve`: its `refusal`, or the parsed `values`. A load is slow, so batch."""
    verdicts: list[dict[str, Any]] = _ask(engine, version, commands)
    return verdicts


def _ask(engine: str, version: str, commands: list[list[str]] | None) -> Any:
    python = environment_of(engine, version) / "bin/python"
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        done = subprocess.run(
            [python, Path(__file__).with_name("inside.py"), engine, answer],
            input=json.dumps(commands),
            capture_output=True,
            text=True,
            env={**os.environ, **QUIET_AND_OFFLINE},
            cwd=folder,
            timeout=_TIMEOUT,
        )
        if done.returncode:
            raise RuntimeError(f"cannot load the parser of {engine} {version}:\n{done.stderr[-3000:]}")
        return json.loads(answer.read_text())
