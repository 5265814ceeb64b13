"""Writes files so that a power cut leaves each one whole, or as it was."""

from __future__ import annotations

import contextlib
import errno
import glob
import json
import os
import stat
from typing import Any, Mapping, NamedTuple

from ..shared.wire import HostError
from . import accounts

OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT)
_RESERVE_BYTES = 1 << 20


class File(NamedTuple):
    content: str
    mode: int = 0o644
    owner: str | None = None


def hand_over(path: str, account: str | None) -> None:
    if account is not None and os.geteuid() == 0:
        os.chown(path, *accounts.ids(account), follow_symlinks=False)


def make_folder(path: str, mode: int = 0o755, owner: str | None = None) -> None:
    """Makes a folder. A folder that is already there keeps its owner and mode: it may be the user's own."""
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
    _publish(_draft(path, file, ".infdeploy-"), path)


def write_text(path: str, text: str) -> None:
    """Replaces a file with this text, whole or not at all."""
    write(path, File(text))


class Drafts:
    """Holds files written ahead, so that putting them in place later needs no disk space."""

    def __init__(self, owner_folder: str) -> None:
        self._prefix = f".{os.path.basename(owner_folder)}.draft-"
        self._reserve = f"{owner_folder}/reserve"
        self._drafts: dict[tuple[str, File], str] = {}

    def reserve(self) -> None:
        """Sets disk space aside for what cannot be written ahead."""
        with open(self._reserve, "wb") as stream:
            # Zeros would take no room on a file system that compresses.
            stream.write(os.urandom(_RESERVE_BYTES))

    def give_up_reserve(self) -> None:
        delete(self._reserve)

    def add(self, files: Mapping[str, File]) -> None:
        for path, file in files.items():
            for found in glob.glob(f"{glob.escape(os.path.dirname(path))}/{self._prefix}*"):
                if found not in self._drafts.values():
                    delete(found)
            if (path, file) not in self._drafts:
                self._drafts[path, file] = _draft(path, file, self._prefix)

    def publish(self, path: str, file: File) -> None:
        _publish(self._drafts.pop((path, file), "") or _draft(path, file, self._prefix), path)

    def close(self) -> None:
        for path in (*self._drafts.values(), self._reserve):
            delete(path)


def _draft(path: str, file: File, prefix: str) -> str:
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    temporary = f"{folder}/{prefix}{os.urandom(8).hex()}"
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as stream:
            stream.write(file.content.encode())
            stream.flush()
            os.fchmod(descriptor, file.mode)
            hand_over(temporary, file.owner)
            os.fsync(descriptor)
    except BaseException:
        delete(temporary)
        raise
    return temporary


def _publish(temporary: str, path: str) -> None:
    try:
        os.replace(temporary, path)
    finally:
        delete(temporary)
    descriptor = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def delete(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def write_json(path: str, value: object, mode: int = 0o644) -> None:
    write(path, File(json.dumps(value, indent=1, sort_keys=True) + "\n", mode))


def read_json(path: str) -> Any:
    """Reads a JSON file, or returns None if there is no such file."""
    try:
        with open(path, encoding="utf-8") as stream:
            return json.load(stream)
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise HostError(
            "state-damaged", f"{path} is damaged: {error}", "restore it from a backup, or delete it"
        ) from None


def is_whole_json(path: str) -> bool:
    """Tells whether the file is there, and holds a record."""
    with contextlib.suppress(HostError):
        return bool(read_json(path))
    return False
