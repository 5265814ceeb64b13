"""Reads secrets on the operator's machine, from where the files say they are, and only when they are needed."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from infdeploy.documents.tree import Table
from infdeploy.documents.vault import Vault
from infdeploy.findings import BadInput, Origin, bad_input, display_path
from infdeploy.project.places import beside

_COMMAND_TIMEOUT = 120


@dataclass(frozen=True)
class Password:
    """Holds a login or sudo password. `problem` says why the inventory's could not be read, should it be needed."""

    value: str | None = field(default=None, repr=False)
    problem: str | None = None


class BoundVariable(str):
    """Is the NAME of `{var: NAME}`, tied to one host's variables."""

    # It is the same on the hosts where the variable is defined alike.
    definition: str
    read: Callable[[], str]

    @classmethod
    def of(cls, name: str, definition: str, read: Callable[[], str]) -> BoundVariable:
        bound = cls(name)
        bound.definition, bound.read = definition, read
        return bound

    def __repr__(self) -> str:
        return f"{self}@{self.definition}"


@dataclass(frozen=True)
class SecretSource:
    """Says where a secret is read from."""

    origin: Origin = field(compare=False)
    env: str | None = None
    file: Path | None = None
    command: tuple[str, ...] = ()
    folder: Path = Path()
    # The secret itself, where a template holds it.
    text: str | None = field(default=None, repr=False)
    variable: BoundVariable | None = None
    # Tells apart the variables of one name that hosts define differently.
    definition: str | None = field(default=None, repr=False)

    @classmethod
    def from_table(cls, table: Table) -> SecretSource:
        origin = table.origin_of(next(iter(table)))
        if "var" in table:
            return cls(origin, variable=table["var"], definition=table["var"].definition)
        file = beside(origin, table["file"]) if "file" in table else None
        return cls(origin, table.get("env"), file, tuple(table.get("command", ())), beside(origin, "."))

    def read(self, vault: Vault, as_header: bool = False) -> str:
        value = self._raw(vault)
        if not value or "\0" in value or not _is_unicode(value):
            raise self._error(f"{self} is {'not text' if value else 'empty'}", "put the secret there")
        if as_header and not (value.isascii() and value.isprintable() and value == value.strip()):
            raise self._error(f"{self} cannot be sent as an API key", "use one line of ASCII, with no space around it")
        return value

    def read_url(self, vault: Vault) -> str:
        url = self.read(vault).strip()
        if not re.fullmatch(r"https?://[!-~]+", url):
            raise self._error(f"{self} holds no URL", "put the webhook's whole address there, with its https://")
        return url

    def shell_expression(self) -> str:
        """Returns an expression that gives the secret in a user's shell, without showing it."""
        if self.env or self.text or self.variable:
            return f'"${self.env or "API_KEY"}"'
        if self.file:
            return f"\"$(tr -d '\\r' < {shlex.quote(display_path(self.file))})\""
        return f'"$(cd {shlex.quote(display_path(self.folder))} && {shlex.join(self.command)})"'

    def __str__(self) -> str:
        if self.text:
            return "the template's API key"
        if self.variable:
            return f"the variable {self.variable}"
        if self.env:
            return f"the environment variable {self.env}"
        return f"the file {display_path(self.file)}" if self.file else f"the output of {self.command[0]}"

    def _raw(self, vault: Vault) -> str:
        if self.text:
            return self.text
        if self.env:
            if self.env not in os.environ:
                raise self._error(f"{self} is not set", "export it where you run infdeploy")
            return os.environ[self.env]
        try:
            if self.file:
                return vault.read_text(self.file)[0].rstrip("\n")
            if self.variable:
                return self.variable.read().rstrip("\r\n")
        except BadInput as error:
            raise self._error(f"cannot read {self}: {error.findings[0].message}", error.findings[0].fix) from None
        try:
            # Its standard error stays on the terminal, where a password manager asks to be unlocked.
            done = subprocess.run(self.command, stdout=subprocess.PIPE, cwd=self.folder, timeout=_COMMAND_TIMEOUT)
        except (OSError, subprocess.TimeoutExpired) as error:
            why = error.strerror if isinstance(error, OSError) else f"no answer in {_COMMAND_TIMEOUT}s"
            raise self._error(f"cannot run {self.command[0]}: {why}", "correct the command") from None
        if done.returncode:
            raise self._error(f"{self.command[0]} exited with status {done.returncode}", "run it by hand to see why")
        return done.stdout.decode("utf-8", "surrogateescape").rstrip("\r\n")

    def _error(self, message: str, fix: str) -> BadInput:
        return bad_input("secret-unavailable", message, fix, self.origin)


def _is_unicode(text: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in text)
