"""Evaluates `{{ name }}` in services and host variables. It is sandboxed Jinja, evaluated only where it is used."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta
from jinja2.filters import do_default
from jinja2.sandbox import ImmutableSandboxedEnvironment

from infdeploy.documents.tree import Items, Sealed, Table, Unsafe, Vaulted
from infdeploy.documents.vault import Vault
from infdeploy.findings import BadInput, Finding, Findings, Origin, bad_input, did_you_mean
from infdeploy.inventory import Inventory
from infdeploy.project.filters import add_ansible_filters, with_literal_backslashes
from infdeploy.project.secrets import BoundVariable

_ONE_EXPRESSION = re.compile(r"\{\{(?![-+])(.*)(?<![-+])\}\}", re.DOTALL)
# The code of an encrypted variable that is used where it may not be.
ENCRYPTED = "vault"
# Variables that differ from host to host though no file sets them.
_OF_THE_HOST = ("inventory_hostname", "inventory_hostname_short", "group_names", "inventory_dir", "inventory_file")
_UNSAFE_FIX = "correct it, or tag the value !unsafe to keep it as it is"


def is_jinja(value: object) -> bool:
    return isinstance(value, str) and not isinstance(value, Unsafe) and ("{{" in value or "{%" in value)


class Scope(NamedTuple):
    """Holds what the variables of all hosts share."""

    inventory: Inventory
    playbook_folder: Path
    vault: Vault


class Variables:
    """Holds one host's variables, and renders values with them. With no host, it has only the command line's.

    Using an encrypted variable is an error, except in `decrypting`.
    """

    def __init__(
        self, scope: Scope | None, host_name: str | None, own: Table, extra: Table, decrypts: bool = False
    ) -> None:
        self._scope, self._host_name, self._own, self._extra = scope, host_name, own, extra
        self._vault = scope.vault if scope and decrypts else None
        self.table = Table(own.origin)
        self.table.overlay(own)
        self.table.overlay(extra)
        self._known: dict[str, Any] = {}
        self._resolving: list[str] = []

    @functools.cached_property
    def decrypting(self) -> Variables:
        """Returns the same variables with the encrypted ones opened, for what never reaches a release."""
        return Variables(self._scope, self._host_name, self._own, self._extra, decrypts=True)

    def render(self, value: object, origin: Origin, findings: Findings) -> Any:
        """Returns a copy of a value with its Jinja evaluated. What fails is reported, and left as it was."""

        def report(error: BadInput, unrendered: object) -> Any:
            findings.extend(error.findings)
            return unrendered

        return self._with_bound_secrets(self._render(value, origin, None, report)[0])

    def text(self, name: str) -> str | None:
        """Returns a variable as text for `${NAME}`, or None if there is no such variable."""
        if name not in self.table and name not in self._magic():
            return None
        origin = self.table.origin_of(name)
        value, spelling = _located(self._lookup(name), origin, self.table.spellings.get(name))
        return value if isinstance(value, str) else spelling or json.dumps(value, default=str)

    def _with_bound_secrets(self, value: object) -> Any:
        """Ties each `{var: NAME}` in a rendered value to this host."""
        if isinstance(value, Table) and value.keys() == {"var"} and isinstance(value["var"], str):
            name = value["var"]
            value["var"] = BoundVariable.of(name, self._definition(name), lambda: self.decrypting._secret(name))
        elif isinstance(value, Table | Items):
            for item in value.values() if isinstance(value, Table) else value:
                self._with_bound_secrets(item)
        return value

    def _secret(self, name: str) -> str:
        if (text := self.text(name)) is None:
            fix = did_you_mean(name, self.table, "set it in the inventory; if it is in a vault, give the password")
            raise bad_input("undefined-variable", "it is not set", fix)
        if self._lookup(name) is None or isinstance(self._lookup(name), Mapping | list):
            raise bad_input("wrong-type", "it is not text", "name a variable that holds the secret itself")
        return text

    def _definition(self, name: str) -> str:
        """Returns a digest of all that a variable is made from. Hosts that agree in it agree in its value."""
        parts: dict[str, Any] = {}
        waiting = [name]
        while waiting:
            one = waiting.pop()
            if one not in parts:
                value = self.table.get(one, self._host_name if one in _OF_THE_HOST else None)
                parts[one] = _in_the_open(value)
                waiting += re.findall(r"\w+", parts[one]) if "{{" in parts[one] or "{%" in parts[one] else []
        return hashlib.sha256(repr(sorted(parts.items())).encode()).hexdigest()

    def _render(
        self, value: Any, origin: Origin, spelling: str | None, failed: Callable[[BadInput, Any], Any]
    ) -> tuple[Any, str | None]:
        if isinstance(value, Table):
            table = Table(value.origin)
            for key, item in value.items():
                rendered, spelt = self._render(item, value.origin_of(key), value.spellings.get(key), failed)
                table.put(key, rendered, value.origin_of(key), spelt)
            return table, None
        if isinstance(value, Items):
            items = Items(value.origin)
            for index, item in enumerate(value):
                rendered, spelt = self._render(item, value.origin_of(index), value.spellings.get(index), failed)
                items.add(rendered, value.origin_of(index), spelt)
            return items, None
        try:
            if isinstance(value, Vaulted | Sealed):
                return self._open(value, origin, failed)
            return self._evaluate(value, origin) if is_jinja(value) else (value, spelling)
        except BadInput as error:
            return failed(error, value), None

    def _open(
        self, value: Vaulted | Sealed, origin: Origin, failed: Callable[[BadInput, Any], Any]
    ) -> tuple[Any, str | None]:
        def failed_discreetly(error: BadInput, unrendered: object) -> Any:
            # Text that only looks like Jinja, as in a password, would be quoted.
            message = "an encrypted variable cannot be evaluated"
            is_safe = error.findings[0].code.startswith("vault")
            return failed(error if is_safe else bad_input("bad-jinja", message, _UNSAFE_FIX, origin), unrendered)

        if not self._vault:
            message = "an encrypted value would end up in a release, which is stored and shown in the clear"
            raise bad_input(
                ENCRYPTED, message, "use it as a secret, `{var: NAME}`, or move it out of the vault", origin
            )
        if isinstance(value, Sealed):
            return self._render(value.value, origin, value.spelling, failed_discreetly)
        return Unsafe(self._vault.decrypt(value.ciphertext, origin).decode("utf-8", "surrogateescape")), None

    def _evaluate(self, text: str, origin: Origin) -> tuple[Any, str | None]:
        names: frozenset[str] = frozenset()
        try:
            names, evaluate, bare_name = _compile(text)
            value = evaluate({name: self._lookup(name) for name in names if name not in _jinja().globals})
            return _located(value, origin, self.table.spellings.get(bare_name))
        except BadInput as error:
            # The mistake is where an encrypted variable is used, and not where it is written.
            first = error.findings[0]
            raise BadInput([replace(first, origin=origin)]) if first.code == ENCRYPTED else error from None
        except TemplateSyntaxError as error:
            raise bad_input("bad-jinja", f"bad Jinja: {error.message}", _UNSAFE_FIX, origin) from None
        except UndefinedError as error:
            missing = [name for name in sorted(names) if f"'{name}'" in str(error)]
            fix = "set it in the inventory, or pass it with -e"
            fix = did_you_mean(missing[0], self.table, fix) if missing else fix
            raise bad_input("undefined-variable", str(error), fix, origin) from None
        except Exception as error:  # An expression can raise anything.
            why = type(error).__name__ if self._vault else error
            raise bad_input("bad-jinja", f"cannot evaluate the Jinja: {why}", _UNSAFE_FIX, origin) from None

    def _lookup(self, name: str) -> Any:
        if name not in self.table:
            return self._magic().get(name, lambda: StrictUndefined(name=name))()
        origin = self.table.origin_of(name)
        if name in self._resolving:
            message = f"variables refer to each other: {' -> '.join([*self._resolving, name])}"
            return _Unusable.because(bad_input("variable-loop", message, "give one of them a plain value", origin))
        if name not in self._known:
            self._resolving.append(name)
            try:
                rendered = self._render(self.table[name], origin, self.table.spellings.get(name), _Unusable.because)
            finally:
                self._resolving.pop()
            self._known[name] = _spelt(*rendered)
        return self._known[name]

    def _magic(self) -> dict[str, Callable[[], Any]]:
        scope, name = self._scope, self._host_name
        if scope is None or name is None:
            return {}
        inventory = scope.inventory
        # As in Ansible, it is the file that first lists the host. A list of hosts on the command line has none.
        file = inventory.hosts[name].origin.file if name in inventory.hosts else None
        return {
            "inventory_file": lambda: file and os.path.abspath(file),
            "inventory_dir": lambda: file and os.path.abspath(file.parent),
            "playbook_dir": lambda: os.path.abspath(scope.playbook_folder),
            "inventory_hostname": lambda: name,
            "inventory_hostname_short": lambda: name.split(".")[0],
            "group_names": lambda: list(inventory.hosts[name].groups) if name in inventory.hosts else [],
            "groups": lambda: {group: list(hosts) for group, hosts in inventory.groups.items()},
            "hostvars": lambda: _Lazy(inventory.hosts, lambda other: self._of_host(inventory, other)),
        }

    def _of_host(self, inventory: Inventory, name: str) -> Mapping[str, Any]:
        other = Variables(self._scope, name, inventory.hosts[name].variables, self._extra, bool(self._vault))
        return _Lazy({**other.table, **other._magic()}, other._lookup)


class _Lazy(Mapping[str, Any]):
    def __init__(self, keys: Mapping[str, object], compute: Callable[[str], Any]) -> None:
        self._keys, self._compute = keys, compute

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return self._compute(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class _Unusable(StrictUndefined):
    """Stands for a value that could not be evaluated. It is an error only if something uses it."""

    __slots__ = ("finding",)
    finding: Finding

    @classmethod
    def because(cls, error: BadInput, _unrendered: object = None) -> _Unusable:
        unusable = cls(exc=lambda _: error)  # type: ignore[arg-type]
        unusable.finding = error.findings[0]
        return unusable


class _SpeltFloat(float):
    spelling: str

    def __str__(self) -> str:
        return self.spelling


class _SpeltInt(int):
    spelling: str

    def __str__(self) -> str:
        return self.spelling


def _in_the_open(value: object) -> str:
    """Writes out a variable as it is defined, with the parts that `repr` keeps back."""
    return json.dumps(value, default=lambda part: vars(part) if isinstance(part, Vaulted | Sealed) else str(part))


def _spelt(value: Any, spelling: str | None) -> Any:
    """Makes numbers print as they were spelt, so that `v{{ version }}` with `version: 1.10` is not v1.1."""
    if isinstance(value, Table):
        value.update({key: _spelt(item, value.spellings.get(key)) for key, item in value.items()})
    elif isinstance(value, Items):
        value[:] = [_spelt(item, value.spellings.get(index)) for index, item in enumerate(value)]
    elif spelling and type(value) in (int, float) and spelling != str(value):
        value = _SpeltInt(value) if isinstance(value, int) else _SpeltFloat(value)
        value.spelling = spelling
    return value


def _located(value: object, origin: Origin, spelling: str | None = None) -> tuple[Any, str | None]:
    """Turns an expression's result into plain values with origins. Raises if any part is undefined."""
    if isinstance(value, Undefined):
        value._fail_with_undefined_error()
    if isinstance(value, _SpeltInt | _SpeltFloat):
        return (int(value) if isinstance(value, int) else float(value)), value.spelling
    if isinstance(value, Mapping):
        source = value if isinstance(value, Table) else Table(origin)
        table = Table(source.origin)
        for key, item in value.items():
            plain, spelt = _located(item, source.origin_of(key), source.spellings.get(key))
            table.put(str(key), plain, source.origin_of(key), spelt)
        return table, None
    if isinstance(value, list | tuple | range | Iterator):
        listed = value if isinstance(value, Items) else Items(origin)
        items = Items(listed.origin)
        for index, item in enumerate(value):
            plain, spelt = _located(item, listed.origin_of(index), listed.spellings.get(index))
            items.add(plain, listed.origin_of(index), spelt)
        return items, None
    return (Unsafe(value), None) if isinstance(value, str) else (value, spelling)


@functools.lru_cache(maxsize=4096)
def _compile(text: str) -> tuple[frozenset[str], Callable[[dict[str, Any]], Any], str]:
    """Returns the names that a text uses, a function that evaluates it, and its expression if that is all it is.

    A text that is only one expression keeps the type of its result.
    """
    text = with_literal_backslashes(text, _jinja())
    names = frozenset(meta.find_undeclared_variables(_jinja().parse(text)))
    # Counted by the lexer, since a nested mapping has `}}` inside its expression.
    kinds = [kind for _, kind, _ in _jinja().lex(text)]
    if (whole := _ONE_EXPRESSION.fullmatch(text)) and kinds.index("variable_end") == len(kinds) - 1:
        return names, _jinja().compile_expression(whole[1], undefined_to_none=False), whole[1].strip()
    return names, _jinja().from_string(text).render, ""


def _default(value: object, *arguments: Any, **options: Any) -> Any:
    # A vaulted or broken variable is defined, so a default must not stand in for it.
    if isinstance(value, _Unusable) and value.finding.code != "undefined-variable":
        return value
    return do_default(value, *arguments, **options)


def _env_lookup(kind: str, name: str, default: str = "") -> str:
    if kind not in ("env", "ansible.builtin.env"):
        raise ValueError(f"the only lookup is 'env', not {kind!r}")
    return os.environ.get(name, default)


@functools.cache
def _jinja() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
    environment.globals["lookup"] = _env_lookup
    environment.filters.update(default=_default, d=_default)
    add_ansible_filters(environment, lambda value: _located(value, Origin())[0])
    return environment
