"""Works out how OpenSSH would reach a host. It asks `ssh -G`, as Paramiko misreads much of an SSH configuration."""

from __future__ import annotations

import contextlib
import getopt
import getpass
import itertools
import os
import re
import shlex
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from infdeploy.project.model.host import Login
from infdeploy.ssh.errors import HostFailure

_DEFAULT_CONNECT_TIMEOUT = 15
_MOST_HOPS = 8
_BEYOND_PARAMIKO = ("knownhostscommand", "revokedhostkeys", "pkcs11provider", "bindaddress", "bindinterface")


@dataclass(frozen=True)
class Target:
    """Holds the settings with which OpenSSH would reach one host."""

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
    identity_agent: str | None = None
    address_family: str = "any"
    is_batch: bool = False
    uses_kerberos: bool = False
    # It has a setting that only OpenSSH itself can follow.
    needs_openssh: bool = False
    # The same for all hosts whose ProxyCommand is written alike, and so is likely to lead through one server.
    proxy_template: str | None = None


class JumpHosts:
    """Resolves the jump hosts of one run, each of them once however many hosts are behind it."""

    def __init__(self) -> None:
        self._lock, self._known = threading.RLock(), dict[tuple[str, ...], Target]()

    def target(self, options: tuple[str, ...], name: str, hops_left: int) -> Target:
        with self._lock:
            if (*options, name) not in self._known:
                self._known[*options, name] = _resolve(options, name, self, hops_left)
            return self._known[*options, name]


def resolve(login: Login, hops: JumpHosts) -> Target:
    given = {"-p": login.port, "-l": login.user, "-i": login.key_file}
    options = [str(word) for pair in given.items() if pair[1] is not None for word in pair]
    return _resolve((*options, *login.ssh_arguments), login.address, hops, _MOST_HOPS)


def unreachable(target: Target, problem: str) -> HostFailure:
    fix = "check that the host is up"
    return HostFailure("unreachable", f"cannot reach {target.hostname} port {target.port}: {problem}", fix)


def _resolve(options: tuple[str, ...], name: str, hops: JumpHosts, hops_left: int) -> Target:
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

    agent = first("identityagent", "SSH_AUTH_SOCK")
    agent = os.environ.get(agent.lstrip("$"), "none") if re.fullmatch(r"SSH_AUTH_SOCK|\$\w+", agent) else agent
    proxy = None if first("proxycommand") == "none" else first("proxycommand")
    jump = None if first("proxyjump") == "none" else _jump(expand(first("proxyjump")), options, hops, hops_left)
    if proxy and hops_left:
        jump = _jump_behind(expand(proxy), hostname, port, hops, hops_left)
    # A master that is already there has been through whatever its login takes.
    has_master = any(path.is_socket() for path in paths([first("controlpath")]))
    has_own_ways = first("proxyusefdpass") == "yes" or any(first(key) != "none" for key in _BEYOND_PARAMIKO)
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
        proxy_command=proxy and expand(proxy),
        jump=jump,
        identity_agent=next(map(str, paths([agent])), None),
        address_family=first("addressfamily", "any"),
        is_batch=first("batchmode") == "yes",
        uses_kerberos=first("gssapiauthentication") == "yes",
        needs_openssh=has_master or has_own_ways or bool(jump and jump.needs_openssh),
        proxy_template=proxy,
    )


def _jump_behind(command: str, hostname: str, port: int, hops: JumpHosts, hops_left: int) -> Target | None:
    """Returns the jump host in the usual ProxyCommand, `ssh -W %h:%p HOST`, so that all can share its connection."""
    with contextlib.suppress(ValueError, getopt.GetoptError, HostFailure):
        program, *words = shlex.split(command) or [""]
        if program == "ssh" and not re.search(r"[$`;|&<>(){}*?]", command):
            options, names = getopt.gnu_getopt(words, "46AaCqTxF:i:J:l:o:p:W:")
            forwards = [value.replace("[", "").replace("]", "") for option, value in options if option == "-W"]
            if len(names) == 1 and forwards == [f"{hostname}:{port}"]:
                kept = [(option, os.path.expanduser(value)) for option, value in options if option != "-W"]
                return hops.target(tuple(filter(None, itertools.chain(*kept))), names[0], hops_left - 1)
    return None


def _split_paths(text: str) -> list[str]:
    """Splits a list of paths that ssh printed unquoted. A space parts two only where the next one starts."""
    return re.split(r" (?=[/~%])", text) if text.startswith(("/", "~", "%")) else text.split()


def _jump(chain: str, options: tuple[str, ...], hops: JumpHosts, hops_left: int) -> Target:
    """Resolves a ProxyJump as OpenSSH does: the last hop is reached through the others, and only -F goes along."""
    if not hops_left:
        raise HostFailure("ssh-config", "ProxyJump leads round in a circle", "set `ProxyJump none` for the jump host")
    earlier, _, last = chain.rpartition(",")
    hop = urlsplit(last if last.startswith("ssh://") else f"ssh://{last}")
    config = [value for option, value in itertools.pairwise(options) if option == "-F"]
    given = {"-F": config[-1] if config else None, "-l": hop.username, "-p": hop.port, "-J": earlier}
    # `hostname` would be in lower case, which a Host line does not match.
    name = re.sub(r"^\[(.*)\].*|:.*", r"\1", hop.netloc.rpartition("@")[2])
    return hops.target(tuple(str(word) for pair in given.items() if pair[1] for word in pair), name, hops_left - 1)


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
