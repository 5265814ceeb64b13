"""Carries out a plan: services side by side, each one batch by batch, and back again if a replica fails."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from infdeploy.hostside import calls
from infdeploy.operations.reports.results import Event, Result
from infdeploy.operations.rollout.gateways import Gateways
from infdeploy.operations.rollout.group_turns import GroupTurns
from infdeploy.operations.rollout.traffic import Traffic
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.planning.batches import Key, schedule, serving_replicas
from infdeploy.planning.groups import folded
from infdeploy.planning.steps import Step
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
        self._groups = GroupTurns(session, self._traffic, secrets, self._call)
        self._by_service: dict[str, list[Turn]] = {gateway.service: [] for gateway in session.gateways}
        # The ranks of a replica take one turn, which is the first one's.
        self._turn_of: dict[Key, Turn] = {}
        for step in folded(steps):
            turn = self.turns[step.host, step.name]
            turn.step = step
            self._by_service.setdefault(step.service, []).append(turn)
            self._turn_of |= {(one.host, one.name): turn for one in step.everyone}
        self._serving = {name: serving_replicas(session.project, session.facts, name) for name in self._by_service}
        self._failed: set[str] = set()

    def run(self) -> None:
        if not self.gateways.stage():
            return
        in_parallel(self._roll, self._by_service)
        in_parallel(self._start_followers, set(self._by_service) - self._failed)
        in_parallel(self._revert, self._failed)
        taken = [turn for turns in self._by_service.values() for turn in turns]
        self._each(self._settle_leaver, (turn for turn in taken if turn.step.action == "remove"))
        self._each(self._settle_partners, (turn for turn in taken if turn.step.partners))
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
            awaited = (self.turns[one.host, name] for one in step.everyone for name in one.follows)
            return all(turn.step.service not in self._failed for turn in awaited)

        self._each(
            self._switch, (turn for turn in self._by_service[service] if turn.step.waits and has_room(turn.step))
        )

    def _confirm(self, turn: Turn) -> None:
        """A replica with nothing to change still has to be alive, to pass checks that are new, and to be in service."""
        step, source = turn.step, self._session.project.source
        assert step.spec and step.deployed
        probe = step.spec.probe.to_json()
        is_proven = step.was_serving and probe == step.deployed.probe
        ranks = ((one.deployed, self._session.facts[one.host]) for one in step.everyone if one.deployed)
        is_proven = is_proven and not any(deployed.has_other_driver(facts) for deployed, facts in ranks)
        is_withdrawn = step.name in self._session.facts[step.host].gateways.withdrawn
        if is_proven and source == step.deployed.source and not is_withdrawn:
            turn.result = "done"
            return
        reply = self._call(step, "verify", name=step.name, probe=None if is_proven else probe, source=source)
        if "error" in reply and not step.was_serving:
            first, *rest = (replace(one, action="update", reasons=("it does not answer",)) for one in step.everyone)
            turn.step = replace(first, partners=tuple(rest))
        elif "error" in reply:
            self._fail(turn, reply)
        elif self._put_back(turn):
            for one in step.partners:
                self._call(one, "verify", name=one.name, probe=None if is_proven else probe, source=source)
            turn.result, turn.model = "done", reply["model"]
            self._serving[step.service].add(turn.key)
            self._say(turn, "ready", "unchanged", good=True)

    def _switch(self, turn: Turn) -> None:
        step = turn.step
        for key in [(one.host, name) for one in step.everyone for name in one.displaces]:
            if not self._suspend(self._turn_of[key]):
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
                set_aside=step.overrides if self._session.project.force else (),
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
        self._each(self._undo, (turn for turn in created if turn.step.waits))
        # One that was down before is better left up, and a restart or a new secret has nothing to go back to.
        updated = [
            replace(step, displaces=(), partners=tuple(replace(one, displaces=(), follows=()) for one in step.partners))
            for step in (turn.step for turn in switched)
            if step.was_serving and step.release and step.old_release and step.release.id != step.old_release.id
        ]
        for batch in schedule(updated, rollout.serial, self._serving[service]).batches:
            # If the old release no longer starts, going on would stop every replica that works.
            if not all(self._each(self._undo, (self.turns[step.host, step.name] for step in batch))):
                return
        # Last, since they carry the load meanwhile.
        self._each(self._undo, (turn for turn in created if not turn.step.waits))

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
        if step.action != "create" and not self._put_back(turn, is_proven=True):
            return False
        turn.result = "rolled_back"
        self._say(turn, "rolled back", good=False)
        return True

    def _settle_leaver(self, turn: Turn) -> None:
        """Replicas go last, and only if what replaces them has come up."""
        step = turn.step
        takers = (other.step for key, other in self.turns.items() if self._turn_of[key].result == "done")
        if turn.suspended and not any(
            self._turn_of[one.host, name] is turn for one in takers for name in one.displaces
        ):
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

    def _settle_partners(self, turn: Turn) -> None:
        """They share its fate. A rank that the replica no longer needs was only stopped, in case of a rollback."""
        for step in turn.step.partners:
            partner = self.turns[step.host, step.name]
            partner.step, partner.result, partner.model = step, turn.result, turn.model
            if turn.result == "done" and turn.switched and step.action == "remove" and not step.is_pause:
                reply = self._call(step, "remove", name=step.name, run={**self._session.run, "changes": step.reasons})
                if "error" in reply:
                    self._fail(partner, reply, halts=False)

    def _remove(self, turn: Turn, is_revert: bool = False) -> Any:
        reply = self._out_of_service(
            turn, "suspend" if turn.step.is_pause else "remove", is_revert, name=turn.step.name
        )
        try:
            for step in turn.step.everyone if "error" not in reply else ():
                self._traffic.forget(step)
        except HostFailure as failure:
            return _as_reply(failure)
        return reply

    def _out_of_service(self, turn: Turn, call: str, is_revert: bool = False, /, **arguments: Any) -> Any:
        """Every stop goes through here. After a failure, whatever still serves is put back."""
        step, serving = turn.step, self._serving[turn.step.service]
        run = {**self._session.run, "changes": () if is_revert else step.reasons, "is_revert": is_revert}
        stops_for_good = call in ("suspend", "remove")
        running = (turn.switched and step.release) or step.old_release
        is_stopped = turn.suspended and call != "suspend"
        try:
            if any(one.nodes for one in step.everyone):
                reply = self._groups.take(step, call, is_revert, turn.switched, is_stopped, serving)
            else:
                drain = None if is_stopped else self._traffic.take_out(step, running, stops_for_good)
                reply = self._call(step, call, run=run, drain=drain, **arguments)
                is_up = reply.get("restored") if "error" in reply else not stops_for_good
                (serving.add if is_up else serving.discard)(turn.key)
        except HostFailure as failure:
            reply = _as_reply(failure)
        if "error" in reply and reply["error"]["code"] != "connection-lost":
            self._put_back(turn, only_if_serving=not reply.get("restored"), is_proven=True)
        return reply

    def _put_back(self, turn: Turn, only_if_serving: bool = False, is_proven: bool = False) -> bool:
        try:
            for step in turn.step.everyone:
                # A partner that came or went may be stopped by now.
                self._traffic.put_back(step, only_if_serving or step.action != turn.step.action, is_proven)
        except HostFailure as failure:
            self._fail(turn, _as_reply(failure))
            return False
        return True

    def _call(self, step: Step, call: str, /, **arguments: Any) -> Any:
        """The host's reply. A failure, wherever it arose, is under `error`."""
        try:
            reply = self._session.call(step.host, step.name, getattr(calls, call), **arguments)
        except HostFailure as failure:
            return {"error": {**_as_reply(failure)["error"], "host": step.host}}
        self._session.note_backups(step.host, step.name, reply.get("backups", ()))
        for one in reply.get("warnings", ()):
            self._session.findings.warn(one["code"], f"{step.host}: {step.name}: {one['message']}", one["fix"])
        return reply

    def _fail(self, turn: Turn, reply: Any, halts: bool = True) -> None:
        for key, ending in (("error", ""), ("restore_error", " could not be restored")):
            if error := dict(reply.get(key, {})):
                place = f"{error.pop('host', turn.step.host)}: {turn.step.name}{ending}"
                self._session.findings.extend([HostFailure(**error).at(place)])
        turn.result = "rolled_back" if reply.get("restored") else "failed"
        self._say(turn, turn.result.replace("_", " "), reply["error"]["message"], good=False)
        if halts:
            self._failed |= self._session.project.with_partner(turn.step.service) & self._by_service.keys()

    def _say(self, turn: Turn, phase: str, detail: str = "", *, good: bool) -> None:
        for step in turn.step.everyone:
            self._session.on_event(Event(step.host, step.name, phase, detail, "good" if good else "bad"))

    def _each(self, work: Callable[[Turn], Any], turns: Iterable[Turn]) -> list[Any]:
        return in_parallel(work, turns, self._session.fleet.forks)


def _as_reply(failure: HostFailure) -> dict[str, Any]:
    return {"error": {key: getattr(failure, key) for key in ("code", "message", "fix", "log")}}
