"""Logs in with keys, then the password, then by answering the server's questions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import paramiko

from infdeploy.project.secrets import Password
from infdeploy.ssh.errors import HostFailure, NeedsOpenSsh
from infdeploy.ssh.keys import Keys, needs_hardware
from infdeploy.ssh.prompts import Prompts
from infdeploy.ssh.target import Target

_QUESTIONS = "keyboard-interactive"


class Credentials:
    """Logs in to one target. Paramiko takes it as an `auth_strategy`."""

    def __init__(self, target: Target, password: Password, prompts: Prompts, is_jump: bool) -> None:
        self._target, self._password, self._prompts = target, password, prompts
        # A wrong key must not have each of 500 hosts ask for a password. A jump host or a second factor may ask.
        self._may_ask = is_jump
        self._methods: Sequence[str] | None = None

    def authenticate(self, transport: paramiko.Transport) -> None:
        user, keys, tried = self._target.user, Keys(self._target, self._prompts), 0
        for key in keys.offered():
            tried += 1
            self._attempt(transport, transport.auth_publickey, user, key)
            if transport.is_authenticated() or not self._is_open(transport, "publickey"):
                break
        if self._password.value:
            self._attempt(transport, transport.auth_password, user, self._password.value)
        # Lets in where the network has vouched for us, and else has the server name its methods.
        self._attempt(transport, transport.auth_none, user)
        if self._may_ask and not self._target.is_batch:
            self._ask(transport)
        if transport.is_authenticated():
            return
        offered = f"{tried} key(s)" + (" and the password" if self._password.value else "")
        notes = [*keys.notes, *filter(None, [self._password.problem])]
        fix = "check ansible_user and ansible_ssh_private_key_file, or pass --ask-pass"
        has_kerberos = self._target.uses_kerberos and "gssapi-with-mic" in (self._methods or ())
        failure = NeedsOpenSsh if has_kerberos or needs_hardware(self._target) else HostFailure
        raise failure("login-refused", f'the login as "{user}" was refused, with {offered}', fix, notes)

    def _ask(self, transport: paramiko.Transport) -> None:
        who = f"{self._target.user}@{self._target.hostname}"

        def answer(title: str, instructions: str, questions: Sequence[tuple[str, bool]]) -> list[str]:
            answers = [self._prompts.ask(f"({who}) {question}") for question, _ in questions]
            if None in answers:
                # An empty answer would count against the account.
                transport.close()
            return [one or "" for one in answers]

        if self._is_open(transport, _QUESTIONS):
            self._attempt(transport, transport.auth_interactive, self._target.user, answer)
        elif self._is_open(transport, "password") and (given := self._prompts.ask(f"Password of {who}: ")):
            self._attempt(transport, transport.auth_password, self._target.user, given)

    def _is_open(self, transport: paramiko.Transport, method: str) -> bool:
        is_wanted = self._methods is None or method in self._methods
        return is_wanted and transport.is_active() and not transport.is_authenticated()

    def _attempt(self, transport: paramiko.Transport, method: Callable[..., list[str]], *arguments: object) -> None:
        if transport.is_authenticated() or not transport.is_active():
            return
        with contextlib.suppress(paramiko.SSHException, EOFError):
            try:
                if further := method(*arguments):
                    self._methods, self._may_ask = further, True
            except paramiko.BadAuthenticationType as refusal:
                self._methods = refusal.allowed_types
