"""Defines the faults, and makes each strike at its call."""

from dataclasses import dataclass

from tests.harness.simulation.network import HOST_PATIENCE, OPERATOR_PATIENCE

KINDS = ("lost call", "lost reply", "dead host", "power cut", "dead operator", "sick replica")
# Later than any call's last step, which is its reply.
AT_THE_REPLY = 99
REBOOT_SECONDS = 40


@dataclass(frozen=True)
class Fault:
    kind: str
    # The number of the call, and the step within it.
    call: int
    step: int = 0
    # The host that it strikes. None is the one that is called.
    host: str | None = None
    # A quiet fault shows only as silence: the connection is not reset, or the replica hangs.
    is_quiet: bool = False


class Faults:
    def __init__(self, simulation, planned=()):
        self._simulation, self._world, self._clock = simulation, simulation.world, simulation.clock
        self.waiting, self.struck = list(planned), []
        # The hosts that have lost their power.
        self.felled = set()

    def strike_at(self, call, is_last_step=False):
        for fault in [one for one in self.waiting if one.call == call.number]:
            if fault.step <= call.steps or is_last_step:
                self.waiting.remove(fault)
                self.struck.append(fault)
                self._strike(fault, call)

    def sicken(self, host_name, sickness):
        """Has the host's first sound replica fall sick. A host with none passes that on to the next."""
        servers = sorted(self._world.servers(), key=lambda server: (server.host != host_name, server.key))
        server = next((one for one in servers if not one.sickness and one.loaded_at <= self._clock.now), None)
        if server:
            self._simulation.trace.note(f"   {'/'.join(server.key)} {sickness}")
            with self._simulation.referee.fault():
                server.sickness = sickness

    def cut_power(self, host, operator_knows_in=0):
        # The host resets the connection once it is back.
        self._switch_off(host, min(operator_knows_in, REBOOT_SECONDS))
        self._simulation.later(REBOOT_SECONDS, lambda: self._boot(host))

    def mend(self):
        """Ends every fault that has struck."""
        for host in self._world.hosts.values():
            host.crashing_versions.clear()
            self._boot(host)
        for server in self._world.servers():
            server.sickness, server.crashes = None, False

    def _strike(self, fault, call):
        simulation, host = self._simulation, self._world.hosts[fault.host or call.host.name]
        simulation.trace.note(f"!! {fault.kind}: {host.name}, at step {call.steps} of #{call.number}")
        delays = (OPERATOR_PATIENCE, HOST_PATIENCE) if fault.is_quiet else (0, 0)
        if fault.kind in ("lost call", "lost reply"):
            for channel in simulation.network.channels_to(host):
                channel.cut(*delays)
        elif fault.kind == "dead host":
            self._switch_off(host, delays[0])
        elif fault.kind == "power cut":
            self.cut_power(host, delays[0])
        elif fault.kind == "dead operator":
            for channel in simulation.network.channels:
                channel.cut(*delays)
            self._clock.kill(simulation.operator)
        else:
            self.sicken(host.name, "hangs" if fault.is_quiet else "answers 500")

    def _switch_off(self, host, operator_knows_in):
        with self._simulation.referee.fault():
            host.is_up = False
            host.servers.clear()
        self.felled.add(host.name)
        for channel in self._simulation.network.channels_to(host):
            channel.cut(operator_knows_in)
            channel.agent.kill()

    def _boot(self, host):
        if not host.is_up:
            self._simulation.trace.note(f"   {host.name} boots")
            host.is_up, host.boots, host.served = True, host.boots + 1, {}
            for release in host.units.values():
                self._world.start(host, release, self._clock.now)
