"""Images and weights onto one host. It fetches them itself; what it cannot reach goes over its channel."""

from __future__ import annotations

import base64
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from infdeploy.engines.images import split_image
from infdeploy.hostside import calls
from infdeploy.hostside.downloads.client import Blob
from infdeploy.hostside.downloads.snapshots import Meter, Snapshot
from infdeploy.hostside.shared.wire import HostError
from infdeploy.hostside.system.threads import exclusively
from infdeploy.operations.reports.results import Event
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.operations.staging.preflight import Supplies
from infdeploy.operations.staging.upstream import Upstream
from infdeploy.planning.pins import LOCAL
from infdeploy.ssh.errors import HostFailure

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
        reference, described, tag = self._service.image or "", self._supplies.image, self._supplies.release.image
        pin, parts = self._supplies.pins.images.get(reference), split_image(reference)
        if not pin or not parts:
            return
        source = pin.removeprefix(LOCAL) if pin.startswith(LOCAL) else f"{parts[0]}@{pin}"
        auth = self._upstream.registry_login(self._service)
        try:
            self._call("pull_image", source=source, image_id=described and described["id"], tag=tag, auth=auth)
        except HostFailure as failure:
            if failure.code != "pull-failed" or described is None:
                raise
            self._send_image_instead(described, failure)

    def _send_image_instead(self, described: Mapping[str, Any], pull: HostFailure) -> None:
        """Docker's words stay in sight, since the pull may be what needs mending."""
        self._reporter("cannot pull")(pull.log[-1] if pull.log else pull.message)
        try:
            self._send_image(described)
        except (HostError, HostFailure) as failure:
            message = f"{pull.message}, nor send it from this machine: {failure.message}"
            raise HostFailure(failure.code, message, failure.fix, [*pull.log, *failure.log]) from None

    def _send_image(self, described: Mapping[str, Any]) -> None:
        config, layers = {"digest": described["id"], "size": described["config_size"]}, self._supplies.layers
        with exclusively(f"{self._host} images"):
            wanted = self._call("missing_layers", parts=[config, *layers])
            folder = _cache_folder() / "infdeploy/layers"
            blobs = {
                one["digest"]: Blob(str(folder / one["digest"].partition(":")[2]), one["size"])
                for one in (config, *layers)
            }
            registry = self._upstream.own_registry(self._host, self._service)
            meter = self._meter("fetching here", str(self._service.image), [blobs[digest] for digest in wanted])
            for digest in wanted:
                with exclusively(blobs[digest].path):
                    registry.download(digest, blobs[digest], meter)
            self._send(str(self._service.image), [(blobs[digest], *place) for digest, place in wanted.items()])
            self._call(
                "load_image", tag=self._supplies.release.image, config=config, layers=described["layers"], sent=layers
            )

    def _model(self, model: dict[str, Any]) -> None:
        env = None if self._supplies.pins.offline else self._upstream.hub_env(self._service, self._host)
        with exclusively(f"{self._host} {model['repo']}"):
            wanted = self._call("fetch_model", model=model, env=env)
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
            self._send(model["repo"], [(own.blob(files[name]), *place) for name, place in wanted.items()])
            self._call("fetch_model", model=model, env=None)

    def _send(self, what: str, blobs: Sequence[tuple[Any, ...]]) -> None:
        """Each blob with its path on the host, and how many of its bytes are there already."""
        total, held = sum(blob.size for blob, _, _ in blobs), sum(offset for _, _, offset in blobs)
        meter = Meter(what, total, held, self._reporter("sending"), self._session.closed)
        with _sending:
            for blob, path, start in blobs:
                with open(blob.path, "rb") as stream:
                    stream.seek(start)
                    # Even with nothing left to send, one call has the host verify it.
                    for offset in range(start, max(blob.size, start + 1), _PIECE):
                        piece = stream.read(_PIECE)
                        self._call(
                            "receive", path=path, size=blob.size, offset=offset, data=base64.b64encode(piece).decode()
                        )
                        meter(len(piece))

    def _meter(self, phase: str, what: str, blobs: Sequence[Blob]) -> Meter:
        total, held = sum(blob.size for blob in blobs), sum(blob.bytes_held() for blob in blobs)
        return Meter(what, total, held, self._reporter(phase), self._session.closed)

    def _reporter(self, phase: str) -> Callable[[str], None]:
        return lambda text: self._session.on_event(Event(self._host, self._service.name, phase, text))

    def _call(self, name: str, /, **arguments: Any) -> Any:
        return self._session.call(self._host, self._service.name, getattr(calls, name), **arguments)


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _own_hub_folder() -> Path:
    """Where huggingface_hub keeps this machine's models, so that none is downloaded twice."""
    folder = Path(
        os.environ.get("HF_HUB_CACHE") or Path(os.environ.get("HF_HOME") or _cache_folder() / "huggingface", "hub")
    )
    folder.mkdir(parents=True, exist_ok=True)
    return folder
