"""Works out which version of an engine a service runs, and so which flag table applies."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from infdeploy.documents.text import quoted
from infdeploy.engines.flag_tables import Flag, FlagTable, read_flag_table
from infdeploy.engines.images import split_image
from infdeploy.engines.roles import Engine
from infdeploy.findings import Findings, Origin
from infdeploy.formats.template import Template


@dataclass(frozen=True)
class Dialect:
    """Pairs an engine's version with the flag table that its flags are checked against."""

    engine: Engine
    # None if nothing tells.
    version: Version | None = None
    # The nearest table, and whether it is this very version's.
    table: FlagTable | None = None
    table_version: Version | None = None
    is_exact: bool = False
    # For a version between two tables, the one on its other side.
    other_table: FlagTable | None = None

    def __str__(self) -> str:
        return f"{self.engine.title} {self.table_version or self.version or ''}".strip()

    def other_flag(self, key: str) -> Flag | None:
        """Returns what the table on the version's other side has for a flag, or for its negation."""
        table = self.other_table
        return (table.get(key) or table.switched_off_by(key)) if table else None

    def is_at_least(self, version: str) -> bool | None:
        since = parse_version(version)
        return None if self.version is None or since is None else Version(self.version.base_version) >= since


def parse_version(text: str) -> Version | None:
    """Parses a version, or a llama.cpp build number such as b9222.

    A wheel's `+cu130` changes no flag, and is left out.
    """
    try:
        return Version(re.sub(r"^b|\+(cu\d+|cpu|rocm[\d.]*)$", "", text.strip())) if len(text) < 100 else None
    except InvalidVersion:
        return None


def version_in_image(engine: Engine, image: str) -> Version | None:
    parts = split_image(image)
    found = re.search(engine.version_pattern, parts[1] or "") if parts else None
    return parse_version(found[1]) if found else None


def version_in_pins(engine: Engine, requirements: Iterable[str]) -> Version | None:
    for text in requirements:
        # Slow to import, and most services have none.
        from packaging.requirements import InvalidRequirement, Requirement
        from packaging.utils import canonicalize_name

        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            continue
        pins = [one.version for one in requirement.specifier if one.operator in ("==", "===")]
        if pins and canonicalize_name(requirement.name) in engine.packages:
            return parse_version(pins[0])
    return None


def image_of_version(engine: Engine, image: str, version: Version) -> str:
    """Returns one of the role's own images, with another version in its tag."""
    repository, _, tag = image.rpartition(":")
    found = re.search(engine.version_pattern, tag)
    if not found:
        return image
    # A tag has every part of the version: 0.13 is v0.13.0.
    missing = ".0" * (found[1].count(".") + 1 - len(version.release)) if version.public == version.base_version else ""
    return f"{repository}:{tag[: found.start(1)]}{version.public}{missing}{tag[found.end(1) :]}"


def dialect_of(engine: Engine, version: Version | None) -> Dialect:
    tables = {parsed: path for name, path in engine.flag_tables.items() if (parsed := parse_version(name))}
    if not tables:
        return Dialect(engine, version)
    nearest = max(tables) if version is None else min(sorted(tables), key=lambda other: _distance(version, other))
    # A local version, such as 0.35.0+mine, is a build with changes of its own.
    is_exact = version is not None and (
        version in tables or (not any(_distance(version, nearest)) and not version.local and not version.is_prerelease)
    )
    chosen = version if version is not None and version in tables else nearest
    other = None if version is None or is_exact else _beyond(version, chosen, tables)
    other_table = read_flag_table(tables[other]) if other else None
    return Dialect(engine, version, read_flag_table(tables[chosen]), chosen, is_exact, other_table)


def _beyond(version: Version, nearest: Version, known: Iterable[Version]) -> Version | None:
    """Returns the closest known version on the other side of `version` from the nearest one."""
    if Version(version.public) == nearest:
        return None
    if nearest < version:
        return min((one for one in known if one > version), default=None)
    return max((one for one in known if one < version), default=None)


def _distance(one: Version, other: Version) -> tuple[int, ...]:
    """Returns a sort key for how far a table's version is from the wanted one.

    Across a major release, the table on the version's side of it is nearer whatever the other numbers say.
    """
    ours, theirs = ((*version.release, 0, 0)[:3] for version in (one, other))
    distance, direction = [], 0
    for own, their in zip(ours, theirs, strict=True):
        # Once an earlier part differs, the table that is furthest towards the version wins.
        distance.append(abs(own - their) if not direction else -direction * their)
        direction = direction or (own > their) - (own < their)
    return tuple(distance)


def warn_of_missing_table(dialect: Dialect, origin: Origin, findings: Findings) -> None:
    if dialect.version and dialect.table and not dialect.is_exact:
        message = f"there is no flag table for {dialect.engine.title} {dialect.version}, so {dialect}'s is used"
        message += ", with the next one for what that lacks" if dialect.other_table else ""
        findings.warn("no-flag-table", message, "the engine itself checks the flags while `up` stages", origin)


def hold_to_template(dialect: Dialect, template: Template, findings: Findings) -> None:
    """Reports an engine version that is outside the range which the template says it is for."""
    if not template.engine_versions:
        return
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    title, origin, written = dialect.engine.title, template.engine_versions_origin, template.engine_versions
    measured_on = parse_version(written)
    try:
        wanted = SpecifierSet(f"=={measured_on}" if measured_on else re.sub(r"(?<=[=<> ])b(?=\d)", "", written))
    except InvalidSpecifier:
        findings.error("bad-version", f"{quoted(written)} is no version range", 'write one such as ">=0.8.0"', origin)
        return
    if dialect.version is None:
        message = f"the template is for {title} {written}, and nothing tells which version the service runs"
        findings.warn("version-unknown", message, "set the service's `engine_version`", origin)
    elif not wanted.contains(dialect.version, prereleases=True):
        report = findings.warn if measured_on else findings.error
        message = f"the template is for {title} {written}, and the service runs {dialect.version}"
        report("wrong-version", message, "set the service's `engine_version` or `image` to one in that range", origin)
