"""Decides whether changed replicas fail more of their requests than the old release does, beyond doubt."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

# The chance that a bound on a share is ever wrong, however often it is looked at, if requests fail independently.
# It is this small because they do not: a server tends to fail several at once.
_RISK = 1e-8
# Fewer of the old release's requests than this say too little, and earlier ones are added.
_ENOUGH_TO_COMPARE = 100


@dataclass(frozen=True)
class Tally:
    """Counts requests, and how many of them failed."""

    requests: int = 0
    failures: int = 0

    def __add__(self, other: Tally) -> Tally:
        return Tally(self.requests + other.requests, self.failures + other.failures)

    def __sub__(self, other: Tally) -> Tally:
        return Tally(self.requests - other.requests, self.failures - other.failures)

    def __str__(self) -> str:
        return f"{self.failures} of {self.requests}"

    @property
    def share(self) -> float:
        # A stream is counted when it begins, and as a failure when it is cut, which may be in a later interval.
        return min(self.failures / self.requests, 1) if self.requests else 0

    def rules_out(self, share: float) -> bool:
        """Tells whether these requests rule out that the true share of failures is this one.

        This is Robbins' mixture test with Jeffreys' prior, which stays valid when it is made after every request.
        """
        if not 0 < share < 1:
            return self.share != share and self.requests > 0
        failed = min(self.failures, self.requests)
        served = self.requests - failed
        mixture = math.lgamma(failed + 0.5) + math.lgamma(served + 0.5) - math.lgamma(self.requests + 1)
        likelihood = failed * math.log(share) + served * math.log1p(-share)
        return mixture - math.log(math.pi) - likelihood > -math.log(_RISK)

    def is_surely_above(self, share: float) -> bool:
        return self.share > share and self.rules_out(share)

    def highest_share(self) -> float:
        """Returns the highest share of failures that these requests do not rule out. With no requests, it is 0."""
        if not self.requests:
            return 0
        low, high = self.share, 1.0
        while high - low > 1e-5:
            middle = (low + high) / 2
            low, high = (low, middle) if self.rules_out(middle) else (middle, high)
        return high


@dataclass(frozen=True)
class Excess:
    """Holds the requests that show the changed replicas to be worse."""

    new: Tally
    old: Tally


@dataclass
class Record:
    """Keeps what a service's replicas have served, interval by interval."""

    # What the old release served before the run, and in the run before any replica had changed.
    before_the_run: Tally = Tally()
    before_the_change: Tally = Tally()
    # The running totals of the changed replicas and of the others, after each interval.
    totals: list[tuple[Tally, Tally]] = field(default_factory=lambda: [(Tally(), Tally())])

    @property
    def new(self) -> Tally:
        return self.totals[-1][0]

    @property
    def old(self) -> Tally:
        return self.totals[-1][1]

    def add(self, new: Tally, old: Tally) -> None:
        if new != Tally() or old != Tally():
            self.totals.append((self.new + new, self.old + old))

    def excess(self, max_errors: float) -> Excess | None:
        """Returns the evidence, if in some stretch up to now the new share is above the old by more than this."""
        for earlier_new, earlier_old in self._starts():
            new, at_the_same_time = self.new - earlier_new, self.old - earlier_old
            old = self._old_to_compare(at_the_same_time)
            # The cheap half of the test, which nearly always settles it.
            if not new.is_surely_above(old.share + max_errors):
                continue
            # What hits both releases at once, such as requests that no replica can take, is not the new one's fault.
            if at_the_same_time.share > old.highest_share():
                old = at_the_same_time
            if new.is_surely_above(old.highest_share() + max_errors):
                return Excess(new, old)
        return None

    def _starts(self) -> Iterator[tuple[Tally, Tally]]:
        """Goes back 1, 2, 4... intervals, and to the start. A late fault would drown in all that went well before."""
        steps = itertools.takewhile(lambda back: back < len(self.totals) - 1, (2**power for power in itertools.count()))
        yield from (self.totals[-1 - back] for back in steps)
        yield self.totals[0]

    def _old_to_compare(self, at_the_same_time: Tally) -> Tally:
        in_the_run = self.old + self.before_the_change
        wider = [one for one in (at_the_same_time, self.old, in_the_run) if one.requests >= _ENOUGH_TO_COMPARE]
        return wider[0] if wider else in_the_run + self.before_the_run
