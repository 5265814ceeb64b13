"""`up` and `health` wait for a replica to load only if its process started after a run saw it ready."""

import time

import pytest

from infdeploy.hostside.state.store import load_time_left


def switched(seconds_ago):
    return {"settled_at": time.time() - seconds_ago}


def adopted(seconds_ago):
    return {"current": "by-hand", "releases": [{"id": "by-hand", "at": time.time() - seconds_ago}]}


@pytest.mark.parametrize("state", [switched, adopted])
@pytest.mark.parametrize(
    ("seen_ready_ago", "uptime", "left"),
    [
        pytest.param(100, 400, 0, id="the process that was seen"),
        pytest.param(5000, 400, 1400, id="started again since"),
        pytest.param(5000, 2000, 0, id="started again, and past its time"),
    ],
)
def test_the_time_left_to_load(state, seen_ready_ago, uptime, left):
    assert load_time_left(state(seen_ready_ago), uptime, load_timeout=1800) == left
