"""Puts images and weights on one host. The host fetches them itself, and is sent what it cannot reach."""

from __future__ import annotations

import base64
import functools
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from infdeploy.engines.images import split_image
from infdeploy.hostside import calls
from infdeploy.hostside.clients import Blob, Meter, Snapshot, exclusively
from infdeploy.hostside.shared.wire import HostError
from infdeploy.operations.reports.results import Event
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.operations.staging.preflight import Supplies
from infdeploy.operations.staging.upstream import Upstream
from infdeploy.planning.pins import LOCAL
from infdeploy.ssh.channel import Arguments, HostFunction, Reply
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.supplies import ImageBuild, Model, WantedBlob


_PIECE = 3 << 20
# Each sender holds a piece in memory, and they all share one uplink.
_sending = threading.Semaphore(8)


class Supplier:
    def __init__(self, session: Session, upstream: Upstream, supplies: Supplies) -> None:
        self._session, self._upstream, self._supplies = session, upstream, supplies
        self._host, self._service = supplies.step.host, supplies.service

    def supply(self) -> None:
        jobs: list[Callable[[], None]] = [self._image]
        jobs += [functools.partial(self._model, model) for model in self._supplies.models if model["commit"]]
        try:
            in_parallel(lambda job: job(), jobs)
        except (HostError, OSError) as caught:
            error = caught if isinstance(caught, HostError) else HostError.from_os_error(caught)
            raise HostFailure(
                error.code, f"it cannot fetch for itself, and on this machine {error.message}", error.fix
            ) from None

    def _image(self) -> None:
        reference, build, tag = self._service.image or "", self._supplies.image, self._supplies.release.image
        pin, parts = self._supplies.pins.images.get(reference), split_image(reference)
        if not pin or not parts or not tag:
            return
        source = pin.removeprefix(LOCAL) if pin.startswith(LOCAL) else f"{parts[0]}@{pin}"
        auth = self._upstream.registry_login(self._service)
        image_id = build["config"]["digest"] if build else None
        try:
            self._call(calls.pull_image, source=source, image_id=image_id, tag=tag, auth=auth)
        except HostFailure as failure:
            if failure.code != "pull-failed" or build is None:
                raise
            self._send_image_instead(tag, build, failure)

    def _send_image_instead(self, tag: str, build: ImageBuild, pull: HostFailure) -> None:
        """Sends an image that the host could not pull. Docker's words stay in sight: the pull may need mending."""
        self._reporter("cannot pull")(pull.log[-1] if pull.log else pull.message)
        try:
            self._send_image(tag, build)
        except (HostError, HostFailure) as failure:
            message = f"{pull.message}, nor send it from this machine: {failure.message}"
            raise HostFailure(failure.code, message, failure.fix, [*pull.log, *failure.log]) from None

    def _send_image(self, tag: str, build: ImageBuild) -> None:
        parts = [build["config"], *self._supplies.layers]
        with exclusively(f"{self._host} images"):
            wanted = self._call(calls.missing_layers, parts=parts)
            folder = _cache_folder() / "infdeploy/layers"
            blobs = {one["digest"]: Blob(str(folder / one["digest"].partition(":")[2]), one["size"]) for one in parts}
            registry = self._upstream.own_registry(self._host, self._service)
            meter = self._meter("fetching here", str(self._service.image), [blobs[digest] for digest in wanted])
            for digest in wanted:
                with exclusively(blobs[digest].path):
                    registry.download(digest, blobs[digest], meter)
            self._send(str(self._service.image), [(blobs[digest], place) for digest, place in wanted.items()])
            self._call(calls.load_image, tag=tag, build=build, sent=self._supplies.layers)

    def _model(self, model: Model) -> None:
        assert model["commit"]
        env = None if self._supplies.pins.offline else self._upstream.hub_env(self._service, self._host)
        with exclusively(f"{self._host} {model['repo']}"):
            wanted = self._call(calls.fetch_model, model=model, env=env)
            if not wanted:
                return
            own = Snapshot(str(_own_hub_folder()), model["repo"], model["commit"])
            files = {file["blob"]: file for file in model["files"] if file["blob"] in wanted}
            with exclusively(own.folder):
                missing = [file for file in files.values() if own.blob(file).is_missing()]
                meter = self._meter("fetching here", model["repo"], list(map(own.blob, missing)))
                if missing:
                    own.download(self._upstream.own_hub(self._service), missing, meter)
                own.link(list(files.values()))
            self._send(model["repo"], [(own.blob(files[name]), place) for name, place in wanted.items()])
            self._call(calls.fetch_model, model=model, env=None)

    def _send(self, what: str, blobs: Sequence[tuple[Blob, WantedBlob]]) -> None:
        """Sends the rest of each of this machine's blobs to its place on the host."""
        total, held = sum(blob.size for blob, _ in blobs), sum(place["held"] for _, place in blobs)
        meter = Meter(what, total, held, self._reporter("sending"), self._session.closed)
        with _sending:
            for blob, place in blobs:
                with open(blob.path, "rb") as stream:
                    stream.seek(place["held"])
                    # Even with nothing left to send, one call has the host verify it.
                    for offset in range(place["held"], max(blob.size, place["held"] + 1), _PIECE):
                        piece = stream.read(_PIECE)
                        data = base64.b64encode(piece).decode()
                        self._call(calls.receive, path=place["path"], size=blob.size, offset=offset, data=data)
                        meter(len(piece))

    def _meter(self, phase: str, what: str, blobs: Sequence[Blob]) -> Meter:
        total, held = sum(blob.size for blob in blobs), sum(blob.bytes_held() for blob in blobs)
        return Meter(what, total, held, self._reporter(phase), self._session.closed)

    def _reporter(self, phase: str) -> Callable[[str], None]:
        return lambda text: self._session.on_event(Event(self._host, self._service.name, phase, text))

    def _call(
        self, function: HostFunction[Arguments, Reply], /, *positional: Arguments.args, **arguments: Arguments.kwargs
    ) -> Reply:
        return self._session.call(self._host, self._service.name, function, *positional, **arguments)


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _own_hub_folder() -> Path:
    """Returns the folder where huggingface_hub keeps this machine's models, so that none is downloaded twice."""
    folder = Path(
        os.environ.get("HF_HUB_CACHE") or Path(os.environ.get("HF_HOME") or _cache_folder() / "huggingface", "hub")
    )
    folder.mkdir(parents=True, exist_ok=True)
    return folder
