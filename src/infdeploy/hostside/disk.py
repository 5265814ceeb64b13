"""Writes that survive a power cut whole, or not at all."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import stat
import tempfile
from typing import Any, NamedTuple

from . import accounts
from .calls import HostError

OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT)


class File(NamedTuple):
    content: str
    mode: int = 0o644
    owner: str | None = None


def hand_over(path: str, account: str | None) -> None:
    if account is not None and os.geteuid() == 0:
        os.chown(path, *accounts.ids(account), follow_symlinks=False)


def make_folder(path: str, mode: int = 0o755, owner: str | None = None) -> None:
    """A folder that is already there keeps its owner and mode: it may be the user's own."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, mode)
        hand_over(path, owner)


def is_intact(path: str, file: File) -> bool:
    try:
        with open(path, "rb") as stream:
            return (
                stream.read() == file.content.encode() and stat.S_IMODE(os.fstat(stream.fileno()).st_mode) == file.mode
            )
    except OSError:
        return False


def write(path: str, file: File) -> None:
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=folder, prefix=".infdeploy-")
    try:
        with open(descriptor, "wb") as stream:
            stream.write(file.content.encode())
            stream.flush()
            os.fchmod(descriptor, file.mode)
            hand_over(temporary, file.owner)
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        delete(temporary)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def delete(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def write_json(path: str, value: Any, mode: int = 0o644) -> None:
    write(path, File(json.dumps(value, indent=1, sort_keys=True) + "\n", mode))


def read_json(path: str) -> Any:
    """None if there is no such file."""
    try:
        with open(path, encoding="utf-8") as stream:
            return json.load(stream)
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise HostError("state-damaged", f"{path} is damaged: {error}", "restore that file from a backup") from None
