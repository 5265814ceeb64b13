"""All that a release needs and that can be done while the old one still serves."""

from __future__ import annotations

import base64
import contextlib
import io
import os
import pwd
import shutil
import socket
import sys
import threading
import zipfile
from collections import defaultdict

from . import accounts, commands, disk
from .calls import Call, HostError, Json
from .layout import SERVICE_ACCOUNT, Layout
from .secrets import Redactor
from .store import Store

# Services stage in parallel, and may want the same account, image or environment.
_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

_CAN_USE = """\
import os, sys
uid, gid = map(int, sys.argv[1:3])
if os.geteuid() != uid:
    os.setgroups([int(group) for group in sys.argv[3].split()])
    os.setgid(gid)
    os.setuid(uid)
sys.exit(not os.access(sys.argv[5], int(sys.argv[4])))
"""


def stage(
    call: Call,
    store: Store,
    release: Json,
    secrets: dict[str, str],
    registry_auth: Json | None,
    bundle: str | None,
    supervisor: Json | None,
    flags: Json | None = None,
) -> Json:
    redact = Redactor([*secrets.values(), (registry_auth or {}).get("password", "")])
    call = call.through(redact)
    try:
        _check_address(release["bind"])
        _prepare_folders(store, release)
        if supervisor:
            with _locks["supervisor"]:
                if supervisor_version(store) != supervisor["version"]:
                    _unpack(supervisor["archive"], f"{store.supervisor}/lib")
        if bundle:
            with _locks[release["bundle"]]:
                if not os.path.isdir(store.bundle(release["bundle"])):
                    _unpack(bundle, store.bundle(release["bundle"]))
        if release["image"]:
            _stage_image(call, release, registry_auth)
        elif release["install"]:
            from . import environments

            variables = {**release["env"], **secrets}
            with _locks[release["environment"]]:
                environments.ensure(call, release["environment"], release["install"], variables)
        _check_paths(release)
        doubt = _check_flags(call, store, release, flags) if flags else None
    except HostError as error:
        raise HostError(error.code, redact(error.message), error.fix, [redact(line) for line in error.log]) from None
    return {"flags_unchecked": doubt and redact(doubt)}


def supervisor_version(layout: Layout) -> str | None:
    with contextlib.suppress(FileNotFoundError), open(f"{layout.supervisor}/lib/supervisor/version.txt") as stream:
        return stream.read().strip()
    return None


def _check_address(address: str) -> None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
            trial.bind((address, 0))
    except OSError:
        fix = "set `bind` to one of the host's addresses, or to 0.0.0.0"
        raise HostError("bad-bind", f"{address} is not an address of this host", fix) from None


def _prepare_folders(store: Store, release: Json) -> None:
    account = release["account"]
    # Weights belong to the default account even when a container, as root, is the first to fetch some.
    cache_owner = account or SERVICE_ACCOUNT
    with _locks["folders"]:
        if cache_owner == SERVICE_ACCOUNT and os.geteuid() == 0:
            _ensure_service_account(store)
        for folder in ("", "/hub", "/hub/.locks"):
            disk.make_folder(release["model_cache"] + folder, owner=cache_owner)
        disk.make_folder(release["home"], 0o700, account)


def _ensure_service_account(store: Store) -> None:
    try:
        pwd.getpwnam(SERVICE_ACCOUNT)
    except KeyError:
        # A system account, because logind deletes an ordinary user's shared memory at logout.
        options = ["--system", "--user-group", "--no-create-home", "--home-dir", store.root]
        commands.must(["useradd", *options, "--shell", shutil.which("nologin") or "/bin/false", SERVICE_ACCOUNT])


def _unpack(encoded: str, folder: str) -> None:
    partial = f"{folder}.partial"
    shutil.rmtree(partial, ignore_errors=True)
    os.makedirs(partial)
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(encoded))) as archive:
        for entry in archive.infolist():
            os.chmod(archive.extract(entry, partial), entry.external_attr >> 16)
    shutil.rmtree(folder, ignore_errors=True)
    os.rename(partial, folder)


def _stage_image(call: Call, release: Json, registry_auth: Json | None) -> None:
    from . import docker

    if release["runtime"] == "compose":
        status, output = commands.run(["docker", "compose", "version"])
        if status:
            raise HostError("no-compose", "Docker has no compose plugin", "install Compose 2 or newer", output[:3])
    with _locks[release["image"]]:
        docker.ensure_image(call, release["image"], registry_auth)
    user = docker.image_user(release["image"])
    if release["account"] is None and user.partition(":")[0] not in ("", "0", "root"):
        fix = "set `user` to root, an account of the host or a UID:GID, which will then own them"
        raise HostError("image-user", f'the image runs as "{user}", which could not write to its caches', fix)


def _check_flags(call: Call, store: Store, release: Json, flags: Json) -> str | None:
    from . import flag_check

    return flag_check.check(call, release, flags, store.bundle(release["bundle"]) if release["bundle"] else None)


def _check_paths(release: Json) -> None:
    account, model = release["account"], release["model_path"]
    if model and not os.path.exists(model):
        raise HostError("no-model", f"there is no model at {model}", "put it there, or change `model`")
    for path in release["host_volumes"]:
        if not os.path.exists(path):
            raise HostError("no-volume", f"there is no {path} to mount", "create it, or change `volumes`")
    if release["image"]:
        return
    program = release["argv"][0]
    if not os.path.isfile(program):
        fix = "add the package that provides it to `install.pip`" if release["install"] else "correct `executable`"
        raise HostError("no-program", f"there is no program {program}", fix)
    wanted = [
        (program, os.X_OK, "run"),
        (release["home"], os.W_OK | os.X_OK, "write to"),
        (model, os.R_OK, "read") if model else (f"{release['model_cache']}/hub", os.R_OK | os.X_OK, "read"),
    ]
    for path, access, verb in wanted:
        if not _can_use(account, path, access):
            fix = "give it access to that path and the folders above it, or change `user`"
            raise HostError("no-access", f'the account "{account}" cannot {verb} {path}', fix)


def _can_use(account: str, path: str, access: int) -> bool:
    if os.geteuid() != 0:
        return os.access(path, access)
    uid, gid = accounts.ids(account)
    groups = " ".join(map(str, os.getgrouplist(account, gid)))
    return not commands.run([sys.executable, "-IS", "-c", _CAN_USE, str(uid), str(gid), groups, str(access), path])[0]
