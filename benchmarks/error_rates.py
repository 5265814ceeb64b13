"""Measures how often the test of error rates takes back a good release, and how soon a bad one. It needs no lab."""

import statistics

from tests.harness.noisy_traffic import roll

GOOD_ROLLS, BAD_ROLLS = 1000, 200


def main() -> None:
    print("old and new share, burst: good releases taken back")
    for share, burst in [(0.01, 1), (0.05, 1), (0.2, 1), (0.02, 3), (0.02, 6)]:
        wrong = sum(bool(roll(seed, share, share, burst=burst)) for seed in range(GOOD_ROLLS))
        print(f"{share:.0%}, {burst}: {wrong} of {GOOD_ROLLS}")
    print("old share, new share: bad releases taken back, and the median of requests that had failed by then")
    for old, new in [(0, 1), (0, 0.3), (0, 0.15), (0.1, 0.6)]:
        caught = [total for seed in range(BAD_ROLLS) if (total := roll(seed, old, new))]
        failed = statistics.median(total.failures for total in caught) if caught else None
        print(f"{old:.0%}, {new:.0%}: {len(caught)} of {BAD_ROLLS}, after {failed}")


if __name__ == "__main__":
    main()
