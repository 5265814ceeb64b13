"""Describes a server that is to be sized, and lays the command's options over it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from infdeploy.findings import NOWHERE, Origin, bad_input
from infdeploy.project.model.service import Service
from infdeploy.sizing.cards import Card
from infdeploy.sizing.engines import rules_for
from infdeploy.sizing.flags import Flags
from infdeploy.sizing.measured import Measurement

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.supplies import ModelDescription


@dataclass(frozen=True)
class Server:
    engine: str
    model: str
    words: tuple[str, ...] = ()
    gpus: int = 1
    version: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    origin: Origin = NOWHERE
    service: str | None = None
    # These are known once its host has been asked.
    host: str | None = None
    card: Card | None = None
    description: ModelDescription | None = None
    measurements: Sequence[Measurement] = ()

    @classmethod
    def of(cls, service: Service, origin: Origin) -> Server:
        return cls(
            engine=service.engine.name,
            model=service.model,
            words=service.command.words,
            gpus=service.gpu_count or 1,
            version=service.command.engine_version,
            env=service.server_env,
            origin=origin,
        )

    def overridden(self, overrides: Mapping[str, float | str | None]) -> Server:
        given = {key: value for key, value in overrides.items() if value is not None}
        rules = rules_for(self.engine)
        if rules is None:
            if given:
                option = "--" + next(iter(given)).replace("_", "-")
                raise bad_input("usage", f'{option} cannot apply to the engine "{self.engine}"', "remove it")
            return self
        gpus, flags = self.gpus, Flags(self.words)
        for key in given.keys() & {"tp", "pp"}:
            written = flags.text(rules.flag_names[key].lstrip("-")) or ""
            before = int(written) if written.isdecimal() else 1
            gpus = max(gpus // (before or 1), 1) * int(given[key])
        added = (word for key, value in given.items() for word in (rules.flag_names[key], str(value)))
        return replace(self, words=(*self.words, *added), gpus=gpus)
