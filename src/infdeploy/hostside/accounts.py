"""The host's accounts: who logged in, and who services run as."""

from __future__ import annotations

import os
import pwd

from .calls import HostError


def ids(account: str) -> tuple[int, int]:
    """The uid and gid of an account name, or of a container's `UID[:GID]`."""
    if account[0].isdigit():
        uid, _, gid = account.partition(":")
        return int(uid), int(gid or 0)
    try:
        entry = pwd.getpwnam(account)
    except KeyError:
        raise HostError("no-account", f'there is no account "{account}"', "create it, or change `user`") from None
    return entry.pw_uid, entry.pw_gid


def login() -> tuple[str, str]:
    """The name and home of the account that the operator logged in as."""
    uid = int(os.environ.get("SUDO_UID", 0)) if os.geteuid() == 0 else os.geteuid()
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        # A container may run under a uid that has no account.
        return str(uid), os.path.expanduser("~")
    return entry.pw_name, os.path.expanduser("~") if uid == os.geteuid() else entry.pw_dir
