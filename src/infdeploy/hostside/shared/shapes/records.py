"""Defines the shapes of what a host stores as JSON.

They are released: a key may be added as `NotRequired`, and none may go or change its meaning. Records stay plain
dictionaries on a host, so that keys which a later infdeploy added are written back as they were.

Import these under `TYPE_CHECKING` only. Building them would cost every host time in every run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Mapping, Sequence, TypedDict, Union, final

if TYPE_CHECKING:
    from typing_extensions import NotRequired, ReadOnly

    from ..comparisons import Comparison
    from .watching import TrafficFigures


class Identity(TypedDict):
    """Says which replica a record is about."""

    name: str
    service: str
    namespace: str | None
    slot: int


class Group(TypedDict):
    """Ties the release of one rank to the others of a replica that spans hosts."""

    # In the order of their ranks.
    hosts: Sequence[str]
    rank: int
    # Its own address, and where the ranks meet.
    address: str
    head: str
    port: int
    # It is made from all the ranks' releases, so that they only ever change together.
    id: str
    # The variable of a secret that is generated for each start.
    token_env: str | None
    # Rank 0 starts this rank's processes, so this release only holds their GPUs.
    is_claim: bool
    # The role's script runs the server, and places the work.
    has_launcher: bool


class StoredPins(TypedDict):
    """Holds the digest of each image and the commit of each model. None was left to Docker or the engine."""

    images: Mapping[str, str | None]
    models: Mapping[str, str | None]
    offline: bool


class Install(TypedDict):
    """Describes a virtual environment, in the keys of a service's `install`."""

    pip: Sequence[str]
    python: NotRequired[str]
    index_url: NotRequired[str]
    extra_index_urls: NotRequired[Sequence[str]]
    optional_index_urls: NotRequired[Sequence[str]]
    find_links: NotRequired[Sequence[str]]


class StoredRelease(Identity):
    """Holds all that one replica runs, except its secrets. `planning.release.Release` explains the keys."""

    id: str
    runtime: str
    port: int
    bind: str
    gpus: Sequence[int]
    gpu_share: float | None
    argv: Sequence[str]
    env: Mapping[str, str]
    image: str | None
    install: Install | None
    environment: str | None
    bundle: str | None
    account: str | None
    home: str
    model_cache: str
    model_path: str | None
    host_volumes: Sequence[str]
    secrets: Sequence[str]
    api_key: Mapping[str, str] | None
    files: Mapping[str, str]
    pins: StoredPins | None
    config: str | None
    group: Group | None


class Listening(TypedDict):
    """Says where a server listens. A replica's release is one, and its probe says whether it speaks TLS."""

    bind: ReadOnly[str]
    port: ReadOnly[int]


class GatewayListening(Listening):
    """Says where a gateway listens, and whether with TLS. A gateway's release is one."""

    tls: ReadOnly[bool]


class Check(TypedDict):
    prompt: str
    expect: str
    max_tokens: NotRequired[int]


class Pairing(TypedDict):
    """Describes one side of a prefill and decode pair."""

    side: str
    # The probe that is made through a router, and the settings that both sides have to share.
    probe: StoredProbe
    shared: Mapping[str, str | None]
    bootstrap_port: NotRequired[int]


class StoredProbe(TypedDict):
    """Says how a server is judged. `project.model.service.Probe` explains the keys."""

    model: str
    model_is_certain: bool
    busy_gauges: Sequence[str]
    drain_timeout: float
    checks: Sequence[Check]
    health_endpoint: str
    timeout: float
    request_timeout: float
    task: str
    warmup_requests: int
    warmup_prompt: str
    warmup_max_tokens: int
    sampling: Mapping[str, float]
    greedy_sampling: Mapping[str, float]
    transforms: Sequence[Sequence[str]]
    max_slowdown: float | None
    max_concurrent: int | None
    has_gateway: bool
    pairing: NotRequired[Pairing]
    tls: NotRequired[bool]
    prefix: NotRequired[str]
    has_no_known_task: NotRequired[bool]
    long_prompt: NotRequired[float]


class MemoryUse(TypedDict):
    """Holds what an engine logged of its GPU memory as it started, in GiB on its fullest GPU."""

    format: int
    engine: str
    engine_version: str | None
    # The names of its GPUs then, since a host's cards can be swapped.
    cards: Sequence[str | None]
    weights_gib: float | None
    kv_gib: float | None
    kv_tokens: int | None
    # The requests of the full length that its cache holds.
    full_requests: float | None


class Launch(TypedDict, total=False):
    """Notes what was seen of a server just after it had proved itself."""

    # The name that it listed.
    model: str | None
    # How its process differed from its release even then.
    quirks: Sequence[str]
    driver: str | None
    # The names of the GPU processes that may be its own under other numbers.
    beside: Sequence[str]
    # Names its process, as the runtime does.
    incarnation: str
    # How long the switch to it took.
    seconds: float
    memory: MemoryUse


class KeptRelease(TypedDict):
    """Lists a release in a replica's state, with the probe that proved it."""

    id: str
    probe: StoredProbe
    # The run that last started it and when, and when it first ran.
    run: str
    at: float
    first_at: float
    launch: NotRequired[Launch]


class ReplicaState(Identity):
    """Is a replica's `state.json`."""

    # The file that deployed it.
    source: str
    created: float
    # Oldest first.
    releases: list[KeptRelease]
    # The ids of the release that it runs, and of the one that a switch is under way to.
    current: str | None
    pending: str | None
    # The name that it answers to.
    model: NotRequired[str | None]
    # When its last switch ended.
    settled_at: NotRequired[float]


class Run(TypedDict):
    """Says in whose name a host is changed, for its history."""

    run: str
    by: str
    command: str
    changes: NotRequired[Sequence[str]]
    is_revert: NotRequired[bool]
    # Why it failed.
    cause: NotRequired[str]
    # How the new release compared with the old one, on the one replica where they were compared.
    comparison: NotRequired[Comparison]
    # In a line whose action is "watch": what clients got, and whether the run held this canary or went on from it.
    traffic: NotRequired[TrafficFigures]
    canary: NotRequired[Literal["held", "promoted"]]


class HistoryLine(Run):
    """Is one line of `history.jsonl`."""

    name: str
    service: str
    namespace: str | None
    # None for a gateway.
    slot: int | None
    at: float
    # "maintain" is about the host, and has no service. The last two are the watchdog's.
    action: Literal["switch", "stop", "remove", "gateway", "watch", "maintain", "restart", "give-up"]
    outcome: Literal["interrupted", "done", "rolled_back", "failed"]
    release: str | None
    previous: str | None


@final
class StoredRouter(TypedDict):
    """Describes SGLang's router, as part of a gateway's release."""

    name: str
    runtime: str
    image: None
    # The name of its list of prefill replicas.
    prefill: str | None
    # The commands of the script that keeps its list of workers, and of the router itself.
    keeper: Sequence[str]
    command: Sequence[str]
    port: int
    metrics_port: int
    install: Install | None
    environment: str | None


class StoredDoorKey(TypedDict):
    services: Sequence[str]
    requests_per_minute: int | None
    max_concurrent: int | None


class StoredDoor(TypedDict):
    """Describes a front door, as part of a gateway's release. `project.model.gateway.Door` explains the keys."""

    format: int
    models: Mapping[str, Sequence[str]]
    keys: Mapping[str, StoredDoorKey]
    max_body: int
    longest_hold_ms: int


class Upstream(TypedDict):
    """Is a service's gateway, as a front door on its host reaches it."""

    address: str
    port: int
    tls: bool
    key: str | None
    # The names that its replicas list.
    models: Sequence[str]


@final
class StoredGatewayRelease(TypedDict):
    """Holds all that one gateway runs, except its secrets and members. `GatewayRelease` explains the keys."""

    id: str
    name: str
    service: str
    namespace: str | None
    runtime: str
    image: str | None
    program: str
    bind: str
    port: int
    tls: bool
    checks_key: bool
    paths: Sequence[str]
    timeout: float
    config: str
    files: Mapping[str, str]
    router: StoredRouter | None
    feeds: str | None
    cors: NotRequired[Sequence[str]]
    hold: NotRequired[float]
    max_held: NotRequired[int]
    metrics_port: NotRequired[int | None]
    metrics_bind: NotRequired[str | None]
    affinity: NotRequired[bool]
    door: NotRequired[StoredDoor | None]
    is_behind_door: NotRequired[bool]
    is_inner: NotRequired[bool]


@final
class SupervisedWatchdog(TypedDict):
    """Names the watchdog to supervisord's runner."""

    name: str
    runtime: str
    image: None


# What a runtime runs. All but the first are final, so that `"group" in program` tells mypy which it is.
Program = Union[StoredRelease, StoredGatewayRelease, StoredRouter, SupervisedWatchdog]


class NewMember(TypedDict):
    """Tells a gateway of a replica."""

    host: str
    slot: int
    # The name or address that the gateway is to reach it at.
    target: str
    port: int
    # Its health route, the requests that it may have at once, and its API key.
    health: str
    limit: int | None
    key: str | None
    pairing: Pairing | None


class StoredMember(NewMember):
    """Is a replica as its gateway has it."""

    # The IP address that `target` stood for when it joined.
    address: str
    # It is drained.
    out: bool
    # It is one side of a pair, and has not yet answered together with the other.
    is_unproven: NotRequired[bool]
    # Behind a front door: the names that it listed when it joined.
    models: NotRequired[Sequence[str]]


class GatewaySettings(TypedDict):
    """Holds all that the files say of a gateway."""

    release: StoredGatewayRelease
    # The keys that clients may send, and the certificate with its key.
    keys: Sequence[str]
    pem: str | None
    # The Lua scripts that its configuration loads, by their file names.
    scripts: NotRequired[Mapping[str, str]]
    # Of a front door: the SHA-256 of each key, by its name. The keys themselves never reach the host.
    key_hashes: NotRequired[Mapping[str, str]]


class GatewayRecord(GatewaySettings):
    """Is a gateway's `gateway.json`."""

    name: str
    source: str
    created: float
    members: dict[str, StoredMember]
    # A key that the host has made. A door takes it from `health`, and a gateway behind a door takes it from that.
    own_key: NotRequired[str]
    # Of a front door: each service's gateway.
    upstreams: NotRequired[Mapping[str, Upstream]]
    # Of a front door: for a service, those that it no longer lists and that had one of its names, the latest first.
    predecessors: NotRequired[Mapping[str, Sequence[str]]]


class Provenance(TypedDict):
    """Says which inventory deployed a service to a host. `project.provenance.InventoryIdentity` explains the keys."""

    paths: Sequence[str]
    hosts: str
    # The account that it logged in as, and whether it became root.
    account: NotRequired[tuple[str, bool]]


class MaintenanceNote(TypedDict):
    """Says how far a `maintain` has got with a host."""

    format: int
    # A digest of what is to be done, and the run that first set out to do it.
    job: str
    series: str
    state: Literal["waiting", "begun", "done"]
    # The run that wrote this, and when.
    run: str
    at: float
