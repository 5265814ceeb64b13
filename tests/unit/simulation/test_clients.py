"""Rolls under clients' requests: good releases stay, and those that fail after they are ready are taken back."""

import os

import pytest

from infdeploy.operations.restart import restart
from infdeploy.operations.up import up
from tests.harness import effort
from tests.harness.simulation import expectations
from tests.harness.simulation.clients import Clients
from tests.harness.simulation.edits import Edit, chat, files
from tests.harness.simulation.fleets import Setting

# To measure how often a good release is taken back, raise this.
ROLLS = int(os.environ.get("SIMULATION_ROLLS", "4"))
PER_SECOND = 10


def roll_of_six(folder, gateways, **rollout):
    before, after = (files(chat(one, "gpu1,gpu2,gpu3", replicas=6, rollout=rollout)) for one in (1, 2))
    return Setting(folder, Edit([before], after, {"chat": "222222"}), gateways)


def errors(report):
    return {finding.code for finding in report.findings if finding.severity == "error"}


def versions(simulation):
    return "".join(sorted(server.version for server in simulation.world.servers()))


def new_release_fails_from(seconds):
    return lambda server, age: float(server.version == "2" and age >= seconds)


@pytest.mark.parametrize("noise", [0, 0.02, 0.2])
@pytest.mark.parametrize("gateways", [0, 1])
def test_a_release_that_is_as_noisy_as_the_old_one_stays(tmp_path, gateways, noise):
    setting, taken_back = roll_of_six(tmp_path, gateways), []
    for seed in effort.some_of(range(ROLLS)):
        with setting.simulation(seed) as simulation:
            Clients(simulation, PER_SECOND, lambda *_: noise)
            report = simulation.run(up, setting.fleet)
        (served,) = report.traffic
        assert served.requests and served.old_requests
        if versions(simulation) != "222222":
            taken_back.append(seed)
    print(f"{len(taken_back)} of {ROLLS} rolls were taken back")
    assert len(taken_back) < ROLLS / 100, taken_back


@pytest.mark.parametrize("seconds", [10, 50, 120])
@pytest.mark.parametrize("gateways", [1, 2])
def test_a_release_that_fails_its_clients_later_leaves_the_gateways_and_is_taken_back(tmp_path, gateways, seconds):
    setting = roll_of_six(tmp_path, gateways)
    with setting.simulation() as simulation:
        clients = Clients(simulation, PER_SECOND, new_release_fails_from(seconds))
        report = simulation.run(up, setting.fleet)
        expectations.of_every_run(simulation)
    assert (errors(report), versions(simulation)) == ({"client-errors"}, "111111")
    assert not expectations.left_drained(simulation)
    assert 0 < clients.got.share < 0.05


def test_without_a_gateway_the_engines_counters_take_it_back(tmp_path):
    setting = roll_of_six(tmp_path, gateways=0)
    with setting.simulation() as simulation:
        Clients(simulation, PER_SECOND, new_release_fails_from(10))
        report = simulation.run(up, setting.fleet)
        expectations.of_every_run(simulation)
    assert (errors(report), versions(simulation)) == ({"client-errors"}, "111111")


def test_a_watch_catches_a_fault_that_takes_longer_than_the_roll(tmp_path):
    def roll(name, **rollout):
        setting = roll_of_six(tmp_path / name, gateways=1, **rollout)
        with setting.simulation() as simulation:
            Clients(simulation, PER_SECOND, new_release_fails_from(400))
            return errors(simulation.run(up, setting.fleet)), versions(simulation)

    assert roll("unwatched") == (set(), "222222")
    assert roll("watched", watch="8m") == ({"client-errors"}, "111111")


@pytest.mark.parametrize(("fails_from", "ending"), [(60, ({"client-errors"}, "111111")), (10**6, (set(), "222222"))])
def test_a_canary_is_judged_by_what_it_has_served_since(tmp_path, fails_from, ending):
    setting = roll_of_six(tmp_path, gateways=1)
    with setting.simulation() as simulation:
        Clients(simulation, PER_SECOND, new_release_fails_from(fails_from))
        assert simulation.run(up, setting.fleet, canary=True).ok
        assert versions(simulation) == "111112"
        simulation.clock.sleep(120)
        assert (errors(simulation.run(up, setting.fleet)), versions(simulation)) == ending
        expectations.of_every_run(simulation)


def test_a_restart_says_that_it_ends_a_canary_s_hold(tmp_path):
    setting = roll_of_six(tmp_path, gateways=1)
    with setting.simulation() as simulation:
        assert simulation.run(up, setting.fleet, canary=True).ok
        [warning] = [one for one in simulation.run(restart, setting.fleet).findings if one.code == "canary-held"]
        assert "will no longer be the canary" in warning.message and versions(simulation) == "111112"
        assert (errors(simulation.run(up, setting.fleet)), versions(simulation)) == (set(), "222222")
