"""Keeps what a host remembers: each replica's state and releases, the history, and who is working on it."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import time
from typing import TYPE_CHECKING

from ..shared.layout import FORMAT, Layout
from ..shared.wire import HostError
from ..system import disk
from ..system.threads import comes_true

if TYPE_CHECKING:
    from ..shared.shapes.records import (
        GatewayRecord,
        HistoryLine,
        Identity,
        KeptRelease,
        ReplicaState,
        Run,
        StoredGatewayRelease,
        StoredRelease,
    )

# The watchdog shares the lock for less than these seconds, when it looks whether a run is under way.
_WATCHDOGS_MOMENT = 0.2


class Store(Layout):
    """Reads and writes the records in one state folder."""

    def check_format(self) -> None:
        found = (disk.read_json(f"{self.root}/format.json") or {}).get("format", FORMAT)
        if found > FORMAT:
            raise HostError(
                "state-too-new",
                f"{self.root} has state format {found}, and this infdeploy reads up to {FORMAT}",
                "upgrade infdeploy",
            )

    def lock(self, holder: str) -> None:
        """Locks the host until this process ends, so that the lock cannot go stale."""
        os.makedirs(self.root, exist_ok=True)
        descriptor = os.open(self.lock_file, os.O_RDWR | os.O_CREAT, 0o600)

        def take() -> bool:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            return False

        if not comes_true(take, _WATCHDOGS_MOMENT):
            other = os.read(descriptor, 1000).decode("utf-8", "replace") or "another run"
            os.close(descriptor)
            raise HostError(
                "locked", f"this host is being changed by {other}", "try again when that ends, or pass --wait"
            )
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

    def states(self) -> list[ReplicaState]:
        """Lists the replicas whose records are whole. `damaged_files` names what is wrong with the others."""
        whole = (name for name in self.names() if not self.damaged_files(name))
        return [state for state in map(self.find_state, whole) if state]

    def damaged_files(self, name: str) -> list[str]:
        """Lists the records of a replica or a gateway that are empty, cut short or, though needed, gone."""
        records = [self.state_file(name), self.stored_secrets(name), self.gateway_record(name)]
        damaged = [path for path in records if os.path.exists(path) and not disk.is_whole_json(path)]
        ids: list[str | None] = []
        if self.state_file(name) in damaged:
            ids += self.release_ids(name)
        elif state := self.find_state(name):
            ids += [state["current"], state["pending"], *(entry["id"] for entry in state["releases"])]
        paths = (self.release_file(name, one) for one in dict.fromkeys(ids) if one)
        return damaged + [path for path in paths if not disk.is_whole_json(path)]

    def release_ids(self, name: str) -> list[str]:
        """Lists the releases that have a file in a replica's folder, in the order in which they were written."""
        paths = glob.glob(f"{glob.escape(self.replica(name))}/releases/*.json")
        return [os.path.basename(path)[: -len(".json")] for path in sorted(paths, key=os.path.getmtime)]

    def find_state(self, name: str) -> ReplicaState | None:
        state: ReplicaState | None = disk.read_json(self.state_file(name))
        return state

    def state(self, name: str) -> ReplicaState:
        """Reads the state of a replica that the operator has seen here."""
        state = self.find_state(name)
        if state is None:
            raise HostError("missing", f"the host no longer has {name}", "run `infdeploy up`")
        return state

    def state_file(self, name: str) -> str:
        return f"{self.replica(name)}/state.json"

    def save(self, state: ReplicaState) -> None:
        disk.write_json(self.state_file(state["name"]), state)

    def gateways(self) -> list[GatewayRecord]:
        """Lists the gateways whose records are whole. A router's prefill list counts as one of its records."""
        whole = [self.gateway(name) for name in self.names() if disk.is_whole_json(self.gateway_record(name))]
        return [record for record in whole if not self._has_damaged_prefill_list(record)]

    def _has_damaged_prefill_list(self, record: GatewayRecord) -> bool:
        router = record["release"].get("router")
        return bool(router and router["prefill"] and self.damaged_files(router["prefill"]))

    def find_gateway(self, name: str) -> GatewayRecord | None:
        record: GatewayRecord | None = disk.read_json(self.gateway_record(name))
        return record

    def gateway(self, name: str) -> GatewayRecord:
        """Reads the record of a gateway that the operator has seen here."""
        record = self.find_gateway(name)
        if record is None:
            raise HostError("missing", f"the host no longer has {name}", "run `infdeploy up`")
        return record

    def release(self, name: str, release_id: str) -> StoredRelease:
        path = self.release_file(name, release_id)
        release: StoredRelease | None = disk.read_json(path)
        if release is None:
            raise HostError("state-damaged", f"{path} is missing", "rebuild it with `infdeploy up --force`")
        return release

    def current_release(self, state: ReplicaState) -> StoredRelease:
        if state["current"] is None:
            raise HostError("missing", f"{state['name']} has never started", "run `infdeploy up`")
        return self.release(state["name"], state["current"])

    def installed(self, state: ReplicaState) -> list[StoredRelease]:
        """Lists the releases that may have files or processes: two, after a switch that was cut short."""
        ids = dict.fromkeys([state["current"], state["pending"]])
        return [self.release(state["name"], release_id) for release_id in ids if release_id]

    def kept_releases(self, state: ReplicaState) -> list[StoredRelease]:
        return [self.release(state["name"], entry["id"]) for entry in state["releases"]]

    def add_release(self, release: StoredRelease) -> None:
        disk.write_json(self.release_file(release["name"], release["id"]), release)

    def drop_unlisted_releases(self, state: ReplicaState) -> None:
        folder = f"{self.replica(state['name'])}/releases"
        for file in set(os.listdir(folder)) - {f"{entry['id']}.json" for entry in state["releases"]}:
            disk.delete(f"{folder}/{file}")

    def failure_log(self, name: str) -> str:
        return f"{self.replica(name)}/failed.log"

    def backup_folder(self, name: str, run: str) -> str:
        return f"{self.root}/backups/{run}/{name}"

    def back_up(self, path: str, name: str, run: str) -> str:
        import shutil

        disk.make_folder(f"{self.root}/backups", 0o700)
        folder = self.backup_folder(name, run)
        os.makedirs(folder, exist_ok=True)
        return shutil.copy(path, folder)

    def record(
        self,
        run: Run,
        of: Identity | StoredGatewayRelease,
        action: str,
        outcome: str,
        release: str | None = None,
        previous: str | None = None,
    ) -> None:
        """Adds a line to the history. A switch is entered as interrupted when it begins, and again when it ends."""
        identity = {"name": of["name"], "service": of["service"], "namespace": of["namespace"], "slot": of.get("slot")}
        entry = {**run, **identity, "at": time.time(), "action": action}
        entry.update(outcome=outcome, release=release, previous=previous)
        # No switch fails for want of this line.
        with contextlib.suppress(OSError), open(f"{self.root}/history.jsonl", "ab+", buffering=0) as stream:
            # A power cut or a full disk may have left half a line.
            size = stream.seek(0, os.SEEK_END)
            mending = b"\n" if size and os.pread(stream.fileno(), 1, size - 1) != b"\n" else b""
            stream.write(mending + json.dumps(entry, sort_keys=True).encode() + b"\n")
            os.fsync(stream.fileno())

    def history(self) -> list[HistoryLine]:
        entries = []
        with contextlib.suppress(FileNotFoundError), open(f"{self.root}/history.jsonl", "rb") as stream:
            for line in stream:
                with contextlib.suppress(ValueError):
                    entries.append(json.loads(line))
        return entries

    def release_file(self, name: str, release_id: str) -> str:
        return f"{self.replica(name)}/releases/{release_id}.json"


def new_state(release: StoredRelease, source: str) -> ReplicaState:
    return {
        "name": release["name"],
        "service": release["service"],
        "namespace": release["namespace"],
        "slot": release["slot"],
        "source": source,
        "created": time.time(),
        "releases": [],
        "current": None,
        "pending": None,
    }


def find_kept(state: ReplicaState, release_id: str | None) -> KeptRelease | None:
    """Finds a release among those that have proved themselves. One whose first start was cut short is not."""
    return next((kept for kept in state["releases"] if kept["id"] == release_id), None)


def kept(state: ReplicaState, release_id: str | None) -> KeptRelease:
    found = find_kept(state, release_id)
    if found is None:
        message = f"{state['name']} no longer keeps release {release_id}"
        raise HostError("release-not-kept", message, "run `infdeploy up`")
    return found


def settled_at(state: ReplicaState) -> float:
    """Returns when a run last saw the replica ready. An adopted server has had no switch, so its adoption counts."""
    return state.get("settled_at") or kept(state, state["current"])["at"]


def load_time_left(state: ReplicaState, uptime: float, load_timeout: float) -> float:
    """Returns the seconds for which a process that is this old may still be loading.

    That is only so after a crash or a reboot. The process that a run has seen ready has none.
    """
    has_started_since = time.time() - uptime > settled_at(state)
    return max(load_timeout - uptime, 0) if has_started_since else 0


def is_follower(release: StoredRelease) -> bool:
    """Tells whether it is a rank other than 0, which takes no requests."""
    group = release.get("group")
    return bool(group and group["rank"])


def has_launcher(release: StoredRelease) -> bool:
    """Tells whether a role's script runs the server and places its work, as for Ray."""
    group = release.get("group")
    return bool(group and group["has_launcher"])
