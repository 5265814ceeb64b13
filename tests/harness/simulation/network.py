"""Carries calls to simulated hosts. A channel has the real one's methods, and its agent is the process at its end."""

import collections
import json
from dataclasses import dataclass

from infdeploy.hostside.shared.wire import HostError
from infdeploy.ssh.errors import CONNECTION_LOST, HostFailure
from tests.harness.simulation.calls import CALLS
from tests.harness.simulation.clock import Process
from tests.harness.simulation.threads import Event, Semaphore

# How long the operator and a host each take to give up on a connection that has fallen silent.
OPERATOR_PATIENCE, HOST_PATIENCE = 90, 60
_CONNECT_TIMEOUT = 10
# These do not keep an agent alive once its operator has gone.
_ONLY_WATCH = ("verify", "generates")


class Agent:
    """Is infdeploy's process on a host. It outlives its connection until its calls have ended."""

    def __init__(self, clock, host):
        self._clock, self.host = clock, host
        self.process, self.operator_gone, self.ended = Process(), Event(clock), Event(clock)
        self.holds_lock = False
        self.locks = collections.defaultdict(lambda: Semaphore(clock))
        # The switches of ranks that it is in the middle of.
        self.ranks = {}
        self._working = 0

    def answer(self, call, function, request):
        is_work = call.name not in _ONLY_WATCH
        self._working += is_work
        try:
            return {"result": function(call, *request[0], **request[1])}
        except HostError as error:
            return {"error": error.to_json()}
        finally:
            self._working -= is_work

    def leave(self):
        self.operator_gone.set()
        if not self._working:
            self.kill()

    def kill(self):
        self.holds_lock = False
        self._clock.kill(self.process)
        self.ended.set()


@dataclass(eq=False)
class Call:
    """Is one call, as the trace shows it and as the simulated host's functions get it."""

    simulation: object
    channel: "Channel"
    name: str
    subject: str
    # Calls are counted as they arrive. Within one, step 0 is its arrival, and each `pause` is another.
    number: int = 0
    at: float = 0
    steps: int = 0

    def __post_init__(self):
        self.agent, self.host = self.channel.agent, self.channel.agent.host
        self.world, self.clock, self.referee = self.simulation.world, self.simulation.clock, self.simulation.referee

    def pause(self, seconds):
        """Lets time pass, in which a fault may strike."""
        self.steps += 1
        self.simulation.faults.strike_at(self)
        self.clock.sleep(seconds)


class Channel:
    def __init__(self, simulation, host):
        self._simulation, self._clock = simulation, simulation.clock
        self.agent = Agent(self._clock, host)
        # A connection can be broken for a while before the operator knows.
        self.is_open, self._is_broken = True, False
        self._waiting = []

    def call(self, on_news, function, /, *positional, **arguments):
        simulation, request = self._simulation, json.loads(json.dumps([positional, arguments]))
        call = Call(simulation, self, function.__name__, _subject(request))
        replies, settled = [], Event(self._clock)

        def answer():
            if self._is_broken:
                return
            simulation.trace.note_call(call)
            simulation.faults.strike_at(call)
            if self._is_broken:
                return
            reply = self.agent.answer(call, CALLS[call.name], request)
            simulation.trace.note_reply(call, reply)
            call.steps += 1
            simulation.faults.strike_at(call, is_last_step=True)
            text = json.dumps(reply)
            if self.agent.operator_gone.is_set():
                self.agent.leave()
            self._clock.sleep(delay)
            if not self._is_broken:
                replies.append(json.loads(text))
                settled.set()

        if self.is_open:
            delay = simulation.latency(f"{call.host.name} {call.name} {call.subject}")
            self._waiting.append(settled)
            self._clock.spawn(answer, self.agent.process, delay)
            settled.wait()
            self._waiting.remove(settled)
        if not replies:
            raise HostFailure(CONNECTION_LOST, "the connection was lost", "run the command again")
        if "error" in replies[0]:
            raise HostFailure(**replies[0]["error"])
        return replies[0]["result"]

    def close(self):
        self._end()
        if not self._is_broken:
            self._is_broken = True
            self.agent.leave()

    def cut(self, operator_knows_in=0, host_knows_in=0):
        if not self._is_broken:
            self._is_broken = True
            self._simulation.later(operator_knows_in, self._end)
            self._simulation.later(host_knows_in, self.agent.leave)

    def _end(self):
        self.is_open = False
        for settled in self._waiting:
            settled.set()


class Network:
    def __init__(self, simulation):
        self._simulation = simulation
        self.channels = []

    def dial(self, name):
        simulation, host = self._simulation, self._simulation.world.hosts[name]
        simulation.clock.sleep(simulation.latency(f"{name} dial"))
        if not host.is_up:
            simulation.clock.sleep(_CONNECT_TIMEOUT)
            raise HostFailure("unreachable", "it does not answer", "check that it is up")
        self.channels.append(Channel(simulation, host))
        return self.channels[-1]

    def channels_to(self, host):
        return [channel for channel in self.channels if channel.agent.host is host]

    def await_agents(self):
        """Returns once every host has finished what it was doing."""
        for channel in self.channels:
            channel.agent.ended.wait()
        self.channels.clear()


def _subject(request):
    """Returns the names that a call is about."""
    values = (*request[0], *request[1].values())
    named = (one.get("name") if isinstance(one, dict) else one for one in values)
    words = [one for one in named if isinstance(one, str) and "-" in one and not {"/", " "} & set(one)]
    return " ".join(words).replace("infdeploy-", "")
