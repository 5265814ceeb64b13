"""Asks the person at the terminal, or SSH_ASKPASS, for what a login needs: one question at a time."""

from __future__ import annotations

import contextlib
import getpass
import os
import subprocess
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from infdeploy.safe_text import harmless

Answer = TypeVar("Answer")
_ASKPASS_TIMEOUT = 300
_answers: dict[Hashable, Any] = {}


class Prompts:
    def __init__(self, on_asking: Callable[[bool], None]) -> None:
        self._on_asking, self._lock = on_asking, threading.RLock()
        self._unanswered: set[Hashable] = set()

    def once(self, key: Hashable, work: Callable[[], Answer | None]) -> Answer | None:
        """Does `work` once, however many hosts want it. A result other than None is kept as long as the process."""
        with self._lock:
            if key not in _answers and key not in self._unanswered:
                self._unanswered.add(key)
                if (given := work()) is not None:
                    _answers[key] = given
            answer: Answer | None = _answers.get(key)
            return answer

    def ask(self, question: str) -> str | None:
        """Asks through SSH_ASKPASS or the terminal, choosing as OpenSSH does. Returns None if nobody can answer."""
        program, wish = os.environ.get("SSH_ASKPASS"), os.environ.get("SSH_ASKPASS_REQUIRE")
        has_screen = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        has_terminal, question = _has_terminal(), harmless(question)
        with self._lock:
            if program and wish != "never" and (wish == "force" or (has_screen and (wish or not has_terminal))):
                return _ask_program(program, question)
            if not has_terminal:
                return None
            self._on_asking(True)
            try:
                return getpass.getpass(question)
            except EOFError:
                return None
            finally:
                self._on_asking(False)


def _has_terminal() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
        # A job in the background would be stopped for reading.
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _ask_program(program: str, question: str) -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.check_output(
            [program, question], stdin=subprocess.DEVNULL, timeout=_ASKPASS_TIMEOUT, text=True
        )
        return answer.rstrip("\r\n")
    return None
