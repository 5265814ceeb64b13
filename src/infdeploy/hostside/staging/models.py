"""Gets a pinned model onto the host."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from typing import TYPE_CHECKING, Generator, Mapping, Sequence

from ..downloads.blobs import Blob
from ..downloads.hub import Hub
from ..downloads.model_files import describe_path, describe_repository
from ..downloads.patience import Patience
from ..downloads.snapshots import Snapshot
from ..downloads.weights import needed_files
from ..shared.wire import BUSY, UNREACHABLE, Call, HostError
from ..state import ledger
from ..state.store import Store
from ..system import accounts, machine
from ..system.threads import exclusively
from ..transfers import exchange
from ..transfers.rates import Limit
from ..transfers.sources import Origin

if TYPE_CHECKING:
    from ..shared.shapes.supplies import HubFile, Model, ModelContents, ModelName, ModelsOnHost, Route, StagedModel


def hub_for(env: Mapping[str, str], patience: Patience) -> Hub:
    """Returns the hub as this service would reach it from this machine."""
    merged = {**{name: os.environ[name] for name in ("HF_ENDPOINT", "HF_HUB_OFFLINE") if name in os.environ}, **env}
    if merged.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise HostError(UNREACHABLE, "HF_HUB_OFFLINE is set", "unset it")
    # Where `hf auth login` puts it.
    with contextlib.suppress(OSError, KeyError, ValueError), accounts.acting_as_owner_of(merged["HF_HOME"]):
        if not merged.get("HF_TOKEN"):
            with open(f"{merged['HF_HOME']}/token", encoding="ascii") as stream:
                merged["HF_TOKEN"] = stream.read().strip()
    return Hub.from_environment(merged, patience)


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
    return hub_for(env, Patience.of(call)).commit(repo, revision)


def list_model(call: Call, store: Store, model: ModelName, env: Mapping[str, str]) -> ModelContents:
    """Returns a model's files and description. One that is here whole needs no hub, and may come with its refusal."""
    known = _staged(store, model)
    if known is None:
        return read_contents(hub_for(env, Patience.of(call)), model)
    refusal = None
    try:
        # This only checks the token, which is not worth waiting for.
        _check_access(hub_for(env, Patience(longest=0)), model, known["files"])
    except HostError as error:
        if error.code not in (UNREACHABLE, BUSY):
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


def offer_model(call: Call, store: Store, model: Model, is_coming: bool) -> bool:
    """Offers peers a model's files, as far as they are here or coming. Returns whether there are any."""
    snapshot = _snapshot(model)
    blobs = map(snapshot.blob, snapshot.missing(model["files"]) if is_coming else ())
    here = [blob for blob in map(snapshot.blob, model["files"]) if not blob.is_missing()]
    return exchange.offer(_cargo(model), [*blobs, *here], is_coming, snapshot.as_owner)


def fetch_model(call: Call, store: Store, model: Model, env: Mapping[str, str] | None, route: Route) -> None:
    """Gets a model's missing files. With no `env`, the hub is known to be out of reach."""
    snapshot = _snapshot(model)
    with exclusively(snapshot.folder), exchange.delivering(list(map(snapshot.blob, model["files"]))):
        missing = snapshot.missing(model["files"])
        fetched = {file["blob"] for file in missing if file["blob"]}
        if earlier := _staged(store, model):
            fetched.update(earlier["fetched"])
        ledger.note_model(store, _name(model), {**model, "fetched": sorted(fetched)})
        hub = None if env is None else hub_origin(model, env, Patience.of(call), exchange.intake)
        blobs = list(map(snapshot.blob, missing))
        exchange.get(call, model["repo"], _cargo(model), blobs, route, hub, snapshot.as_owner)
        snapshot.link(model["files"])


def hub_origin(model: Model, env: Mapping[str, str], patience: Patience, limit: Limit) -> Origin:
    """Returns the hub as a source of a model's blobs. It is not asked, nor its token read, until one is wanted."""
    files = {file["blob"]: file for file in model["files"]}
    hub = functools.lru_cache(maxsize=None)(lambda: hub_for(env, patience))

    def stream(blob: Blob, offset: int) -> Generator[bytes, None, None]:
        return hub().stream(model["repo"], _commit(model), files[blob.name], offset, limit)

    return Origin("the hub", stream)


def _cargo(model: ModelName) -> str:
    return f"{model['repo']}@{model['commit']}"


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
    return ledger.read_model(store, _name(model))
