"""Tells what kind of line an engine has logged: a warning, an exception, or a sign that it got further."""

from __future__ import annotations

import re
from typing import Sequence

# A traceback quotes code that holds the very texts that are looked for.
_SOURCE = re.compile(r"\braise \w|\bexcept \w|File \".*\", line \d|\bf\"[^\"]*\{\w")
# Python's logging and warnings, PyTorch's glog, and llama.cpp. The first level in a line is its own.
_LEVEL = re.compile(r"\b(?:DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL|FATAL)\b|\w*Warning:|\b[IWEF]\d{4} |^[\d.]+ [DIWE] ")
_GRAVE_LEVEL = re.compile(r"ERROR|CRITICAL|FATAL|[EF]\d|[\d.]+ E")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# SGLang's lines have no level.
_SHRUGGED_OFF = re.compile(r"\bignor(e|ed|ing)\b|\bfall(ing|s)? back\b|\bskipping\b|\bwarning:", re.IGNORECASE)
_EXCEPTION = re.compile(r"(?:^|[\s\](])((?:[A-Za-z_]\w*\.)*(?:[A-Z]\w*)?(?:Error|Exception)(?::\s.*|:?$))")
# What compilers, argument parsers and llama.cpp have in place of exceptions.
_NATIVE_ERROR = re.compile(r"\berror( loading model)?: \S|\bwhat\(\): |GGML_ASSERT|Segmentation fault|panicked at")
# These only say that something else has failed.
_CONSEQUENCE = re.compile(
    r"Engine core initialization failed|Engine process failed to start|WorkerProc initialization failed"
    r"|EngineDeadError|See (the )?(stack trace|root cause)|EOFError|CancelledError|BrokenPipeError"
    r"|scheduler (is dead|died)|Initialization failed\. Please see|Connection (closed|reset) by peer"
    r"|failed to be inspected|Error raised in subprocess|returned non-zero exit status|Ninja build failed"
    r"|llama_model_loader: failed to load model"
)
_SERVES = re.compile(r"Application startup complete|fired up and ready to roll|server is listening on")
_GOT_FURTHER = re.compile(
    r"Resolved architecture|Initializing a V\d LLM engine|Starting to load model|Loading weights took"
    r"|Model loading took|KV cache size:|server_args=|Load weight (begin|end)|KV Cache is allocated|load_tensors:"
    r"|load_model: loading model|checkpoint shards: "
)


def without_colours(line: str) -> str:
    return _COLOUR.sub("", line)


def is_source(line: str) -> bool:
    return bool(_SOURCE.search(line))


def is_harmless(line: str) -> bool:
    """Tells whether the engine itself takes the line for no more than a warning."""
    level, exception = _LEVEL.search(line), _EXCEPTION.search(line)
    # Words in an exception's own message do not count.
    end = exception.start(1) if exception else len(line)
    if level and level.start() < end:
        return not _GRAVE_LEVEL.match(level[0])
    return bool(_SHRUGGED_OFF.search(line[:end]))


def is_exception(line: str) -> bool:
    return bool(_EXCEPTION.search(line) or _NATIVE_ERROR.search(line)) and not is_harmless(line) and not is_source(line)


def serving_since(log: Sequence[str]) -> int:
    """Returns the number of the first line after the server last began to serve, or 0."""
    return _after_last(_SERVES, log)


def stuck_since(log: Sequence[str]) -> int:
    """Returns the number of the first line after the server last got further. It has survived all before that."""
    return max(_after_last(_GOT_FURTHER, log), serving_since(log))


def failing_since(log: Sequence[str]) -> int:
    """Returns the number of the line from which on exceptions belong to the failure."""
    start = stuck_since(log)
    exceptions = list(filter(is_exception, log[start:]))
    # One rank may fail while the others still get further. Then only its consequences are at the end.
    if exceptions and all(map(_CONSEQUENCE.search, exceptions)):
        return serving_since(log)
    return start


def last_exception(log: Sequence[str]) -> str | None:
    """Returns the last exception that is a cause and that the server has not survived, without the log's prefix."""
    for number in reversed(range(failing_since(log), len(log))):
        line = log[number]
        if not is_exception(line) or _CONSEQUENCE.search(line):
            continue
        found = _EXCEPTION.search(line)
        text = (found[1] if found else line).strip()
        # Pydantic says what is wrong in the next line.
        if "validation error" in text and number + 1 < len(log):
            detail = log[number + 1].partition(" [type=")[0]
            return f"{text}: {detail.rpartition('  ')[2].strip()}"
        return text
    return None


def _after_last(pattern: re.Pattern[str], log: Sequence[str]) -> int:
    return next((number + 1 for number in reversed(range(len(log))) if pattern.search(log[number])), 0)
