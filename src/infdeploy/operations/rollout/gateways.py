"""Puts a rollout's gateways in place before any replica's turn, and tidies them after the last."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from infdeploy.hostside import calls
from infdeploy.hostside.shared.redaction import fingerprint, key_hash
from infdeploy.operations.reports.results import Event, Result
from infdeploy.operations.rollout.traffic import Traffic
from infdeploy.operations.session.parallel import in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.operations.staging.gateway_settings import gateway_settings, pem_of
from infdeploy.operations.staging.stage import supervisor_for
from infdeploy.planning.gateways.plan import Fingerprints, HashOf
from infdeploy.planning.gateways.steps import GatewayStep
from infdeploy.planning.steps import ReplicaKey
from infdeploy.project.model.project import Project
from infdeploy.project.secrets import SecretSource
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import GatewaySettings, Run


def gateway_fingerprints(project: Project, nonce: str, secrets: Mapping[SecretSource, str]) -> Fingerprints:
    pairs = {gateway.tls for host in project.hosts.values() for gateway in host.gateways.values()}
    texts = {pair: pem_of(pair, secrets) for pair in pairs if set(pair) <= secrets.keys()}
    prints: dict[SecretSource | HashOf | tuple[SecretSource, ...], str] = {}
    prints.update((HashOf(source), fingerprint(nonce, key_hash(text))) for source, text in secrets.items())
    prints.update((pair, fingerprint(nonce, text)) for pair, text in texts.items())
    prints.update((source, fingerprint(nonce, text)) for source, text in secrets.items())
    return prints


class Gateways:
    def __init__(self, session: Session, traffic: Traffic, secrets: Mapping[SecretSource, str]) -> None:
        self._session, self._traffic, self._secrets = session, traffic, secrets
        self.results: dict[GatewayStep, Result] = dict.fromkeys(session.gateways, "skipped")

    def stage(self) -> bool:
        changing = (step for step in self.results if step.changes_settings)
        return all(in_parallel(lambda step: self._attempt(step, self._stage), changing, self._session.fleet.forks))

    def open(self, service: str) -> bool:
        """Changes a service's gateways one at a time, so that it keeps one whatever happens."""
        is_sound = True
        for step in (step for step in self.results if step.service == service and not step.is_late):
            if is_sound:
                is_sound = self._attempt(step, self._open)
            elif step.deployed:
                # It keeps its settings, and still gets back the replicas that an earlier run left drained.
                self._attempt(step, self._traffic.connect)
        return is_sound

    def tidy(self, failed: set[str], serving: Sequence[ReplicaKey]) -> None:
        """Removes the gateways that go, opens those that waited for a port, and drops members that are gone."""

        def open_late(step: GatewayStep) -> None:
            self._open(step)
            self._traffic.join(step, [(key.host, key.name) for key in serving if key.service == step.service])

        names = self._session.project.service_names
        # A service that the files no longer name may be the predecessor of any that failed.
        sound = [step for step in self.results if step.service not in failed and (step.service in names or not failed)]
        if all(in_parallel(lambda step: self._attempt(step, self._remove), [one for one in sound if one.is_leaving])):
            in_parallel(lambda step: self._attempt(step, open_late), [one for one in sound if one.is_late])
        stale = [step for step in sound if step.gone and self.results[step] == "done"]
        in_parallel(lambda step: self._attempt(step, self._traffic.drop_gone_members), stale)

    def _stage(self, step: GatewayStep) -> None:
        assert step.release
        supervisor = supervisor_for(step.release.runtime, self._session.facts[step.host])
        self._session.on_event(Event(step.host, step.name, "staging"))
        self._session.call(step.host, step.name, calls.stage_gateway, self._settings(step), supervisor)
        self._session.on_event(Event(step.host, step.name, "staged", outcome="good"))

    def _open(self, step: GatewayStep) -> None:
        session = self._session
        if step.changes_settings:
            run: Run = {**session.run, "changes": step.reasons}
            source, force = session.project.source, session.project.force
            session.call(step.host, step.name, calls.apply_gateway, self._settings(step), source, run, force)
        self._traffic.connect(step)
        if not step.is_leaving:
            self.results[step] = "done"
        if step.action in ("create", "update"):
            session.on_event(Event(step.host, step.name, "ready", outcome="good"))

    def _remove(self, step: GatewayStep) -> None:
        self._session.call(step.host, step.name, calls.remove_gateway, name=step.name, run=self._session.run)
        self.results[step] = "done"
        self._session.on_event(Event(step.host, step.name, "removed", outcome="good"))

    def _settings(self, step: GatewayStep) -> GatewaySettings:
        assert step.spec and step.release
        return gateway_settings(step.spec, step.release, self._secrets)

    def _attempt(self, step: GatewayStep, work: Callable[[GatewayStep], None]) -> bool:
        try:
            work(step)
        except HostFailure as failure:
            self.results[step] = "failed"
            self._session.findings.extend([failure.at(f"{step.host}: {step.name}")])
            self._session.on_event(Event(step.host, step.name, "failed", failure.message, "bad"))
            return False
        return True
