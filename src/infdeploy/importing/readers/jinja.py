"""Fills in a Jinja template, as Ansible would. A variable that nothing here sets becomes a placeholder."""

from __future__ import annotations

import functools
import json
import posixpath
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError, Undefined, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from infdeploy.documents.reading import parse_document
from infdeploy.findings import BadInput, Finding, Findings, Origin, bad_input
from infdeploy.importing.sources import Sources

SUFFIXES = (".j2", ".jinja", ".jinja2")
# A tag outside quotes. One inside is more likely a chat template, or a format for `docker inspect`.
_TAG = re.compile(r"""^[^'"#\n]*\{\{-? ?[A-Za-z_][\w.]* ?(\}\}|\|)|^[ \t]*\{%-? ?(if|for|set) """, re.MULTILINE)
_LINE_MARK = re.compile("\udc20(\\d+)\udc21")
_FILTERS: dict[str, Callable[..., Any]] = {
    "bool": lambda value: str(value).lower() in ("true", "yes", "on", "1"),
    "quote": lambda value: shlex.quote(str(value)),
    "to_json": lambda value, **_: json.dumps(value, default=str),
    "ternary": lambda value, if_true, if_false: if_true if value else if_false,
    "mandatory": lambda value, *_: value,
    "basename": posixpath.basename,
    "dirname": posixpath.dirname,
    "regex_replace": lambda value, pattern="", replacement="": re.sub(pattern, replacement, str(value)),
    "comment": lambda value, *_, **__: f"# {value}",
}


@dataclass(frozen=True)
class Filled:
    text: str
    file: Path | None
    # For each of its lines, the template's line that gave it.
    lines: tuple[int, ...]
    warnings: tuple[Finding, ...]

    def in_template(self, origin: Origin) -> Origin:
        """Turns a place in the filled text into the place in the template."""
        is_ours = origin.file == self.file and origin.line and origin.line <= len(self.lines)
        return Origin(self.file, self.lines[origin.line - 1]) if is_ours and origin.line else origin

    def placed(self, finding: Finding) -> Finding:
        return replace(finding, origin=self.in_template(finding.origin))


def is_template(text: str, file: Path | None) -> bool:
    return (file is not None and file.suffix in SUFFIXES) or (bool(_TAG.search(text)) and "messages" not in text)


def fill(text: str, sources: Sources) -> Filled:
    filler = _Filler(sources)
    fix = "give its variables with -e, or import the file that it was filled into on a host"
    try:
        marked = filler.render(filler.with_line_marks(text))
    except BadInput:
        raise
    except Exception as error:  # An expression can raise anything.
        line = error.lineno if isinstance(error, TemplateSyntaxError) else None
        message = f"this is a Jinja template that cannot be filled in: {error}"
        raise bad_input("bad-jinja", message, fix, Origin(sources.file, line)) from None
    lines = [1]
    for written in marked.split("\n"):
        _, *pieces = _LINE_MARK.split(written)
        numbers = [int(number) for number, piece in zip(pieces[::2], pieces[1::2], strict=True) if piece.strip()]
        lines.append(numbers[0] if numbers else lines[-1])
    return Filled(_LINE_MARK.sub("", marked), sources.file, tuple(lines[1:]), tuple(filler.warnings(text)))


class _Filler:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._role_values = dict(_role_values(sources))
        self._from_role: dict[str, Origin] = {}
        # The unset variables on which a condition, a loop or a default depended.
        self._guessed: dict[str, None] = {}
        self._jinja = _environment(self._guessed, sources.count_step)

    def with_line_marks(self, text: str) -> str:
        """Returns the template with each line's number in its plain text, since conditions and loops move lines."""
        pieces, is_raw = [], False
        for line, kind, value in self._jinja.lex(text):
            if kind == "data":
                value = "\n".join(f"\udc20{at}\udc21{part}" for at, part in enumerate(value.split("\n"), line))
            elif kind == "variable_begin" and not is_raw:
                value = f"\udc20{line}\udc21{value}"
            is_raw = kind == "raw_begin"
            pieces.append(value)
        return "".join(pieces)

    def render(self, text: str) -> str:
        self._sources.count_step()
        names = meta.find_undeclared_variables(self._jinja.parse(text))
        known = {name: self._value(name) for name in names if name in self._sources.given or name in self._role_values}
        return self._jinja.from_string(text).render(known)

    def _value(self, name: str) -> Any:
        if name in self._sources.given:
            return self._sources.given[name]
        value, self._from_role[name] = self._role_values[name]
        return self._rendered(value)

    def _rendered(self, value: object) -> Any:
        if isinstance(value, dict):
            return {key: self._rendered(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._rendered(item) for item in value]
        return self.render(value) if isinstance(value, str) and ("{{" in value or "{%" in value) else value

    def warnings(self, text: str) -> Iterator[Finding]:
        for name in self._guessed:
            tags = re.finditer(r"\{[{%].*?[}%]\}", text, re.DOTALL)
            at = next((tag.start() for tag in tags if name in re.sub(r"\W+", "_", tag[0])), None)
            origin = Origin(self._sources.file, None if at is None else text.count("\n", 0, at) + 1)
            message = f"nothing here sets the Jinja variable {name}, so the template is filled in as if it were unset"
            yield Finding(
                "warning", "guessed", message, f"if your inventory sets it, import with -e {name}=...", origin
            )
        for file in dict.fromkeys(origin.file for origin in self._from_role.values() if origin.file):
            names = sorted(name for name, origin in self._from_role.items() if origin.file == file)
            message = f"the role's own values are taken for {', '.join(names)}"
            fix = "import with -e for each that your inventory sets otherwise"
            yield Finding("warning", "guessed", message, fix, self._from_role[names[0]])


def _role_values(sources: Sources) -> Iterator[tuple[str, tuple[Any, Origin]]]:
    """Yields the variables of the Ansible role that the template is in."""
    role = next(
        (folder.parent for folder in (sources.folder, *sources.folder.parents) if folder.name == "templates"), None
    )
    for name in ("defaults/main.yml", "defaults/main.yaml", "vars/main.yml", "vars/main.yaml"):
        if role and sources.file and (role / name).is_file():
            table = parse_document(sources.read(role / name), role / name, Findings())
            for key, value in table.items() if isinstance(table, Mapping) else ():
                is_text = isinstance(value, float) and key in table.spellings
                if isinstance(value, str | int | float | list | dict | None):
                    yield key, (table.spellings[key] if is_text else value, table.origin_of(key))


def _environment(guessed: dict[str, None], count_step: Callable[[], None]) -> ImmutableSandboxedEnvironment:
    class Unset(Undefined):
        """Prints as a placeholder, and notes each decision that is based on it."""

        def __str__(self) -> str:
            return f"<@{self._name}>"

        @property
        def _name(self) -> str:
            return re.sub(r"\W+", "_", str(self._undefined_name or "value"), flags=re.ASCII)

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or name in ("unsafe_callable", "alters_data", "jinja_pass_arg"):
                raise AttributeError(name)
            return self[name]

        def __getitem__(self, key: object) -> Any:
            return Unset(name=f"{self._name}_{key._name if isinstance(key, Unset) else key}")

        def __bool__(self) -> bool:
            guessed[self._name] = None
            return False

        def __iter__(self) -> Iterator[Any]:
            return iter([self] if self else [])

        def __len__(self) -> int:
            return int(bool(self))

        def __eq__(self, other: object) -> bool:
            return bool(self)

        __lt__ = __le__ = __gt__ = __ge__ = __eq__  # type: ignore[assignment]
        __hash__ = Undefined.__hash__

    def passing_unset(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapped(*arguments: object, **options: object) -> Any:
            value = arguments[hasattr(function, "jinja_pass_arg")]
            if isinstance(value, Unset):
                if name not in ("default", "d", "defined", "undefined", "ternary", "length", "none"):
                    return value
                guessed[value._name] = None
            return function(*arguments, **options)

        return wrapped

    def bounded_range(*limits: int) -> Iterator[int]:
        for number in range(*limits):
            count_step()
            yield number

    jinja = ImmutableSandboxedEnvironment(undefined=Unset, trim_blocks=True, keep_trailing_newline=True)
    filters: dict[str, Any] = {**jinja.filters, **_FILTERS}
    tests: dict[str, Any] = dict(jinja.tests)
    jinja.filters = {name: passing_unset(name, one) for name, one in filters.items()}
    jinja.tests = {name: passing_unset(name, one) for name, one in tests.items()}
    # Nothing is looked up: not a file, not a command, and not this machine's environment.
    jinja.globals.update(lookup=lambda _, name, *__, **___: Unset(name=posixpath.basename(str(name))))
    jinja.globals.update(range=bounded_range, ansible_managed="Ansible managed")
    return jinja
