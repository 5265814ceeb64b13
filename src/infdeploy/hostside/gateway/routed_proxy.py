"""A gateway with SGLang's router between HAProxy and the replicas.

HAProxy keeps the keys, TLS and the list of routes, so that the router's own admin routes stay on loopback.
"""

from __future__ import annotations

import contextlib
import shutil
import time
from typing import TYPE_CHECKING, Callable, Iterator

from ..probing import logs
from ..runtimes import Status, runner_for
from ..shared.wire import HostError, Json
from ..state.file_drift import deviation
from ..state.store import Store
from ..system import disk
from ..system.threads import meanwhile
from . import haproxy, router
from .proxy import Gateway

if TYPE_CHECKING:
    from ..shared.records import GatewayRecord, StoredRouter


class RoutedGateway(Gateway):
    def __init__(self, store: Store, record: GatewayRecord) -> None:
        super().__init__(store, record)
        self.router: StoredRouter = record["release"]["router"]
        self._router_runner = runner_for(store, self.router)

    def status(self) -> Status:
        front, behind = self.runner.status(), self._router_runner.status()
        return front._replace(
            starts_at_boot=front.starts_at_boot and behind.starts_at_boot,
            is_masked=front.is_masked or behind.is_masked,
            overrides=tuple(sorted({*front.overrides, *behind.overrides})),
        )

    def is_serving(self) -> bool:
        with contextlib.suppress(OSError):
            router.workers(self.router["port"])
            return super().is_serving()
        return False

    def servers(self) -> dict[str, haproxy.Server]:
        return self.servers_of(self.record["members"])

    def servers_of(self, members: Json) -> dict[str, haproxy.Server]:
        # Raises if HAProxy is down, whatever the router says.
        self.master.servers()
        states = {
            url: "UP" if is_healthy else "DOWN" for url, is_healthy in router.workers(self.router["port"]).items()
        }
        return {
            name: haproxy.Server("", states.get(router.url_of(one), "MAINT" if one["out"] else "DOWN"), "")
            for name, one in members.items()
        }

    def altered_members(self, servers: dict[str, haproxy.Server]) -> Iterator[Json]:
        """The keeper undoes what is done to the router's list, so only HAProxy's own server can be amiss."""
        if any(server.is_out for server in self.master.servers().values()):
            yield deviation("drained", "the router", "in service", "drained")

    def open_requests(self, members: list[str]) -> Callable[[], int]:
        """The router does not say which requests a worker that has left still has, so all that are open now count."""
        earlier = self.master.clients()
        return lambda: len(earlier & self.master.clients())

    def private_files(self, folder: str) -> dict[str, disk.File]:
        listed = router.workers_file(self._workers())
        return {**super().private_files(folder), f"{folder}/{router.WORKERS}": disk.File(listed, 0o600)}

    def prefill_list(self) -> PrefillList | None:
        record = (self._store.find_gateway(self.router["prefill"]) or {}) if self.router["prefill"] else {}
        return PrefillList(self._store, record) if record and record["release"].get("feeds") else None

    def prove(self, joining: Json) -> None:
        _prove(self, joining, self.prefill_list())

    def start(self) -> None:
        since = time.time()
        self._write_runtime_files()
        self._router_runner.start()

        def log() -> list[str]:
            return logs.telling_lines([*map(self.redactor(), logs.read(self._router_runner, 200, since))])

        def has_started() -> bool:
            if self._router_runner.status().has_crashed:
                raise HostError("gateway-failed", "SGLang's router exited while starting", "its log says why", log())
            return router.workers(self.router["port"]) is not None

        router.wait_until(has_started, "did not start", log)
        # Or the next gateway would stop while this one still has nowhere to send requests.
        members = [one for one in self._workers() if not one["out"]]
        answers = {router.url_of(one): meanwhile(router.answers, one) for one in members}
        due = {url for url, answered in answers.items() if answered()}
        problem = "does not take the replicas, which have to answer /health with no key"
        router.wait_until(lambda: due <= router.workers(self.router["port"]).keys(), problem, log)
        super().start()

    def halt(self) -> None:
        super().halt()
        self._router_runner.halt()

    def take_down(self) -> None:
        # HAProxy first, which lets the open requests end.
        self.runner.stop()
        self._router_runner.stop()
        super().take_down()
        self._router_runner.forget()
        shutil.rmtree(self._store.replica(self.router["name"]), ignore_errors=True)

    def apply_drains(self) -> None:
        super().apply_drains()
        if self._router_runner.status().running:
            serving = {router.url_of(one) for one in self._workers() if not one["out"]}
            router.wait_until(
                lambda: router.workers(self.router["port"]).keys() <= serving, "keeps a replica that left"
            )

    def not_up(self, members: Json) -> list[str]:
        down = [name for name, server in self.servers_of(members).items() if not server.is_up]
        is_ahead = router.is_ready(self.router["port"]) and not all(one.is_up for one in self.master.servers().values())
        return down or ["the router"] * is_ahead

    def _workers(self) -> list[Json]:
        prefills = self.prefill_list()
        return [*self.record["members"].values(), *(prefills.record["members"].values() if prefills else ())]

    def _balanced(self) -> Json:
        members = self.record["members"].values()
        keys, limits = [one["key"] for one in members], [one["limit"] for one in members]
        key = next((one for one in (*self.record["keys"], *keys) if one in keys), None)
        front = {"address": "127.0.0.1", "port": self.router["port"], "health": "/readiness", "out": False, "key": key}
        # The router sends each worker its own key, but between prefill and decode only passes the request's on.
        front.update(key_paths=None if self.router["prefill"] else "/v1/models", limit=all(limits) and sum(limits))
        return {"router": front}


class PrefillList(Gateway):
    """A prefill service's members of its decode service's gateway. It runs nothing of its own."""

    def status(self) -> Status:
        return Status(running=True, starts_at_boot=True)

    def is_serving(self) -> bool:
        return bool((front := self._front()) and front.is_serving())

    def is_loaded(self) -> bool:
        return True

    def servers(self) -> dict[str, haproxy.Server]:
        front = self._front()
        return front.servers_of(self.record["members"]) if front and front.is_serving() else {}

    def altered_members(self, servers: dict[str, haproxy.Server]) -> Iterator[Json]:
        return iter(())

    def open_requests(self, members: list[str]) -> Callable[[], int]:
        front = self._front()
        return front.open_requests(members) if front and front.is_serving() else lambda: 0

    def private_files(self, folder: str) -> dict[str, disk.File]:
        return {}

    def prove(self, joining: Json) -> None:
        front = self._front()
        _prove(front, joining, front)

    def not_up(self, members: Json) -> list[str]:
        front = self._front()
        return front.not_up(members) if front else []

    def save(self) -> None:
        super().save()
        if front := self._front():
            front.save()

    def settle(self, must_reload: bool = False) -> None:
        if front := self._front():
            front.settle()

    def start(self) -> None:
        self.settle()

    def apply_drains(self) -> None:
        self.settle()

    def halt(self) -> None:
        """Its members stay in service."""

    def take_down(self) -> None:
        self.record = {**self.record, "members": {}}
        self.save()

    def _front(self) -> RoutedGateway | None:
        record = self._store.find_gateway(self.record["release"]["feeds"]) or {}
        return RoutedGateway(self._store, record) if record and record["release"].get("router") else None


def _prove(front: RoutedGateway | None, joining: Json, other_side: Gateway | None) -> None:
    """A replica that finds no partner is let in, as no client can be served anyway, and is proven when one comes."""
    for member in (one for one in joining.values() if one.get("pairing")):
        healthy = router.workers(front.router["port"]) if front and front.is_serving() else {}
        others = other_side.record["members"].values() if other_side else ()
        # One that has only just been let in may not be listed yet.
        partners = [
            one for one in others if not one["out"] and (one.get("is_unproven") or healthy.get(router.url_of(one)))
        ]
        unproven = [one for one in partners if one.get("is_unproven") and router.answers(one)]
        tried = unproven or [one for one in partners if not one.get("is_unproven")][:1]
        member["is_unproven"] = not (front and tried)
        for partner in tried if front else ():
            assert front and other_side
            router.prove_pair(front.router, member, partner)
            if partner.pop("is_unproven", False):
                other_side.save()
