"""When changed replicas count as worse than the old release."""

import pytest

from infdeploy.hostside.switching.watching import responses_in
from infdeploy.planning.rollout.error_rates import Record, Tally
from tests.harness import effort
from tests.harness.noisy_traffic import roll


def excess(*intervals, **earlier):
    record = Record(**earlier)
    for new, old in intervals:
        record.add(Tally(*new), Tally(*old))
    return record.excess(0.05)


def test_a_few_failures_are_no_proof_and_many_are():
    assert not excess(((3, 1), (1000, 0)))
    assert not excess(((3, 3), (1000, 0)))
    assert excess(((8, 8), (1000, 0))).new == Tally(8, 8)
    assert not excess(((100_000, 5000), (100_000, 0)))
    assert excess(((100_000, 5600), (100_000, 0)))


def test_a_late_fault_is_not_hidden_by_all_that_went_well():
    assert excess(*[((1000, 0), (1000, 0))] * 50, ((10, 10), (10, 0))).new == Tally(10, 10)


def test_what_the_old_release_fails_too_is_not_held_against_the_new():
    assert not excess(((1000, 300), (1000, 290)))
    assert not excess(*[((1000, 0), (1000, 0))] * 5, ((40, 40), (40, 40)))
    # A lone replica has no old release beside it.
    assert not excess(((1000, 300), (0, 0)), before_the_run=Tally(1000, 290))
    assert excess(((1000, 300), (0, 0)), before_the_run=Tally(1000, 0))


@pytest.mark.parametrize(("share", "burst"), [(0.01, 1), (0.2, 1), (0.02, 3)])
def test_good_releases_are_rarely_condemned(share, burst):
    assert sum(bool(roll(seed, share, share, burst=burst)) for seed in range(effort.examples(100))) == 0


@pytest.mark.parametrize(("old_share", "new_share", "begins"), [(0, 1, 0), (0, 1, 100), (0, 0.3, 0), (0.1, 0.6, 0)])
def test_bad_releases_are_condemned(old_share, new_share, begins):
    assert all(roll(seed, old_share, new_share, begins=begins) for seed in range(20))


def test_engines_counters_leave_out_health_checks_and_clients_mistakes():
    text = """# TYPE http_requests_total counter
http_requests_total{handler="/v1/chat/completions",method="POST",status="2xx"} 1.2e+06
http_requests_total{handler="/v1/chat/completions",method="POST",status="4xx"} 7.0
http_requests_total{handler="/v1/chat/completions",method="POST",status="5xx"} 3.0
sglang:http_responses_total{endpoint="/health",method="GET",status_code="503"} 9.0
sglang:http_responses_total{endpoint="/generate",method="POST",status_code="500"} 2.0
"""
    assert responses_in(text, ["http_requests_total"], "1") == {"epoch": "1", "requests": 1_200_003, "failures": 3}
    assert responses_in(text, ["sglang:http_responses_total"], "1") == {"epoch": "1", "requests": 2, "failures": 2}
    assert responses_in(text, ["other_total"], "1") is None
