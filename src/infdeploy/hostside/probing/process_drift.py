"""Compares a running server with its release.

Wrappers, renamed processes and a project's own roles all make a sound server look other than its release says. So
what differs straight after a start is noted with that start, as `launch`, and is never reported.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from typing import TYPE_CHECKING, Iterator, NamedTuple, Sequence

from ..gpus import nvidia_smi
from ..runtimes import Runner, Status
from ..shared.likely_secrets import MASK, mask_likely_secrets
from ..shared.wire import HostError
from ..state.file_drift import deviation
from ..state.secrets import Secrets
from ..system import commands, processes
from .server import Server

if TYPE_CHECKING:
    from ..shared.shapes.facts import SeenDeviation, SeenGpu, SeenReplica
    from ..shared.shapes.records import Launch, StoredRelease

# What systemd, supervisord and shells add.
_AMBIENT = (
    r"_|PATH|HOME|USER|LOGNAME|SHELL|SHLVL|(OLD)?PWD|TERM|LANG(UAGE)?|INVOCATION_ID|JOURNAL_STREAM|MAINPID"
    r"|(LC|SYSTEMD|SUPERVISOR|MEMORY_PRESSURE)_\w+"
)
_MPS_SERVER = "nvidia-cuda-mps-server"


class _Real(NamedTuple):
    argv: list[str]
    env: dict[str, str]
    inherited: dict[str, str]
    image: str | None = None


def note(
    runner: Runner, release: StoredRelease, status: Status, secrets: Secrets, server: Server, model: str | None
) -> Launch:
    """Records how a server looks just after it has proved itself."""
    served = server.served_models()
    launch: Launch = {"model": model if model in served else next(iter(served), None)}
    if not runner.obeys_overrides or not status.overrides:
        launch["quirks"] = [one["subject"] for one in _differences(release, status, secrets)]
    if release["gpus"]:
        launch["driver"] = nvidia_smi.last_seen_driver()
        with contextlib.suppress(HostError):
            listed, own = nvidia_smi.processes(), set(runner.pids(status))
            # In a rented container its own processes are listed under other numbers.
            launch["beside"] = [] if own & {pid for _, pid, _ in listed} else sorted({name for *_, name in listed})
    return launch


def of_process(release: StoredRelease, status: Status, secrets: Secrets, launch: Launch) -> list[SeenDeviation]:
    found = list(_differences(release, status, secrets))
    if "quirks" in launch:
        return [one for one in found if one["subject"] not in launch["quirks"]]
    # With nothing noted, only a container's image is beyond doubt.
    return [one for one in found if one["kind"] == "image"]


def of_model(server: Server, launch: Launch) -> Iterator[SeenDeviation]:
    """Yields a deviation if the server no longer lists the model that it listed at its start."""
    model = launch.get("model")
    if model and (served := server.served_models()) and model not in served:
        yield deviation("model", "the served model", model, ", ".join(served))


def foreign_processes(
    replicas: Sequence[tuple[SeenReplica, set[int]]], gpus: Sequence[SeenGpu]
) -> list[tuple[int, int]]:
    """Returns a GPU's index and a process id for each process on a GPU that is known to be no replica's.

    Each replica comes with the ids of its own processes.
    """
    ours = {pid for _, pids in replicas for pid in pids}
    found = []
    for gpu in gpus:
        here = [
            (seen["launch"], pids)
            for seen, pids in replicas
            if pids and seen["release"] and gpu["index"] in seen["release"]["gpus"]
        ]
        listed = {pid for pid, _ in gpu["holders"]}
        # Such a replica may be any of those that are listed.
        if any("beside" not in launch and not pids & listed for launch, pids in here):
            continue
        known = {_MPS_SERVER, *(name for launch, _ in here for name in launch.get("beside", ()))}
        found += [(gpu["index"], pid) for pid, name in gpu["holders"] if pid not in ours and name not in known]
    return found


def _differences(release: StoredRelease, status: Status, secrets: Secrets) -> Iterator[SeenDeviation]:
    redact = secrets.redactor()
    real = _of_container(release["name"], release["image"]) if release["image"] else _of_program(release, status.pid)
    if real is None:
        return

    def shown(text: str) -> str:
        return mask_likely_secrets(redact(text))

    def setting(name: str, value: str | None) -> str:
        if value is None:
            return f"no {name}"
        return f"{name}={MASK}" if name in private else shown(f"{name}={value}")

    if real.image and release["image"]:
        yield deviation("image", "the image", release["image"], real.image)
    if real.argv != release["argv"]:
        expected, actual = (shown(shlex.join(map(redact, argv))) for argv in (release["argv"], real.argv))
        yield deviation("arguments", "the command", expected, actual)
    private = secrets.variables(release)
    wanted = {**release["env"], **private}
    extra = (name for name in real.env if name not in wanted and not re.fullmatch(_AMBIENT, name))
    if release["runtime"] == "systemd" and not release["image"] and any(extra):
        # What systemd gives every service, such as a proxy. It prints odd values quoted, so only the names count.
        shared = _variables(commands.run(["systemctl", "show-environment"])[1])
        real.inherited.update({name: value for name, value in real.env.items() if name in shared})
    for name in sorted({*wanted, *real.env}):
        value = real.env.get(name)
        is_ambient = name not in wanted and (re.fullmatch(_AMBIENT, name) or real.inherited.get(name) == value)
        if value != wanted.get(name) and not is_ambient:
            expected, actual = setting(name, wanted.get(name)), setting(name, value)
            if actual == expected:
                actual += " (other)"
            yield deviation("environment", f"the variable {name}", expected, actual)


def _of_program(release: StoredRelease, pid: int) -> _Real | None:
    try:
        argv, env = _strings(pid, "cmdline"), _variables(_strings(pid, "environ"))
        is_supervised = release["runtime"] == "supervisor"
        inherited = _variables(_strings(processes.parent(pid), "environ")) if is_supervised else {}
    except OSError:
        return None
    # A script comes after its interpreter and that one's option.
    start = argv.index(release["argv"][0]) if release["argv"][0] in argv[:3] else 0
    return _Real(argv[start:], env, inherited) if argv else None


def _of_container(name: str, image: str) -> _Real | None:
    from ..containers import docker

    found = docker.container(name)
    if not found or not found["State"]["Running"]:
        return None
    wanted, config = docker.image(image), found["Config"]
    running = wanted if wanted and wanted["Id"] == found["Image"] else docker.image(found["Image"])
    is_other = wanted["Id"] != found["Image"] if wanted else config["Image"] != image
    return _Real(
        argv=[found["Path"], *found["Args"]],
        env=_variables(config["Env"] or ()),
        inherited=_variables(docker.defaults_of(running).get("Env") or ()),
        image=f"{config['Image']} ({found['Image'].rpartition(':')[2][:12]})" if is_other else None,
    )


def _strings(pid: int, file: str) -> list[str]:
    with open(os.path.join("/proc", str(pid), file), "rb") as stream:
        return stream.read().decode("utf-8", "replace").split("\0")[:-1]


def _variables(entries: Sequence[str]) -> dict[str, str]:
    return {name: value for name, equals, value in (entry.partition("=") for entry in entries) if equals}
