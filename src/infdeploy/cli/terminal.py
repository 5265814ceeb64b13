"""Writes to a terminal or a pipe, so that text from hosts and files cannot control the terminal."""

from __future__ import annotations

import os
import sys
import threading
from typing import TextIO

from infdeploy.safe_text import harmless

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_writing = threading.Lock()

Part = str | tuple[str, str]


def is_interactive(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def write(*parts: Part, to_errors: bool = False) -> None:
    """Prints one line, made of texts and (text, style) pairs. It is never wrapped, so that it can be copied."""
    stream = sys.stderr if to_errors else sys.stdout
    colour = is_interactive(stream) and not os.environ.get("NO_COLOR")
    line = ""
    for part in parts:
        text, style = (part, "") if isinstance(part, str) else part
        line += f"\x1b[{_STYLES[style]}m{harmless(text)}\x1b[0m" if colour and style else harmless(text)
    encoding = stream.encoding or "utf-8"
    with _writing:
        print(line.rstrip(" ").encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
