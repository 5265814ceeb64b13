"""Joins a world, a clock, a network and faults, and runs operations in them."""

import collections
import zlib

import pytest

from tests.harness.simulation import product
from tests.harness.simulation.clock import Clock, Process
from tests.harness.simulation.faults import Faults
from tests.harness.simulation.network import Network
from tests.harness.simulation.referee import Referee
from tests.harness.simulation.threads import Event
from tests.harness.simulation.trace import Trace

_QUICKEST_TRIP, _SLOWEST_TRIP = 0.002, 0.3


class Simulation:
    """Takes the place of hosts, threads and time inside its `with` block."""

    def __init__(self, world, seed=0, faults=()):
        self.world, self.seed, self.clock = world, seed, Clock(world.saved_at)
        self.trace, self.referee = Trace(self.clock), Referee(world, self.clock)
        self.network, self.faults = Network(self), Faults(self, faults)
        self.operator, self._surroundings = Process(), Process()
        self._draws, self.patch = collections.Counter(), pytest.MonkeyPatch()

    def __enter__(self):
        product.connect(self, self.patch)
        return self

    def __exit__(self, *_):
        self.world.saved_at = self.clock.now
        self.clock.close()
        self.patch.undo()

    def run(self, operation, fleet, **options):
        """Returns an operation's report, or None if the operator died, once the hosts have come to rest."""
        self.trace.note(f"infdeploy {operation.__name__}")
        self.operator, ended, reports = Process(), Event(self.clock), []

        def work():
            try:
                reports.append(operation(fleet, **options))
            finally:
                ended.set()

        self.clock.spawn(work, self.operator)
        ended.wait()
        self.network.await_agents()
        report = None if self.operator.is_killed else reports[0]
        for finding in report.findings if report else ():
            self.trace.note(f"   {finding.severity} {finding.code}: {finding.message}")
        return report

    def later(self, seconds, work):
        self.clock.spawn(work, self._surroundings, seconds)

    def chance(self, subject):
        """Returns a number from 0 to 1. It follows from the seed and the subject, whatever was drawn for others."""
        self._draws[subject] += 1
        return zlib.crc32(str(zlib.crc32(f"{self.seed} {subject} {self._draws[subject]}".encode())).encode()) / 2**32

    def latency(self, subject):
        """Returns the time of one trip. Trips differ so widely that the calls of a batch overtake each other."""
        return _QUICKEST_TRIP * (_SLOWEST_TRIP / _QUICKEST_TRIP) ** self.chance(subject)
