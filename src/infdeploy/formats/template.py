"""How to serve one model, whatever file it came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from infdeploy.findings import NOWHERE, Origin


@dataclass(frozen=True)
class Setting:
    """One engine flag. `value` is as in a service's `args`: a switch, None to remove it, text, a list or a mapping."""

    flag: str
    value: Any
    origin: Origin = NOWHERE
    # A number's text as it was written: a revision 0123456 is not 42798.
    spelling: str | None = None
    # The exact arguments, where the template spelt them out.
    words: tuple[str, ...] | None = None

    @property
    def key(self) -> str:
        """The same for every way to write the flag."""
        return flag_key(self.flag)


def flag_key(flag: str) -> str:
    return flag.lstrip("-").replace("_", "-")


@dataclass(frozen=True)
class Requirements:
    """What a template asks of each host that a replica is placed on. None asks nothing."""

    gpus: int | None = None
    # Of each GPU, as it is sold.
    gpu_size_gb: float | None = None
    # Free over all of the replica's GPUs, each of which has to bring its even part.
    free_gpu_memory_gb: float | None = None
    compute_capability: float | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    nvlink: bool = False
    cpus: float | None = None
    ram_gb: float | None = None
    disk_gb: float | None = None
    # Paths that have to exist on the host, and hub repositories to stage besides the model.
    paths: tuple[str, ...] = ()
    repositories: tuple[str, ...] = ()


@dataclass(frozen=True)
class Template:
    origin: Origin
    engine: str
    engine_origin: Origin
    model: str
    settings: tuple[Setting, ...] = ()
    # Only a custom engine's template has these two; otherwise the role knows.
    command: tuple[str, ...] | None = None
    model_flag: str | None = None
    image: str | None = None
    image_tag: str | None = None
    port: int | None = None
    gpu_types: tuple[str, ...] = ()
    requirements: Requirements = Requirements()
    readiness: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    title: str = ""
    summary: str = ""
    explanation: str = ""
    model_mode: str | None = None
