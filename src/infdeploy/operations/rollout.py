"""Carries out a plan: services side by side, each one batch by batch, and back again if a replica fails."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from infdeploy.operations.parallel import in_parallel
from infdeploy.operations.reports import Event, Result
from infdeploy.operations.session import Session
from infdeploy.planning.batches import batches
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
    # For a replica that goes: it has been stopped to make way for another, and can still come back.
    suspended: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class Rollout:
    def __init__(self, session: Session, steps: Sequence[Step], secrets: Mapping[SecretSource, str]) -> None:
        self._session, self._secrets = session, secrets
        self.turns = {
            (step.host, step.name): Turn(step, model=step.deployed.model if step.deployed else None) for step in steps
        }
        self._by_service: dict[str, list[Turn]] = {}
        for turn in self.turns.values():
            self._by_service.setdefault(turn.step.service, []).append(turn)
        self._failed: set[str] = set()

    def run(self) -> None:
        in_parallel(self._roll, self._by_service)
        in_parallel(self._start_followers, set(self._by_service) - self._failed)
        in_parallel(self._revert, self._failed)
        self._each(self._settle_leaver, (turn for turn in self.turns.values() if turn.step.action == "remove"))

    def _roll(self, service: str) -> None:
        turns = [turn for turn in self._by_service[service] if turn.step.action != "remove"]
        self._each(self._confirm, (turn for turn in turns if turn.step.action == "none"))
        # New replicas that stop nothing start at once. They add room for the rest, and are its canaries.
        harmless = [turn for turn in turns if turn.step.action == "create" and not turn.step.displaces]
        rolling = [turn.step for turn in turns if turn.step.action != "none" and turn not in harmless]
        serial = self._session.project.rollout_of(service).serial
        for batch in ([turn.step for turn in harmless], *batches(rolling, serial, len(turns))):
            if service not in self._failed:
                self._each(self._switch, (self.turns[step.host, step.name] for step in batch if not step.follows))

    def _start_followers(self, service: str) -> None:
        """New replicas on GPUs or ports that an update has now given up."""

        def has_room(step: Step) -> bool:
            return all(self.turns[step.host, name].step.service not in self._failed for name in step.follows)

        self._each(
            self._switch, (turn for turn in self._by_service[service] if turn.step.follows and has_room(turn.step))
        )

    def _confirm(self, turn: Turn) -> None:
        """A replica with nothing to change still has to be alive, and to pass checks that are new."""
        step, source = turn.step, self._session.project.source
        assert step.spec and step.deployed
        probe = step.spec.probe.to_json()
        is_proven = step.was_serving and probe == step.deployed.probe
        if is_proven and source == step.deployed.source:
            turn.result = "done"
            return
        reply = self._call(turn, "verify", name=step.name, probe=None if is_proven else probe, source=source)
        if "error" not in reply:
            turn.result, turn.model = "done", reply["model"]
            self._say(turn, "ready", "unchanged", good=True)
        elif step.was_serving:
            self._fail(turn, reply)
        else:
            turn.step = replace(step, action="update", reasons=("it does not answer",))

    def _switch(self, turn: Turn) -> None:
        step, run = turn.step, self._session.run
        for name in step.displaces:
            if not self._suspend(self.turns[step.host, name]):
                self._failed.add(step.service)
                return
        if step.spec and step.release:
            reply = self._call(
                turn,
                "switch",
                release=step.release.to_json(),
                probe=step.spec.probe.to_json(),
                secrets={name: self._secrets[source] for name, source in step.spec.server_secrets().items()},
                source=self._session.project.source,
                keep=step.spec.keep_releases,
                run=run,
            )
        else:
            reply = self._reinstate(turn)
        if "error" in reply:
            self._fail(turn, reply)
        else:
            turn.result, turn.model, turn.answers = "done", reply["model"], reply["answers"]
            self._say(turn, "ready", good=True)

    def _suspend(self, turn: Turn) -> bool:
        with turn.lock:
            if not turn.suspended:
                turn.suspended = True
                reply = self._call(turn, "suspend", name=turn.step.name, run=self._session.run)
                if "error" in reply:
                    self._fail(turn, reply)
            return turn.result != "failed"

    def _revert(self, service: str) -> None:
        rollout = self._session.project.rollout_of(service)
        if rollout.on_failure == "halt":
            return
        done = [turn for turn in self._by_service[service] if turn.result == "done"]
        self._each(self._undo, (turn for turn in done if turn.step.action == "create"))
        # One that was down before is better left up, and a restart or a new secret has nothing to go back to.
        updated = [
            step
            for step in (turn.step for turn in done)
            if step.was_serving and step.release and step.old_release and step.release.id != step.old_release.id
        ]
        for batch in batches(updated, rollout.serial, len(self._by_service[service])):
            # If the old release no longer starts, going on would stop every replica that works.
            if not all(self._each(self._undo, (self.turns[step.host, step.name] for step in batch))):
                return

    def _undo(self, turn: Turn) -> bool:
        reply = self._remove(turn) if turn.step.action == "create" else self._reinstate(turn)
        if "error" in reply:
            self._fail(turn, {"error": {**reply["error"], "message": f"cannot roll back: {reply['error']['message']}"}})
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
            self._say(turn, "removed", good=True)

    def _reinstate(self, turn: Turn) -> Any:
        assert turn.step.old_release
        return self._call(
            turn, "reinstate", name=turn.step.name, release_id=turn.step.old_release.id, run=self._session.run
        )

    def _remove(self, turn: Turn) -> Any:
        return self._call(
            turn, "suspend" if turn.step.is_pause else "remove", name=turn.step.name, run=self._session.run
        )

    def _call(self, turn: Turn, call: str, /, **arguments: Any) -> Any:
        """The host's reply. A failure, wherever it arose, is under `error`."""
        step = turn.step
        try:
            reply = self._session.call(step.host, step.name, call, **arguments)
        except HostFailure as failure:
            return {"error": {key: getattr(failure, key) for key in ("code", "message", "fix", "log")}}
        for path in reply.get("backups", ()):
            message = f"{step.host}: a file of {step.name} had been changed by hand"
            self._session.findings.warn("hand-edit", message, f"a copy is kept there as {path}")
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
