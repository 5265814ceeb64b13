"""What every call from the operator has to work with, and how it fails."""

from __future__ import annotations

import errno
import os
import threading
from typing import Any, Callable, Dict, Sequence

Json = Dict[str, Any]


class HostError(Exception):
    def __init__(self, code: str, message: str, fix: str, log: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.code, self.message, self.fix, self.log = code, message, fix, list(log)

    @classmethod
    def from_os_error(cls, error: OSError) -> HostError:
        if isinstance(error, PermissionError) and os.geteuid() == 0:
            return cls("permission-denied", str(error), "give that path the owner of the folder above it")
        if isinstance(error, PermissionError):
            return cls("permission-denied", str(error), "log in as an account that may, or set `ansible_become: true`")
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return cls("disk-full", str(error), "free some space there and run again")
        return cls("host-error", str(error), "repair that on the host and run again")

    def to_json(self) -> Json:
        return {"code": self.code, "message": self.message, "fix": self.fix, "log": self.log}


class Call:
    def __init__(self, send: Callable[[Json], None], operator_gone: threading.Event) -> None:
        self.send = send
        self.operator_gone = operator_gone

    def progress(self, phase: str, detail: str = "") -> None:
        self.send({"phase": phase, "detail": detail})

    def through(self, redact: Callable[[str], str]) -> Call:
        """The same call, with its progress redacted."""
        return Call(lambda event: self.send({key: redact(text) for key, text in event.items()}), self.operator_gone)
