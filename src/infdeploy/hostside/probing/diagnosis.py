"""Finds the line of a log that names why a server failed, by the signatures in `signatures.ini`."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple, Sequence

from . import log_lines

# A cause this far above the last one belongs to an earlier start.
_LINES_OF_ONE_FAILURE = 2000


class Signature(NamedTuple):
    """Describes one known failure. `signatures.ini` says what each field means."""

    code: str
    logs: tuple[str, ...]
    unless: tuple[str, ...]
    traits: tuple[str, ...]
    failures: tuple[str, ...]
    cause: str
    fix: str

    def is_in(self, line: str) -> bool:
        folded = line.lower()
        if not any(text in folded for text in self.logs) or any(text in folded for text in self.unless):
            return False
        return "warning" in self.traits or not log_lines.is_harmless(line)


class Diagnosis(NamedTuple):
    signature: Signature
    line: str


@functools.lru_cache(maxsize=None)
def signatures() -> list[Signature]:
    import configparser
    import pkgutil

    parser = configparser.ConfigParser(interpolation=None, delimiters=("=",))
    parser.read_string((pkgutil.get_data(__name__, "signatures.ini") or b"").decode())
    return [
        Signature(
            code,
            logs=tuple(one["logs"].strip().lower().splitlines()),
            unless=tuple(one.get("unless", "").strip().lower().splitlines()),
            traits=tuple(one.get("traits", "").split()),
            failures=tuple(one.get("failures", "").split()),
            cause=one["cause"],
            fix=one["fix"],
        )
        for code, one in ((code, parser[code]) for code in parser.sections())
    ]


def diagnose(log: Sequence[str], failure: str = "exited") -> Diagnosis | None:
    """Returns the known cause that a log shows, if any. `failure` is the code of the error that is to be explained."""
    known = [one for one in signatures() if not one.failures or failure in one.failures]
    anything = re.compile("|".join(re.escape(text) for one in known for text in one.logs))
    serving_since, stuck_since = log_lines.serving_since(log), log_lines.stuck_since(log)
    has_exception = log_lines.last_exception(log) is not None

    def counts(signature: Signature, number: int) -> bool:
        if "vague" in signature.traits and has_exception:
            return False
        if failure == "cpu-fallback":
            return "cpu-fallback" in signature.traits
        return number >= (stuck_since if "survivable" in signature.traits else serving_since)

    found = [
        (rank, number)
        for number, line in enumerate(log)
        if anything.search(line.lower()) and not log_lines.is_source(line)
        for rank, signature in enumerate(known)
        if counts(signature, number) and signature.is_in(line)
    ]
    if not found:
        return None
    rank, number = min(one for one in found if one[1] >= found[-1][1] - _LINES_OF_ONE_FAILURE)
    return Diagnosis(known[rank], log[number])
