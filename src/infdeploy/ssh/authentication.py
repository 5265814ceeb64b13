"""Logs in with the agent's keys, then the identity files, then the password."""

from __future__ import annotations

import base64
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import paramiko

from infdeploy.project.secrets import Password
from infdeploy.ssh.errors import HostFailure
from infdeploy.ssh.target import Target


class Credentials:
    """What Paramiko takes as an `auth_strategy`."""

    def __init__(self, target: Target, password: Password) -> None:
        self._target, self._password = target, password
        self._unusable: list[str] = []

    def authenticate(self, transport: paramiko.Transport) -> None:
        user, tried = self._target.user, 0
        with contextlib.closing(paramiko.Agent()) as agent:
            for key in self._keys(agent):
                if not transport.is_active():
                    break
                tried += 1
                with contextlib.suppress(paramiko.SSHException):
                    transport.auth_publickey(user, key)
                if transport.is_authenticated():
                    return
        if self._password.value and transport.is_active():
            with contextlib.suppress(paramiko.SSHException):
                transport.auth_password(user, self._password.value)
            if transport.is_authenticated():
                return
        offered = f"{tried} key(s)" + (" and the password" if self._password.value else "")
        notes = [*self._unusable, *filter(None, [self._password.problem])]
        fix = "check ansible_user and ansible_ssh_private_key_file, or pass --ask-pass"
        raise HostFailure("login-refused", f'the login as "{user}" was refused, with {offered}', fix, notes)

    def _keys(self, agent: paramiko.Agent) -> Iterator[paramiko.PKey]:
        files = [path for path in self._target.identity_files if path.is_file()]
        named = set(filter(None, map(_public_half, files)))
        # Keys that the configuration names go first: a server allows only a few attempts.
        held = {key.asbytes(): key for key in agent.get_keys()}
        yield from (key for blob, key in held.items() if blob in named)
        for path in files:
            certificates = [*self._target.certificate_files, Path(f"{path}-cert.pub")]
            for certificate in [*filter(Path.is_file, certificates), None]:
                if certificate is None and _public_half(path) in held:
                    continue
                key = _load(path, certificate)
                if key:
                    yield key
                elif certificate is None:
                    self._unusable.append(f"{path} is encrypted or unreadable; add it to the agent with ssh-add")
        if not self._target.identities_only:
            yield from (key for blob, key in held.items() if blob not in named)


@functools.cache
def _load(path: Path, certificate: Path | None) -> paramiko.PKey | None:
    """Cached, since loading an RSA key takes longer than a handshake."""
    for kind in (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey):
        with contextlib.suppress(paramiko.SSHException, OSError, ValueError, TypeError, IndexError):
            key = kind.from_private_key_file(str(path))
            if certificate:
                key.load_certificate(str(certificate))
            return key
    return None


@functools.cache
def _public_half(path: Path) -> bytes | None:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return base64.b64decode((path if path.suffix == ".pub" else Path(f"{path}.pub")).read_text().split()[1])
    key = _load(path, None)
    return key.asbytes() if key else None
