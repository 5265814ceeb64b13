"""Gets a pinned model onto the host."""

from __future__ import annotations

import base64
import contextlib
import json
import os
from typing import TYPE_CHECKING, Mapping, Sequence, cast

from ..downloads.client import Blob
from ..downloads.hub import Hub
from ..downloads.model_files import describe_path, describe_repository
from ..downloads.snapshots import Meter, Snapshot
from ..downloads.weights import needed_files
from ..shared.wire import UNREACHABLE, Call, HostError
from ..state import ledger
from ..state.store import Store
from ..system import accounts, machine
from ..system.threads import exclusively

if TYPE_CHECKING:
    from ..shared.supplies import HubFile, Model, ModelContents, ModelName, ModelsOnHost, StagedModel, WantedBlob


def hub_for(env: Mapping[str, str]) -> Hub:
    """Returns the hub as this service would reach it from this machine."""
    merged = {**{name: os.environ[name] for name in ("HF_ENDPOINT", "HF_HUB_OFFLINE") if name in os.environ}, **env}
    if merged.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise HostError(UNREACHABLE, "HF_HUB_OFFLINE is set", "unset it")
    # Where `hf auth login` puts it.
    with contextlib.suppress(OSError, KeyError, ValueError), accounts.acting_as_owner_of(merged["HF_HOME"]):
        if not merged.get("HF_TOKEN"):
            with open(f"{merged['HF_HOME']}/token", encoding="ascii") as stream:
                merged["HF_TOKEN"] = stream.read().strip()
    return Hub.from_environment(merged)


def read_contents(hub: Hub, model: ModelName) -> ModelContents:
    """Asks a hub for the files to stage, and describes the model. It fails if the token gives no access."""
    listing = hub.listing(model["repo"], _commit(model))
    files = needed_files(listing["files"], model["load_format"])
    _check_access(hub, model, files)
    if not all(file["blob"] for file in files):
        raise HostError("gated-model", f"the hub hides the files of {model['repo']}", "add HF_TOKEN to `secrets`")
    description = None
    if model["is_sized"]:
        with contextlib.suppress(HostError):
            description = describe_repository(hub, model["repo"], listing)
    return {"files": files, "description": description, "refusal": None}


def resolve_model(call: Call, store: Store, repo: str, revision: str, env: Mapping[str, str]) -> str:
    """Returns the commit that a revision stands for now."""
    return hub_for(env).commit(repo, revision)


def list_model(call: Call, store: Store, model: ModelName, env: Mapping[str, str]) -> ModelContents:
    """Returns a model's files and description. One that is here whole needs no hub, and may come with its refusal."""
    known = _staged(store, model)
    if known is None:
        return read_contents(hub_for(env), model)
    refusal = None
    try:
        _check_access(hub_for(env), model, known["files"])
    except HostError as error:
        if error.code != UNREACHABLE:
            if _snapshot(model).missing(known["files"]):
                raise
            refusal = error.to_json()
    return {"files": known["files"], "description": known["description"], "refusal": refusal}


def find_models(
    call: Call, store: Store, cache: str, models: Sequence[Model], paths: Sequence[str], sized: str | None
) -> ModelsOnHost:
    """Says what the host lacks of these models and paths, and describes the model at `sized` if it can."""
    description = None
    if sized and os.path.exists(sized):
        with contextlib.suppress(HostError):
            description = describe_path(sized)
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
    }


def fetch_model(call: Call, store: Store, model: Model, env: Mapping[str, str] | None) -> dict[str, WantedBlob]:
    """Downloads a model's missing files.

    It returns what the operator's machine has to send, if the hub is out of reach or `env` is None.
    """
    snapshot = _snapshot(model)
    with exclusively(snapshot.folder):
        missing = snapshot.missing(model["files"])
        fetched = {file["blob"] for file in missing if file["blob"]}
        if earlier := _staged(store, model):
            fetched.update(earlier["fetched"])
        ledger.note(store, "model", _name(model), {**model, "fetched": sorted(fetched)})
        blobs = [snapshot.blob(file) for file in missing]
        total, held = sum(blob.size for blob in blobs), sum(blob.bytes_held() for blob in blobs)
        meter = Meter(model["repo"], total, held, lambda text: call.progress("downloading", text), call.operator_gone)
        try:
            if missing and env is not None:
                snapshot.download(hub_for(env), missing, meter)
        except HostError as error:
            if error.code != UNREACHABLE:
                raise
        wanted = [snapshot.blob(file) for file in snapshot.missing(model["files"])]
        if not wanted:
            snapshot.link(model["files"])
    return {os.path.basename(blob.path): {"path": blob.path, "held": blob.bytes_held()} for blob in wanted}


def receive(call: Call, store: Store, path: str, size: int, offset: int, data: str) -> None:
    """Appends one piece of a blob from the operator's machine. The last piece verifies it."""
    blob = Blob(path, size)
    if not blob.is_missing():
        return
    with accounts.acting_as_owner_of(path), blob.appending() as stream:
        piece = base64.b64decode(data)
        if not offset <= stream.tell() <= offset + len(piece):
            raise HostError("damaged-download", f"something else is writing {blob.partial}", "run again")
        # The piece is sent again if its reply was lost, and then some or all of it is there.
        stream.write(piece[stream.tell() - offset :])
        stream.flush()
        if stream.tell() >= size:
            blob.finish()


def _check_access(hub: Hub, model: ModelName, files: Sequence[HubFile]) -> None:
    """Reads one byte of the weights to check our access, as a gated repository lists its files to anyone."""
    if files:
        hub.read(model["repo"], _commit(model), max(files, key=lambda file: file["size"])["path"], 1)


def _snapshot(model: ModelName) -> Snapshot:
    return Snapshot(f"{model['cache']}/hub", model["repo"], _commit(model))


def _name(model: ModelName) -> str:
    return json.dumps([model["cache"], model["repo"], model["commit"], model["load_format"]])


def _commit(model: ModelName) -> str:
    """Returns the commit. With none, a snapshot's path is the folder of all revisions."""
    return model["commit"] or ""


def _staged(store: Store, model: ModelName) -> StagedModel | None:
    return cast("StagedModel | None", ledger.read(store, "model", _name(model)))
