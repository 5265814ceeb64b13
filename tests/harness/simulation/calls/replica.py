"""Takes a simulated replica through the steps of a switch, in the order in which a real host takes them."""

from infdeploy.hostside.shared.wire import HostError
from infdeploy.hostside.state.store import find_kept, kept, new_state
from tests.harness.simulation.world import Records

_STEP_SECONDS, _POLL_SECONDS = 0.5, 5


def find_state(host, name):
    return host.records[name].state if name in host.records else None


def state_of(host, name):
    if not (state := find_state(host, name)):
        raise HostError("missing", f"the host no longer has {name}", "run `infdeploy up`")
    return state


def installed(host, state):
    """Lists the releases that may have files or processes: two, after a switch that was cut short."""
    ids = dict.fromkeys([state["current"], state["pending"]])
    return [host.records[state["name"]].releases[one] for one in ids if one]


def listening(call, release):
    """Returns the replica's server, if that answers on this release's port."""
    server = call.host.servers.get(release["name"])
    if server and server.release["port"] == release["port"] and call.world.is_healthy(server, call.clock.now):
        return server
    return None


def ask_to_generate(call, server, timeout):
    """Raises `HostError` unless the server answers one request."""
    sicknesses = {rank.sickness for rank in call.world.ranks_of(server) if rank}
    call.clock.sleep(timeout if "hangs" in sicknesses else 0.1)
    if not call.world.generates(server, call.clock.now) or any(sicknesses):
        raise HostError("hung" if "hangs" in sicknesses else "request-failed", "it generates nothing", "see its log")
    call.referee.note_answer(server)


def await_ready(call, release, probe, timeout, is_called_off=lambda: False):
    server, deadline = call.host.servers.get(release["name"]), call.clock.now + timeout
    while not listening(call, release):
        require_alive(call, server)
        if is_called_off():
            raise HostError("called-off", "the start was called off", "run `infdeploy up` again")
        if call.clock.now > deadline:
            raise HostError("not-ready", f"the server was not ready after {timeout:g}s", "see its log")
        call.clock.sleep(_POLL_SECONDS)
    call.pause(0)
    ask_to_generate(call, server, probe["request_timeout"])
    return {"kind": "switched", "model": probe["model"], "answers": [], "speed": None, "comparison": None}


def require_alive(call, server):
    if not server or (server.crashes and server.loaded_at <= call.clock.now):
        raise HostError("exited", "the server exited while starting", "its log says why")


class Replica:
    """Holds a replica's state in memory. Only `save` puts it on the disk, and a power cut may come at any pause."""

    def __init__(self, call, name, run, new=None):
        self.call, self.name, self.run, self._host = call, name, run, call.host
        if new and not find_state(call.host, name):
            self.state = {**new_state(new["release"], new["source"]), "created": call.clock.time()}
        else:
            self.state = dict(state_of(call.host, name))
        self.records = call.host.records.setdefault(name, Records())

    @property
    def is_running(self):
        return self.name in self._host.servers

    def target_of(self, order):
        if order["new"] or not order["target"]:
            return order["new"]
        probe, release = kept(self.state, order["target"])["probe"], self.records.releases[order["target"]]
        return {"release": release, "probe": probe, "source": self.state["source"], "keep": len(self.state["releases"])}

    def save(self, **changes):
        self.state = self.records.state = {**self.state, **changes}

    def drain(self):
        if self.is_running:
            self.call.pause(_STEP_SECONDS)

    def open_journal(self, release):
        self.records.releases[release["id"]] = release
        if self.state["pending"]:
            self.stop(release)
        self.save(pending=release["id"])

    def stop(self, successor):
        """Stops the server. With a successor its unit stays, and would start again at boot."""
        if self.is_running:
            with self.call.referee.stopping(self._host.servers[self.name]):
                del self._host.servers[self.name]
            self.call.pause(_STEP_SECONDS)
        if not successor:
            self._host.units.pop(self.name, None)

    def launch(self, release):
        self._host.units[self.name] = release
        self.call.referee.check_claims(self._host)
        self.call.world.start(self._host, release, self.call.clock.now)
        self.call.pause(_STEP_SECONDS)

    def change_to(self, release, probe):
        self.stop(release)
        self.launch(release)
        return await_ready(self.call, release, probe, probe["timeout"])

    def commit(self, target, proof):
        now, release_id = self.call.clock.time(), target["release"]["id"]
        earlier = find_kept(self.state, release_id)
        entry = {"id": release_id, "probe": target["probe"], "run": self.run["run"], "at": now}
        entry["first_at"] = earlier["first_at"] if earlier else now
        server = self._host.servers.get(self.name)
        entry["launch"] = {"incarnation": str(server.pid) if server else ""}
        releases = [*(one for one in self.state["releases"] if one is not earlier), entry][-max(target["keep"], 2) :]
        self.close_journal(release_id, releases=releases, model=proof["model"], source=target["source"])

    def close_journal(self, current, **changes):
        self.save(current=current, pending=None, settled_at=self.call.clock.time(), **changes)
        self.records.releases = {one["id"]: self.records.releases[one["id"]] for one in self.state["releases"]}

    def record(self, action, outcome, release, previous, **about_the_run):
        identity = {key: self.state[key] for key in ("name", "service", "namespace", "slot")}
        line = {"at": self.call.clock.time(), "action": action, "outcome": outcome, "release": release}
        self._host.history.append({**self.run, **about_the_run, **identity, **line, "previous": previous})
