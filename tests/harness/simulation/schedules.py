"""Makes schedules of faults, and plays each: the edit, and then `up` until the fleet has converged."""

import random
from dataclasses import dataclass

from infdeploy.operations.up import up
from tests.harness.simulation import expectations
from tests.harness.simulation.faults import AT_THE_REPLY, KINDS, Fault
from tests.harness.simulation.world import LOAD_SECONDS


@dataclass(frozen=True)
class Schedule:
    # It decides how long each trip and each drain takes, and so how the threads interleave.
    seed: int
    faults: tuple = ()


class Failed(AssertionError):
    """Says which schedule failed and why, with its trace."""


class Player:
    """Plays schedules in one setting."""

    def __init__(self, setting):
        self._setting = setting
        # Many schedules leave the same mess, and one recovery from it shows as much as many.
        self._recovered_from = set()

    def play(self, schedule):
        """Returns the calls that the edit made. Raises `Failed`."""
        with self._setting.simulation(schedule.seed, schedule.faults) as simulation:
            try:
                report = simulation.run(self._setting.edit.operation, self._setting.fleet)
                calls = list(simulation.trace.calls)
                expectations.of_the_edit(simulation, self._setting.edit, report)
                self._recover(simulation)
            except Exception as error:
                raise Failed(f"{error!r}\n{schedule}\n{simulation.trace}") from error
        return calls

    def each_fault_at_each_call(self, seed):
        """Lists a schedule for every kind of fault at every call. The seed picks the step and the victim."""
        dice, calls = random.Random(seed), self.play(Schedule(seed))
        return [Schedule(seed, (_fault(dice, kind, call, calls),)) for call in calls for kind in KINDS]

    def pairs_of_faults(self, seed, count):
        """Lists schedules of two faults. The second comes soon after the first, or anywhere up to the next `up`."""
        dice, calls = random.Random(seed), self.play(Schedule(seed))
        schedules = []
        for _ in range(count):
            call = dice.choice(calls)
            later = call.number + dice.randrange(dice.choice([6, len(calls)]))
            second = _fault(dice, dice.choice(KINDS), dice.choice(calls), calls, later)
            schedules.append(Schedule(dice.randrange(1 << 20), (_fault(dice, dice.choice(KINDS), call, calls), second)))
        return schedules

    def _recover(self, simulation):
        faults, fleet = simulation.faults, self._setting.fleet
        while True:
            faults.mend()
            # Half of the time, replicas on a host that has just come back are still loading.
            if simulation.chance("pause") < 0.5:
                simulation.clock.sleep(LOAD_SECONDS)
            mess, struck = _summary(simulation), len(faults.struck)
            if mess in self._recovered_from and not faults.waiting:
                return
            report = simulation.run(up, fleet)
            expectations.of_every_run(simulation)
            if len(faults.struck) == struck:
                break
        faults.waiting.clear()
        expectations.of_a_converged_fleet(simulation, self._setting, report)
        expectations.of_an_idle_run(simulation.run(up, fleet))
        self._recovered_from.add(mess)


def _fault(dice, kind, call, calls, number=None):
    step, victim = dice.randint(0, call.steps), None
    if kind == "lost call":
        step = 0
    elif kind == "lost reply":
        step = dice.choice([step or AT_THE_REPLY, AT_THE_REPLY])
    elif kind == "sick replica" or dice.random() < 0.5:
        victim = dice.choice(sorted({one.host.name for one in calls}))
    return Fault(kind, call.number if number is None else number, step, victim, is_quiet=dice.random() < 0.5)


def _summary(simulation):
    """Returns all of the world that an `up` can tell apart."""
    return repr(
        [
            (
                [(name, _summary_of_records(one)) for name, one in host.records.items()],
                [(name, release["id"]) for name, release in host.units.items()],
                [(name, one.release["id"], one.loaded_at > simulation.clock.now) for name, one in host.servers.items()],
                [
                    (name, sorted((key, member["port"], member["out"]) for key, member in one["members"].items()))
                    for name, one in host.gateways.items()
                ],
            )
            for host in simulation.world.hosts.values()
        ]
    )


def _summary_of_records(records):
    state = records.state
    return state and (state["current"], state["pending"], [one["id"] for one in state["releases"]])
