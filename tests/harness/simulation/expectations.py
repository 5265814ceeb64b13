"""Says what has to be true of a simulated fleet after a run."""

_ROUTINE = ("lost call", "lost reply")


def of_every_run(simulation):
    assert not simulation.referee.violations, simulation.referee.violations


def of_the_edit(simulation, edit, report):
    of_every_run(simulation)
    if report is None:
        return
    struck, calls = simulation.faults.struck, simulation.trace.calls
    if all(fault.kind in _ROUTINE and calls[fault.call].name != "observe" for fault in struck):
        assert report.ok == (edit.crashes_on is None), "a lost connection changed how the run ended"
        codes = {finding.code for finding in report.findings}
        assert ("downtime" in codes) == edit.announces_downtime, "the run was wrong about its downtime"
    assert not (idle := left_drained(simulation)), f"the run left {idle} drained"


def of_a_converged_fleet(simulation, setting, report):
    world, now = simulation.world, simulation.clock.now
    assert report.ok, "the next `up` failed"
    assert {server.service for server in world.servers()} == setting.edit.serving.keys()
    for service, versions in setting.edit.serving.items():
        ways = world.ways_in(service, now)
        assert len(ways) == max(setting.gateways, 1), f"{service} has the ways in {list(ways)}"
        for way, servers in ways.items():
            assert "".join(sorted(one.version for one in servers)) == versions, f"{service} differs at {way}"
            ranks = {rank for one in servers for rank in world.ranks_of(one)}
            assert ranks == {one for one in world.servers() if one.service == service}, f"{service} has idle servers"
    for host in world.hosts.values():
        assert not any(one.state and one.state["pending"] for one in host.records.values()), "a journal is open"
        assert host.units.keys() == host.servers.keys(), f"{host.name} would boot into something else"


def of_an_idle_run(report):
    assert report.ok
    assert {one.action for one in (*report.replicas, *(report.gateways or ()))} == {"none"}, "it still has work to do"


def left_drained(simulation):
    """Lists the proven replicas that generate and are drained, though their hosts and the gateway's stayed up."""
    world, now, felled = simulation.world, simulation.clock.now, simulation.faults.felled
    return [
        f"{name} at {host.name}"
        for host in world.hosts.values()
        for gateway in host.gateways.values()
        for name, member in gateway["members"].items()
        if member["out"] and (server := world.server_of(member, now)) and world.generates(server, now)
        if not world.hosts[server.host].records[server.release["name"]].state["pending"]
        if felled.isdisjoint([host.name, *(rank.host for rank in world.ranks_of(server))])
    ]
