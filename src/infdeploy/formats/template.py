"""Defines `Template`, which says how to serve one model, whatever file it came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infdeploy.documents.tree import Table
from infdeploy.findings import NOWHERE, Finding, Origin


@dataclass(frozen=True)
class Setting:
    """Holds one engine flag.

    `value` is as in a service's `args`: a switch, None to remove it, text, a list or a mapping.
    """

    flag: str
    value: Any
    origin: Origin = NOWHERE
    # A number's text as it was written: a revision 0123456 is not 42798.
    spelling: str | None = None
    # The exact arguments, where the template spelt them out.
    words: tuple[str, ...] | None = None

    @property
    def key(self) -> str:
        """Returns the flag's name, which is the same for every way to write it."""
        return flag_key(self.flag)


def flag_key(flag: str) -> str:
    return flag.lstrip("-").replace("_", "-")


@dataclass(frozen=True)
class Requirements:
    """Holds what a template asks of each host that a replica is placed on. None asks nothing."""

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
class Speculation:
    """Describes speculative decoding, in words that each role turns into its own flags."""

    origin: Origin
    method: str | None = None
    draft_model: str | None = None
    tokens: int | None = None
    others: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Capacity:
    """Holds the most that one replica was tested with, or is set to take."""

    max_concurrent: int | None = None
    context_limit: int | None = None


@dataclass(frozen=True)
class Benchmark:
    """Holds the speed that a serving card claims, and who measured it."""

    tok_s: float
    ttft_ms: float | None = None
    peak_tok_s: float | None = None
    concurrency: int | None = None
    author: str | None = None
    date: str | None = None
    status: str | None = None


@dataclass(frozen=True)
class Sampling:
    """Holds the parameters of infdeploy's own requests."""

    ordinary: Mapping[str, float] = field(default_factory=dict)
    # As near to repeatable as the template allows.
    greedy: Mapping[str, float] = field(default_factory=lambda: {"temperature": 0})


@dataclass(frozen=True)
class HostGpus:
    """Describes the GPUs of the host that a template is read for, as far as they are known."""

    name: str | None = None
    count: int | None = None
    # Of each.
    memory_gb: float | None = None
    compute_capability: float | None = None


@dataclass(frozen=True)
class Splitting:
    """Says over how many GPUs a recipe's model is split."""

    flag: str
    size: int
    # Those that sizing may choose from, the most wanted first. There are none if the service has chosen.
    sizes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Overrides:
    """Holds what a service lays over its template, where that changes what is valid in the template."""

    model: str | None = None
    args: Table = field(default_factory=Table)
    config: Table = field(default_factory=Table)
    # The service names its engine's version, which may know settings that infdeploy does not.
    has_own_version: bool = False
    # The rest is for recipes. The service says what runs, by its version, image, install or program.
    has_own_build: bool = False
    recipe: Table = field(default_factory=Table)
    gpus: int | None = None
    nodes: int = 1
    # The names of the service's `files`.
    shipped: tuple[str, ...] = ()
    host_gpus: HostGpus = HostGpus()
    # The size that sizing has chosen, or that a replica runs with.
    parallel_size: int | None = None


@dataclass(frozen=True)
class Template:
    """Says how to serve one model."""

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
    # The kind of file, for people: nothing is decided by it.
    format: str = "json"
    # The engine's versions that it is for, as a Python version specifier; a bare version is only advice.
    engine_versions: str | None = None
    engine_versions_origin: Origin = NOWHERE
    # It may be for a fork of the engine, and has no way to say so.
    may_need_fork: bool = False
    speculation: Speculation | None = None
    # The whole configuration of an engine that is set by a file. `settings` then has the service's `args` already.
    config: Mapping[str, Any] | None = None
    api_key: str | None = field(default=None, repr=False)
    bind: str | None = None
    # A count or indices, where the engine's flags do not tell.
    gpus: int | tuple[int, ...] | None = None
    replicas: int | None = None
    nodes: int = 1
    # Where the file lists its nodes, the first of which starts the others: each one's devices, and its address.
    node_gpus: tuple[tuple[int, ...], ...] = ()
    node_addresses: tuple[str, ...] = ()
    rendezvous_port: int | None = None
    # How long the engine is set to take over a stop.
    shutdown_seconds: int = 0
    # Local files that ship into the working folder: each one's name there, its path and where it is named.
    files: tuple[tuple[str, Path, Origin], ...] = ()
    # Further Python packages that it needs.
    packages: tuple[str, ...] = ()
    sampling: Sampling = Sampling()
    # Regular expressions with their replacements, applied to an answer before it is checked.
    transforms: tuple[tuple[str, str], ...] = ()
    capacity: Capacity = Capacity()
    # The most trustworthy first.
    benchmarks: tuple[Benchmark, ...] = ()
    hardware: str = ""
    notes: tuple[str, ...] = ()
    # Why it cannot be deployed, though it is valid. These are warnings until it is.
    blockers: tuple[Finding, ...] = ()
    # Only a recipe has this, and only a recipe depends on its host's GPUs.
    splitting: Splitting | None = None
