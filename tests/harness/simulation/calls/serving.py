"""Answers questions about a simulated replica that is meant to be serving."""

from infdeploy.hostside.shared.wire import HostError
from infdeploy.hostside.state.store import find_kept, is_follower, kept
from tests.harness.simulation.calls.replica import (
    ask_to_generate,
    await_ready,
    find_state,
    installed,
    listening,
    state_of,
)


def verify(call, name, probe, source):
    state = state_of(call.host, name)
    release = installed(call.host, state)[0]
    if probe and not is_follower(release):
        state["model"] = await_ready(call, release, probe, probe["timeout"])["model"]
    if probe:
        kept(state, release["id"])["probe"] = probe
    state["source"] = source
    return state.get("model")


def generates(call, name, metrics, patience):
    state = find_state(call.host, name)
    for release in installed(call.host, state) if state else ():
        proven = find_kept(state, release["id"]) or find_kept(state, state["current"])
        if proven and (server := listening(call, release)):
            timeout = proven["probe"]["request_timeout"]
            try:
                ask_to_generate(call, server, min(timeout, patience or timeout))
            except HostError:
                return "mute"
            return "generates"
    return "mute"


def contact(call, name, only_if_serving):
    state = find_state(call.host, name)
    if not state or not state["current"]:
        return None
    release = installed(call.host, state)[0]
    if is_follower(release) or (only_if_serving and (state["pending"] or not listening(call, release))):
        return None
    return {
        **{key: release[key] for key in ("slot", "bind", "port")},
        "probe": kept(state, release["id"])["probe"],
        "key": None,
        "withdrawn": call.host.records[name].is_withdrawn,
    }


def mark_withdrawn(call, name, withdrawn):
    call.host.records[name].is_withdrawn = withdrawn
