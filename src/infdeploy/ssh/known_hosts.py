"""Verifies host keys as OpenSSH does. Paramiko's own reader knows no wildcards, revocations or authorities."""

from __future__ import annotations

import base64
import binascii
import contextlib
import hashlib
import hmac
import os
import re
import shlex
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from infdeploy.findings import Origin
from infdeploy.ssh.errors import HostFailure
from infdeploy.ssh.target import Target

_REVOKED, _AUTHORITY = "@revoked", "@cert-authority"


@dataclass(frozen=True)
class Entry:
    """Is one line of a `known_hosts` file."""

    origin: Origin
    marker: str | None
    patterns: str
    key_type: str
    key: bytes

    def names(self, host: str) -> bool:
        if self.patterns.startswith("|1|"):
            with contextlib.suppress(ValueError):
                return self.patterns == _hashed(host, base64.b64decode(self.patterns.split("|")[2]))
            return False
        patterns = self.patterns.lower().split(",")
        if any(_matches(pattern[1:], host) for pattern in patterns if pattern.startswith("!")):
            return False
        return any(_matches(pattern, host) for pattern in patterns)


class KnownHosts:
    """Reads each file once for all hosts."""

    def __init__(self, accept_new: bool) -> None:
        self._accept_new = accept_new
        self._files: dict[Path, list[Entry]] = {}
        self._lock = threading.Lock()

    def entries(self, target: Target) -> list[Entry]:
        with self._lock:
            for path in (*target.user_known_hosts, *target.global_known_hosts):
                if path not in self._files:
                    self._files[path] = _read(path)
        files = (self._files[path] for path in (*target.user_known_hosts, *target.global_known_hosts))
        return [entry for file in files for entry in file if entry.names(target.known_hosts_name)]

    def verify(
        self, target: Target, entries: list[Entry], key_type: str, key: bytes, certificate: bytes | None
    ) -> None:
        name, shown = target.known_hosts_name, f"{key_type} {_fingerprint(key)}"
        authority = _signer(certificate, target) if certificate else None
        for entry in entries:
            if entry.marker == _REVOKED and entry.key in (key, authority):
                message = f"the host key of {name} ({shown}) is revoked at {entry.origin}"
                raise HostFailure("host-key-revoked", message, "give the host a new key")
        if any((entry.marker, entry.key) in ((None, key), (_AUTHORITY, authority)) for entry in entries):
            return
        if known := next((entry for entry in entries if entry.marker is None), None):
            forget = shlex.join(["ssh-keygen", "-R", name, "-f", str(known.origin.file)])
            message = f"the host key of {name} has changed: it is now {shown}, unlike that at {known.origin}"
            fix = f"someone may be intercepting the connection; if the host was reinstalled, run `{forget}`"
            raise HostFailure("host-key-changed", message, fix)
        if not (self._accept_new or target.accepts_new_keys):
            login = shlex.join(["ssh", *target.ssh_arguments])
            fix = f"if that is its key, pass --accept-new-host-keys, or log in once with `{login}`"
            raise HostFailure("host-key-unknown", f"the host key of {name} is unknown ({shown})", fix)
        if target.user_known_hosts:
            self._add(target, key_type, key)

    def _add(self, target: Target, key_type: str, key: bytes) -> None:
        path, name = target.user_known_hosts[0], target.known_hosts_name
        patterns = _hashed(name, os.urandom(20)) if target.hashes_known_hosts else name
        with self._lock:
            try:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                gap = "\n" if path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n") else ""
                with path.open("a") as stream:
                    stream.write(f"{gap}{patterns} {key_type} {base64.b64encode(key).decode()}\n")
            except OSError as error:
                raise HostFailure(
                    "host-key-unknown", f"cannot write {path}: {error.strerror}", "make it writable"
                ) from None
            self._files[path] = _read(path)


def _read(path: Path) -> list[Entry]:
    """Reads a known_hosts file. Like OpenSSH, it passes over whatever it cannot read."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError:
        return []
    entries = []
    for number, words in enumerate(map(str.split, lines), 1):
        marker = words.pop(0) if words and words[0].startswith("@") else None
        if len(words) >= 3 and not words[0].startswith("#") and marker in (None, _REVOKED, _AUTHORITY):
            with contextlib.suppress(binascii.Error, ValueError):
                entries.append(Entry(Origin(path, number), marker, words[0], words[1], base64.b64decode(words[2])))
    return entries


def _signer(blob: bytes, target: Target) -> bytes | None:
    """Returns the key that signed a host certificate, if the certificate is good for this host now."""
    key_type = blob[4 : 4 + int.from_bytes(blob[:4])]
    try:
        certificate = serialization.load_ssh_public_identity(key_type + b" " + base64.b64encode(blob))
        if not isinstance(certificate, serialization.SSHCertificate):
            return None
        certificate.verify_cert_signature()
    except (ValueError, InvalidSignature, UnsupportedAlgorithm):
        return None
    name = re.sub(r"^\[(.*)\]:\d+$", r"\1", target.known_hosts_name).encode()
    if (
        certificate.type != serialization.SSHCertificateType.HOST
        or certificate.critical_options
        or not certificate.valid_after <= time.time() < certificate.valid_before
        or (certificate.valid_principals and name not in certificate.valid_principals)
    ):
        return None
    signer = certificate.signature_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    return base64.b64decode(signer.split()[1])


def _matches(pattern: str, host: str) -> bool:
    if "*" not in pattern and "?" not in pattern:
        return pattern == host
    return re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), host) is not None


def _hashed(host: str, salt: bytes) -> str:
    return f"|1|{base64.b64encode(salt).decode()}|{base64.b64encode(hmac.digest(salt, host.encode(), 'sha1')).decode()}"


def _fingerprint(key: bytes) -> str:
    return "SHA256:" + base64.b64encode(hashlib.sha256(key).digest()).decode().rstrip("=")
