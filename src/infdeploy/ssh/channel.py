"""Calls to `hostside` on one host, any number at once, over one pipe."""

from __future__ import annotations

import contextlib
import itertools
import json
import queue
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeAlias, TypeVar, cast

from infdeploy.hostside.loader import WANTS_SOURCES
from infdeploy.hostside.shared.wire import HEARTBEAT_SECONDS, MARK, RAW_MARK, Call
from infdeploy.project.model.host import Login
from infdeploy.ssh import bootstrap
from infdeploy.ssh.errors import CONNECTION_LOST, HostFailure
from infdeploy.ssh.pipes import Pipe

if TYPE_CHECKING:
    from infdeploy.hostside.calls import Store
    from infdeploy.hostside.shared.messages import News, RawKind, Request, Response

Arguments = ParamSpec("Arguments")
Reply = TypeVar("Reply")
# One of the functions in `hostside.calls`.
HostFunction: TypeAlias = Callable[Concatenate[Call, "Store", Arguments], Reply]

# The host sends a heartbeat every few seconds, and puts a deadline on each thing that it waits for.
_SILENCE_LIMIT = 90
_ERRORS_KEPT = 1 << 14


class Channel:
    def __init__(self, pipe: Pipe, login: Login, sudo: bool, root: str | None) -> None:
        self._pipe, self._login, self._sudo, self._root = pipe, login, sudo, root
        self._numbers = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Response | None]] = {}
        self._sending = threading.Lock()
        self._errors = ""
        self._last_heard = time.monotonic()
        self._started = self._ended = False
        self._settled, self._closing = threading.Event(), threading.Event()
        self._error_reader = threading.Thread(target=self._read_errors, daemon=True)
        self._error_reader.start()
        threading.Thread(target=self._read, daemon=True).start()
        # sudo would take whatever follows a wrong password for further attempts, which can lock the account.
        if sudo and login.become_password.value and not (self._settled.wait(_SILENCE_LIMIT) and self._started):
            self.close()
            raise self._failure()
        self._send(bootstrap.loader(root))
        threading.Thread(target=self._beat, daemon=True).start()

    def call(
        self,
        on_news: Callable[[News], None],
        function: HostFunction[Arguments, Reply],
        /,
        *positional: Arguments.args,
        **arguments: Arguments.kwargs,
    ) -> Reply:
        """Has the host run `function`, and returns its reply. Tuples arrive as lists. Raises `HostFailure`."""
        number = next(self._numbers)
        inbox = self._waiting[number] = queue.SimpleQueue()
        request: Request = {
            "id": number,
            "call": function.__name__,
            "root": self._root,
            "positional": positional,
            "arguments": arguments,
        }
        try:
            self._send(json.dumps(request).encode() + b"\n")
            while not (self._ended and inbox.empty()):
                try:
                    message = inbox.get(timeout=5)
                except queue.Empty:
                    if time.monotonic() - self._last_heard > _SILENCE_LIMIT:
                        self.close()
                    continue
                if message is None:
                    break
                if "error" in message:
                    raise HostFailure(**message["error"])
                if "result" in message:
                    return cast(Reply, message["result"])
                on_news(message["event"])
            raise self._failure()
        finally:
            del self._waiting[number]

    def send_raw(self, stream: str, kind: RawKind, data: bytes) -> None:
        """Sends bytes, as they are, to the call that has asked for them under the name `stream`."""
        self._send(RAW_MARK + f"{stream} {kind} {len(data)}\n".encode() + data)

    @property
    def is_open(self) -> bool:
        return not self._ended

    def close(self) -> None:
        self._end()
        self._pipe.close()

    def _send(self, data: bytes) -> None:
        # A pipe that is broken also ends the reader, which tells every caller.
        with self._sending, contextlib.suppress(OSError, EOFError):
            self._pipe.send(data)

    def _beat(self) -> None:
        while not self._closing.wait(HEARTBEAT_SECONDS):
            self._send(b"\n")

    def _read(self) -> None:
        mark, unfinished = MARK.encode(), b""
        with contextlib.suppress(OSError, EOFError):
            for chunk in iter(self._pipe.receive, b""):
                self._last_heard = time.monotonic()
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for line in lines:
                    if self._started and line.startswith(mark):
                        message = json.loads(line[len(mark) :])
                        if inbox := self._waiting.get(message.get("id")):
                            inbox.put(message)
                    elif self._started and line.startswith(WANTS_SOURCES.encode()):
                        self._send(bootstrap.sources(line.split()[-1].decode(errors="replace")))
                    elif line.endswith(bootstrap.READY.encode()):
                        self._started = True
                        self._settled.set()
        self._error_reader.join(1)
        self._end()

    def _read_errors(self) -> None:
        answered = False
        with contextlib.suppress(OSError, EOFError):
            for chunk in iter(self._pipe.receive_errors, b""):
                self._errors = (self._errors + chunk.decode("utf-8", "replace"))[-_ERRORS_KEPT:]
                prompts = 0 if self._started else self._errors.count(bootstrap.SUDO_PROMPT)
                if prompts > 1:
                    self._end()
                elif prompts and not answered:
                    answered = True
                    self._send(f"{self._login.become_password.value}\n".encode())

    def _end(self) -> None:
        self._ended = True
        self._closing.set()
        self._settled.set()
        for inbox in list(self._waiting.values()):
            inbox.put(None)

    def _failure(self) -> HostFailure:
        said = [line for line in self._errors.replace(bootstrap.SUDO_PROMPT, "").splitlines() if line.strip()][-10:]
        python = self._login.python[-1]
        if self._started and not any("infdeploy needs Python" in line for line in said):
            fix = "a switch under way ends by itself on the host; run the command again"
            return HostFailure(CONNECTION_LOST, "the connection was lost", fix, said)
        if self._errors.count(bootstrap.SUDO_PROMPT) > 1:
            return HostFailure("sudo-failed", "sudo refused the password", "correct ansible_become_password")
        if self._sudo and not self._started and not any(f"{python}: " in line for line in said):
            fix = "pass --ask-become-pass or set ansible_become_password; without sudo, use root or supervisor"
            notes = filter(None, [self._login.become_password.problem])
            return HostFailure("sudo-failed", "cannot become root with sudo", fix, [*said, *notes])
        fix = "install Python 3.8 or newer there, or set ansible_python_interpreter"
        return HostFailure("no-python", f"cannot run {python}", fix, said)
