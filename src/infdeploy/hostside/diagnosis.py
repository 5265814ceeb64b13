"""Finds the line of a log that names why a server failed, by the signatures in `signatures.ini`."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple, Sequence

# A traceback quotes code that holds the very texts that are looked for.
SOURCE_LINE = re.compile(r"\braise \w|\bexcept \w|File \".*\", line \d")
# A cause this far above the last one belongs to an earlier start.
_LINES_OF_ONE_FAILURE = 2000


class Signature(NamedTuple):
    code: str
    logs: tuple[str, ...]
    unless: str | None
    cause: str
    fix: str

    def is_in(self, line: str) -> bool:
        folded = line.lower()
        return any(text in folded for text in self.logs) and not (self.unless and self.unless in line)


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
        Signature(code, tuple(one["logs"].strip().lower().splitlines()), one.get("unless"), one["cause"], one["fix"])
        for code, one in ((code, parser[code]) for code in parser.sections())
    ]


def diagnose(log: Sequence[str]) -> Diagnosis | None:
    known = signatures()
    anything = re.compile("|".join(re.escape(text) for one in known for text in one.logs))
    found = [
        (rank, number)
        for number, line in enumerate(log)
        if anything.search(line.lower()) and not SOURCE_LINE.search(line)
        for rank, signature in enumerate(known)
        if signature.is_in(line)
    ]
    if not found:
        return None
    rank, number = min(one for one in found if one[1] >= found[-1][1] - _LINES_OF_ONE_FAILURE)
    return Diagnosis(known[rank], log[number])
