"""Tells an inference server's command line from any other, in a process table or in somebody's script."""

from __future__ import annotations

import os
import re
from typing import NamedTuple, Sequence

CUSTOM = "custom"
# A program or a module and the words that follow it; then the engine, and the port that it takes unless told.
_SERVERS = {
    ("vllm", "serve"): ("vllm", 8000),
    ("vllm.entrypoints.cli.main", "serve"): ("vllm", 8000),
    ("vllm.entrypoints.openai.api_server",): ("vllm", 8000),
    ("sglang", "serve"): ("sglang", 30000),
    ("sglang.launch_server",): ("sglang", 30000),
    ("llama-server",): ("llama.cpp", 8080),
    ("text-generation-launcher",): ("tgi", 3000),
    ("tgi-entrypoint.sh",): ("tgi", 80),
    ("ninfer-serve",): ("ninfer", 8080),
    ("transformers", "serve"): (CUSTOM, 8000),
    ("llama_cpp.server",): (CUSTOM, 8000),
    ("vllm.entrypoints.api_server",): (CUSTOM, 8000),
    ("lmdeploy", "serve", "api_server"): (CUSTOM, 23333),
    ("trtllm-serve",): (CUSTOM, 8000),
    ("aphrodite", "run"): (CUSTOM, 2242),
    ("text-embeddings-router",): (CUSTOM, 3000),
    ("ollama", "serve"): (CUSTOM, 11434),
}
_PYTHON = re.compile(r"python[\d.]*t?", re.IGNORECASE)
_QUESTION = re.compile(r"-h|--help(=.*)?|--usage|--version|--list-devices")


class Command(NamedTuple):
    engine: str
    default_port: int
    # Where the program is, or the interpreter of a module; and where the server's own arguments begin.
    program: int
    arguments: int
    module: str | None = None


def is_python(program: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(program)))


def recognise(argv: Sequence[str]) -> Command | None:
    if not argv or any(map(_QUESTION.fullmatch, argv)):
        return None
    at, module = 0, None
    if is_python(argv[0]):
        at = 1
        while at < len(argv) and argv[at].startswith("-") and not argv[at].startswith(("-m", "-c")):
            at += 2 if argv[at] in ("-W", "-X") else 1
        if at < len(argv) and argv[at].startswith("-m"):
            if argv[at] == "-m":
                at += 1
            module = re.sub("^-m", "", argv[at]) if at < len(argv) else None
    if at >= len(argv):
        return None
    name = module or os.path.basename(argv[at])
    # What llama.cpp called its server until 2024.
    if name == "server" and any(word.endswith(".gguf") for word in argv):
        name = "llama-server"
    for words, (engine, port) in _SERVERS.items():
        if (name, *argv[at + 1 : at + len(words)]) == words:
            return Command(engine, port, 0 if module else at, at + len(words), module)
    return None


def option(argv: Sequence[str], *names: str) -> str | None:
    """Returns the value of the last of these options, as `--name value` or `--name=value`."""
    found = None
    for word, following in zip(argv, [*argv[1:], None]):
        name, has_value, value = word.partition("=")
        if name in names:
            found = value if has_value else following
    return found
