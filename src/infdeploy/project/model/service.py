"""Defines a service as the files ask for it, with how it is probed and rolled."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

from infdeploy.engines.command import Command, VersionGuess
from infdeploy.engines.roles import Engine
from infdeploy.engines.serving import flags_in
from infdeploy.findings import Finding, Findings, Origin
from infdeploy.formats import Template
from infdeploy.formats.template import HostGpus
from infdeploy.hostside.shared.layout import API_KEY
from infdeploy.project.bundles import Bundle
from infdeploy.project.secrets import SecretSource

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import Check, Install, Pairing, StoredProbe

Runtime = Literal["systemd", "compose", "supervisor"]


@dataclass(frozen=True)
class Probe:
    """Says how a server is judged. It is no part of a release, so changing it restarts nothing."""

    model: str
    model_is_certain: bool
    busy_gauges: tuple[str, ...]
    drain_timeout: float
    checks: tuple[Check, ...]
    health_endpoint: str = "/health"
    timeout: float = 1800
    request_timeout: float = 60
    task: str = "chat"
    warmup_requests: int = 3
    warmup_prompt: str = "Say hello."
    warmup_max_tokens: int = 16
    # Parameters for requests, and for those whose answer is checked; then what is done to that answer first.
    sampling: Mapping[str, float] = field(default_factory=dict)
    greedy_sampling: Mapping[str, float] = field(default_factory=lambda: {"temperature": 0})
    transforms: tuple[tuple[str, str], ...] = ()
    # The share of its speed that a new release may lose, and the requests that a gateway sends one replica at once.
    max_slowdown: float | None = None
    max_concurrent: int | None = None
    has_gateway: bool = False
    # For one `side` of a prefill and decode pair: the `probe` that is made through a router, and `bootstrap_port`.
    pairing: Pairing | None = None
    # Whether the server itself speaks HTTPS, and what it puts before its routes. `health_endpoint` has that already.
    tls: bool = False
    prefix: str = ""
    # Its task is `none` because no request is known for its model, and not because the files say so.
    has_no_known_task: bool = False
    # The seconds that a new release's long prompts may take. None leaves that to the host.
    long_prompt: float | None = None

    @property
    def needs_text(self) -> bool:
        return bool(self.checks) or self.max_slowdown is not None

    @property
    def bootstrap_port(self) -> int | None:
        """Returns the bootstrap port of a prefill service's first replica on a host."""
        return self.pairing.get("bootstrap_port") if self.pairing else None

    def to_json(self) -> StoredProbe:
        """Returns the probe as a host gives it back, with lists for tuples, so that the two can be compared."""
        # These are left out while unset, so that a probe which was stored without them is still the same probe.
        optional = ("pairing", "tls", "prefix", "has_no_known_task")
        fields = {key: value for key, value in vars(self).items() if key not in optional or value}
        if self.long_prompt is None:
            del fields["long_prompt"]
        return cast("StoredProbe", json.loads(json.dumps(fields, default=dict)))


@dataclass(frozen=True)
class Rollout:
    """Holds a service's `rollout` keys."""

    serial: tuple[int | str, ...] = (1,)
    on_failure: Literal["rollback", "halt"] = "rollback"
    # In seconds, and as a share of 1.
    watch: float = 0
    max_errors: float = 0.05
    compare: Literal["warn", "fail", "none"] = "warn"
    warm_weights: bool = True
    share_caches: bool = True


@dataclass(frozen=True)
class Watchdog:
    """Says how often a replica is probed, and after how many failures it is restarted."""

    # The seconds between two checks, and how many in a row have to fail.
    interval: float = 30
    failures: int = 3


@dataclass(frozen=True)
class Hooks:
    """Holds the commands that the operator's machine runs around a replica's turn."""

    before_stop: tuple[str, ...]
    after_ready: tuple[str, ...]
    timeout: float
    folder: Path


@dataclass(frozen=True)
class RegistryLogin:
    """Holds the account with which a service's image is pulled."""

    username: str | SecretSource
    password: SecretSource


@dataclass(frozen=True)
class Nodes:
    """Describes the hosts that one replica spans."""

    count: int
    # Each replica's hosts in the order of their ranks, if they are named.
    sets: tuple[tuple[str, ...], ...] = ()
    rendezvous_port: int | None = None


@dataclass(frozen=True)
class Rereading:
    """Holds the warnings of a recipe that was read for some GPUs, and a way to read it for others."""

    warnings: tuple[Finding, ...]
    # It takes the GPUs, and the parallel size if that has been chosen.
    service_for: Callable[[HostGpus, int | None, Findings], Service | None]


@dataclass(frozen=True)
class Service:
    """Describes one service, with one host's variables filled in."""

    name: str
    origins: Mapping[str, Origin]
    template: Template
    engine: Engine
    command: Command
    model: str
    runtime: Runtime
    image: str | None
    install: Install | None
    registry_login: RegistryLogin | None
    replicas: int | Literal["max"] | None
    gpu_count: int
    named_gpus: tuple[int, ...] | None
    port: int
    bind: str
    env: Mapping[str, str]
    bundle: Bundle | None
    volumes: tuple[str, ...]
    user: str | None
    secrets: Mapping[str, SecretSource]
    api_key: SecretSource | None
    probe: Probe
    rollout: Rollout
    keep_releases: int
    # Set while only a host can tell the engine's version.
    guess: VersionGuess | None = field(default=None, compare=False, repr=False)
    # Set if the template is a recipe.
    rereading: Rereading | None = field(default=None, compare=False, repr=False)
    gpu_share: float | None = None
    prefetch: tuple[str, ...] = ()
    # All that a gateway accepts. The engine has the first.
    api_keys: tuple[SecretSource, ...] = ()
    hooks: Hooks | None = None
    # `bind` is a guess at the host's address, until the host has been asked.
    binds_own_address: bool = False
    nodes: Nodes | None = None
    # No file sets `readiness.task`, so the probe's is a first guess, until the model's config has been read.
    derives_task: bool = False
    watchdog: Watchdog | None = None
    # The service does not set `port`, so that is only the usual one, and gives way to others.
    may_move_port: bool = False
    # It holds a webhook's URL.
    notify: SecretSource | None = None

    @property
    def server_env(self) -> dict[str, str]:
        """Returns the variables that the files give the server."""
        return {**self.engine.env, **self.template.env, **self.env}

    @property
    def flags(self) -> dict[str, str]:
        return flags_in(self.engine, self.command.words, self.server_env)

    @property
    def other_hub_setting(self) -> str | None:
        """Names the variable, if one is set, that makes the engine fetch models from another hub than Hugging Face."""
        name = self.engine.other_hub_env
        return name if name and self.server_env.get(name, "").strip().lower() in ("1", "true") else None

    @property
    def own_cache_setting(self) -> str | None:
        """Names the variable or flag, if any, that makes the engine look for weights where none are staged."""
        given = {*self.env, *self.command.words}
        return next(
            filter(given.__contains__, ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "--download-dir")), None
        )

    def server_secrets(self) -> dict[str, SecretSource]:
        """Returns the secrets that the server itself gets, by the names that hosts keep them under."""
        return {**self.secrets, **({API_KEY: self.api_key} if self.api_key else {})}

    def every_secret(self) -> list[SecretSource]:
        login = vars(self.registry_login).values() if self.registry_login else ()
        return [*self.server_secrets().values(), *(part for part in login if isinstance(part, SecretSource))]

    @property
    def spare_ports(self) -> range:
        """Lists the ports that the service may count up from when its usual one is taken."""
        return range(self.port + 100, self.port + 2000 if self.may_move_port else 0, 100)

    def origin_of(self, key: str) -> Origin:
        return self.origins.get(key, self.origins["name"])
