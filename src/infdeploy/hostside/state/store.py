"""What a host remembers: each replica's state and releases, the history, and who is working on it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time

from ..shared.layout import FORMAT, Layout
from ..shared.wire import HostError, Json
from ..system import disk

IDENTITY = ("name", "service", "namespace", "slot")


class Store(Layout):
    """
    A replica's state has its identity, `source` (the file that deployed it), `releases` (oldest first, each with the
    probe that proved it), `current` (the id of one of those, or None) and `pending` (the switch under way, or None).
    """

    def check_format(self) -> None:
        found = (disk.read_json(f"{self.root}/format.json") or {}).get("format", FORMAT)
        if found > FORMAT:
            raise HostError(
                "state-too-new",
                f"{self.root} has state format {found}, and this infdeploy reads up to {FORMAT}",
                "upgrade infdeploy",
            )

    def lock(self, holder: str) -> None:
        """Held until this process ends, so it cannot go stale."""
        os.makedirs(self.root, exist_ok=True)
        descriptor = os.open(f"{self.root}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            other = os.read(descriptor, 1000).decode("utf-8", "replace") or "another run"
            os.close(descriptor)
            raise HostError(
                "locked", f"this host is being changed by {other}", "try again when that ends, or pass --wait"
            ) from None
        os.ftruncate(descriptor, 0)
        # On a full disk, removing a service has to work all the same.
        with contextlib.suppress(OSError):
            os.write(descriptor, f"{holder} (process {os.getpid()} on the host)".encode())
        if not os.path.exists(f"{self.root}/format.json"):
            disk.write_json(f"{self.root}/format.json", {"format": FORMAT})

    def supervisor_version(self) -> str | None:
        with contextlib.suppress(FileNotFoundError), open(f"{self.supervisor}/lib/supervisor/version.txt") as stream:
            return stream.read().strip()
        return None

    def names(self) -> list[str]:
        return sorted(os.listdir(self.replicas)) if os.path.isdir(self.replicas) else []

    def states(self) -> list[Json]:
        return [state for state in map(self.state, self.names()) if state]

    def state(self, name: str) -> Json:
        """Empty if the host has no such replica."""
        return disk.read_json(self.state_file(name)) or {}

    def state_file(self, name: str) -> str:
        return f"{self.replica(name)}/state.json"

    def save(self, state: Json) -> None:
        disk.write_json(self.state_file(state["name"]), state)

    def gateways(self) -> list[Json]:
        return [record for record in map(self.gateway, self.names()) if record]

    def gateway(self, name: str) -> Json:
        return disk.read_json(self.gateway_record(name)) or {}

    def release(self, name: str, release_id: str) -> Json:
        path = self._release_path(name, release_id)
        release: Json | None = disk.read_json(path)
        if release is None:
            raise HostError("state-damaged", f"{path} is missing", "restore that file from a backup")
        return release

    def installed(self, state: Json) -> list[Json]:
        """The releases that may have files or processes: two, after a switch that was cut short."""
        ids = dict.fromkeys([state["current"], state["pending"]])
        return [self.release(state["name"], release_id) for release_id in ids if release_id]

    def add_release(self, release: Json) -> None:
        disk.write_json(self._release_path(release["name"], release["id"]), release)

    def drop_unlisted_releases(self, state: Json) -> None:
        folder = f"{self.replica(state['name'])}/releases"
        for file in set(os.listdir(folder)) - {f"{entry['id']}.json" for entry in state["releases"]}:
            disk.delete(f"{folder}/{file}")

    def failure_log(self, name: str) -> str:
        return f"{self.replica(name)}/failed.log"

    def back_up(self, path: str, name: str, run: str) -> str:
        import shutil

        disk.make_folder(f"{self.root}/backups", 0o700)
        folder = f"{self.root}/backups/{run}/{name}"
        os.makedirs(folder, exist_ok=True)
        return shutil.copy(path, folder)

    def record(
        self, run: Json, of: Json, action: str, outcome: str, release: str | None = None, previous: str | None = None
    ) -> None:
        """A switch is entered as interrupted when it begins, and again when it ends. No switch fails for this."""
        entry = {**run, **{key: of.get(key) for key in IDENTITY}, "at": time.time(), "action": action}
        entry.update(outcome=outcome, release=release, previous=previous)
        with contextlib.suppress(OSError), open(f"{self.root}/history.jsonl", "ab+", buffering=0) as stream:
            # A power cut or a full disk may have left half a line.
            size = stream.seek(0, os.SEEK_END)
            mending = b"\n" if size and os.pread(stream.fileno(), 1, size - 1) != b"\n" else b""
            stream.write(mending + json.dumps(entry, sort_keys=True).encode() + b"\n")
            os.fsync(stream.fileno())

    def history(self) -> list[Json]:
        entries = []
        with contextlib.suppress(FileNotFoundError), open(f"{self.root}/history.jsonl", "rb") as stream:
            for line in stream:
                with contextlib.suppress(ValueError):
                    entries.append(json.loads(line))
        return entries

    def _release_path(self, name: str, release_id: str) -> str:
        return f"{self.replica(name)}/releases/{release_id}.json"


def new_state(release: Json, source: str) -> Json:
    identity = {key: release[key] for key in IDENTITY}
    return {**identity, "source": source, "created": time.time(), "releases": [], "current": None, "pending": None}


def entry_of(state: Json, release_id: str) -> Json:
    return next((entry for entry in state["releases"] if entry["id"] == release_id), {})


def is_follower(release: Json) -> bool:
    """Of a replica that spans hosts, only rank 0 takes requests."""
    return bool((release.get("group") or {}).get("rank"))


def probe_of(state: Json, release_id: str) -> Json:
    probe: Json = entry_of(state, release_id).get("probe", {})
    return probe
