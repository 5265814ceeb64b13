"""Looks up the host's accounts: who logged in, and who services run as."""

from __future__ import annotations

import contextlib
import os
import pwd
import sys
from typing import Iterator

from ..shared.wire import HostError


def ids(account: str) -> tuple[int, int]:
    """Returns the uid and gid of an account name, or of a container's `UID[:GID]`."""
    if account[0].isdigit():
        uid, _, gid = account.partition(":")
        return int(uid), int(gid or 0)
    try:
        entry = pwd.getpwnam(account)
    except KeyError:
        raise HostError("no-account", f'there is no account "{account}"', "create it, or change `user`") from None
    return entry.pw_uid, entry.pw_gid


@contextlib.contextmanager
def acting_as_owner_of(path: str) -> Iterator[None]:
    """Has this thread use files as the owner of `path`, or of the nearest folder above it that exists."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    owner = os.lstat(path)
    if owner.st_uid == 0 and os.path.exists(path):
        # A link that root made, say to a larger disk, leads to the real owner.
        owner = os.stat(path)
    if os.geteuid() != 0 or owner.st_uid == 0 or sys.platform != "linux":
        yield
        return
    import ctypes

    # Unlike seteuid, these two leave the other threads alone.
    libc = ctypes.CDLL(None)
    gid, uid = libc.setfsgid(owner.st_gid), libc.setfsuid(owner.st_uid)
    try:
        yield
    finally:
        libc.setfsuid(uid)
        libc.setfsgid(gid)


def login() -> tuple[str, str]:
    """Returns the name and home of the account that the operator logged in as."""
    uid = int(os.environ.get("SUDO_UID", 0)) if os.geteuid() == 0 else os.geteuid()
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        # A container may run under a uid that has no account.
        return str(uid), os.path.expanduser("~")
    return entry.pw_name, os.path.expanduser("~") if uid == os.geteuid() else entry.pw_dir
