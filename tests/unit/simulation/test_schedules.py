"""Every kind of edit keeps to the rule and converges, whichever faults strike wherever."""

import gc
import os

import pytest

from infdeploy.operations.rollout import guard
from tests.harness.simulation.edits import EDITS
from tests.harness.simulation.fleets import Setting
from tests.harness.simulation.schedules import Failed, Player, Schedule

SEED = int(os.environ.get("SIMULATION_SEED", "1"))
PAIRS = int(os.environ.get("SIMULATION_PAIRS", "20"))
EVERY_SETTING = [(name, gateways) for name in EDITS for gateways in (0, 1, 2)]
# These make the most calls, and the other edits show what further gateways add.
_GATEWAYS_OF_LONG_EDITS = {
    "new release, serial [1, 2]": [2],
    "new release, all at once": [0, 1],
    "failing release, in a batch": [0],
    "two nodes": [1],
    "two nodes, failing": [0],
}
SWEPT = [(name, gateways) for name in EDITS for gateways in _GATEWAYS_OF_LONG_EDITS.get(name, (0, 1, 2))]


@pytest.fixture(autouse=True)
def _spare_the_garbage_collector():
    """Each schedule leaves cycles behind, and every collection would walk all that pytest holds."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize(("edit", "gateways"), SWEPT)
def test_each_fault_at_each_call(tmp_path, edit, gateways):
    player = Player(Setting(tmp_path, EDITS[edit], gateways))
    for schedule in player.each_fault_at_each_call(SEED):
        player.play(schedule)


@pytest.mark.parametrize(("edit", "gateways"), EVERY_SETTING)
def test_pairs_of_faults(tmp_path, edit, gateways):
    player = Player(Setting(tmp_path, EDITS[edit], gateways))
    for schedule in player.pairs_of_faults(SEED, PAIRS):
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
