"""`maintain` keeps to the rule, stops at the first failure and can be repeated, whichever faults strike."""

import functools
import os
from dataclasses import replace

import pytest

from infdeploy.operations.maintain import maintain
from infdeploy.operations.status import status
from infdeploy.operations.up import up
from tests.harness import effort
from tests.harness.simulation import expectations
from tests.harness.simulation.edits import Edit, chat, files
from tests.harness.simulation.faults import Fault
from tests.harness.simulation.fleets import Setting
from tests.harness.simulation.schedules import Player

JOB = {"run": "patch", "reboot": True}
LOOKING = {"observe", "generates", "prepare_reboot", "list_unmanaged"}
FOUR = "gpu1,gpu2,gpu3,gpu4"


def setting_of(folder, gateways, *services, serving=None, limit="gpu*", **variables):
    operation = functools.wraps(maintain)(functools.partial(maintain, **JOB))
    edit = Edit([files(*services)], files(*services, **variables), serving or {}, operation)
    setting = Setting(folder, edit, gateways)
    setting.fleet = replace(setting.fleet, limit=limit)
    return setting


def run(simulation, fleet, **options):
    report = simulation.run(maintain, fleet, **{**JOB, **options})
    print(simulation.trace)
    expectations.of_every_run(simulation)
    return report


def results(report):
    return {one.host: one.result for one in report.hosts}


def batches(report):
    numbers = sorted({one.batch for one in report.hosts if one.batch})
    return [[one.host for one in report.hosts if one.batch == number] for number in numbers]


def errors(report):
    return [(one.code, one.message) for one in report.findings if one.severity == "error"]


def boots(simulation):
    return {host.name: host.boots for host in simulation.world.hosts.values() if host.boots}


@pytest.mark.parametrize(("gateways", "keys", "serving"), [(0, {}, "11"), (1, {}, "11"), (1, {"nodes": 2}, "11")])
def test_under_faults(tmp_path, gateways, keys, serving):
    service = chat(1, FOUR if keys else "gpu1,gpu2", **keys)
    player = Player(setting_of(tmp_path, gateways, service, serving={"chat": serving}))
    # A stride that shares no factor with the six kinds of fault gives each kind its turn.
    seed, stride = os.environ.get("SIMULATION_SEED"), 11 if keys else 5
    for schedule in effort.some_of(player.each_fault_at_each_call(int(seed or 1))[:: 1 if seed else stride]):
        player.play(schedule)


def test_every_host_is_rebooted_once_and_two_gateways_take_turns(tmp_path):
    setting = setting_of(tmp_path, 2, chat(1, FOUR), serving={"chat": "1111"}, limit=None)
    with setting.simulation() as simulation:
        report = run(simulation, setting.fleet, serial="100%")
        assert batches(report) == [["gpu1", "gpu2", "gpu3", "edge1"], ["gpu4", "edge2"]]
        assert set(results(report).values()) == {"done"} and list(boots(simulation).values()) == [1] * 6
        expectations.of_a_converged_fleet(simulation, setting, report)
        expectations.of_an_idle_run(simulation.run(up, setting.fleet))
        assert set(results(run(simulation, setting.fleet)).values()) == {"done"}
        assert list(boots(simulation).values()) == [2] * 6


@pytest.mark.parametrize(
    ("gateways", "hosts", "limit", "why"),
    [
        (1, "gpu1,gpu2", None, "chat would be down, as edge1 has its only gateway"),
        (1, "gpu1", "gpu1", "chat would be down, as gpu1 has its last working replica"),
        (0, "gpu1", None, "chat would be down, as gpu1 has its last working replica"),
    ],
)
def test_downtime_stops_it_beforehand_unless_it_is_allowed(tmp_path, gateways, hosts, limit, why):
    setting = setting_of(tmp_path, gateways, chat(1, hosts), serving={"chat": "1" * len(hosts.split(","))}, limit=limit)
    with setting.simulation() as simulation:
        refused = run(simulation, setting.fleet)
        assert errors(refused) == [("downtime", why)] and set(results(refused).values()) == {"skipped"}
        assert {call.name for call in simulation.trace.calls} <= LOOKING
        expectations.of_a_converged_fleet(simulation, setting, run(simulation, setting.fleet, allow_downtime=True))


def test_a_replica_that_only_looks_healthy_is_no_cover_and_its_host_goes_first(tmp_path):
    setting = setting_of(tmp_path, 1, chat(1), serving={"chat": "11"})
    with setting.simulation() as simulation:
        simulation.faults.sicken("gpu2", "hangs")
        assert [code for code, _ in errors(run(simulation, replace(setting.fleet, limit="gpu1")))] == ["downtime"]
        report = run(simulation, setting.fleet)
        assert batches(report) == [["gpu2"], ["gpu1"]]
        expectations.of_a_converged_fleet(simulation, setting, report)


def test_a_host_s_other_services_and_a_replica_s_other_ranks_go_along(tmp_path):
    services = chat(1, FOUR, nodes=2, gpus=1), chat(1, "gpu1,gpu3", name="code", port=8100)
    setting = setting_of(tmp_path, 1, *services, serving={"chat": "11", "code": "11"})
    with setting.simulation() as simulation:
        assert batches(run(simulation, setting.fleet, check=True)) == [["gpu1", "gpu2"], ["gpu3", "gpu4"]]
        report = run(simulation, replace(setting.fleet, limit="gpu1", services=("code",)))
        assert boots(simulation) == {"gpu1": 1}
        stopped = sorted((call.host.name, call.subject) for call in simulation.trace.calls if call.name == "suspend")
        assert stopped == [("gpu1", "chat-0"), ("gpu1", "code-0"), ("gpu2", "chat-0")]
        expectations.of_a_converged_fleet(simulation, setting, report)


def test_a_command_that_fails_stops_the_rest_and_its_host_serves_again(tmp_path):
    setting = setting_of(tmp_path, 1, chat(1), serving={"chat": "11"})
    with setting.simulation() as simulation:
        report = run(simulation, setting.fleet, run="false")
        assert results(report) == {"gpu1": "failed", "gpu2": "skipped"} and not boots(simulation)
        assert [code for code, _ in errors(report)] == ["command-failed"]
        expectations.of_an_idle_run(simulation.run(up, setting.fleet))


def test_a_host_that_comes_back_with_fewer_gpus_starts_nothing(tmp_path):
    setting = setting_of(tmp_path, 1, chat(1))
    with setting.simulation() as simulation:
        host = simulation.world.hosts["gpu1"]
        simulation.later(45, lambda: setattr(host, "gpus", 1))
        report = run(simulation, setting.fleet)
        assert errors(report) == [("host-unfit", "gpu1: its replicas stay stopped: GPU 1 is gone: it has 1, and had 2")]
        assert results(report) == {"gpu1": "failed", "gpu2": "skipped"} and not host.servers


def test_a_host_that_the_inventory_rests_is_patched_and_not_started(tmp_path):
    setting = setting_of(tmp_path, 1, chat(1, "gpu1,gpu2,gpu3"), gpu1={"infdeploy_state": "maintenance"})
    with setting.simulation() as simulation:
        assert set(results(run(simulation, setting.fleet)).values()) == {"done"}
        assert sorted(server.host for server in simulation.world.servers()) == ["gpu2", "gpu3"]


@pytest.mark.parametrize("at", ["withdraw", "suspend", "run_command", "reboot", "switch", "admit"])
def test_a_run_that_was_interrupted_goes_on_where_it_was(tmp_path, at):
    setting = setting_of(tmp_path, 1, chat(1, "gpu1,gpu2,gpu3"), serving={"chat": "111"})
    with setting.simulation() as simulation:
        run(simulation, setting.fleet)
        second = [
            call for call in simulation.trace.calls if (call.host.name, call.name) == ("gpu2", "note_maintenance")
        ]
        number = next(call.number for call in simulation.trace.calls[second[1].number :] if call.name == at)
    with setting.simulation(faults=[Fault("dead operator", number)]) as simulation:
        assert run(simulation, setting.fleet) is None
        simulation.clock.sleep(100)
        report = run(simulation, setting.fleet)
        assert [(one.result, bool(one.done_by)) for one in report.hosts] == [("done", True), *[("done", False)] * 2]
        assert (boots(simulation)["gpu1"], boots(simulation)["gpu3"]) == (1, 1)
        expectations.of_a_converged_fleet(simulation, setting, report)


@pytest.mark.parametrize(("limit", "call"), [("edge*", "note_maintenance"), ("edge1", "run_command")])
def test_a_gateway_s_host_is_not_rebooted_once_the_other_gateway_has_died(tmp_path, limit, call):
    setting = setting_of(tmp_path, 2, chat(1), serving={"chat": "11"}, limit=limit)
    with setting.simulation() as simulation:
        run(simulation, setting.fleet)
        number = next(one.number for one in simulation.trace.calls if one.name == call)
    with setting.simulation(faults=[Fault("dead host", number, host="edge2")]) as simulation:
        report = run(simulation, setting.fleet)
        why = "edge1: chat would be down, as edge1 has its only gateway that still works"
        assert ("downtime", why) in errors(report) and not boots(simulation)


def test_status_lists_urls_in_the_inventory_s_order_whichever_host_answers_first(tmp_path):
    setting = setting_of(tmp_path, 2, chat(1))
    for seed in range(6):
        with setting.simulation(seed=seed) as simulation:
            [service] = simulation.run(status, setting.fleet).services
            assert [one.host for one in service.gateways] == ["edge1", "edge2"]
