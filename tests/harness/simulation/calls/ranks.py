"""Does a simulated host's part in the switch of a replica that spans hosts."""

from infdeploy.hostside.shared.wire import SWITCH_FORGOTTEN, HostError
from infdeploy.hostside.state.store import is_follower, kept
from tests.harness.simulation.calls.replica import Replica, await_ready, require_alive

_WATCHING_SECONDS = 2


class _RankSwitch:
    def __init__(self, call, order, fallback_id):
        self.replica = replica = Replica(call, order["name"], order["run"], order["new"])
        self.order, self.target, self.found = order, replica.target_of(order), replica.state
        releases = (replica.records.releases[entry["id"]] for entry in replica.state["releases"])
        self.fallback = next((one for one in releases if (one["group"] or one)["id"] == fallback_id), None)
        self.goal = (self.target["release"], self.target["probe"]) if self.target else None
        self.is_over = False
        self.proof = {"kind": "switched", "model": None, "answers": [], "speed": None}

    def record(self, outcome, **about_the_run):
        action = "switch" if self.target else "stop"
        self.replica.record(action, outcome, self.order["target"], self.found["current"], **about_the_run)


def begin_rank(call, order, fallback_id, tokens):
    switch = call.agent.ranks[order["name"]] = _RankSwitch(call, order, fallback_id)
    switch.replica.drain()
    if journalled := switch.target["release"] if switch.target else switch.fallback:
        switch.replica.open_journal(journalled)
    switch.record("interrupted")
    return switch.fallback is not None


def abandon_rank(call, name, cause):
    switch = _resume(call, name)
    switch.replica.save(pending=switch.found["pending"])
    switch.record("failed", cause=cause)


def stop_rank(call, name):
    switch = _resume(call, name)
    switch.is_over = False
    switch.replica.stop(switch.goal)


def start_rank(call, name):
    switch = _resume(call, name)
    if switch.goal:
        switch.replica.launch(switch.goal[0])


def await_rank(call, name):
    switch = _resume(call, name)

    def is_called_off():
        return switch.is_over or call.agent.operator_gone.is_set()

    if switch.goal and not is_follower(switch.goal[0]):
        switch.proof = await_ready(call, *switch.goal, switch.goal[1]["timeout"], is_called_off)
    while switch.goal and is_follower(switch.goal[0]):
        require_alive(call, call.host.servers.get(name))
        if is_called_off():
            return
        call.clock.sleep(_WATCHING_SECONDS)


def stop_awaiting_rank(call, name):
    _resume(call, name).is_over = True


def confirm_rank(call, name):
    switch = _resume(call, name)
    if switch.goal and is_follower(switch.goal[0]):
        require_alive(call, call.host.servers.get(name))


def commit_rank(call, name):
    switch = _resume(call, name)
    if switch.target:
        switch.replica.commit(switch.target, switch.proof)
    else:
        switch.replica.close_journal(switch.found["current"])
    switch.record("done")
    return switch.proof


def turn_rank_back(call, name, restores):
    switch = _resume(call, name)
    switch.goal = None
    if restores and switch.fallback:
        switch.goal = switch.fallback, kept(switch.replica.state, switch.fallback["id"])["probe"]


def give_rank_up(call, name, cause):
    switch = _resume(call, name)
    switch.replica.close_journal(switch.goal[0]["id"] if switch.goal else switch.found["current"])
    switch.record("rolled_back" if switch.goal else "failed", cause=cause)


def _resume(call, name):
    if name not in call.agent.ranks:
        raise HostError(SWITCH_FORGOTTEN, "the connection was lost during its switch", "run the command again")
    switch = call.agent.ranks[name]
    switch.replica.call = call
    return switch
