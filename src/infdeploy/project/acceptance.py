"""Decides which services a warning is about, and whether their `accept` keys silence it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from infdeploy.documents.tree import Items, Table
from infdeploy.findings import Finding, Origin


@dataclass(frozen=True)
class Subject:
    """Describes a service or a front door, by all that a warning can name it with."""

    name: str
    accepted: Set[str]
    # What was reported while its keys and its template were read.
    drawn: Set[Finding]
    origins: Set[Origin]
    hosts: Set[str]

    @classmethod
    def of(cls, keys: Table, drawn: Iterable[Finding], templates: Set[Path | None], hosts: Set[str]) -> Subject:
        accepted = keys.get("accept")
        codes = {str(code) for code in accepted} if isinstance(accepted, list) else set()
        # Any line of a template's own file is the service's, but not any line of the playbook.
        whole_files = map(Origin, templates - {keys.origin.file})
        return cls(str(keys.get("name")), codes, set(drawn), {*_origins_in(keys), *whole_files}, hosts)


@dataclass(frozen=True)
class Acceptance:
    """Holds the services' `accept` keys, and says which warnings they silence."""

    subjects: Sequence[Subject] = ()

    def covers(self, warning: Finding) -> bool:
        """Tells whether every service that a warning is about accepts its code."""
        if not any(warning.code in one.accepted for one in self.subjects):
            return False
        return all(warning.code in one.accepted for one in self._subjects_of(warning))

    def _subjects_of(self, warning: Finding) -> Sequence[Subject]:
        """Narrows the services down by each clue that the warning has, the surest first."""
        words = {word.rstrip(".:") for word in re.findall(r"[\w.:-]+", warning.message)}
        replicas = filter(None, (re.fullmatch(r"infdeploy-(?:.*_)?(.+)-(?:\d+|gateway|router)", one) for one in words))
        with_replica = {found[1] for found in replicas}
        left = self.subjects
        if drew_it := [one for one in left if warning in one.drawn]:
            return drew_it
        left = [one for one in left if one.name in with_replica] or left
        left = [
            one for one in left if not one.origins.isdisjoint({warning.origin, Origin(warning.origin.file)})
        ] or left
        left = [one for one in left if one.name in words] or left
        return [one for one in left if not words.isdisjoint(one.hosts)] or left


def _origins_in(value: object) -> list[Origin]:
    if not isinstance(value, Table | Items):
        return []
    inner = value.values() if isinstance(value, Table) else value
    return [*value.origins.values(), *(origin for item in inner for origin in _origins_in(item))]
