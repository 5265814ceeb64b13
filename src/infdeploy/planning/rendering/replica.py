"""Renders the release of one replica or rank on one host."""

from __future__ import annotations

import ipaddress
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, replace

from infdeploy.engines.roles import LAUNCHER
from infdeploy.formats.placeholders import fill_address, fill_folders
from infdeploy.hostside.shared.addresses import authority
from infdeploy.hostside.shared.layout import SERVICE_ACCOUNT, Layout
from infdeploy.planning.facts.host import DOCKER, NVIDIA_MODPROBE, HostFacts, program_query
from infdeploy.planning.pins import Pins, with_revisions
from infdeploy.planning.placement.gpus import Spot
from infdeploy.planning.placement.internal_ports import address_flag, usual_range
from infdeploy.planning.release import Choices, Release, digest, qualified
from infdeploy.planning.rendering.engine_config import render_config
from infdeploy.planning.rendering.group import Rank
from infdeploy.planning.rendering.role_files import RoleFiles, runtime_sources
from infdeploy.planning.rendering.router import with_side
from infdeploy.project.model.host import Host
from infdeploy.project.model.service import Service

# Requests were drained before the stop, so this only bounds a server that hangs on its way out.
_STOP_SECONDS = 60
_SYSTEM_PATH = ("/usr/local/cuda/bin", "/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_COMPILE_CACHES = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "CUDA_CACHE_PATH": "cuda"}
# Images differ in which of these they have. The address is $0.
_HEALTH_SCRIPT = (
    'if command -v curl >/dev/null; then exec curl -fsS -o /dev/null --noproxy "*" "$0"; fi; '
    "export no_proxy=127.0.0.1; "
    'if command -v wget >/dev/null; then exec wget -qO /dev/null "$0"; fi; '
    "exec python3 -c 'import sys, urllib.request as r; r.urlopen(sys.argv[1])' \"$0\""
)


@dataclass(frozen=True)
class Container:
    """Holds what a role's file knows as `container`."""

    docker: str
    image: str
    user: str | None
    publish: str
    volumes: list[str]
    cdi: bool
    gpu_ids: list[str]
    unlimited_memlock: bool
    health_command: list[str]
    # The same as options of `docker run`.
    options: tuple[str, ...] = ()
    # Ranks reach each other on ports that they choose themselves, so nothing is published for them.
    host_network: bool = False
    infiniband: bool = False
    # A folder in memory that it may write to, as PATH:OPTIONS.
    tmpfs: str | None = None


def render_release(
    spot: Spot, host: Host, facts: HostFacts, roles: RoleFiles, choices: Choices, rank: Rank | None = None
) -> Release:
    service, layout = spot.service, Layout(facts.root)
    account, pins = _account(service, facts), facts.pins.get(service.name, Pins())
    home = layout.home(qualified(service.name, host.namespace), account and account.replace(":", "-"))
    environment = layout.environment(digest(service.install)) if service.install else None
    workdir = None if service.image else home
    if service.bundle:
        workdir = layout.bundle(service.bundle.digest)
    model_path = facts.expand(service.model)
    # Inside a container the server listens on every address; the published port decides who can reach it.
    listen = "0.0.0.0" if service.image and not rank and not service.probe.pairing else service.bind
    has_config = service.template.config is not None
    key_file = layout.key_file(spot.name, has_config) if service.api_key or has_config else None

    def on_host(text: str) -> str:
        return fill_folders(fill_address(text, listen, spot.port), facts.expand("~/")[:-1], workdir or home, home)

    argv = with_revisions(service.command.argv(listen, spot.port, key_file), service, pins)
    argv = [model_path if word == service.model else on_host(word) for word in argv]
    if not service.image:
        argv[0] = _program(service, facts, environment, workdir or home)
    config, group = service.template.config, rank.to_json() if rank else None
    if rank and service.engine.launcher:
        python = posixpath.join(posixpath.dirname(argv[0]), "python3")
        argv = [python, LAUNCHER, service.model, f"--host={listen}", f"--port={spot.port}"]
    if rank:
        at = len(argv) - (2 if key_file in argv else 0)
        argv[at:at] = rank.arguments()
        config = config and rank.config(config)
    if choices.internal_port and (flag := address_flag(spot)):
        # SGLang's prefill side takes this for the address of its bootstrap port too.
        is_paired_here = service.probe.pairing and not ipaddress.ip_address(service.bind).is_unspecified
        at = len(argv) - (2 if key_file in argv else 0)
        argv[at:at] = flag, authority(service.bind if is_paired_here else "127.0.0.1", choices.internal_port)
    argv = with_side(argv, service, spot.slot, before=2 if key_file in argv else 0)
    deployed = next((one.release for one in facts.replicas if one.name == spot.name), None)
    if deployed and service.command.flag_order.is_same(argv, deployed.argv):
        argv = list(deployed.argv)
    release = Release(
        name=spot.name,
        service=service.name,
        namespace=host.namespace,
        slot=spot.slot,
        runtime=service.runtime,
        port=spot.port,
        bind=service.bind,
        gpus=list(spot.gpus),
        gpu_share=service.gpu_share,
        argv=argv,
        env={},
        image=service.image and pins.image_to_run(service.image),
        pins=pins.to_json(),
        install=service.install,
        environment=environment,
        bundle=service.bundle.digest if service.bundle else None,
        account=account,
        home=home,
        model_cache=model_cache(service, host, facts),
        model_path=model_path if model_path.startswith("/") and not _is_mounted(model_path, service) else None,
        host_volumes=[volume.split(":")[0] for volume in service.volumes if volume.startswith("/")],
        secrets=sorted([*service.secrets, *([group["token_env"]] if group and group["token_env"] else [])]),
        api_key=dict(service.engine.api_key) if service.api_key else None,
        files={},
        config=render_config(service, config, model_path, on_host),
        group=group,
        usual_port=service.port if spot.spare_port else None,
        **vars(choices),
    )
    if release.is_claim:
        return _as_claim(release, layout)
    release = replace(release, env=_env(release, service, listen, rank.env() if rank else {}))
    return replace(release, files=_files(release, service, facts, workdir, roles)).named_by_content()


def _as_claim(release: Release, layout: Layout) -> Release:
    text = f"Written by infdeploy. {release.nodes[0]} starts a worker of {release.service} on GPUs {release.gpus}.\n"
    release = replace(release, install=None, environment=None, bundle=None, pins=None, model_path=None)
    release = replace(release, api_key=None, config=None, argv=[], secrets=[])
    return replace(release, files={layout.claim(release.name): text}).named_by_content()


def model_cache(service: Service, host: Host, facts: HostFacts) -> str:
    account, shared = _account(service, facts), Layout(facts.root).models
    # Engines write there too, and one account's files would lock another out.
    is_apart = facts.privileged and account not in (None, "root", SERVICE_ACCOUNT)
    return facts.expand(host.model_cache or (f"{shared}.{account}".replace(":", "-") if is_apart else shared))


def _account(service: Service, facts: HostFacts) -> str | None:
    if service.user or service.image:
        return service.user
    return facts.login_user if service.runtime == "supervisor" else SERVICE_ACCOUNT


def _is_mounted(path: str, service: Service) -> bool:
    """Tells whether a path is inside one of the service's volumes, and so means nothing on the host."""
    targets = (volume.split(":")[1].rstrip("/") for volume in service.volumes)
    return any(f"{path}/".startswith(f"{target}/") for target in targets)


def _program(service: Service, facts: HostFacts, environment: str | None, workdir: str) -> str:
    program = facts.expand(service.command.words[0])
    if query := program_query(service):
        return facts.programs.get(query) or program
    return posixpath.normpath(posixpath.join(workdir if "/" in program else f"{environment}/bin", program))


def _env(release: Release, service: Service, listen: str, of_rank: Mapping[str, str]) -> dict[str, str]:
    engine, cache = service.engine, f"{release.home}/.cache"
    env = {
        "HF_HOME": release.model_cache,
        "XDG_CACHE_HOME": cache,
        "FLASHINFER_WORKSPACE_BASE": release.home,
        **{name: f"{cache}/{folder}" for name, folder in {**_COMPILE_CACHES, **engine.cache_env}.items()},
        # Or the last lines before a crash would be lost.
        "PYTHONUNBUFFERED": "1",
    }
    if release.account and not (release.image and release.account in ("root", "0", "0:0")):
        # PyTorch asks for the user's name, which an image's passwd file does not have for our uid.
        env |= {"HOME": release.home, "USER": release.account.partition(":")[0]}
    if release.gpus:
        # CUDA would number the fastest GPU first, unlike nvidia-smi.
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if release.pins and release.pins["offline"]:
        env["HF_HUB_OFFLINE"] = "1"
    if release.gpu_share and not engine.memory_fraction_flag:
        env["GPU_SHARE"] = str(release.gpu_share)
    if not release.image:
        # Engines build kernels with the ninja and nvcc that they find on PATH.
        own = [f"{release.environment}/bin"] if release.environment else []
        env["PATH"] = ":".join(dict.fromkeys([*own, posixpath.dirname(release.argv[0]), *_SYSTEM_PATH]))
        # A container sees only its own GPUs, numbered from 0. A program that was given none sees none.
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, release.gpus))
        if engine.internal_port_env:
            # Engines that start together would otherwise race for the same free port.
            env[engine.internal_port_env] = str(release.internal_port or usual_range(release.port))
    if engine.load_timeout_env and release.load_seconds:
        env[engine.load_timeout_env] = str(release.load_seconds)
    if release.edition >= 2 and release.bundle and release.argv[0] == engine.image_program:
        env |= engine.moved_image_env
    if engine.address_env:
        env |= {engine.address_env["host"]: listen, engine.address_env["port"]: str(release.port)}
    if service.probe.pairing:
        # The address that it tells the other side. Behind a gateway on its own host it may listen on loopback.
        address = ipaddress.ip_address(release.bind)
        if not address.is_unspecified and not address.is_loopback:
            assert engine.disaggregation
            env[engine.disaggregation["address_env"]] = release.bind
    env |= {**engine.env, **of_rank, **service.template.env, **service.env}
    return {name: value for name, value in sorted(env.items()) if name not in service.secrets}


def _files(
    release: Release, service: Service, facts: HostFacts, workdir: str | None, roles: RoleFiles
) -> dict[str, str]:
    layout, name = Layout(facts.root), release.name
    secret_names = [*release.secrets, *filter(None, [(release.api_key or {}).get("env")])]
    context = {
        **vars(release),
        "workdir": workdir,
        "folders": [facts.root, *filter(None, [release.model_cache, release.model_path]), *release.host_volumes],
        "secrets_file": layout.secrets_file(name) if secret_names else None,
        "container": _container(release, service, facts, workdir, secret_names) if release.image else None,
        "stop_seconds": max(_STOP_SECONDS, service.template.shutdown_seconds + 30),
        "nvidia_modprobe": facts.programs.get(NVIDIA_MODPROBE),
        "privileged": facts.privileged,
        "launcher": layout.launcher(name),
        "log_file": layout.program_log(name),
    }
    sources = runtime_sources(layout, name, release.runtime)
    if release.edition >= 2 and release.runtime == "compose" and release.gpus and facts.systemd:
        sources[layout.boot_unit(name)] = "boot.service.j2"
    return {path: roles.render(f"{release.runtime}/{source}", context) for path, source in sources.items()}


def _container(
    release: Release, service: Service, facts: HostFacts, workdir: str | None, secrets: list[str]
) -> Container:
    has_config = release.config is not None
    has_key_file = has_config or "config_flag" in (release.api_key or {})
    key_file = Layout(facts.root).key_file(release.name, has_config) if has_key_file else None
    # Paths are the same inside as outside, so that arguments need no translating.
    volumes = [f"{path}:{path}" for path in (release.model_cache, release.home)]
    named = [facts.expand(path) for path in service.template.requirements.paths if not _is_mounted(path, service)]
    shipped = _shipped_mounts(release, service, workdir)
    read_only = dict.fromkeys((_model_mount(release, service), *named, *shipped, key_file))
    volumes += [f"{path}:{path}:ro" for path in read_only if path]
    user = release.account
    if user and not user[0].isdigit():
        user = "0:0" if user == "root" else ":".join(map(str, facts.accounts.get(user) or ()))
    cdi = facts.docker.gpu_access == "cdi"
    has_peers = bool(release.group or service.probe.pairing)
    is_everywhere = not has_peers or release.bind in ("0.0.0.0", "::")
    own_address = "127.0.0.1" if is_everywhere else release.bind
    health = f"http://{authority(own_address, release.port)}{service.probe.health_endpoint}"
    container = Container(
        docker=facts.programs.get(DOCKER) or "docker",
        image=release.image or "",
        user=user,
        publish=f"{authority(release.bind, release.port)}:{release.port}",
        volumes=[*volumes, *service.volumes],
        cdi=cdi,
        gpu_ids=[f"nvidia.com/gpu={index}" if cdi else str(index) for index in release.gpus],
        unlimited_memlock=facts.docker.unlimited_memlock,
        health_command=["sh", "-c", "true"] if release.is_follower else ["sh", "-c", _HEALTH_SCRIPT, health],
        host_network=has_peers,
        infiniband=has_peers and facts.network.infiniband,
        tmpfs=_writable_folder(workdir, user) if workdir and workdir not in shipped else None,
    )
    return replace(container, options=_run_options(release, container, workdir, secrets))


def _shipped_mounts(release: Release, service: Service, workdir: str | None) -> list[str]:
    """Lists the paths that bring the service's `files` into a container.

    They are mounted one by one, so that the folder around them can be written to, as TGI needs.
    """
    if not workdir or not service.bundle:
        return []
    names = sorted({name.partition("/")[0] for name in service.bundle.entries})
    # Docker splits a volume at its colons.
    if release.edition < 2 or any(":" in name for name in names):
        return [workdir]
    return [f"{workdir}/{name}" for name in names]


def _writable_folder(path: str, user: str | None) -> str:
    # Older versions of runc ignore the mode, so the folder gets its owner too.
    owner = f",uid={user.partition(':')[0]}" if user else ""
    return f"{path}:exec,mode=1777{owner}"


def _model_mount(release: Release, service: Service) -> str | None:
    folder = posixpath.dirname(release.model_path or "")
    # A folder at the top, such as /opt, would hide the image's own.
    is_safe = folder.count("/") > 1 and folder not in (release.model_cache, release.home)
    return folder if service.engine.model_has_parts and is_safe else release.model_path


def _run_options(release: Release, container: Container, workdir: str | None, secrets: list[str]) -> tuple[str, ...]:
    if container.cdi:
        gpus = [("--device", device) for device in container.gpu_ids]
    else:
        # The inner quotes keep Docker from splitting the list at its commas.
        gpus = [("--gpus", f'"device={",".join(container.gpu_ids)}"')] if release.gpus else []
    options: list[tuple[str | None, ...]] = [
        ("--name", release.name),
        ("--rm",),
        # Staging put the image there, and no registry knows a pinned tag.
        ("--pull", "never"),
        ("--init",),
        ("--no-healthcheck",),
        # The journal has the output already, and rotates it.
        ("--log-driver", "none"),
        ("--ipc", "host"),
        ("--ulimit", "stack=67108864"),
        ("--ulimit", "memlock=-1" if container.unlimited_memlock else None),
        ("--network", "host") if container.host_network else ("--publish", container.publish),
        *([("--device", "/dev/infiniband"), ("--cap-add", "IPC_LOCK")] if container.infiniband else []),
        ("--user", container.user),
        ("--workdir", workdir),
        ("--tmpfs", container.tmpfs),
        *gpus,
        *(("--volume", volume) for volume in container.volumes),
        *(("--env", f"{name}={value}") for name, value in release.env.items()),
        # By name alone: the value comes from the unit's private file.
        *(("--env", name) for name in secrets),
        ("--entrypoint", release.argv[0]),
    ]
    return tuple(str(word) for option in options if None not in option for word in option)
