"""Lists the images and models that a service names, which could move upstream, and holds their pins."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from infdeploy.engines.images import split_image
from infdeploy.engines.model_names import flag_values
from infdeploy.project.model.service import Service

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import StoredPins

# Marks the id of an image that was built or loaded on a host. It holds for that host alone.
LOCAL = "local:"
_NO_WEIGHTS = "dummy"
_REPOSITORY = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*(?<!\.gguf)(?<!\.json)(@[\w./-]+)?", re.ASCII)


@dataclass(frozen=True)
class Pins:
    """Holds the pins of one service on one host. None marks a reference that is left to Docker or the engine."""

    images: Mapping[str, str | None] = field(default_factory=dict)
    models: Mapping[str, str | None] = field(default_factory=dict)
    # The host cannot reach the hub, so the engine is told not to try.
    offline: bool = False
    # What a later infdeploy stored beside these. It is part of the release's id, so it is written back.
    unknown: Mapping[str, object] = field(default_factory=dict)

    def to_json(self) -> StoredPins | None:
        if not self.images and not self.models and not self.unknown:
            return None
        known: StoredPins = {"images": self.images, "models": self.models, "offline": self.offline}
        return cast("StoredPins", {**self.unknown, **known})

    @classmethod
    def from_json(cls, stored: StoredPins | None) -> Pins:
        if not stored:
            return cls()
        unknown = {key: value for key, value in stored.items() if key not in ("images", "models", "offline")}
        return cls(stored.get("images", {}), stored.get("models", {}), stored.get("offline", False), unknown)

    def image_to_run(self, reference: str) -> str:
        """Returns our own tag for a pinned image. One that was loaded from an archive has no digest to be run by."""
        pin, parts = self.images.get(reference), split_image(reference)
        if not pin or not parts:
            return reference
        return f"{parts[0]}:{(parts[1] or 'pinned')[:110]}-{pin.rpartition(':')[2][:12]}"


@dataclass(frozen=True)
class Repository:
    """Names a model repository that a service needs."""

    # owner/name, with @revision unless that is main.
    reference: str
    load_format: str | None = None
    is_the_model: bool = False

    @property
    def name(self) -> str:
        return self.reference.partition("@")[0]

    @property
    def revision(self) -> str:
        return self.reference.partition("@")[2] or "main"


def repositories(service: Service) -> list[Repository]:
    """Lists a service's hub repositories: the model, then draft models, adapters, tokenizers and `prefetch`."""
    engine, words = service.engine, service.command.words
    if service.own_cache_setting:
        return []
    found = []
    # An engine with a flag for hub models keeps them in a cache of its own.
    if not engine.hub_model_flag:
        revision = flag_values(words, engine.revision_flag)[:1]
        found.append(Repository("@".join([service.model, *revision]), _load_format(service), is_the_model=True))
    for flag, kind in engine.repository_flags.items():
        names = (name for value in flag_values(words, flag) for name in _names_in(value))
        found += [Repository(name, _NO_WEIGHTS if kind == "tokenizer" else None) for name in names]
    found += map(Repository, (*service.template.requirements.repositories, *service.prefetch))
    shipped = {name.partition("/")[0] for name in service.bundle.entries} if service.bundle else set()
    unique: dict[str, Repository] = {}
    for one in found:
        if _REPOSITORY.fullmatch(one.reference) and ".." not in one.reference and one.name.split("/")[0] not in shipped:
            unique.setdefault(one.reference, one)
    return list(unique.values())


def _load_format(service: Service) -> str | None:
    for given in flag_values(service.command.words, "load-format"):
        if given != "auto":
            return given
    for part, load_format in service.engine.load_format_by_name.items():
        if part in service.model.lower():
            return load_format
    return service.engine.default_load_format


def with_revisions(argv: Sequence[str], service: Service, pins: Pins) -> list[str]:
    engine, named = service.engine, repositories(service)
    model = next((pins.models.get(one.reference) for one in named if one.is_the_model), None)
    tokenizer = next((one for one in named if one.load_format == _NO_WEIGHTS and not one.is_the_model), None)
    revisions = {engine.revision_flag: model}
    # Engines look for a separate tokenizer at the model's revision, which its repository does not have.
    if tokenizer and not flag_values(argv, engine.tokenizer_revision_flag):
        if not engine.tokenizer_revision_flag:
            return list(argv)
        revisions[engine.tokenizer_revision_flag] = model and (pins.models.get(tokenizer.reference) or "main")
    words = list(argv)
    for flag, commit in revisions.items():
        if flag and commit:
            at = words.index(f"--{flag}") if f"--{flag}" in words else len(words)
            words[at : at + 2] = f"--{flag}", commit
    return words


def _names_in(value: str) -> Iterator[str]:
    """Yields the repositories in a flag's value, which is a name, an adapter's NAME=name, or JSON."""
    if not value.startswith("{"):
        yield value.rpartition("=")[2]
        return
    with contextlib.suppress(ValueError):
        fields = json.loads(value)
        yield from (fields[key] for key in ("model", "path", "lora_path") if isinstance(fields.get(key), str))
