"""Runs a simulated host's gateways. A gateway is its record, and serves whenever its host is up."""

from infdeploy.hostside.gateway.changes import updated_record
from infdeploy.hostside.shared.wire import HostError

# Some drains outlast what was seen before them, and some do not.
_DRAIN_SECONDS = (0.5, 20)
_UP_TIMEOUT = 40


def apply_gateway(call, settings, source, run, force):
    release = settings["release"]
    call.host.gateways[release["name"]] = updated_record(call.host.gateways.get(release["name"]), settings, source)
    call.referee.check_claims(call.host)


def remove_gateway(call, name, run):
    call.host.gateways.pop(name, None)


def routed_members(call, name):
    return list(call.world.routed(gateway_named(call, name), call.clock.now))


def withdraw(call, name, member):
    gateway = gateway_named(call, name)
    if member in gateway["members"]:
        with call.referee.routing(gateway["release"]["service"], call.host.name):
            gateway["members"][member]["out"] = True


def await_idle(call, name, member, timeout):
    gateway_named(call, name)
    seconds = _DRAIN_SECONDS[call.simulation.chance(f"{call.host.name} drain {member}") < 0.5]
    call.pause(0)
    call.agent.operator_gone.wait(min(seconds, timeout))
    return 0


def admit(call, name, replicas, is_proven):
    gateway = gateway_named(call, name)
    joining = {key: _reached(call, replica) for key, replica in replicas.items() if replica}
    with call.referee.routing(gateway["release"]["service"], call.host.name):
        gateway["members"] = {**{key: one for key, one in gateway["members"].items() if key not in replicas}, **joining}
    call.pause(0.1)
    deadline = call.clock.now + _UP_TIMEOUT
    while down := joining.keys() - call.world.routed(gateway, call.clock.now).keys():
        if call.clock.now > deadline:
            message = f"the gateway's health check fails for {', '.join(sorted(down))}"
            raise HostError("gateway-failed", message, "look at the gateway's log")
        call.clock.sleep(5)


def _reached(call, replica):
    if not call.world.server_of(replica, call.clock.now):
        message = f"the gateway cannot reach {replica['target']} port {replica['port']}"
        raise HostError("gateway-unreachable", message, "open that port to it")
    return {**replica, "address": replica["target"], "out": False}


def gateway_named(call, name):
    if name not in call.host.gateways:
        raise HostError("missing", f"the host no longer has {name}", "run `infdeploy up`")
    return call.host.gateways[name]
