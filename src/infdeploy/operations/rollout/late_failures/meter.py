"""Reads how many of clients' requests each replica of a service has served and failed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from infdeploy.hostside import calls
from infdeploy.operations.session.parallel import by_item
from infdeploy.operations.session.session import Session
from infdeploy.planning.gateways.members import member_name
from infdeploy.planning.gateways.steps import GatewayStep
from infdeploy.planning.rollout.error_rates import Tally
from infdeploy.planning.steps import ReplicaKey
from infdeploy.ssh.errors import HostFailure

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.watching import Counter, GatewayCounters


@dataclass
class Interval:
    """Holds what has happened since the meter was last read. Replicas go by their names as members."""

    served: dict[str, Tally] = field(default_factory=dict)
    # What counters that are read for the first time had counted before.
    earlier: dict[str, Tally] = field(default_factory=dict)
    # Those that a gateway knows, and sends nothing.
    unrouted: set[str] = field(default_factory=set)
    # Those that a gateway had ejected, and now spares.
    readmitted: set[str] = field(default_factory=set)


class Meter:
    """Counts at the service's gateways, or at its engines if it has none that knows the replicas.

    It never waits for a host. Counters go on counting, so the next reading makes up for one that was missed.
    """

    def __init__(self, session: Session, service: str, counters: Mapping[str, Counter]) -> None:
        self._session = session
        self.gateways = [one for one in session.gateways if one.service == service and _knows_the_replicas(one)]
        # Each counter as it last stood, under the name of its gateway's host or "engine", and of its member.
        self.counters = dict(counters)
        self._gateways_read = {name.rpartition("/")[0] for name in counters}

    def read(self, replicas: Iterable[ReplicaKey], spared: Sequence[str]) -> Interval:
        """Reads the gateways, or else these replicas' engines. The gateways eject none of the `spared` members."""
        interval, forks = Interval(), self._session.fleet.forks
        for gateway, found in by_item(lambda one: self._at_gateway(one, spared), self.gateways).items():
            if found:
                for member, counter in found["by_member"].items():
                    self._note(interval, gateway.host, member, counter, gateway.host in self._gateways_read)
                interval.unrouted |= found["by_member"].keys() - set(found["routed"])
                interval.readmitted |= set(found["readmitted"])
                self._gateways_read.add(gateway.host)
        for key, own in by_item(self._at_engine, () if self.gateways else replicas, forks).items():
            if own:
                self._note(interval, "engine", member_name(key.host, key.slot), own, began_since=False)
        return interval

    def stop_sparing(self) -> None:
        """Leaves every replica to the gateways' judgement again."""
        by_item(lambda one: self._at_gateway(one, ()), self.gateways)

    def _note(self, interval: Interval, place: str, member: str, counter: Counter, began_since: bool) -> None:
        last, now = self.counters.get(f"{place}/{member}"), Tally(counter["requests"], counter["failures"])
        self.counters[f"{place}/{member}"] = counter
        if last and last["epoch"] == counter["epoch"]:
            since = now - Tally(last["requests"], last["failures"])
            # A process id can come round again, as after a reboot.
            now = since if since.requests >= 0 and since.failures >= 0 else now
        tallies = interval.served if last or began_since else interval.earlier
        tallies[member] = tallies.get(member, Tally()) + now

    def _at_gateway(self, gateway: GatewayStep, spared: Sequence[str]) -> GatewayCounters | None:
        with contextlib.suppress(HostFailure):
            return self._session.call_once(gateway.host, gateway.name, calls.count_at_gateway, gateway.name, spared)
        return None

    def _at_engine(self, key: ReplicaKey) -> Counter | None:
        metrics = self._session.metric_names["responses"]
        with contextlib.suppress(HostFailure):
            return self._session.call_once(key.host, key.name, calls.count_at_engine, key.name, metrics)
        return None


def _knows_the_replicas(gateway: GatewayStep) -> bool:
    """Behind SGLang's router, HAProxy knows only the router."""
    release = gateway.release or (gateway.deployed.release if gateway.deployed else None)
    return release is not None and not release.router and not release.feeds and not gateway.is_late
