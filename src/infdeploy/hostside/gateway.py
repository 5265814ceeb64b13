"""One gateway on this host: what it remembers, and making HAProxy match that."""

from __future__ import annotations

import contextlib
import time

from . import disk, haproxy, haproxy_config, logs
from .calls import HostError, Json
from .runtimes import Runner, runner_for
from .secrets import Redactor
from .store import Store

_START_TIMEOUT = 20


class Gateway:
    """
    `record` has its identity, `source`, `release`, the clients' `keys`, the `pem` and `members`. A member that is
    `out` is written so into the configuration too, and so stays out across a reload, a crash and a reboot.
    """

    def __init__(self, store: Store, record: Json) -> None:
        self._store, self.record = store, record
        self.folder = store.gateway_folder(record["name"])
        self.master = haproxy.Master(self.folder)
        self.runner: Runner = runner_for(store, record["release"])

    def private_files(self, folder: str) -> dict[str, disk.File]:
        pem = {haproxy.PEM: self.record["pem"]} if self.record["pem"] else {}
        texts = {**pem, haproxy.CONFIG: haproxy_config.complete(self.record).text}
        return {f"{folder}/{name}": disk.File(text, 0o600) for name, text in texts.items()}

    def runtime_files(self) -> dict[str, disk.File]:
        return {path: disk.File(text) for path, text in self.record["release"]["files"].items()}

    def redactor(self) -> Redactor:
        keys = [*self.record["keys"], *(member["key"] or "" for member in self.record["members"].values())]
        return Redactor([*keys, *map(haproxy_config.encoded, keys), self.record["pem"] or ""])

    def is_loaded(self) -> bool:
        return self.master.version() == haproxy_config.complete(self.record).version

    def save(self) -> None:
        disk.make_folder(self.folder, 0o700)
        for path, file in self.private_files(self.folder).items():
            if not disk.is_intact(path, file):
                disk.write(path, file)
        disk.write_json(self._store.gateway_record(self.record["name"]), self.record, 0o600)

    def start(self) -> None:
        since = time.time()
        for path, file in self.runtime_files().items():
            if not disk.is_intact(path, file):
                disk.write(path, file)
        self.runner.start()
        self._wait_until_loaded(since)

    def take_down(self) -> None:
        self.runner.stop()
        for path in self.runtime_files():
            disk.delete(path)
        self.runner.forget()

    def settle(self) -> None:
        """Has HAProxy follow what was saved. One that is not running reads it when it starts."""
        if self.master.version() is None and not self.runner.status().running:
            return
        if not self.is_loaded():
            since = time.time()
            self.master.reload()
            self._wait_until_loaded(since)
        self.apply_drains()

    def apply_drains(self) -> None:
        for name, server in self.master.servers().items():
            member = self.record["members"].get(name)
            if member and member["out"] != server.is_out:
                self.master.set_out(server.backend, name, member["out"])

    def _wait_until_loaded(self, since: float) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while not self.is_loaded():
            if time.monotonic() > deadline:
                log: list[str] = []
                with contextlib.suppress(HostError):
                    log = [*map(self.redactor(), logs.read(self.runner, 200, since))]
                message = "HAProxy did not take its configuration"
                raise HostError("gateway-failed", message, "its log says why", logs.telling_lines(log))
            time.sleep(0.02)
