"""Selects hosts by Ansible's patterns: `h100:&eu:!gpu03`, `gpu*`, `~gpu\\d+`, `h100[0:1]`, `@hosts.txt`."""

from __future__ import annotations

import fnmatch
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from infdeploy.documents.reading import read_text
from infdeploy.documents.text import quoted
from infdeploy.findings import BadInput, Findings, Origin, bad_input, did_you_mean
from infdeploy.inventory.addresses import is_ipv6

_TERM = re.compile(r"(?:\[[^\]]*\]|[^\s:])+")
_SUBSCRIPT = re.compile(r"(?P<name>.+)\[(?:(?P<index>-?[0-9]{1,18})|(?P<first>[0-9]{1,18})[:-](?P<last>[0-9]{0,18}))\]")


@dataclass(frozen=True)
class Selector:
    """Holds the hosts and groups that patterns choose from."""

    hosts: Collection[str]  # in the order of the files, which is the order of a wildcard's matches
    groups: Mapping[str, Sequence[str]]
    local_names: Mapping[str, str]

    def select(self, pattern: str | Sequence[str], findings: Findings, origin: Origin) -> list[str]:
        errors_before = findings.errors_reported
        matches: dict[str, list[Sequence[str]]] = {"": [], "&": [], "!": []}
        for term, place in _terms(pattern, findings, origin):
            operator = term[0] if term[0] in "&!" else ""
            try:
                named = [term] if term in self.hosts else self._subscripted(term[len(operator) :], findings, place)
                matches[operator].append(named)
            except BadInput as error:
                findings.extend(error.findings)
        if findings.errors_reported > errors_before:
            return []

        # Whatever order they are written in: unions, then intersections, then exclusions.
        united = dict.fromkeys(name for names in matches[""] or [self.groups["all"]] for name in names)
        kept = set(united).intersection(*matches["&"]).difference(*matches["!"])
        implicit = [name for name in united if name not in self.hosts]
        kept.difference_update(implicit[1:])  # they are all this one machine
        return [name for name in united if name in kept]

    def _subscripted(self, term: str, findings: Findings, origin: Origin) -> Sequence[str]:
        found = None if term.startswith("~") else _SUBSCRIPT.fullmatch(term)
        if found is None:
            return self._matching(term, findings, origin)
        names = self._matching(found["name"], findings, origin)
        if not names:
            return names
        fix = f"{quoted(found['name'])} has {len(names)}, counted from 0"
        if found["index"]:
            index = int(found["index"])
            if not -len(names) <= index < len(names):
                raise bad_input("bad-pattern", f"{quoted(term)} is past the last host", fix, origin)
            return [names[index]]
        chosen = names[int(found["first"]) : int(found["last"]) + 1 if found["last"] else None]
        if not chosen:
            findings.warn("no-match", f"{quoted(term)} matches no host", fix, origin)
        return chosen

    def _matching(self, term: str, findings: Findings, origin: Origin) -> Sequence[str]:
        if not term.startswith("~") and not any(wildcard in term for wildcard in "*?["):
            return self._named(term, origin)
        expression = _compiled(term, origin)
        groups = list(filter(expression.match, self.groups))
        names = [name for group in groups for name in self.groups[group]]
        names += filter(expression.match, self.hosts)
        if not groups and not names:
            findings.warn("no-match", f"{quoted(term)} matches no host or group", "check the pattern", origin)
        return names

    def _named(self, name: str, origin: Origin) -> Sequence[str]:
        if name in self.groups:
            return self.groups[name]
        if name in self.hosts:
            return [name]
        if name in self.local_names:
            return [self.local_names[name]]
        known = [*self.groups, *self.hosts]
        fix = did_you_mean(name, known, "use a host or one of the groups " + ", ".join(list(self.groups)[:20]))
        if ":" in name and not is_ipv6(name):
            fix = "separate all the terms with commas, or all with colons"
        raise bad_input("unknown-host", f"{quoted(name)} is neither a host nor a group", fix, origin)


def _terms(pattern: str | Sequence[str], findings: Findings, origin: Origin) -> list[tuple[str, Origin]]:
    written = [term for text in ([pattern] if isinstance(pattern, str) else pattern) for term in _split(text)]
    if not written:
        findings.error("bad-pattern", "the host pattern is empty", 'name hosts or groups, or "all"', origin)
    terms = []
    for term in written:
        try:
            terms += _terms_in_file(term[1:], origin) if term.startswith("@") else [(term, origin)]
        except BadInput as error:
            findings.extend(error.findings)
    return terms


def _split(text: str) -> list[str]:
    if "," in text or is_ipv6(text.strip().lstrip("&!")) or text.startswith("@"):
        return [term for term in map(str.strip, text.split(",")) if term]
    return _TERM.findall(text)


def _terms_in_file(name: str, origin: Origin) -> list[tuple[str, Origin]]:
    path = origin.file.parent / name if origin.file else Path(name)
    lines = enumerate(map(str.strip, read_text(path).split("\n")), start=1)
    terms = [(line, Origin(path, number)) for number, line in lines if line and not line.startswith("#")]
    if not terms:
        raise bad_input("bad-pattern", "the file names no hosts", "write one host on each line", Origin(path))
    return terms


def _compiled(term: str, origin: Origin) -> re.Pattern[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(term[1:] if term.startswith("~") else fnmatch.translate(term))
    except (re.error, RecursionError, OverflowError, ValueError) as error:
        message = f"{quoted(term)} is not a valid regular expression: {error}"
        raise bad_input("bad-pattern", message, "correct it; a comma or a colon ends a term", origin) from None
