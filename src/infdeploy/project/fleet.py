"""Defines `Fleet`, which says which files to read, which hosts to act on, and how to reach them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Fleet:
    """Holds the options that the fleet commands share. Every operation reads the files anew."""

    # With none, it is that of `ansible.cfg`.
    inventory: str | Path | Sequence[str | Path] = ()
    playbook: str | Path | None = None
    _: KW_ONLY
    limit: str | None = None
    services: Sequence[str] = ()
    # A mapping, or values as the command's -e takes them.
    extra_vars: Mapping[str, object] | Sequence[str] = field(default=(), repr=False)
    # Hosts to work on at once. None is all of them.
    forks: int | None = None
    accept_new_host_keys: bool = False
    skip_unreachable: bool = False
    # Seconds to wait for another run to end. With 0, a locked host is an error at once.
    wait: float = 0
    # Seconds to keep trying to reach a host whose connection breaks during a change.
    reconnect_timeout: float = 120
    # For hosts whose inventory gives none.
    password: str | None = field(default=None, repr=False)
    become_password: str | None = field(default=None, repr=False)
    user: str | None = None
    private_key: str | Path | None = None
    # For Ansible Vault. A file that is executable is run.
    vault_password: str | None = field(default=None, repr=False)
    vault_password_files: Sequence[str | Path] = ()
    # Whether `ansible-inventory` may run inventory scripts and plugins.
    dynamic: bool = False
    # Whether the run may change what another inventory has deployed.
    take_over: bool = False
