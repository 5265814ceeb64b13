"""Changes what a replica runs. A switch that has begun commits or restores, with or without the operator."""

from __future__ import annotations

import contextlib
import os
import shutil
import time

from . import disk, gpus, logs, processes
from .calls import Call, HostError, Json
from .probe import Server
from .readiness import Readiness
from .runtimes import Runner, runner_for
from .secrets import Secrets
from .store import Store, probe_of

_GPU_RELEASE_TIMEOUT = 300
_PORT_RELEASE_TIMEOUT = 15
_LOG_LINES_SEARCHED = 5000
_IDENTITY = ("name", "service", "namespace", "slot")


def switch(
    call: Call, store: Store, release: Json, probe: Json, secrets: dict[str, str], source: str, keep: int, run: Json
) -> Json:
    """Returns what the new server proved, or `error` and whether the old release is `restored`."""
    name = release["name"]
    state = store.state(name) or {
        **{key: release[key] for key in _IDENTITY},
        "source": source,
        "created": time.time(),
        "releases": [],
        "current": None,
        "pending": None,
    }
    replica = _Replica(call, store, state, run)
    previous = store.release(name, state["current"]) if state["current"] else None
    was_running = previous is not None and runner_for(store, previous).status().running
    # Whatever can fail for want of disk space or Docker fails here, before the stop.
    store.add_release(release)
    replica.keep_hand_edits(release)
    replica.drain(probe["drain_timeout"])
    try:
        with gpus.starting_on(release["gpus"]):
            proof = replica.change_to(release, probe, secrets)
    except HostError as error:
        restored = replica.restore(previous if was_running and previous and previous["id"] != release["id"] else None)
        with contextlib.suppress(OSError):
            store.record(run, name, "switch", release["id"], "rolled_back" if restored else "failed")
        return {"error": error.to_json(), "restored": restored, **replica.report}
    state["source"] = source
    replica.commit(release, probe, proof, keep)
    store.record(run, name, "switch", release["id"], "done")
    return {**proof, **replica.report}


def reinstate(call: Call, store: Store, name: str, release_id: str, run: Json) -> Json:
    """Switches to a release that the host has kept: a rollback, or a restart if it is the current one."""
    state = store.state(name)
    probe = probe_of(state, release_id)
    return switch(call, store, store.release(name, release_id), probe, {}, state["source"], len(state["releases"]), run)


def verify(call: Call, store: Store, name: str, probe: Json | None, source: str) -> Json:
    """Proves a running server without touching it, and notes the probe and source that now apply to it."""
    state = store.state(name)
    release = store.release(name, state["current"])
    if probe:
        runner, key = runner_for(store, release), Secrets(store, name).api_key(release)
        # It may be loading after a reboot. One that has had its time to load gets only a request's.
        timeout = max(probe["timeout"] - processes.age(runner.status().pid), probe["request_timeout"])
        try:
            proof = Readiness(call, runner, probe, key, state["created"]).wait(round(timeout, 1))
        except HostError as error:
            return {"error": _explained(error, runner, state["created"])[0].to_json()}
        next(entry for entry in state["releases"] if entry["id"] == release["id"])["probe"] = probe
        state["model"] = proof["model"]
    state["source"] = source
    store.save(state)
    return {"model": state["model"]}


def suspend(call: Call, store: Store, name: str, run: Json) -> Json:
    """Takes a replica off its GPUs and port, and keeps all that `reinstate` needs to bring it back."""
    replica = _Replica(call, store, store.state(name), run)
    replica.keep_hand_edits()
    replica.drain()
    replica.take_down()
    return replica.report


def remove(call: Call, store: Store, name: str, run: Json) -> Json:
    """Weights, images, environments and compile caches stay."""
    if not store.state(name):
        return {}
    report = suspend(call, store, name, run)
    shutil.rmtree(store.replica(name))
    store.record(run, name, "remove", None, "done")
    return report


class _Replica:
    def __init__(self, call: Call, store: Store, state: Json, run: Json) -> None:
        self._call, self._store, self._state, self._run = call, store, state, run
        self._name: str = state["name"]
        self._secrets = Secrets(store, self._name)
        self._installed = store.installed(state)
        self.report: Json = {"backups": []}

    def keep_hand_edits(self, *coming: Json) -> None:
        versions = [self._files(release) for release in (*self._installed, *coming)]
        for path in {path for files in versions for path in files}:
            if os.path.isfile(path) and not any(
                path in files and disk.is_intact(path, files[path]) for files in versions
            ):
                self.report["backups"].append(self._store.back_up(path, self._name, self._run["run"]))

    def drain(self, timeout: float | None = None) -> None:
        """The engines cut open streams when they are stopped."""
        probe = probe_of(self._state, self._state["current"])
        if not probe or not runner_for(self._store, self._installed[0]).status().running:
            return
        server = Server(self._installed[0], probe, self._secrets.api_key(self._installed[0]))
        deadline = time.monotonic() + (probe["drain_timeout"] if timeout is None else timeout)
        while time.monotonic() < deadline and (running := server.running_requests()):
            self._call.progress("draining", f"requests still running: {running:g}")
            time.sleep(0.2)

    def change_to(self, release: Json, probe: Json, secrets: dict[str, str]) -> Json:
        runner, since = runner_for(self._store, release), None
        try:
            self._stop()
            self._delete_files(except_for=release)
            self._installed = [release]
            self._state["pending"] = release["id"]
            self._store.save(self._state)
            self._secrets.update(secrets)
            self._wait_for_port(release)
            for path, file in self._files(release).items():
                # An untouched unit spares systemd a reload.
                if file.mode == 0o600 or not disk.is_intact(path, file):
                    disk.write(path, file)
            if release.get("pins"):
                from .snapshots import point_at_pins

                point_at_pins(release)
            self._call.progress("starting")
            since = time.time()
            runner.start()
            return Readiness(self._call, runner, probe, self._secrets.api_key(release), since).wait(probe["timeout"])
        except (HostError, OSError) as caught:
            error = caught if isinstance(caught, HostError) else HostError.from_os_error(caught)
            error, log = _explained(error, runner, since)
            with contextlib.suppress(OSError):
                disk.write(self._store.failure_log(self._name), disk.File("\n".join(log), 0o600))
            raise error from None

    def commit(self, release: Json, probe: Json, proof: Json, keep: int) -> None:
        entry = {"id": release["id"], "probe": probe, "run": self._run["run"], "at": time.time()}
        others = [kept for kept in self._state["releases"] if kept["id"] != release["id"]]
        # The release before this one is always kept: the rest of the rollout may yet fail.
        releases = [*others, entry][-max(keep, 2) :]
        self._state.update(current=release["id"], pending=None, releases=releases, model=proof["model"])
        self._store.save(self._state)
        self._store.drop_unlisted_releases(self._state)
        disk.delete(self._store.failure_log(self._name))

    def restore(self, previous: Json | None) -> bool:
        """Brings back and proves the previous release. Failing that, leaves nothing running to crash in a loop."""
        restored = False
        if previous:
            self._call.progress("restoring", f"release {previous['id']}")
            try:
                self.change_to(previous, probe_of(self._state, previous["id"]), {})
                restored = True
            except HostError as error:
                self.report["restore_error"] = error.to_json()
        if not restored:
            try:
                self.take_down()
            except HostError as error:
                self.report["restore_error"] = error.to_json()
                return False
        self._state["pending"] = None
        self._store.save(self._state)
        self._store.drop_unlisted_releases(self._state)
        return restored

    def take_down(self) -> None:
        self._stop()
        self._delete_files()

    def _files(self, release: Json) -> dict[str, disk.File]:
        """Secrets first, so that a unit never exists without them."""
        return {**self._secrets.files(release), **{path: disk.File(text) for path, text in release["files"].items()}}

    def _stop(self) -> None:
        for release in self._installed:
            runner = runner_for(self._store, release)
            status = runner.status()
            if status.running:
                self._call.progress("stopping")
            pids = set(runner.pids(status)) if release["gpus"] else set()
            runner.stop()
            self._wait_for_gpus(pids)

    def _delete_files(self, except_for: Json | None = None) -> None:
        staying = self._files(except_for) if except_for else {}
        for release in self._installed:
            for path in self._files(release).keys() - staying.keys():
                disk.delete(path)
            if not except_for or except_for["runtime"] != release["runtime"]:
                runner_for(self._store, release).forget()

    def _wait_for_gpus(self, pids: set[int]) -> None:
        """The driver may hold a process's memory for a good while after the process is gone."""
        deadline = time.monotonic() + _GPU_RELEASE_TIMEOUT
        while pids:
            try:
                pids = pids & {pid for _, pid, _ in gpus.processes()}
            except HostError:
                return
            if pids and time.monotonic() > deadline:
                message = f"processes {sorted(pids)} still hold GPU memory {_GPU_RELEASE_TIMEOUT}s after the stop"
                raise HostError("gpu-held", message, "reset the GPUs, or reboot the host")
            if pids:
                self._call.progress("stopping", "waiting for GPU memory to be freed")
                time.sleep(0.5)

    def _wait_for_port(self, release: Json) -> None:
        deadline = time.monotonic() + _PORT_RELEASE_TIMEOUT
        while found := processes.listeners_on(release["bind"], release["port"]):
            if time.monotonic() > deadline:
                holder = processes.describe_holders(found)[found[0]]
                raise HostError(
                    "port-taken", f"port {release['port']} is held by {holder}", "stop it, or change `port`"
                )
            time.sleep(0.1)


def _explained(error: HostError, runner: Runner, since: float | None) -> tuple[HostError, list[str]]:
    """The error, redacted and with the telling lines of the log; and the whole log."""
    log: list[str] = []
    if since is not None:
        with contextlib.suppress(HostError):
            runner.flush_log()
            log = logs.read(runner, _LOG_LINES_SEARCHED, since)
    redact = Secrets(runner.layout, runner.name).redactor()
    shown = [*map(redact, error.log), *logs.telling_lines(log)]
    return HostError(error.code, redact(error.message), error.fix, shown), log
