"""Deletes what infdeploy staged and no kept release uses."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
from typing import TYPE_CHECKING, Iterator, Sequence

from ..containers import docker
from ..downloads.snapshots import Snapshot
from ..downloads.weights import pinned_models
from ..shared.wire import Call, HostError
from ..state import ledger
from ..state.store import Store
from ..system import commands, disk

if TYPE_CHECKING:
    from ..shared.shapes.records import StoredRelease
    from ..shared.shapes.supplies import StagedModel, Unused


def models_in_use(call: Call, store: Store) -> list[tuple[str, str | None]]:
    """Returns the repository and commit of each model that a kept release uses.

    With no commit, the engine may have picked any.
    """
    return [
        (reference.partition("@")[0], commit)
        for release in _kept_releases(store)
        for reference, commit in pinned_models(release).items()
    ]


def collect(
    call: Call, store: Store, shared_use: Sequence[tuple[str, str | None]] | None, dry_run: bool
) -> list[Unused]:
    """Deletes what is unused, and lists it.

    `shared_use` has the whole fleet's models, as hosts may share one cache. With None, no model is deleted.
    """
    releases = _kept_releases(store)
    unused: list[Unused] = []
    if shared_use is not None:
        unused += _models(store, [*shared_use, *models_in_use(call, store)], dry_run)
    unused += _images(store, {release["image"] for release in releases}, dry_run)
    unused += _folders(store, releases, dry_run)
    return unused


def _kept_releases(store: Store) -> list[StoredRelease]:
    for path in (path for name in store.names() for path in store.damaged_files(name)):
        message = f"{path} is damaged, so there is no telling what is in use"
        raise HostError("state-damaged", message, "rebuild it with `infdeploy up --force`")
    return [
        store.release(state["name"], release_id)
        for state in store.states()
        for release_id in filter(None, [state["pending"], *(entry["id"] for entry in state["releases"])])
    ]


def _models(store: Store, uses: Sequence[tuple[str, str | None]], dry_run: bool) -> Iterator[Unused]:
    # Whatever the cache: one folder may go by several paths, on this host and on others.
    used = {(repo, commit) for repo, commit in uses}
    entries = ledger.models(store)
    unused = {
        path: model
        for path, model in entries.items()
        if used.isdisjoint({(model["repo"], model["commit"]), (model["repo"], None)})
    }
    fetched = {blob for model in entries.values() for blob in model["fetched"]}
    for path, model in unused.items():
        snapshot = Snapshot(f"{model['cache']}/hub", model["repo"], model["commit"] or "")
        # One that was in the cache before infdeploy wanted it is somebody else's.
        going = {one["commit"] for one in unused.values() if one["fetched"] and one["repo"] == model["repo"]}
        if model["fetched"]:
            staying = _blobs_of_other_revisions(snapshot, going)
            ours = [snapshot.blob(file) for file in model["files"] if file["blob"] in fetched - staying]
            files = {name for blob in ours for name in (blob.path, blob.partial) if os.path.exists(name)}
            yield {
                "kind": "model",
                "name": f"{model['repo']}@{snapshot.commit[:12]}",
                "bytes": sum(map(os.path.getsize, files)),
            }
            if not dry_run:
                _delete_snapshot(snapshot, files)
        if not dry_run:
            _hand_on_blobs(model, {key: one for key, one in entries.items() if key not in unused})
            disk.delete(path)


def _blobs_of_other_revisions(snapshot: Snapshot, going: set[str | None]) -> set[str]:
    revisions = glob.glob(f"{glob.escape(snapshot.folder)}/snapshots/*")
    return {
        os.path.basename(os.path.realpath(os.path.join(folder, name)))
        for revision in revisions
        if os.path.basename(revision) not in going
        for folder, _, names in os.walk(revision)
        for name in names
    }


def _delete_snapshot(snapshot: Snapshot, blobs: set[str]) -> None:
    with snapshot.as_owner():
        shutil.rmtree(snapshot.path, ignore_errors=True)
        for path in blobs:
            disk.delete(path)
        for folder, _, names in os.walk(f"{snapshot.folder}/refs"):
            for path in (os.path.join(folder, name) for name in names):
                if disk.is_intact(path, disk.File(snapshot.commit)):
                    disk.delete(path)
        for folder in ("blobs", "refs", "snapshots", ""):
            with contextlib.suppress(OSError):
                os.rmdir(f"{snapshot.folder}/{folder}")


def _hand_on_blobs(model: StagedModel, staying: dict[str, StagedModel]) -> None:
    """Hands each blob that a later revision still uses to that revision, which may then delete it."""
    for path, heir in staying.items():
        shared = set(model["fetched"]) & {file["blob"] for file in heir["files"]}
        if shared and (heir["cache"], heir["repo"]) == (model["cache"], model["repo"]):
            heir["fetched"] = sorted({*heir["fetched"], *shared})
            disk.write_json(path, heir)


def _images(store: Store, used: set[str | None], dry_run: bool) -> Iterator[Unused]:
    for path, entry in ledger.images(store).items():
        if entry["tag"] in used:
            continue
        found = docker.image(entry["tag"])
        # Docker refuses while any container uses it, and keeps the layers if it has another name.
        if found and not dry_run and commands.run(["docker", "rmi", entry["tag"]], 600)[0]:
            continue
        if found:
            yield {"kind": "image", "name": entry["tag"], "bytes": found["Size"]}
        if not dry_run:
            source = entry["pulled"]
            if source and (pulled := docker.image(source)) and not pulled["RepoTags"]:
                commands.run(["docker", "rmi", source], 600)
            disk.delete(path)


def _folders(store: Store, releases: list[StoredRelease], dry_run: bool) -> Iterator[Unused]:
    named = (path for one in releases for path in (one["environment"], one["home"], store.bundle(one["bundle"] or "")))
    routers = (router["environment"] for record in store.gateways() if (router := record["release"].get("router")))
    used = set(map(os.path.realpath, filter(None, (*named, *routers))))
    places = {
        "environment": store.environment(""),
        "files": store.bundle(""),
        "compile cache": store.homes,
        "unfinished transfer": store.incoming,
    }
    for kind, place in places.items():
        for path in sorted(glob.glob(f"{glob.escape(place.rstrip('/'))}/*")):
            if os.path.realpath(path) in used:
                continue
            files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names] or [path]
            yield {"kind": kind, "name": path, "bytes": sum(os.lstat(file).st_size for file in files)}
            if dry_run:
                continue
            if os.path.isdir(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)
