"""Reads, for one host, the inventory variables that infdeploy itself uses."""

from __future__ import annotations

import getopt
import os
import re
import shlex
import sys
from collections.abc import Set
from pathlib import Path
from typing import NamedTuple

from infdeploy import inventory
from infdeploy.documents.schema import check
from infdeploy.documents.tree import Table
from infdeploy.findings import BadInput, Findings
from infdeploy.project.model.host import DeclaredGpus, Host, Login, Transfers
from infdeploy.project.places import beside
from infdeploy.project.secrets import Password
from infdeploy.project.variables import ENCRYPTED, Variables
from infdeploy.safe_text import conceal

# Each variable with its spellings. As in Ansible, the last one that is set wins.
_SPELLINGS = {
    "ansible_host": ("ansible_host", "ansible_ssh_host"),
    "ansible_port": ("ansible_port", "ansible_ssh_port"),
    "ansible_user": ("ansible_user", "ansible_ssh_user"),
    "ansible_ssh_private_key_file": ("ansible_private_key_file", "ansible_ssh_private_key_file"),
    "ansible_become": ("ansible_sudo", "ansible_become"),
    "ansible_become_user": ("ansible_become_user", "ansible_sudo_user"),
    **{
        name: (name,)
        for name in (
            *("ansible_connection", "ansible_become_method", "ansible_python_interpreter"),
            *("ansible_ssh_args", "ansible_ssh_common_args", "ansible_ssh_extra_args"),
            *("infdeploy_runtime", "infdeploy_address", "infdeploy_gpus", "infdeploy_root"),
            *("infdeploy_model_cache", "infdeploy_namespace", "infdeploy_state"),
            *("infdeploy_peers", "infdeploy_peer_port", "infdeploy_transfer_mbit"),
        )
    },
}
# These cannot be encrypted, since releases and reports hold them.
_IN_RELEASES = ("infdeploy_address", "infdeploy_gpus", "infdeploy_root", "infdeploy_model_cache", "infdeploy_namespace")
# These are one of a few words, or a number. Striking those out of the output would hide nothing.
_NO_SECRETS = (
    *("ansible_connection", "ansible_become", "ansible_become_method", "ansible_become_user"),
    *("infdeploy_runtime", "infdeploy_state", "infdeploy_peer_port", "infdeploy_transfer_mbit"),
)
# Whoever writes one of these does not mean a group of that name.
_NO_PEERS = ("none", "false", "no", "off")
_PASSWORDS = ("ansible_password", "ansible_ssh_pass", "ansible_ssh_password")
_BECOME_PASSWORDS = ("ansible_become_password", "ansible_become_pass", "ansible_sudo_pass", "ansible_sudo_password")
_SSH_OPTIONS = "46AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"
_SSH_OPTIONS_THAT_COUNT = ("-o", "-J", "-F", "-i", "-l", "-p", "-4", "-6")
# These paths are written into units, mounts and supervisord's configuration, not all of which can hold any text.
_PLAIN_PATH = re.compile(r"(/|~/)[^\x00-\x1f:;#\"'\\*?\[\]]*")


class LoginDefaults(NamedTuple):
    """Holds the variables that a host has unless its inventory says otherwise."""

    from_config: Table
    from_options: Table


def read_host(entry: inventory.Host, variables: Variables, defaults: LoginDefaults, findings: Findings) -> Host | None:
    errors_before = findings.errors_reported
    own, decrypted = _own_values(entry, variables, findings)
    if findings.errors_reported != errors_before:
        return None
    for key in filter(own.__contains__, ("ansible_connection", "ansible_become_method")):
        plugin = str(own[key]).removeprefix("ansible.builtin.")
        own[key] = "ssh" if plugin in ("smart", "paramiko", "paramiko_ssh") else plugin
    given = Table(entry.origin)
    for layer in (*defaults, own):
        given.overlay(layer)
    values: Table | None = check(given, "inventory", findings, origin=entry.origin, pointer="/$defs/variables")
    if values is None:
        conceal(str(own[key]) for key in decrypted)
        return None
    conceal(str(own[key]) for key in decrypted if key not in _NO_SECRETS)
    configured = defaults.from_config.keys() - defaults.from_options.keys() - own.keys()
    if "ansible_become_user" in configured and values.get("infdeploy_runtime") != "supervisor":
        # The other runtimes need root, as a play that installs a service would say.
        del values["ansible_become_user"]
    login = _login(entry.name, values, variables, findings)
    former = _former_login(entry.name, values, {*configured, *decrypted}, variables)
    host = Host(
        name=entry.name,
        origin=entry.origin,
        login=login,
        former_login=former if former != login else None,
        runtime=values.get("infdeploy_runtime", "systemd"),
        address=values.get("infdeploy_address"),
        gpus=DeclaredGpus(**values["infdeploy_gpus"]) if "infdeploy_gpus" in values else None,
        root=_host_path(values, "infdeploy_root", findings),
        model_cache=_host_path(values, "infdeploy_model_cache", findings),
        namespace=values.get("infdeploy_namespace") or None,
        absent=values.get("infdeploy_state") == "absent",
        in_maintenance=values.get("infdeploy_state") == "maintenance",
        transfers=_transfers(values),
    )
    return host if findings.errors_reported == errors_before else None


def _own_values(entry: inventory.Host, variables: Variables, findings: Findings) -> tuple[Table, list[str]]:
    """Evaluates the variables that the inventory gives a host. Also lists those that had to be decrypted."""
    values, decrypted = Table(entry.origin), []
    for name, spellings in _SPELLINGS.items():
        if key := _last_set(variables.table, spellings):
            written, found = Table(entry.origin), Findings()
            written.put(name, variables.table[key], variables.table.origin_of(key), variables.table.spellings.get(key))
            rendered = variables.render(written, entry.origin, found)
            if name not in _IN_RELEASES and any(one.code == ENCRYPTED for one in found):
                decrypted.append(name)
                rendered = variables.decrypting.render(written, entry.origin, found := Findings())
            values.overlay(rendered)
            findings.extend(found)
    return values, decrypted


def _former_login(name: str, values: Table, unread: Set[str], variables: Variables) -> Login:
    """Returns the login that a host had while neither `ansible.cfg` nor the vault was read. It is the same machine."""
    former = Table(values.origin)
    for key in values.keys() - (unread - {"ansible_host", "ansible_connection"}):
        former.put(key, values[key], values.origin_of(key))
    return _login(name, former, variables, Findings())


def _transfers(values: Table) -> Transfers:
    peers, megabits = values.get("infdeploy_peers"), values.get("infdeploy_transfer_mbit")
    return Transfers(
        peers=peers and ("none" if peers.lower() in _NO_PEERS else peers),
        port=values.get("infdeploy_peer_port", 0),
        rate=megabits and megabits * 1e6 / 8,
    )


def _login(name: str, values: Table, variables: Variables, findings: Findings) -> Login:
    local = values.get("ansible_connection") == "local"
    address = values.get("ansible_host", name)
    if address.startswith("-") or re.search(r"[\s'\"`$;&|<>(){}\\]", address):
        origin = values.origin_of("ansible_host")
        findings.error("bad-address", f"{address!r} is no host name or address", "correct it", origin)
    python = values.get("ansible_python_interpreter", "auto")
    key_file = values.get("ansible_ssh_private_key_file")
    return Login(
        address=address,
        local=local,
        port=values.get("ansible_port"),
        user=values.get("ansible_user"),
        key_file=_local_path(values, "ansible_ssh_private_key_file", key_file) if key_file else None,
        ssh_arguments=_ssh_arguments(values, findings),
        password=_password(variables, _PASSWORDS),
        become=values.get("ansible_become"),
        become_user=values.get("ansible_become_user", "root"),
        become_password=_password(variables, _BECOME_PASSWORDS),
        python=tuple(python.split()) if not python.startswith("auto") else (sys.executable if local else "python3",),
    )


def _ssh_arguments(values: Table, findings: Findings) -> tuple[str, ...]:
    arguments: list[str] = []
    for key in ("ansible_ssh_args", "ansible_ssh_common_args", "ansible_ssh_extra_args"):
        try:
            options, rest = getopt.getopt(shlex.split(str(values.get(key, ""))), _SSH_OPTIONS)
            if rest:
                raise ValueError(f"{rest[0]!r} is no option")
        except (ValueError, getopt.GetoptError) as error:
            fix = "write them as you would for ssh"
            findings.error("bad-ssh-arguments", f"cannot read {key}: {error}", fix, values.origin_of(key))
            continue
        for option, value in options:
            if option in ("-F", "-i") and value != "none":
                value = str(_local_path(values, key, value))
            if option in _SSH_OPTIONS_THAT_COUNT:
                arguments += [option, value] if value else [option]
    return tuple(arguments)


def _local_path(values: Table, key: str, path: str) -> Path:
    """Resolves a path beside the inventory or, failing that, from the current folder, as Ansible does."""
    near = beside(values.origin_of(key), path)
    return Path(os.path.abspath(path)) if not os.path.exists(near) and os.path.exists(path) else near


def _host_path(values: Table, key: str, findings: Findings) -> str | None:
    path: str | None = values.get(key)
    if path is not None and not (_PLAIN_PATH.fullmatch(path) and path.strip("~/")):
        fix = "write an absolute path, or one from ~/, with none of : ; # \" ' \\ * ? [ ]"
        findings.error("bad-path", f"{key} is {path!r}", fix, values.origin_of(key))
    return path and os.path.normpath(path)


def _password(variables: Variables, spellings: tuple[str, ...]) -> Password:
    key = _last_set(variables.table, spellings)
    try:
        return Password(variables.decrypting.text(key) or None if key else None)
    except BadInput as error:
        return Password(problem=f"{key} cannot be read: {error.findings[0].message}")


def _last_set(table: Table, spellings: tuple[str, ...]) -> str | None:
    return next((key for key in reversed(spellings) if table.get(key) is not None), None)
