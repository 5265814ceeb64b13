"""Asks vLLM's and SGLang's own argument parsers, with no GPU."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.real_engines.installing import environment_of

# The versions of the default images, which the tests ask.
TESTED = {"vllm": "0.35.0", "sglang": "1.0.1"}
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


@dataclass(frozen=True)
class Answer:
    # The entries of a flag table.
    flags: dict[str, Any]
    help: str
    # For each command: its `refusal`, or the parsed `values`.
    verdicts: list[dict[str, Any]]


def ask(engine: str, version: str, commands: Sequence[Sequence[str]] = ()) -> Answer:
    """A command is the words after `serve`. Loading a parser takes many seconds, so ask everything at once."""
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
        return Answer(**json.loads(answer.read_text()))
