"""Gets a pinned model onto the host. `model` has the `cache`, `repo`, `commit` and `load_format`."""

from __future__ import annotations

import base64
import contextlib
import json
import os
from typing import Mapping, Sequence

from ..downloads.client import UNREACHABLE, Blob
from ..downloads.hub import Hub
from ..downloads.model_files import describe_path, describe_repository
from ..downloads.snapshots import Meter, Snapshot
from ..downloads.weights import needed_files
from ..shared.wire import Call, HostError, Json
from ..state import ledger
from ..state.store import Store
from ..system import accounts, machine
from ..system.threads import exclusively


def hub_for(env: Mapping[str, str]) -> Hub:
    """The hub as this service would reach it from this machine."""
    merged = {**{name: os.environ[name] for name in ("HF_ENDPOINT", "HF_HUB_OFFLINE") if name in os.environ}, **env}
    if merged.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise HostError(UNREACHABLE, "HF_HUB_OFFLINE is set", "unset it")
    # Where `hf auth login` puts it.
    with contextlib.suppress(OSError, KeyError, ValueError), accounts.acting_as_owner_of(merged["HF_HOME"]):
        if not merged.get("HF_TOKEN"):
            with open(f"{merged['HF_HOME']}/token", encoding="ascii") as stream:
                merged["HF_TOKEN"] = stream.read().strip()
    return Hub.from_environment(merged)


def inspect(hub: Hub, model: Json) -> Json:
    """The files to stage, and a description for sizing. Fails if the token does not open the repository."""
    listing = hub.listing(model["repo"], model["commit"])
    files = needed_files(listing["files"], model["load_format"])
    _check_access(hub, model, files)
    if not all(file["blob"] for file in files):
        raise HostError("gated-model", f"the hub hides the files of {model['repo']}", "add HF_TOKEN to `secrets`")
    description = None
    with contextlib.suppress(HostError):
        description = describe_repository(hub, model["repo"], listing) if model["is_sized"] else None
    return {"files": files, "description": description}


def resolve_model(call: Call, store: Store, repo: str, revision: str, env: Json) -> str:
    return hub_for(env).commit(repo, revision)


def list_model(call: Call, store: Store, model: Json, env: Json) -> Json:
    """One that is all here needs no hub. That the hub refuses it now is passed on as `refusal`."""
    known, refusal = ledger.read(store, "model", _name(model)), None
    if known is None:
        return inspect(hub_for(env), model)
    try:
        _check_access(hub_for(env), model, known["files"])
    except HostError as error:
        if error.code != UNREACHABLE and _snapshot(model).missing(known["files"]):
            raise
        refusal = None if error.code == UNREACHABLE else error.to_json()
    return {"files": known["files"], "description": known["description"], "refusal": refusal}


def find_models(
    call: Call, store: Store, cache: str, models: Sequence[Json], paths: Sequence[str], sized: str | None
) -> Json:
    """What is missing here. `models` without a commit are looked for in the cache under any."""
    description, problem = None, None
    try:
        description = describe_path(sized) if sized and os.path.exists(sized) else None
    except HostError as error:
        problem = error.message
    return {
        "disk": machine.disk_of(cache),
        "missing": {
            blob.path: blob.size - blob.bytes_held()
            for model in models
            for blob in map(_snapshot(model).blob, _snapshot(model).missing(model["files"]))
        },
        "uncached": [
            model["repo"] for model in models if not model["commit"] and not os.path.isdir(_snapshot(model).path)
        ],
        "absent_paths": [path for path in paths if not os.path.exists(path)],
        "description": description,
        "description_problem": problem,
    }


def fetch_model(call: Call, store: Store, model: Json, env: Json | None) -> Json:
    """Returns what the operator's machine has to send, if the hub is out of reach or `env` is None."""
    snapshot = _snapshot(model)
    with exclusively(snapshot.folder):
        missing = snapshot.missing(model["files"])
        earlier = (ledger.read(store, "model", _name(model)) or {}).get("fetched", [])
        ledger.note(
            store, "model", _name(model), {**model, "fetched": sorted({*earlier, *(f["blob"] for f in missing)})}
        )
        blobs = [snapshot.blob(file) for file in missing]
        total, held = sum(blob.size for blob in blobs), sum(blob.bytes_held() for blob in blobs)
        meter = Meter(model["repo"], total, held, lambda text: call.progress("downloading", text), call.operator_gone)
        try:
            if missing and env is not None:
                snapshot.download(hub_for(env), missing, meter)
        except HostError as error:
            if error.code != UNREACHABLE:
                raise
        wanted = {file["blob"]: snapshot.blob(file) for file in snapshot.missing(model["files"])}
        if not wanted:
            snapshot.link(model["files"])
    return {name: [blob.path, blob.bytes_held()] for name, blob in wanted.items()}


def receive(call: Call, store: Store, path: str, size: int, offset: int, data: str) -> Json:
    """One piece of a blob from the operator's machine. The last one verifies it."""
    blob = Blob(path, size)
    with accounts.acting_as_owner_of(path), blob.appending() as stream:
        if stream.tell() != offset:
            raise HostError("damaged-download", f"something else is writing {blob.partial}", "run again")
        stream.write(base64.b64decode(data))
        stream.flush()
        if stream.tell() >= size:
            blob.finish()
    return {}


def _check_access(hub: Hub, model: Json, files: Sequence[Json]) -> None:
    """A gated repository lists its files to anyone."""
    if files:
        hub.read(model["repo"], model["commit"], max(files, key=lambda file: int(file["size"]))["path"], 1)


def _snapshot(model: Json) -> Snapshot:
    return Snapshot(f"{model['cache']}/hub", model["repo"], model["commit"] or "")


def _name(model: Json) -> str:
    return json.dumps([model[key] for key in ("cache", "repo", "commit", "load_format")])
