"""Sends a simulated service requests, of which each version fails its own share."""

import random

from infdeploy.operations.rollout.late_failures import lookout
from infdeploy.operations.rollout.late_failures.lookout import QUIET_SECONDS
from infdeploy.planning.rollout.error_rates import Tally

_TICK_SECONDS = 0.5


class Clients:
    """`failure_share` is told a server and its age, and gives the chance that it fails a request."""

    def __init__(self, simulation, per_second, failure_share):
        self._simulation, self._world, self._clock = simulation, simulation.world, simulation.clock
        self._per_tick, self._failure_share = round(per_second * _TICK_SECONDS), failure_share
        self._dice = random.Random(simulation.seed)
        self.got = Tally()
        simulation.patch.setattr(lookout, "QUIET_SECONDS", QUIET_SECONDS)
        simulation.later(0, self._keep_asking)

    def _keep_asking(self):
        while True:
            routes = self._routes()
            for _ in range(self._per_tick):
                self.got += self._ask(*self._dice.choice(routes)) if routes else Tally(1, 1)
            self._clock.sleep(_TICK_SECONDS)

    def _routes(self):
        """Lists each server that a request can reach, with the counts of the gateway before it and its name there."""
        now, hosts = self._clock.now, self._world.hosts.values()
        gateways = [(host, name, gateway) for host in hosts for name, gateway in host.gateways.items()]
        if not gateways:
            return [(server, {}, "") for server in self._world.servers() if self._world.is_healthy(server, now)]
        return [
            (server, host.served.setdefault(name, {}), member)
            for host, name, gateway in gateways
            for member, server in self._world.routed(gateway, now).items()
        ]

    def _ask(self, server, counts, member):
        has_failed = self._dice.random() < self._failure_share(server, self._clock.now - server.loaded_at)
        tally = Tally(1, int(has_failed))
        server.served += tally
        counts[member] = counts.get(member, Tally()) + tally
        return tally
