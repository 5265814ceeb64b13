"""The steps of a switch, in an order that leaves one whole release wherever a power cut or a full disk falls."""

from __future__ import annotations

import contextlib
import os
import time
from typing import TYPE_CHECKING, Callable, Iterator

from ..gpus.watch import GpuWatch
from ..probing import logs, process_drift
from ..probing.server import Server
from ..runtimes import Status, runner_for
from ..shared.wire import Call, HostError, Json
from ..state.secrets import Secrets
from ..state.store import Store, find_kept, is_follower
from ..system import disk, processes
from . import speed_gate
from .readiness import Readiness

if TYPE_CHECKING:
    from ..shared.records import ReplicaState, Run, StoredProbe, StoredRelease

_PORT_RELEASE_TIMEOUT = 15


class Replica:
    def __init__(self, call: Call, store: Store, state: ReplicaState, run: Run) -> None:
        self._call, self._store, self._state, self._run = call, store, state, run
        self._name: str = state["name"]
        self._secrets = Secrets(store, self._name)
        self._installed = store.installed(state)
        self._gpus = GpuWatch(call)
        self._since: float | None = None
        self._started = Status(running=False)
        self.hand_edits: dict[str, disk.File] = {}
        self._edits_to_restore: dict[str, disk.File] = {}
        self.drafts = disk.Drafts(store.replica(self._name))
        self.report: Json = {"backups": [], "warnings": []}

    def keep_hand_edits(self, *coming: StoredRelease) -> None:
        versions = [self._files(release) for release in (*self._installed, *coming)]
        for path in {path for files in versions for path in files}:
            if os.path.isfile(path) and not any(
                path in files and disk.is_intact(path, files[path]) for files in versions
            ):
                self.report["backups"].append(self._store.back_up(path, self._name, self._run["run"]))
                owner = next(files[path].owner for files in versions if path in files)
                with open(path, encoding="utf-8", errors="replace", newline="") as stream:
                    self.hand_edits[path] = disk.File(stream.read(), os.stat(path).st_mode & 0o777, owner)

    def drain(self, timeout: float | None = None) -> None:
        """The engines cut open streams when they are stopped."""
        probe = (find_kept(self._state, self._state["current"]) or {}).get("probe", {})
        has_gauges = probe and probe["busy_gauges"] and not is_follower(self._installed[0])
        if not has_gauges or not runner_for(self._store, self._installed[0]).status().running:
            return
        server = Server(self._installed[0], probe, self._secrets.api_key(self._installed[0]))
        deadline = time.monotonic() + (probe["drain_timeout"] if timeout is None else timeout)
        while running := server.running_requests():
            if time.monotonic() > deadline:
                message = f"{running:g} request(s) outlasted the drain, and were cut"
                warning = HostError("drain-timeout", message, "raise `rollout.drain_timeout`")
                self.report["warnings"].append(warning.to_json())
                return
            self._call.progress("draining", f"requests still running: {running:g}")
            time.sleep(0.1)

    def measurer(self, release: StoredRelease, probe: StoredProbe, model: str) -> speed_gate.Measure:
        return speed_gate.measurer(release, probe, self._secrets.api_key(release), model)

    def prepare(self, release: StoredRelease, previous: StoredRelease | None, secrets: dict[str, str]) -> None:
        """Takes all the disk space that the switch and its undoing need, while the old server still runs."""
        if self._state["pending"]:
            # The journal has room for one switch, so what is left of the last one goes first.
            self._stop(release)
        self._secrets.merge(secrets)
        self.drafts.reserve()
        self.drafts.add(self._secrets.stored())
        for one in filter(None, (release, previous)):
            self.drafts.add(self._files(one))
        self._state["pending"] = release["id"]
        self._store.save(self._state)

    def change_to(self, release: StoredRelease, probe: StoredProbe, gate: speed_gate.SpeedGate | None = None) -> Json:
        self.stop_for(release)
        return self.prove(release, probe, self.launch(release, probe), gate)

    def stop_for(self, release: StoredRelease) -> None:
        self._since = None
        with self.explaining(release):
            self._stop(release)

    def launch(self, release: StoredRelease, probe: StoredProbe) -> Readiness:
        runner = runner_for(self._store, release)
        with self.explaining(release):
            self._install(release)
            self._wait_for_port(release)
            if release.get("pins"):
                from ..downloads.snapshots import point_at_pins

                point_at_pins(release)
            self._call.progress("starting")
            self._since = time.time()
            runner.start()
            readiness = Readiness(self._call, runner, probe, self._secrets.api_key(release), self._since)
            self._started = readiness.first
            return readiness

    def prove(
        self,
        release: StoredRelease,
        probe: StoredProbe,
        readiness: Readiness,
        gate: speed_gate.SpeedGate | None = None,
        is_called_off: Callable[[], bool] = lambda: False,
    ) -> Json:
        with self.explaining(release):
            proof = readiness.wait(probe["timeout"], is_called_off)
            self.require_gpu_use(release, probe)
            verdict = gate.judge_new(self.measurer(release, probe, proof["model"])) if gate else {}
            self.report["warnings"] += [*proof.pop("warnings", ()), *verdict.pop("warnings", ())]
            return {**proof, **verdict}

    def require_gpu_use(self, release: StoredRelease, probe: StoredProbe) -> None:
        # With no request made, a server that loads on demand would rightly hold nothing yet. Nor need each Ray node.
        if release["gpus"] and probe["task"] != "none" and not (release.get("group") or {}).get("has_launcher"):
            runner = runner_for(self._store, release)
            self._gpus.require_use(set(runner.pids(runner.status())))

    @contextlib.contextmanager
    def explaining(self, release: StoredRelease) -> Iterator[None]:
        try:
            yield
        except (HostError, OSError) as caught:
            error = caught if isinstance(caught, HostError) else HostError.from_os_error(caught)
            error, log = logs.explained(error, runner_for(self._store, release), self._since)
            with contextlib.suppress(OSError):
                disk.write(self._store.failure_log(self._name), disk.File("\n".join(log), 0o600))
            raise error from None

    def commit(self, release: StoredRelease, probe: StoredProbe, proof: Json, keep: int) -> None:
        now = time.time()
        first_at = next((kept["first_at"] for kept in self._state["releases"] if kept["id"] == release["id"]), now)
        entry = {"id": release["id"], "probe": probe, "run": self._run["run"], "at": now, "first_at": first_at}
        entry["launch"] = self._launch(release, probe, proof["model"])
        others = [kept for kept in self._state["releases"] if kept["id"] != release["id"]]
        # The release before this one is always kept: the rest of the rollout may yet fail.
        releases = [*others, entry][-max(keep, 2) :]
        self.close_journal(current=release["id"], releases=releases, model=proof["model"])
        disk.delete(self._store.failure_log(self._name))

    def restore(self, previous: StoredRelease | None) -> bool:
        """Brings back and proves the previous release. Failing that, leaves nothing running to crash in a loop."""
        restored = False
        self.drafts.give_up_reserve()
        # If that release has just failed as it was written, the edits are what made it work.
        if previous and previous["id"] == self._state["pending"]:
            self._edits_to_restore = self.hand_edits
        if previous:
            self._call.progress("restoring", f"release {previous['id']}")
            try:
                self.change_to(previous, (find_kept(self._state, previous["id"]) or {}).get("probe", {}))
                restored = True
            except HostError as error:
                self.report["restore_error"] = error.to_json()
        if not restored:
            try:
                self.take_down()
            except HostError as error:
                self.report["restore_error"] = error.to_json()
                return False
        # A journal that stays open only makes the next run switch again.
        with contextlib.suppress(OSError):
            self.close_journal()
        return restored

    def take_down(self) -> None:
        self._stop(None)

    def _launch(self, release: StoredRelease, probe: StoredProbe, model: str) -> Json:
        server = Server(release, probe, self._secrets.api_key(release))
        # A server that has proved itself is not taken back for want of these notes.
        with contextlib.suppress(HostError, OSError):
            return process_drift.note(
                runner_for(self._store, release), release, self._started, self._secrets, server, model
            )
        return {}

    def close_journal(self, **changes: object) -> None:
        self.drafts.give_up_reserve()
        changes["settled_at"] = time.time()
        self._store.save({**self._state, **changes, "pending": None})
        self._state.update(changes, pending=None)
        self._store.drop_unlisted_releases(self._state)

    def _files(self, release: StoredRelease) -> dict[str, disk.File]:
        """Secrets first, so that a unit never exists without them."""
        return {**self._secrets.files(release), **{path: disk.File(text) for path, text in release["files"].items()}}

    def _stop(self, successor: StoredRelease | None) -> None:
        """What has a successor under the same runtime stays in place, and would start again at boot."""
        for release in self._installed:
            runner = runner_for(self._store, release)
            status = runner.status()
            pids = set(runner.pids(status)) if release["gpus"] and status.running else set()
            if status.running:
                self._call.progress("stopping")
            if pids:
                self._gpus.before_stop(pids)
            if successor and type(runner_for(self._store, successor)) is type(runner):
                runner.halt()
            else:
                runner.stop()
                for path in self._files(release):
                    disk.delete(path)
                runner.forget()
            if pids:
                self._gpus.wait_until_freed(pids)

    def _install(self, release: StoredRelease) -> None:
        files, earlier, self._installed = self._files(release), self._installed, [release]
        for path, file in {**self._secrets.stored(), **files, **self._edits_to_restore}.items():
            # An untouched unit spares systemd a reload.
            if file.mode == 0o600 or not disk.is_intact(path, file):
                self.drafts.publish(path, file)
        for path in {path for old in earlier for path in self._files(old)} - files.keys():
            disk.delete(path)

    def _wait_for_port(self, release: StoredRelease) -> None:
        deadline = time.monotonic() + _PORT_RELEASE_TIMEOUT
        while found := processes.listeners_on(release["bind"], release["port"]):
            if time.monotonic() > deadline:
                holder = processes.describe_holders(found)[found[0]]
                raise HostError(
                    "port-taken", f"port {release['port']} is held by {holder}", "stop it, or change `port`"
                )
            time.sleep(0.1)
