"""How OpenSSH would reach a host. `ssh -G` is asked, as Paramiko misreads much of an SSH configuration."""

from __future__ import annotations

import getpass
import itertools
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from infdeploy.project.model import Login
from infdeploy.ssh.errors import HostFailure

_DEFAULT_CONNECT_TIMEOUT = 15
_MOST_HOPS = 8


@dataclass(frozen=True)
class Target:
    # The arguments with which `ssh` itself reaches it.
    ssh_arguments: tuple[str, ...]
    hostname: str
    port: int
    user: str
    identity_files: tuple[Path, ...]
    certificate_files: tuple[Path, ...]
    identities_only: bool
    known_hosts_name: str
    user_known_hosts: tuple[Path, ...]
    global_known_hosts: tuple[Path, ...]
    accepts_new_keys: bool
    hashes_known_hosts: bool
    connect_timeout: float
    proxy_command: str | None
    jump: Target | None


def resolve(login: Login) -> Target:
    given = {"-p": login.port, "-l": login.user, "-i": login.key_file}
    options = [str(word) for pair in given.items() if pair[1] is not None for word in pair]
    return _resolve((*options, *login.ssh_arguments), login.address, _MOST_HOPS)


def _resolve(options: tuple[str, ...], name: str, hops_left: int) -> Target:
    values = _ask_ssh(options, name)

    def first(key: str, default: str = "none") -> str:
        return values.get(key, [default])[0]

    hostname, port, user = first("hostname"), int(first("port")), first("user")
    tokens = {"%": "%", "h": hostname, "p": str(port), "r": user, "n": name, "d": str(Path.home())}

    def expand(text: str) -> str:
        return re.sub(
            "%(.)", lambda found: getpass.getuser() if found[1] == "u" else tokens.get(found[1], found[0]), text
        )

    def paths(words: list[str]) -> tuple[Path, ...]:
        return tuple(Path(os.path.expanduser(os.path.expandvars(expand(word)))) for word in words if word != "none")

    return Target(
        ssh_arguments=(*options, name),
        hostname=hostname,
        port=port,
        user=user,
        identity_files=paths(values.get("identityfile", [])),
        certificate_files=paths(values.get("certificatefile", [])),
        identities_only=first("identitiesonly") == "yes",
        known_hosts_name=first("hostkeyalias", hostname if port == 22 else f"[{hostname}]:{port}").lower(),
        user_known_hosts=paths(_split_paths(first("userknownhostsfile"))),
        global_known_hosts=paths(_split_paths(first("globalknownhostsfile"))),
        accepts_new_keys=first("stricthostkeychecking") in ("false", "no", "off", "accept-new"),
        hashes_known_hosts=first("hashknownhosts") == "yes",
        connect_timeout=int(first("connecttimeout").replace("none", "0")) or _DEFAULT_CONNECT_TIMEOUT,
        proxy_command=None if first("proxycommand") == "none" else expand(first("proxycommand")),
        jump=None if first("proxyjump") == "none" else _jump(expand(first("proxyjump")), options, hops_left),
    )


def _split_paths(text: str) -> list[str]:
    """ssh prints these unquoted, so a space parts two paths only where the next one starts."""
    return re.split(r" (?=[/~%])", text) if text.startswith(("/", "~", "%")) else text.split()


def _jump(hops: str, options: tuple[str, ...], hops_left: int) -> Target:
    """As in OpenSSH, the last hop is reached through those before it, and of our options only -F goes along."""
    if not hops_left:
        raise HostFailure("ssh-config", "ProxyJump leads round in a circle", "set `ProxyJump none` for the jump host")
    earlier, _, last = hops.rpartition(",")
    hop = urlsplit(last if last.startswith("ssh://") else f"ssh://{last}")
    config = [value for option, value in itertools.pairwise(options) if option == "-F"]
    given = {"-F": config[-1] if config else None, "-l": hop.username, "-p": hop.port, "-J": earlier}
    return _resolve(
        tuple(str(word) for pair in given.items() if pair[1] for word in pair), hop.hostname or last, hops_left - 1
    )


def _ask_ssh(options: tuple[str, ...], name: str) -> dict[str, list[str]]:
    command = ["ssh", "-G", "-T", *options, "--", name]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, errors="replace")
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostFailure("no-ssh", f"cannot run ssh: {error}", "install the OpenSSH client on this machine") from None
    if done.returncode:
        fix = f"correct the SSH configuration; `{shlex.join(command)}` shows the same"
        raise HostFailure("ssh-config", " ".join(done.stderr.split()), fix)
    values: dict[str, list[str]] = {}
    for line in done.stdout.splitlines():
        key, _, value = line.partition(" ")
        values.setdefault(key, []).append(value)
    return values
