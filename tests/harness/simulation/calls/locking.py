"""Locks a simulated host for as long as an agent lives."""

from infdeploy.hostside.shared.wire import HostError


def lock(call, holder):
    if _holding(call):
        raise HostError("locked", f"this host is being changed by {call.host.lock_note}", "try again when that ends")
    call.agent.holds_lock, call.host.lock_note = True, holder


def await_unlock(call, timeout):
    if agent := _holding(call):
        agent.ended.wait(timeout)


def take_lock_back(call, holder, timeout):
    if call.host.lock_note != holder:
        raise HostError("locked", f"this host was taken over by {call.host.lock_note}", "run the command again")
    if agent := _holding(call):
        agent.leave()
        agent.ended.wait(timeout)
    lock(call, holder)


def _holding(call):
    agents = (channel.agent for channel in call.simulation.network.channels_to(call.host))
    return next((agent for agent in agents if agent.holds_lock), None)
