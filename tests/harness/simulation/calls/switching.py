"""Changes what a simulated replica runs."""

from infdeploy.hostside.shared.wire import HostError
from infdeploy.hostside.state.store import kept
from tests.harness.simulation.calls.replica import Replica, find_state


def switch(call, order, ticket):
    name = order["name"]
    with call.agent.locks[name]:
        if not how_switch_ended(call, name, ticket):
            replica = Replica(call, name, order["run"], order["new"])
            ending = _switch(replica, replica.target_of(order))
            call.pause(0)
            replica.records.last_switch = ticket, ending
        return how_switch_ended(call, name, ticket)


def how_switch_ended(call, name, ticket):
    last = call.host.records[name].last_switch if name in call.host.records else None
    return last[1] if last and last[0] == ticket else None


def suspend(call, name, run, drain):
    _retire(Replica(call, name, run), "stop")


def remove(call, name, run, drain):
    if find_state(call.host, name):
        _retire(Replica(call, name, run), "remove")
        del call.host.records[name]


def history(call):
    folders = [records for records in call.host.records.values() if records.state]
    releases = [records.releases[entry["id"]] for records in folders for entry in records.state["releases"]]
    return {"entries": call.host.history, "kept": releases}


def _retire(replica, action):
    replica.drain()
    replica.stop(None)
    replica.record(action, "done", None, replica.state["current"])


def _switch(replica, target):
    release, previous = target["release"], replica.state["current"]
    has_fallback = previous not in (None, release["id"]) and replica.is_running
    replica.drain()
    replica.open_journal(release)
    replica.record("switch", "interrupted", release["id"], previous)
    try:
        proof = replica.change_to(release, target["probe"])
    except HostError as failure:
        is_restored, restore_failure = _restore(replica, previous if has_fallback else None)
        outcome = "rolled_back" if is_restored else "failed"
        replica.record("switch", outcome, release["id"], previous, cause=failure.message)
        ending = {"failure": failure.to_json(), "is_restored": is_restored, "restore_failure": restore_failure}
        return {"kind": "not switched", **ending}
    replica.commit(target, proof)
    replica.record("switch", "done", release["id"], previous)
    return proof


def _restore(replica, fallback):
    failure = None
    if fallback:
        try:
            replica.change_to(replica.records.releases[fallback], kept(replica.state, fallback)["probe"])
        except HostError as error:
            failure = error.to_json()
    if failure or not fallback:
        replica.stop(None)
    replica.close_journal(replica.state["current"])
    return bool(fallback and not failure), failure
