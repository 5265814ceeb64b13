"""Particular faults at particular moments, each with the ending that it has to have."""

from dataclasses import replace

import pytest

from infdeploy.operations.plan import plan
from infdeploy.operations.up import up
from tests.harness.simulation import expectations
from tests.harness.simulation.edits import EDITS, Edit, chat, files
from tests.harness.simulation.faults import AT_THE_REPLY, Fault
from tests.harness.simulation.fleets import Setting

SICKNESSES = ["hangs", "answers 500"]
# The steps of a switch are its arrival, the drain, the stop, the start, the proof and the commit.
STARTED = 3


def number_of(setting, host, call, after=0, faults=()):
    """Returns the number that the first such call has, given these faults."""
    with setting.simulation(faults=faults) as simulation:
        simulation.run(up, setting.fleet)
    return next(one.number for one in simulation.trace.calls[after:] if (one.host.name, one.name) == (host, call))


def run(simulation, setting, **options):
    report = simulation.run(up, setting.fleet, **options)
    print(simulation.trace)
    expectations.of_every_run(simulation)
    return report


def converges(simulation, setting):
    simulation.faults.mend()
    expectations.of_a_converged_fleet(simulation, setting, run(simulation, setting))
    expectations.of_an_idle_run(run(simulation, setting))


def serving(simulation, way="edge1"):
    servers = simulation.world.ways_in("chat", simulation.clock.now)[way]
    return sorted(f"{one.host}:{one.release['port']} v{one.version}" for one in servers)


def hosts_called(simulation, name):
    return [call.host.name for call in simulation.trace.calls if call.name == name]


def codes(report, severity):
    return {finding.code for finding in report.findings if finding.severity == severity}


@pytest.mark.parametrize("is_quiet", [False, True])
def test_a_roll_finishes_though_the_second_host_s_connection_drops_while_the_first_loads(tmp_path, is_quiet):
    setting = Setting(tmp_path, EDITS["new release"], gateways=1)
    drop = Fault("lost call", number_of(setting, "gpu1", "switch"), STARTED, "gpu2", is_quiet)

    with setting.simulation(faults=[drop]) as simulation:
        assert run(simulation, setting).ok
        assert hosts_called(simulation, "take_lock_back") == ["gpu2"]
        assert serving(simulation) == ["gpu1:8000 v2", "gpu2:8000 v2"]


def test_a_switch_whose_reply_is_lost_is_not_made_again(tmp_path):
    setting = Setting(tmp_path, EDITS["new release"], gateways=1)
    number = number_of(setting, "gpu1", "switch")
    first = Fault("lost reply", number, STARTED)
    # The wait for the switch and the silence after it together outlast --reconnect-timeout.
    second = Fault("lost reply", number + 1, AT_THE_REPLY, is_quiet=True)

    with setting.simulation(faults=[first, second]) as simulation:
        assert run(simulation, setting).ok
        assert hosts_called(simulation, "take_lock_back") == ["gpu1", "gpu1"]
        assert hosts_called(simulation, "switch") == ["gpu1", "gpu2"]


def test_the_survivor_keeps_serving_when_a_host_dies_in_its_own_turn(tmp_path):
    setting = Setting(tmp_path, EDITS["new release"], gateways=1)

    with setting.simulation(faults=[Fault("dead host", number_of(setting, "gpu2", "switch"), STARTED)]) as simulation:
        report = run(simulation, setting)
        assert serving(simulation) == ["gpu1:8000 v2"]
        assert codes(report, "error") == {"connection-lost"}
        (left_to_do,) = [finding for finding in report.findings if finding.code == "last-healthy"]
        assert "gpu1: infdeploy-chat-0 keeps the new release" in left_to_do.message
        assert "infdeploy up" in left_to_do.fix
        converges(simulation, setting)


@pytest.mark.parametrize("sickness", SICKNESSES)
@pytest.mark.parametrize(("sick", "sound"), [("gpu1", "gpu2"), ("gpu2", "gpu1")])
def test_a_replica_that_only_looks_healthy_goes_first(tmp_path, sickness, sick, sound):
    setting = Setting(tmp_path, EDITS["new release"], gateways=1)

    with setting.simulation() as simulation:
        simulation.faults.sicken(sick, sickness)
        assert run(simulation, setting).ok
        assert hosts_called(simulation, "switch") == [sick, sound]


@pytest.mark.parametrize("sickness", SICKNESSES)
@pytest.mark.parametrize(("sick", "sound"), [("gpu1", "gpu2"), ("gpu2", "gpu1")])
def test_scaling_down_keeps_the_replica_that_works(tmp_path, sickness, sick, sound):
    setting = Setting(tmp_path, Edit([files(chat(1))], files(chat(1, replicas=1)), {"chat": "1"}), gateways=1)

    with setting.simulation() as simulation:
        simulation.faults.sicken(sick, sickness)
        assert run(simulation, setting).ok
        assert hosts_called(simulation, "switch") == []
        assert serving(simulation) == [f"{sound}:8000 v1"]


@pytest.mark.parametrize("step", range(6))
@pytest.mark.parametrize("gateways", [0, 1])
def test_the_next_up_converges_after_a_power_cut_during_a_change_of_port(tmp_path, step, gateways):
    setting = Setting(tmp_path, EDITS["change of port"], gateways)
    number = number_of(setting, "gpu1", "switch")

    with setting.simulation(
        faults=[Fault("power cut", number, step), Fault("dead operator", number, step)]
    ) as simulation:
        assert run(simulation, setting) is None
        converges(simulation, setting)
        assert [server.release["port"] for server in simulation.world.servers()] == [8200, 8200]


@pytest.mark.parametrize("serial", [2, [1, 2]])
@pytest.mark.parametrize("call", ["routed_members", "withdraw", "await_idle", "admit"])
def test_the_other_gateway_serves_from_every_replica_when_one_is_lost_after_the_first_batch(tmp_path, serial, call):
    before, after = (files(chat(version, replicas=4, rollout={"serial": serial})) for version in (1, 2))
    setting = Setting(tmp_path, Edit([before], after, {"chat": "2222"}), gateways=2)
    next_batch = number_of(setting, "edge2", "routed_members", after=number_of(setting, "edge2", "admit"))

    with setting.simulation(faults=[Fault("dead host", number_of(setting, "edge2", call, next_batch))]) as simulation:
        assert codes(run(simulation, setting), "error") == {"connection-lost"}
        assert len(serving(simulation, "edge1")) == 4
        converges(simulation, setting)


LAST_HOST_IN_MAINTENANCE = files(chat(1, "gpu1"), gpu1={"infdeploy_state": "maintenance"})
RENAMED = files(chat(1, "gpu1", name="talk"))


@pytest.mark.parametrize("now", [LAST_HOST_IN_MAINTENANCE, RENAMED], ids=["maintenance", "renamed"])
@pytest.mark.parametrize("gateways", [0, 1])
def test_plan_and_up_announce_downtime_whatever_the_reason(tmp_path, now, gateways):
    setting = Setting(tmp_path, Edit([files(chat(1, "gpu1"))], now, {}), gateways)

    with setting.simulation() as simulation:
        for report in (simulation.run(plan, setting.fleet, prune=True), run(simulation, setting, prune=True)):
            assert report.ok
            assert any(one.code == "downtime" and "chat will be down" in one.message for one in report.findings)
        assert "chat" not in {server.service for server in simulation.world.servers()}


def test_under_limit_the_other_hosts_are_asked_and_not_changed(tmp_path):
    setting = Setting(tmp_path, EDITS["new release"], gateways=0)
    setting.fleet = replace(setting.fleet, limit="gpu1")

    with setting.simulation() as simulation:
        assert "downtime" not in codes(run(simulation, setting), "warning")
        assert {call.name for call in simulation.trace.calls if call.host.name == "gpu2"} == {"observe", "generates"}
        assert serving(simulation, None) == ["gpu1:8000 v2", "gpu2:8000 v1"]


def test_a_drain_that_a_lost_call_delayed_asks_the_rule_again(tmp_path):
    setting = Setting(tmp_path, EDITS["new release"], gateways=1)
    lost = Fault("lost call", number_of(setting, "edge1", "withdraw"), is_quiet=True)
    meanwhile = Fault("sick replica", lost.call + 1, host="gpu2")

    with setting.simulation(faults=[lost, meanwhile]) as simulation:
        assert run(simulation, setting).ok
        assert hosts_called(simulation, "switch") == ["gpu2", "gpu1"]


@pytest.mark.parametrize("kind", ["dead host", "sick replica"])
def test_a_drained_replica_soon_returns_when_the_other_falls_silent(tmp_path, kind):
    setting = Setting(tmp_path, EDITS["new release"], gateways=1)
    # A lost reply makes the drain outlast what was seen before it.
    slow = Fault("lost reply", number_of(setting, "edge1", "await_idle"), AT_THE_REPLY, is_quiet=True)
    asked = number_of(setting, "gpu2", "generates", slow.call, [slow])

    with setting.simulation(faults=[slow, Fault(kind, asked, is_quiet=True)]) as simulation:
        run(simulation, setting)
    back = next(call for call in simulation.trace.calls[asked:] if call.name in ("admit", "switch"))
    assert back.name == "admit"
    assert back.at - simulation.trace.calls[asked].at < 15


def test_ranks_that_have_only_begun_their_switch_return_when_the_other_replica_fails(tmp_path):
    setting = Setting(tmp_path, replace(EDITS["two nodes, failing"], crashes_on=None), gateways=1)
    lost = Fault("lost reply", number_of(setting, "gpu1", "begin_rank"), AT_THE_REPLY, is_quiet=True)

    with setting.simulation(faults=[lost, Fault("sick replica", lost.call, host="gpu3")]) as simulation:
        assert run(simulation, setting).ok
        assert hosts_called(simulation, "commit_rank") == ["gpu4", "gpu3", "gpu2", "gpu1"]
