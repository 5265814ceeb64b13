"""Carries out a plan: services side by side, each one batch by batch, and back again if a replica fails."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from infdeploy.operations.gateways import Gateways
from infdeploy.operations.parallel import in_parallel
from infdeploy.operations.reports import Event, Result
from infdeploy.operations.session import Session
from infdeploy.operations.traffic import Traffic
from infdeploy.planning.batches import Key, schedule, serving_replicas
from infdeploy.planning.plan import Step
from infdeploy.project.secrets import SecretSource
from infdeploy.ssh.errors import HostFailure


@dataclass(eq=False)
class Turn:
    """One step, and what has come of it."""

    step: Step
    result: Result = "skipped"
    model: str | None = None
    answers: Sequence[str] = ()
    # The old and the new tokens a second.
    speed: Sequence[float] | None = None
    # It runs what the step asked for, even if putting it back in service then failed.
    switched: bool = False
    # For a replica that goes: it has been stopped to make way for another, and can still come back.
    suspended: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def key(self) -> Key:
        return self.step.host, self.step.name


class Rollout:
    def __init__(self, session: Session, steps: Sequence[Step], secrets: Mapping[SecretSource, str]) -> None:
        self._session, self._secrets = session, secrets
        self._traffic = Traffic(session, secrets)
        self.gateways = Gateways(session, self._traffic, secrets)
        self.turns = {
            (step.host, step.name): Turn(step, model=step.deployed.model if step.deployed else None) for step in steps
        }
        self._by_service: dict[str, list[Turn]] = {gateway.service: [] for gateway in session.gateways}
        for turn in self.turns.values():
            self._by_service.setdefault(turn.step.service, []).append(turn)
        self._serving = {name: serving_replicas(session.project, session.facts, name) for name in self._by_service}
        self._failed: set[str] = set()

    def run(self) -> None:
        if not self.gateways.stage():
            return
        in_parallel(self._roll, self._by_service)
        in_parallel(self._start_followers, set(self._by_service) - self._failed)
        in_parallel(self._revert, self._failed)
        self._each(self._settle_leaver, (turn for turn in self.turns.values() if turn.step.action == "remove"))
        seen = {name: [key for key in keys if key[0] in self._session.facts] for name, keys in self._serving.items()}
        self.gateways.tidy(self._failed, seen)

    def _roll(self, service: str) -> None:
        if not self.gateways.open(service):
            self._failed.add(service)
            return
        turns = self._by_service[service]
        self._each(self._confirm, (turn for turn in turns if turn.step.action == "none"))
        serial = self._session.project.rollout_of(service).serial
        for batch in schedule([turn.step for turn in turns], serial, self._serving[service]).batches:
            if service not in self._failed:
                self._each(self._switch, (self.turns[step.host, step.name] for step in batch))

    def _start_followers(self, service: str) -> None:
        """New replicas on GPUs or ports that an update has now given up."""

        def has_room(step: Step) -> bool:
            return all(self.turns[step.host, name].step.service not in self._failed for name in step.follows)

        self._each(
            self._switch, (turn for turn in self._by_service[service] if turn.step.follows and has_room(turn.step))
        )

    def _confirm(self, turn: Turn) -> None:
        """A replica with nothing to change still has to be alive, to pass checks that are new, and to be in service."""
        step, source = turn.step, self._session.project.source
        assert step.spec and step.deployed
        probe = step.spec.probe.to_json()
        is_proven = step.was_serving and probe == step.deployed.probe
        is_withdrawn = step.name in self._session.facts[step.host].gateways.withdrawn
        if is_proven and source == step.deployed.source and not is_withdrawn:
            turn.result = "done"
            return
        reply = self._call(turn, "verify", name=step.name, probe=None if is_proven else probe, source=source)
        if "error" in reply and not step.was_serving:
            turn.step = replace(step, action="update", reasons=("it does not answer",))
        elif "error" in reply:
            self._fail(turn, reply)
        elif self._put_back(turn):
            turn.result, turn.model = "done", reply["model"]
            self._serving[step.service].add(turn.key)
            self._say(turn, "ready", "unchanged", good=True)

    def _switch(self, turn: Turn) -> None:
        step = turn.step
        for name in step.displaces:
            if not self._suspend(self.turns[step.host, name]):
                self._failed.add(step.service)
                return
        if step.spec and step.release:
            reply = self._out_of_service(
                turn,
                "switch",
                release=step.release.to_json(),
                probe=step.spec.probe.to_json(),
                secrets={name: self._secrets[source] for name, source in step.spec.server_secrets().items()},
                source=self._session.project.source,
                keep=step.spec.keep_releases,
            )
        else:
            kept = step.release or step.old_release
            assert kept
            reply = self._out_of_service(turn, "reinstate", name=step.name, release_id=kept.id)
        if "error" in reply:
            self._fail(turn, reply)
            return
        turn.switched, turn.model, turn.answers, turn.speed = True, reply["model"], reply["answers"], reply.get("speed")
        if self._put_back(turn):
            turn.result = "done"
            self._say(
                turn, "ready", "{:.1f} → {:.1f} tokens a second".format(*turn.speed) if turn.speed else "", good=True
            )

    def _suspend(self, turn: Turn) -> bool:
        with turn.lock:
            if not turn.suspended:
                turn.suspended = True
                reply = self._out_of_service(turn, "suspend", name=turn.step.name)
                if "error" in reply:
                    self._fail(turn, reply)
            return turn.result != "failed"

    def _revert(self, service: str) -> None:
        rollout = self._session.project.rollout_of(service)
        if rollout.on_failure == "halt":
            return
        switched = [turn for turn in self._by_service[service] if turn.switched]
        created = [turn for turn in switched if turn.step.action == "create"]
        self._each(self._undo, (turn for turn in created if turn.step.follows))
        # One that was down before is better left up, and a restart or a new secret has nothing to go back to.
        updated = [
            replace(step, displaces=())
            for step in (turn.step for turn in switched)
            if step.was_serving and step.release and step.old_release and step.release.id != step.old_release.id
        ]
        for batch in schedule(updated, rollout.serial, self._serving[service]).batches:
            # If the old release no longer starts, going on would stop every replica that works.
            if not all(self._each(self._undo, (self.turns[step.host, step.name] for step in batch))):
                return
        # Last, since they carry the load meanwhile.
        self._each(self._undo, (turn for turn in created if not turn.step.follows))

    def _undo(self, turn: Turn) -> bool:
        step = turn.step
        if step.action == "create":
            reply = self._remove(turn, is_revert=True)
        else:
            assert step.old_release
            reply = self._out_of_service(turn, "reinstate", True, name=step.name, release_id=step.old_release.id)
        if "error" in reply:
            error = {**reply["error"], "message": f"cannot roll back: {reply['error']['message']}"}
            self._fail(turn, {"error": error})
            return False
        if step.action != "create" and not self._put_back(turn):
            return False
        turn.result = "rolled_back"
        self._say(turn, "rolled back", good=False)
        return True

    def _settle_leaver(self, turn: Turn) -> None:
        """Replicas go last, and only if what replaces them has come up."""
        step = turn.step
        takers = (other for other in self.turns.values() if other.step.host == step.host and other.result == "done")
        if turn.suspended and not any(step.name in other.step.displaces for other in takers):
            if step.deployed and step.deployed.running:
                self._undo(turn)
            return
        is_orphan = step.service not in self._session.project.service_names
        if not turn.suspended and (step.service in self._failed or (is_orphan and self._failed)):
            return
        reply = self._remove(turn)
        if "error" in reply:
            self._fail(turn, reply, halts=False)
        else:
            turn.result = "done"
            self._say(turn, "stopped" if step.is_pause else "removed", good=True)

    def _remove(self, turn: Turn, is_revert: bool = False) -> Any:
        reply = self._out_of_service(
            turn, "suspend" if turn.step.is_pause else "remove", is_revert, name=turn.step.name
        )
        try:
            if "error" not in reply:
                self._traffic.forget(turn.step)
        except HostFailure as failure:
            return _as_reply(failure)
        return reply

    def _out_of_service(self, turn: Turn, call: str, is_revert: bool = False, /, **arguments: Any) -> Any:
        """Every stop goes through here. After a failure, whatever still serves is put back."""
        step, serving = turn.step, self._serving[turn.step.service]
        run = {**self._session.run, "changes": () if is_revert else step.reasons, "is_revert": is_revert}
        stops_for_good = call in ("suspend", "remove")
        running = (turn.switched and step.release) or step.old_release
        try:
            drain = (
                None if turn.suspended and call != "suspend" else self._traffic.take_out(step, running, stops_for_good)
            )
        except HostFailure as failure:
            reply = _as_reply(failure)
        else:
            reply = self._call(turn, call, run=run, drain=drain, **arguments)
            is_up = reply.get("restored") if "error" in reply else not stops_for_good
            (serving.add if is_up else serving.discard)(turn.key)
        if "error" in reply and reply["error"]["code"] != "connection-lost":
            self._put_back(turn, only_if_serving=not reply.get("restored"))
        return reply

    def _put_back(self, turn: Turn, only_if_serving: bool = False) -> bool:
        try:
            self._traffic.put_back(turn.step, only_if_serving)
        except HostFailure as failure:
            self._fail(turn, _as_reply(failure))
            return False
        return True

    def _call(self, turn: Turn, call: str, /, **arguments: Any) -> Any:
        """The host's reply. A failure, wherever it arose, is under `error`."""
        step = turn.step
        try:
            reply = self._session.call(step.host, step.name, call, **arguments)
        except HostFailure as failure:
            return _as_reply(failure)
        self._session.note_backups(step.host, step.name, reply.get("backups", ()))
        for one in reply.get("warnings", ()):
            self._session.findings.warn(one["code"], f"{step.host}: {step.name}: {one['message']}", one["fix"])
        return reply

    def _fail(self, turn: Turn, reply: Any, halts: bool = True) -> None:
        place = f"{turn.step.host}: {turn.step.name}"
        self._session.findings.extend([HostFailure(**reply["error"]).at(place)])
        if "restore_error" in reply:
            self._session.findings.extend([HostFailure(**reply["restore_error"]).at(f"{place} could not be restored")])
        turn.result = "rolled_back" if reply.get("restored") else "failed"
        self._say(turn, turn.result.replace("_", " "), reply["error"]["message"], good=False)
        if halts:
            self._failed.add(turn.step.service)

    def _say(self, turn: Turn, phase: str, detail: str = "", *, good: bool) -> None:
        self._session.on_event(Event(turn.step.host, turn.step.name, phase, detail, "good" if good else "bad"))

    def _each(self, work: Callable[[Turn], Any], turns: Iterable[Turn]) -> list[Any]:
        return in_parallel(work, turns, self._session.fleet.forks)


def _as_reply(failure: HostFailure) -> dict[str, Any]:
    return {"error": {key: getattr(failure, key) for key in ("code", "message", "fix", "log")}}
