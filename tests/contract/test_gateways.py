"""A simulated gateway takes, drains and forgets members as HAProxy on a real host does."""

import pytest

from infdeploy.hostside import calls
from infdeploy.ssh.errors import HostFailure
from tests.harness.lab.commands import wait_until
from tests.harness.simulation.contract import GATEWAY, NAME, RUN

pytestmark = pytest.mark.parametrize("host", ["simulated", pytest.param("lab", marks=pytest.mark.lab)], indirect=True)
MEMBER = {"host": "gpu1", "slot": 0, "target": "127.0.0.1", "port": 8000, "health": "/health"}
MEMBER |= {"limit": None, "key": None, "pairing": None}


@pytest.fixture(autouse=True)
def _gateway_with_one_member(host):
    host.deploy(1, gateway={"port": 8080})
    apply(host)
    assert routed(host) == []
    admit(host)


def apply(host):
    host.call(calls.apply_gateway, host.gateway_settings, "playbooks/site.yml", RUN, False)


def admit(host, member=MEMBER):
    host.call(calls.admit, GATEWAY, {"gpu1-0": member}, False)


def routed(host):
    return host.call(calls.routed_members, GATEWAY)


def seen(host):
    (gateway,) = host.facts().gateways.deployed
    return gateway


def test_a_member_is_drained_let_back_in_and_forgotten(host):
    assert routed(host) == list(seen(host).routed) == ["gpu1-0"]

    for member in ("gpu1-0", "gpu1-0", "unknown"):
        host.call(calls.withdraw, GATEWAY, member)
    assert host.call(calls.await_idle, GATEWAY, "gpu1-0", 30) == 0
    apply(host)
    assert (routed(host), set(seen(host).drained)) == ([], {"gpu1-0"})

    admit(host)
    assert (routed(host), set(seen(host).drained)) == (["gpu1-0"], set())
    with pytest.raises(HostFailure) as caught:
        admit(host, {**MEMBER, "port": 8001})
    assert (caught.value.code, routed(host)) == ("gateway-unreachable", ["gpu1-0"])

    admit(host, None)
    assert (routed(host), dict(seen(host).members)) == ([], {})
    for _ in range(2):
        host.call(calls.remove_gateway, GATEWAY, RUN)
    assert not host.facts().gateways.deployed


def test_a_member_that_hangs_gets_requests_and_one_that_has_stopped_does_not(host):
    host.hang()
    assert (host.generates(), routed(host)) == ("mute", ["gpu1-0"])

    host.call(calls.suspend, NAME, RUN, 0)
    wait_until(lambda: routed(host) == [], "the health check to fail")
    assert not seen(host).drained


def test_a_drained_member_stays_out_after_a_power_cut(host):
    host.call(calls.withdraw, GATEWAY, "gpu1-0")

    host.cut_power()
    host.connect()

    wait_until(lambda: host.generates() == "generates" and seen(host).running, "both to start at boot")
    assert (routed(host), set(seen(host).drained)) == ([], {"gpu1-0"})
