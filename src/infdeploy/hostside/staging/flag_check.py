"""Asks the image or program that is about to run whether it takes a release's flags."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from typing import TYPE_CHECKING, Sequence

from ..containers import docker
from ..shared.layout import UNKNOWN_FLAG
from ..shared.wire import Call, HostError
from ..system import accounts, commands, processes
from . import container_trial

if TYPE_CHECKING:
    from ..shared.shapes.records import StoredRelease
    from ..shared.shapes.supplies import FlagQuestion

# Importing vLLM from a cold disk takes minutes.
_TIMEOUT = 300
_MOST_OUTPUT = 4 << 20
_LISTED = re.compile(r"(?<![\w-])--?[A-Za-z][\w-]*")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# How argparse, llama.cpp and clap refuse an argument. Other failures may come from the bare setting of the trial.
_REFUSAL = re.compile(
    r"\berror(:| while).*(invalid (choice|argument|value|\w+ value)|(unrecognized|unexpected|unknown) (argument|option)"
    r"|ambiguous option|(has been|was) removed)",
    re.IGNORECASE,
)
_AS_ACCOUNT = """\
import os, sys
os.setgroups([int(group) for group in sys.argv[3].split()])
os.setgid(int(sys.argv[2]))
os.setuid(int(sys.argv[1]))
os.execv(sys.argv[4], sys.argv[4:])
"""


def check(call: Call, release: StoredRelease, asked: FlagQuestion, workdir: str | None) -> str | None:
    """Asks the engine about the flags, and raises `HostError` if it refuses one.

    If it cannot tell, this returns the reason.
    """
    call.progress("checking flags")
    status, text = _ask(call, release, asked["arguments"], workdir)
    if release["image"]:
        # The trial has none of the replica's mounts but its `files`.
        program, mounted = release["argv"][0], (release["home"], release["model_cache"], release["model_path"])
        may_be_absent = asked["has_volumes"] or program.startswith(tuple(f"{folder}/" for folder in mounted if folder))
        container_trial.judge(release["image"], program, status, text.splitlines(), may_be_absent)
    return judge(release["image"] or release["argv"][0], status, text, asked["flags"])


def judge(name: str, status: int | None, text: str, spellings: Sequence[Sequence[str]]) -> str | None:
    lines = text.splitlines()
    listed = _listed_flags(lines)
    fix = "correct the template or `args`, or set `engine_version` to the version that this is"
    if any(line.rstrip().endswith(f"unrecognized arguments: {UNKNOWN_FLAG}") for line in lines):
        return None
    refusals = [line.replace(UNKNOWN_FLAG, "").strip()[:400] for line in lines if status and _REFUSAL.search(line)]
    if refusals:
        raise HostError("flag-refused", f"{name} refuses the command: {refusals[-1]}", fix)
    landmark, *flags = spellings
    # A program may list its flags and then fail, so the status does not count.
    if status is None or listed.isdisjoint(landmark):
        last = next((line.strip()[:200] for line in reversed(lines) if line.strip()), "it printed nothing")
        return f"{name} did not list its flags ({last})"
    unknown = [names[0] for names in flags if listed.isdisjoint(names)]
    if unknown:
        raise HostError("flag-refused", f"{name} does not take {', '.join(unknown)}", fix)
    return None


def _listed_flags(lines: list[str]) -> set[str]:
    """Returns the flags that a help text lists.

    Descriptions do not count: they go on naming a flag after it is removed.
    """
    listed: set[str] = set()
    for line in lines:
        if re.match(r"\s{0,8}-|\s*(\[-|usage:)", line, re.IGNORECASE):
            listed.update(_LISTED.findall(re.split(r"\s{2,}(?=[^\s\[-])", line.strip())[0]))
    return listed


def _ask(call: Call, release: StoredRelease, arguments: Sequence[str], workdir: str | None) -> tuple[int | None, str]:
    """Runs the engine with these arguments, and returns its exit status and output.

    The status is None if it had to be stopped.
    """
    container, program = None, release["argv"][0]
    if release["image"]:
        container = f"infdeploy-flags-{uuid.uuid4().hex[:12]}"
        argv = container_trial.command(release["image"], release, program, container, workdir)
        env, folder = dict(os.environ), "/"
    else:
        # Only a container may have no account.
        assert release["account"]
        argv = as_account(release["account"], program)
        env, folder = dict(release["env"]), workdir or release["home"]
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                [*argv, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                cwd=folder,
                start_new_session=True,
            )
        except OSError as error:
            return None, str(error)
        try:
            status = _wait(call, process, container)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait(30)
            if container and docker.container(container):
                commands.run(["docker", "rm", "--force", container])
        output.seek(0)
        return status, _COLOUR.sub("", output.read(_MOST_OUTPUT).decode("utf-8", "replace"))


def _wait(call: Call, process: subprocess.Popen[bytes], container: str | None) -> int | None:
    deadline = time.monotonic() + _TIMEOUT
    while time.monotonic() < deadline and not call.operator_gone.is_set():
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(0.5)
        # A wrapper may ignore what it is given, and serve.
        pid = process.pid
        if container:
            found = docker.container(container)
            pid = found["State"]["Pid"] if found else 0
        if pid and _is_listening(pid):
            break
    return None


def _is_listening(pid: int) -> bool:
    held = processes.sockets_of(processes.family(pid))
    return any(listener.socket in held for listener in processes.listeners(pid))


def as_account(account: str, program: str) -> list[str]:
    if os.geteuid() != 0:
        return [program]
    uid, gid = accounts.ids(account)
    groups = "" if account[0].isdigit() else " ".join(map(str, os.getgrouplist(account, gid)))
    return [sys.executable, "-IS", "-c", _AS_ACCOUNT, str(uid), str(gid), groups, program]
