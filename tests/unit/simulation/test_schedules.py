"""Every kind of edit keeps to the rule and converges, whichever faults strike wherever."""

import os

import pytest

from infdeploy.operations.rollout import guard
from tests.harness import effort
from tests.harness.simulation.edits import EDITS
from tests.harness.simulation.fleets import Setting
from tests.harness.simulation.schedules import Failed, Player, Schedule

# To search further, set these. With a seed, every edit gets each fault at each call under every number of gateways.
SEED = int(os.environ.get("SIMULATION_SEED", "1"))
PAIRS = int(os.environ.get("SIMULATION_PAIRS", "12"))
# Otherwise the edits that make many calls get that under these numbers only, and pairs of faults under all.
SWEPT_GATEWAYS = {
    "new release, serial [1, 2]": [1],
    "new release, all at once": [0],
    "failing release": [0, 1],
    "failing release, in a batch": [0],
    "scale down": [0, 2],
    "change of port": [0, 1],
    "displacement": [0, 1],
    "restart": [1],
    "rollback": [1],
    "two nodes": [0],
    "two nodes, failing": [],
}


@pytest.mark.parametrize("gateways", [0, 1, 2])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_under_faults(tmp_path, edit, gateways):
    player = Player(Setting(tmp_path, EDITS[edit], gateways))
    is_swept = "SIMULATION_SEED" in os.environ or gateways in SWEPT_GATEWAYS.get(edit, [gateways])
    single_faults = player.each_fault_at_each_call(SEED) if is_swept else []
    for schedule in effort.some_of([*single_faults, *player.pairs_of_faults(SEED, PAIRS)]):
        player.play(schedule)


@pytest.mark.parametrize("gateways", [0, 1, 2])
def test_without_the_rule_it_fails_and_prints_the_seed_and_the_calls(tmp_path, monkeypatch, gateways):
    player = Player(Setting(tmp_path, EDITS["new release"], gateways))
    monkeypatch.setattr(guard, "grounds_to_stop", lambda *_: "another serves")
    # Batches alone keep a replica serving while nothing goes wrong.
    schedules = player.each_fault_at_each_call(seed=7)

    with pytest.raises(Failed, match=r"(?s)nothing else serves chat.*seed=7.*#0 \w+: observe.*!! "):
        for schedule in schedules:
            player.play(schedule)


def test_a_gpu_that_is_given_twice_is_noticed(tmp_path, monkeypatch):
    player = Player(Setting(tmp_path, EDITS["displacement"], gateways=0))
    monkeypatch.setattr("infdeploy.planning.plan._crowded_gpus", lambda *_: set())

    with pytest.raises(Failed, match="gpu2 gave GPU 0 to both infdeploy-chat-0 and infdeploy-code-0"):
        player.play(Schedule(seed=1))


def test_a_seed_decides_how_the_turns_of_a_batch_interleave(tmp_path):
    player = Player(Setting(tmp_path, EDITS["new release, all at once"], gateways=1))

    def calls(seed):
        return tuple((call.host.name, call.name, call.subject) for call in player.play(Schedule(seed)))

    orders = [calls(seed) for seed in range(20)]
    assert orders == [calls(seed) for seed in range(20)]
    assert len({tuple(host for host, name, _ in order if name == "switch") for order in orders}) > 1
    changes = [[name for _, name, _ in order if name in ("withdraw", "admit")] for order in orders]
    assert all(names[:3] == ["withdraw", "withdraw", "admit"] for names in changes)
