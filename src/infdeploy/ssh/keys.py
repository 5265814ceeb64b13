"""Finds the keys to offer a host: the agent's and the identity files', each with its certificates."""

from __future__ import annotations

import base64
import contextlib
import functools
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

import paramiko
from paramiko.agent import AgentSSH
from paramiko.pkey import PublicBlob

from infdeploy.ssh.prompts import Prompts
from infdeploy.ssh.target import Target

CERTIFICATE = "-cert-v01@openssh.com"
# Long enough for someone to touch a security key, or to confirm its use.
_AGENT_TIMEOUT = 120
_PASSPHRASE_TRIES = 3
_loading = threading.Lock()


class Keys:
    def __init__(self, target: Target, prompts: Prompts) -> None:
        self._target, self._prompts = target, prompts
        # Why some could not be used.
        self.notes: list[str] = []

    def offered(self) -> Iterator[paramiko.PKey]:
        """Yields the keys in the order in which to try them.

        Those that the configuration names go first, as a server allows few tries. A passphrase is asked for last.
        """
        files = [path for path in self._target.identity_files if path.is_file()]
        named = list(filter(None, map(_public_half, files)))
        with contextlib.closing(_Agent(self._target.identity_agent)) as agent:
            held = [key.blob for key in agent.get_keys()]
            beside = (Path(f"{str(path).removesuffix('.pub')}-cert.pub") for path in self._target.identity_files)
            certificates = list(filter(None, map(_read_public, (*self._target.certificate_files, *beside))))

            def is_named(blob: bytes) -> bool:
                return any(_is_of(blob, key) for key in named) or any(_is_of(one, blob) for one in certificates)

            def from_agent(blobs: list[bytes]) -> Iterator[paramiko.PKey]:
                for blob in sorted(blobs, key=lambda blob: not _kind(blob).endswith(CERTIFICATE)):
                    own = (one for one in certificates if one not in held and _is_of(one, blob))
                    yield from (_Offer(agent.key(blob), shown) for shown in (*own, blob))

            def from_file(key: paramiko.PKey) -> Iterator[paramiko.PKey]:
                own = (one for one in certificates if _is_of(one, key.asbytes()))
                yield from (_Offer(key, shown) for shown in (*own, key.asbytes()))

            yield from from_agent(list(filter(is_named, held)))
            unheld = [path for path in files if _public_half(path) not in held]
            for key in filter(None, map(_load, unheld)):
                yield from from_file(key)
            yield from from_agent([] if self._target.identities_only else [one for one in held if not is_named(one)])
        for path in (path for path in unheld if not _load(path)):
            if unlocked := self._unlock(path):
                yield from from_file(unlocked)
            else:
                self.notes.append(f"{path} is encrypted or unreadable; add it to the agent with ssh-add")

    def _unlock(self, path: Path) -> paramiko.PKey | None:
        def ask() -> paramiko.PKey | None:
            for _ in range(_PASSPHRASE_TRIES):
                passphrase = self._prompts.ask(f"Passphrase for {path}: ")
                if not passphrase or (key := _parse(path, passphrase)):
                    return key if passphrase else None
            return None

        return self._prompts.once(path, ask) if not self._target.is_batch and _is_encrypted(path) else None


class _Agent(AgentSSH):
    """Talks to an SSH agent at any path, as Paramiko's own knows only SSH_AUTH_SOCK.

    One that does not answer has no keys.
    """

    def __init__(self, path: str | None) -> None:
        super().__init__()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(_AGENT_TIMEOUT)
        with contextlib.suppress(OSError, paramiko.SSHException):
            if path:
                self._socket.connect(path)
                self._connect(self._socket)  # type: ignore[attr-defined]

    def key(self, blob: bytes) -> paramiko.AgentKey:
        found = next(key for key in self.get_keys() if key.blob == blob)
        # Or it would ask for the bare key, which the agent may hold only with its certificate.
        found.inner_key = None  # type: ignore[attr-defined]
        return found

    def close(self) -> None:
        self._socket.close()


class _Offer(paramiko.PKey):
    """Shows the server a key or a certificate, and has another key sign."""

    def __init__(self, signer: paramiko.PKey, shown: bytes) -> None:
        self._signer, self._shown = signer, shown
        self.public_blob = PublicBlob(_kind(shown), shown)

    def asbytes(self) -> bytes:
        return self._shown

    def get_name(self) -> str:
        return _kind(self._shown)

    def sign_ssh_data(self, data: bytes, algorithm: str | None = None) -> paramiko.Message:
        try:
            return self._signer.sign_ssh_data(data, algorithm)
        except OSError as error:
            raise paramiko.SSHException(f"the agent did not sign: {error}") from None


def needs_hardware(target: Target) -> bool:
    """Tells whether the target names a security key, which only OpenSSH or an agent can use."""
    return any(_kind(blob).startswith("sk-") for blob in filter(None, map(_public_half, target.identity_files)))


def _kind(blob: bytes) -> str:
    return blob[4 : 4 + int.from_bytes(blob[:4])].decode("ascii", "replace")


def _is_of(certificate_or_key: bytes, key: bytes) -> bool:
    """Tells whether this is the key or a certificate of it.

    A certificate has a type, a nonce, then the key's fields.
    """
    if not _kind(certificate_or_key).endswith(CERTIFICATE):
        return certificate_or_key == key
    message = paramiko.Message(certificate_or_key)
    message.get_binary(), message.get_binary()
    return message.get_remainder().startswith(key[4 + len(_kind(key)) :])


def _load(path: Path) -> paramiko.PKey | None:
    # Loading an RSA key takes longer than a handshake, so one thread does it for all.
    with _loading:
        return _parse_plain(path)


@functools.cache
def _parse_plain(path: Path) -> paramiko.PKey | None:
    return _parse(path, None)


def _parse(path: Path, passphrase: str | None) -> paramiko.PKey | None:
    for kind in (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey):
        with contextlib.suppress(paramiko.SSHException, OSError, ValueError, TypeError, IndexError):
            return kind.from_private_key_file(str(path), passphrase)
    return None


def _is_encrypted(path: Path) -> bool:
    for kind in (paramiko.Ed25519Key, paramiko.RSAKey):
        try:
            kind.from_private_key_file(str(path))
        except paramiko.PasswordRequiredException:
            return True
        except (paramiko.SSHException, OSError, ValueError, TypeError, IndexError):
            continue
    return False


def _read_public(path: Path) -> bytes | None:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return base64.b64decode(path.read_text().split()[1])
    return None


def _public_half(path: Path) -> bytes | None:
    if blob := _read_public(path if path.suffix == ".pub" else Path(f"{path}.pub")):
        return blob
    key = _load(path) if path.is_file() else None
    return key.asbytes() if key else None
