"""Defines findings, each of which says where something is wrong, what it is and what to do; and our exceptions."""

from __future__ import annotations

import contextlib
import difflib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Origin:
    """Says where a value was written. A value from the command line has no file."""

    file: Path | None = None
    line: int | None = None

    def __str__(self) -> str:
        if self.file is None:
            return ""
        return display_path(self.file) + (f":{self.line}" if self.line else "")


NOWHERE = Origin()


@dataclass(frozen=True)
class Finding:
    """Is an error or a warning, with a stable code, a place and a fix."""

    severity: Severity
    code: str
    message: str
    fix: str
    origin: Origin = NOWHERE
    # The telling lines of a server's or a program's output, redacted.
    log: tuple[str, ...] = ()

    def __str__(self) -> str:
        place = f"{self.origin}: " if self.origin.file else ""
        return f"{place}{self.message}; {self.fix}"

    def to_json(self) -> dict[str, Any]:
        return {
            "severity": self.severity,
            "code": self.code,
            "message": self.message,
            "fix": self.fix,
            "file": display_path(self.origin.file) if self.origin.file else None,
            "line": self.origin.line,
            **({"log": list(self.log)} if self.log else {}),
        }


class Findings:
    """Collects findings so that one run lists every problem. A repeated finding is kept once."""

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self._found = dict.fromkeys(findings)
        self.errors_reported = sum(finding.severity == "error" for finding in self._found)
        self._is_accepted: Callable[[Finding], bool] = lambda _: False
        self._copies: list[Finding] | None = None

    def __iter__(self) -> Iterator[Finding]:
        return iter([one for one in list(self._found) if one.severity == "error" or not self._is_accepted(one)])

    def accept(self, is_accepted: Callable[[Finding], bool]) -> None:
        """Leaves out the warnings that are understood, whether they have been reported already or come later."""
        self._is_accepted = is_accepted

    @contextlib.contextmanager
    def copied_to(self, copies: list[Finding]) -> Iterator[None]:
        """Also adds to this list what is reported meanwhile, repeats included."""
        self._copies = copies
        try:
            yield
        finally:
            self._copies = None

    def error(self, code: str, message: str, fix: str, origin: Origin = NOWHERE) -> None:
        self.extend([Finding("error", code, message, fix, origin)])

    def warn(self, code: str, message: str, fix: str, origin: Origin = NOWHERE) -> None:
        self.extend([Finding("warning", code, message, fix, origin)])

    def extend(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._found[finding] = None
            if self._copies is not None:
                self._copies.append(finding)
            # Repeats count too, so that a caller can tell whether its own step failed.
            self.errors_reported += finding.severity == "error"

    def withdraw(self, warnings: Iterable[Finding]) -> None:
        for warning in warnings:
            self._found.pop(warning, None)

    def promote_warnings(self) -> None:
        self.errors_reported += sum(finding.severity == "warning" for finding in self)
        self._found = dict.fromkeys(replace(finding, severity="error") for finding in self)

    def raise_errors(self) -> None:
        if self.errors_reported:
            raise BadInput(self)


class InfdeployError(Exception):
    """Is the root of infdeploy's exceptions."""

    exit_code = 1

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = tuple(findings)
        super().__init__("\n".join(str(finding) for finding in self.findings if finding.severity == "error"))


class BadInput(InfdeployError):
    """Says that the files or options are wrong. No host was changed."""

    exit_code = 2


def bad_input(code: str, message: str, fix: str, origin: Origin = NOWHERE) -> BadInput:
    return BadInput([Finding("error", code, message, fix, origin)])


def did_you_mean(word: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """Returns a fix for a misspelt word: the closest known one, else `otherwise`, else the choices."""
    by_folded = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_folded, n=1, cutoff=0.7)
    if close:
        return f'did you mean "{by_folded[close[0]]}"?'
    if otherwise is not None:
        return otherwise
    names = sorted(by_folded.values())
    return "use one of: " + ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")


def display_path(path: Path) -> str:
    absolute = Path(os.path.abspath(path))
    return str(absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else absolute)
