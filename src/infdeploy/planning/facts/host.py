"""Holds what is known of a host, whether observed or assumed from the inventory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from infdeploy.hostside.shared.layout import expand_home
from infdeploy.planning.facts.deviations import Deviation
from infdeploy.planning.facts.gateway import GatewayFacts
from infdeploy.planning.facts.network import Network
from infdeploy.planning.facts.ownership import Owner, is_own_namespace
from infdeploy.planning.pins import Pins, repositories
from infdeploy.planning.release import Release
from infdeploy.project.model.host import Host
from infdeploy.project.model.project import Project
from infdeploy.project.model.service import Service
from infdeploy.sizing.cards import Card, name_words

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.facts import (
        LocalImage,
        Needs,
        SeenCanary,
        SeenGpu,
        SeenHost,
        SeenReplica,
        UnusableDocker,
        UsableDocker,
    )
    from infdeploy.hostside.shared.shapes.records import MaintenanceNote, MemoryUse, Provenance, StoredProbe
    from infdeploy.hostside.shared.shapes.watchdog import SeenWatchdog
    from infdeploy.hostside.shared.shapes.watching import CanaryNote


# A program's name, with the PATH to look on, or None for the host's own.
ProgramQuery = tuple[str, str | None]
DOCKER: ProgramQuery = ("docker", None)
NVIDIA_MODPROBE: ProgramQuery = ("nvidia-modprobe", None)
# A replica is asked to generate only in a run that would stop one of its service. A "sick" one did not, although its
# health route answers. An "unsure" one has other requests, and no counter that tells whether they advance.
Generation = Literal["unknown", "generates", "unsure", "sick"]


@dataclass(frozen=True)
class Gpu:
    """Is one of a host's GPUs, and says who uses it."""

    index: int
    name: str | None = None
    memory_mib: float | None = None
    free_mib: float | None = None
    compute_capability: float | None = None
    mig: bool = False
    nvlinks: Sequence[int] = ()
    users: Sequence[str] = ()
    # Those of its users that are known to be no replica's.
    foreign_processes: Sequence[str] = ()
    is_assumed: bool = False

    def is_a(self, gpu_type: str) -> bool:
        """Tells whether it is of a kind: `rtx6000-pro` is an "NVIDIA RTX PRO 6000 Blackwell", `h200` no GH200."""
        return self.name is None or name_words(gpu_type) <= name_words(self.name)

    @classmethod
    def from_json(cls, seen: SeenGpu, foreign: Sequence[tuple[int, int]]) -> Gpu:
        foreign_pids = {pid for index, pid in foreign if index == seen["index"]}
        users = [(pid, f"{name} (process {pid})") for pid, name in seen["holders"]]
        return cls(
            index=seen["index"],
            name=seen["name"],
            memory_mib=seen["memory_mib"],
            free_mib=seen["free_mib"],
            compute_capability=seen["compute_capability"],
            mig=seen["mig"],
            nvlinks=seen["nvlinks"],
            users=[user for _, user in users],
            foreign_processes=[user for pid, user in users if pid in foreign_pids],
        )


@dataclass(frozen=True)
class Machine:
    """Describes a host's processor, memory and disk, and whether it enforces SELinux."""

    architecture: str | None = None
    cores: int | None = None
    ram_mib: int | None = None
    # Where the weights go.
    free_disk_bytes: int | None = None
    enforces_selinux: bool = False


@dataclass(frozen=True)
class Docker:
    """Describes a host's Docker and its images, or says why it cannot be used."""

    problem: str | None = None
    # "podman", "rootless" or "snap", where it is not the usual engine.
    variant: str | None = None
    gpu_access: str | None = "hook"
    systemd_cgroups: bool = False
    unlimited_memlock: bool = True
    # Those of the services' images that it has.
    images: Mapping[str, LocalImage] = field(default_factory=dict)

    @classmethod
    def from_json(cls, seen: UsableDocker | UnusableDocker) -> Docker:
        if seen["state"] == "unusable":
            return cls(problem=seen["reason"], variant=seen["variant"])
        return cls(
            variant=seen["variant"],
            gpu_access=seen["gpu_access"],
            systemd_cgroups=seen["systemd_cgroups"],
            unlimited_memlock=seen["unlimited_memlock"],
            images=seen["images"],
        )


@dataclass(frozen=True)
class Listener:
    """Is a port that something on the host listens on, and names what does."""

    address: str
    port: int
    holder: str


@dataclass(frozen=True)
class Canary:
    """Marks a replica that `up --canary` has changed ahead of the rest of its service."""

    note: CanaryNote
    previous: Release | None

    @classmethod
    def from_json(cls, seen: SeenCanary) -> Canary:
        return cls(seen["note"], Release.from_json(seen["previous"]) if seen["previous"] else None)


@dataclass(frozen=True)
class Deployed:
    """A replica that a host has. It has no release if its first start failed."""

    name: str
    service: str
    namespace: str | None
    slot: int
    source: str
    release: Release | None = None
    unfinished: bool = False
    running: bool = False
    answering: bool = False
    # Changes whenever it is started again.
    incarnation: str = ""
    starts_at_boot: bool = True
    is_masked: bool = False
    deviations: Sequence[Deviation] = ()
    # The driver that it last proved itself on.
    driver: str | None = None
    secret_fingerprints: Mapping[str, str] = field(default_factory=dict)
    # None until a release has proved itself.
    probe: StoredProbe | None = None
    model: str | None = None
    # When its release first ran. A restart does not make its pins the newest.
    since: float = 0
    lost_models: Sequence[str] = ()
    # The release that a switch was cut short on the way to, if that may be the one that runs.
    pending: Release | None = None
    generation: Generation = "unknown"
    canary: Canary | None = None
    # How long the switch to its release took.
    switch_seconds: float | None = None
    # What its engine logged of its GPU memory when its release last started.
    memory_use: MemoryUse | None = None

    @property
    def installed(self) -> list[Release]:
        """Lists the releases whose GPUs and ports it may hold."""
        return [one for one in (self.release, self.pending) if one]

    @property
    def is_working(self) -> bool:
        """Tells whether it answers, or is a rank that runs, and has not been found sick."""
        is_follower = self.release is not None and self.release.is_follower
        return (self.running if is_follower else self.answering) and self.generation != "sick"

    @property
    def speaks_tls(self) -> bool:
        return bool(self.probe and self.probe.get("tls"))

    @property
    def pins(self) -> Pins:
        return Pins.from_json(self.release.pins if self.release else None)

    def has_other_driver(self, facts: HostFacts) -> bool:
        return bool(self.driver and facts.driver_version and self.driver != facts.driver_version)

    @property
    def owner(self) -> Owner:
        return Owner(self.service, self.namespace, self.source)

    def is_ours(self, host: Host, project: Project) -> bool:
        return self.owner.is_ours(host, project, host.services)

    @classmethod
    def from_json(cls, seen: SeenReplica) -> Deployed:
        state = seen["state"]
        return cls(
            name=state["name"],
            service=state["service"],
            namespace=state["namespace"],
            slot=state["slot"],
            source=state["source"],
            release=Release.from_json(seen["release"]) if seen["release"] else None,
            pending=Release.from_json(seen["pending"]) if seen["pending"] else None,
            canary=Canary.from_json(seen["canary"]) if seen["canary"] else None,
            unfinished=state["pending"] is not None,
            running=seen["running"],
            answering=seen["answering"],
            incarnation=seen["incarnation"],
            starts_at_boot=seen["starts_at_boot"],
            is_masked=seen["is_masked"],
            deviations=[Deviation(**one) for one in seen["deviations"]],
            driver=seen["launch"].get("driver"),
            switch_seconds=seen["launch"].get("seconds"),
            memory_use=seen["launch"].get("memory"),
            secret_fingerprints=seen["secrets"],
            probe=seen["probe"],
            lost_models=seen["lost_models"],
            model=state.get("model"),
            since=next((entry["first_at"] for entry in state["releases"] if entry["id"] == state["current"]), 0),
        )


@dataclass(frozen=True)
class HostFacts:
    """Holds all that the planner knows of one host."""

    root: str
    login_user: str
    login_home: str
    privileged: bool
    systemd: bool = True
    supervisor_version: str | None = None
    # None: nothing is known, so there are as many as are asked for.
    gpus: tuple[Gpu, ...] | None = None
    gpu_problem: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    machine: Machine = field(default_factory=Machine)
    docker: Docker = field(default_factory=Docker)
    programs: Mapping[ProgramQuery, str | None] = field(default_factory=dict)
    accounts: Mapping[str, Sequence[int] | None] = field(default_factory=dict)
    # By service, for those whose files do not tell.
    engine_versions: Mapping[str, str | None] = field(default_factory=dict)
    bundles: Sequence[str] = ()
    listeners: tuple[Listener, ...] = ()
    # Those of the ports for engines' own processes that anything listens on.
    busy_internal_ports: Sequence[int] = ()
    replicas: tuple[Deployed, ...] = ()
    # For each service. They are chosen once the whole fleet has been seen.
    pins: Mapping[str, Pins] = field(default_factory=dict)
    gateways: GatewayFacts = field(default_factory=GatewayFacts)
    network: Network = field(default_factory=Network)
    # The damaged files of each replica and gateway that has some. Those are in no other list.
    damaged: Mapping[str, Sequence[str]] = field(default_factory=dict)
    watchdog: SeenWatchdog | None = None
    # By service, qualified with its namespace. What the first release deployed has none.
    provenance: Mapping[str, Provenance] = field(default_factory=dict)
    maintenance: MaintenanceNote | None = None

    def expand(self, path: str) -> str:
        return expand_home(path, self.login_home)

    def card_of(self, gpu: Gpu) -> Card:
        """Describes a GPU for sizing. One that reports no memory of its own uses the machine's."""
        total_mib = int(gpu.memory_mib or self.machine.ram_mib or 0)
        return Card(gpu.name, total_mib, gpu.compute_capability, not gpu.memory_mib)

    def replicas_of(self, service: str, host: Host) -> list[Deployed]:
        """Returns a service's replicas, without those of another namespace's service that has the same name."""
        return [one for one in self.replicas if one.service == service and is_own_namespace(host, one.namespace)]

    @classmethod
    def from_json(cls, seen: SeenHost) -> HostFacts:
        gpus = seen["gpus"] or {"gpus": [], "problem": None, "driver_version": None, "cuda_version": None}
        return cls(
            root=seen["root"],
            login_user=seen["login"][0],
            login_home=seen["login"][1],
            privileged=seen["privileged"],
            systemd=seen["systemd"],
            supervisor_version=seen["supervisor"],
            gpus=tuple(Gpu.from_json(gpu, seen["foreign_processes"]) for gpu in gpus["gpus"]),
            gpu_problem=gpus["problem"],
            driver_version=gpus["driver_version"],
            cuda_version=gpus["cuda_version"],
            machine=Machine(**seen["machine"]),
            docker=Docker.from_json(seen["docker"]) if seen["docker"] else Docker(),
            programs={(name, path): found for name, path, found in seen["programs"]},
            accounts=seen["accounts"],
            engine_versions=seen["engine_versions"],
            bundles=seen["bundles"],
            listeners=tuple(Listener(**listener) for listener in seen["listeners"]),
            busy_internal_ports=seen["busy_internal_ports"],
            replicas=tuple(map(Deployed.from_json, seen["replicas"])),
            gateways=GatewayFacts.from_json(seen["gateways"]),
            damaged=seen["damaged"],
            watchdog=seen["watchdog"],
            provenance=seen["provenance"],
            maintenance=seen["maintenance"],
            network=Network(**seen["network"]) if seen["network"] else Network(),
        )


def program_query(service: Service) -> ProgramQuery | None:
    """Returns what the host has to look up to run this service."""
    program = service.command.words[0]
    if service.image:
        return DOCKER
    return None if "/" in program or service.install else (program, service.env.get("PATH"))


def needs(host: Host) -> Needs:
    """Returns what to ask the host for, besides its replicas."""
    services = host.services.values()
    return {
        "gpus": host.gpus is not None or any(service.gpu_count for service in services),
        "docker": any(service.image for service in services),
        "programs": [NVIDIA_MODPROBE, *filter(None, map(program_query, services))],
        "engines": {
            service.name: (service.command.words[0], service.env.get("PATH"), service.engine.packages)
            for service in services
            if service.guess
        },
        "accounts": [service.user for service in services if service.user],
        "bundles": [service.bundle.digest for service in services if service.bundle],
        "images": [service.image for service in services if service.image],
        "model_cache": host.model_cache,
        "ports": [port for service in services for port in _first_ports(service) if port],
        "network": any(service.nodes or service.probe.pairing for service in services),
    }


def _first_ports(service: Service) -> list[int | None]:
    return [service.port, *service.spare_ports, service.probe.bootstrap_port]


def assume(host: Host) -> tuple[HostFacts, list[str]]:
    """Facts for planning offline, and what they take for granted."""
    user = host.login.user or "user"
    home = "/root" if user == "root" else f"/home/{user}"
    wanted, declared = needs(host), host.gpus
    programs = {query: f"/usr/bin/{query[0]}" for query in wanted["programs"] if query != NVIDIA_MODPROBE}
    memory_mib = declared.memory_gb * 1024 if declared and declared.memory_gb else None
    address = host.address or host.login.address
    facts = HostFacts(
        network=Network(address, {address: "eth0"}, is_assumed=True),
        root=expand_home(host.state_folder or "~/.local/state/infdeploy", home),
        login_user=user,
        login_home=home,
        privileged=host.needs_root or host.uses_sudo or user == "root",
        gpus=tuple(Gpu(index, declared.type, memory_mib, is_assumed=True) for index in range(declared.count))
        if declared and declared.count is not None
        else None,
        programs=programs,
        accounts=dict.fromkeys(wanted["accounts"], (1000, 1000)),
    )
    assumed = ["nothing is deployed yet, and the ports are free"]
    if wanted["gpus"]:
        assumed.append(
            "it has the GPUs that are asked for" if facts.gpus is None else "its GPUs are as declared, and idle"
        )
    if wanted["docker"]:
        assumed.append("Docker hands out GPUs through the NVIDIA hook, not CDI, and allows unlimited locked memory")
    if wanted["docker"] or any(map(repositories, host.services.values())):
        assumed.append("images and models are as named; `up` pins them")
    if any(not gateway.image for gateway in host.gateways.values()):
        assumed.append("HAProxy is installed")
    if any(service.binds_own_address for service in host.services.values()):
        assumed.append("replicas listen on its address for the gateway; 0.0.0.0 stands for one that is a name")
    if wanted["network"]:
        assumed.append(f"it is like its peers, which reach it at {address} on eth0, and has no InfiniBand")
    if not host.needs_root:
        assumed.append(f'the login user is "{user}", with the home {home}')
    assumed += [f"{name} is {path}" for (name, _), path in programs.items()]
    assumed += [
        f'"{account}" has uid 1000' for account in facts.accounts if wanted["docker"] and not account[0].isdigit()
    ]
    return facts, assumed
