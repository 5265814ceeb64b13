"""Defines a release, which is all that one replica runs except its secrets. Hosts store it as JSON."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from infdeploy.planning.stored import from_stored

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import Group, Install, StoredPins, StoredRelease

# A mend that changes rendered text holds from a new edition on, and the text of the earlier ones stays as it was.
# 2: ports that cannot overlap; the engine's own limit on loading; a container's working folder; GPUs that come late.
NEWEST_EDITION = 2


@dataclass(frozen=True)
class Choices:
    """Holds what infdeploy itself chooses for a release. A new choice restarts nothing: it waits for a change."""

    edition: int
    # The first of the ports that the engine's own processes meet on.
    internal_port: int | None
    # `readiness.timeout`, for an engine that would otherwise give up sooner.
    load_seconds: int | None


@dataclass(frozen=True)
class Release:
    """Is all that one replica runs, except its secrets."""

    name: str
    service: str
    namespace: str | None
    slot: int
    runtime: str
    port: int
    bind: str
    gpus: Sequence[int]
    argv: Sequence[str]
    env: Mapping[str, str]
    image: str | None
    install: Install | None
    # The folder of the virtual environment that `install` builds.
    environment: str | None
    # The digest of the service's `files`.
    bundle: str | None
    # None for a container that runs as its image says.
    account: str | None
    home: str
    model_cache: str
    model_path: str | None
    host_volumes: Sequence[str]
    # The names of the secret variables, and the route that the API key takes.
    secrets: Sequence[str]
    api_key: Mapping[str, str] | None
    # The unit, stack or program, by path.
    files: Mapping[str, str]
    gpu_share: float | None = None
    pins: StoredPins | None = None
    id: str = ""
    # The file of an engine that is set by one, without the API key.
    config: str | None = None
    # For a rank of a replica that spans hosts.
    group: Group | None = None
    # The `Choices` that it was rendered with. They count towards its id only through the text that they change.
    edition: int = 1
    internal_port: int | None = None
    load_seconds: int | None = None
    # The port that its service would have had, if it was given a spare one. That is no part of its id either.
    usual_port: int | None = None

    @property
    def choices(self) -> Choices:
        return Choices(self.edition, self.internal_port, self.load_seconds)

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(self.group["hosts"]) if self.group else ()

    @property
    def is_follower(self) -> bool:
        """Tells whether this is a rank above 0, which takes no requests."""
        return bool(self.group and self.group["rank"])

    @property
    def is_claim(self) -> bool:
        """Tells whether this rank only holds GPUs, for processes that rank 0 starts."""
        return bool(self.group and self.group["is_claim"])

    def named_by_content(self) -> Release:
        # Unset fields are left out, so that adding a field does not rename every release.
        unnamed = ("id", "usual_port", *vars(self.choices))
        content = {key: value for key, value in vars(self).items() if value is not None and key not in unnamed}
        return replace(self, id=digest(content)[:12])

    def to_json(self) -> StoredRelease:
        return cast("StoredRelease", dict(vars(self)))

    @classmethod
    def from_json(cls, stored: StoredRelease) -> Release:
        return from_stored(cls, stored)


def qualified(service: str, namespace: str | None) -> str:
    return f"{namespace}_{service}" if namespace else service


def replica_name(service: str, namespace: str | None, slot: int) -> str:
    return f"infdeploy-{qualified(service, namespace)}-{slot}"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
