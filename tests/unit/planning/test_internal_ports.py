"""The ports that an engine's own processes meet on."""

import pytest

from tests.harness.paper_fleet import PaperFleet, actions
from tests.harness.project import service

ATTENTION = {"tp-size": 2, "attn-dp-size": 2}


def on_the_host(engine, name="chat", **keys):
    return service(name, template={"engine": engine, "model": "/models/chat"}, executable=f"/opt/{engine}", **keys)


def meeting_points(steps):
    words = [step.release.argv for step in steps]
    return [one[one.index("--dist-init-addr") + 1] if "--dist-init-addr" in one else None for one in words]


def first_ports(steps):
    return [int(step.release.env["VLLM_PORT"]) for step in steps]


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({"args": ATTENTION}, ["127.0.0.1:10000", "127.0.0.1:10040"]),
        (
            {"args": {"tp": 2, "dp": 2, "enable-dp-attention": True}, "engine_version": "0.5.6.post2"},
            ["127.0.0.1:10000", "127.0.0.1:10040"],
        ),
        ({"args": {"tp-size": 2}}, [None, None]),
        ({"args": {**ATTENTION, "dist-init-addr": "127.0.0.1:7000"}, "replicas": 1}, ["127.0.0.1:7000"]),
    ],
)
def test_sglang_is_told_where_to_meet_under_dp_attention(offline, keys, wanted):
    assert meeting_points(PaperFleet(offline).up(on_the_host("sglang", **{"replicas": 2, **keys}))) == wanted


def test_a_container_has_a_network_of_its_own(offline):
    contained = service(template={"engine": "sglang", "model": "/models/chat"}, args=ATTENTION)
    assert meeting_points(PaperFleet(offline).up(contained)) == [None]


def test_ranges_avoid_each_other_and_every_known_port(offline):
    fleet = PaperFleet(offline)
    fleet.facts["gpu1"]["busy_internal_ports"] = [10085]
    services = [on_the_host("vllm", name, port=port) for name, port in (("a", 8000), ("b", 8400), ("c", 10041))]
    assert first_ports(fleet.up(*services)) == [10000, 10120, 11640]


def test_a_newcomer_moves_and_restarts_nobody(offline):
    fleet = PaperFleet(offline)
    fleet.up(on_the_host("vllm", "b"))
    fleet.facts["gpu1"]["busy_internal_ports"] = [10000]
    steps = fleet.up(on_the_host("vllm", "a", port=8400), on_the_host("vllm", "b"))
    assert (actions(steps), first_ports(steps)) == ({"gpu1/a-0": "create"}, [10040, 10000])
    steps = fleet.up(on_the_host("vllm", "a", port=8400), on_the_host("vllm", "b", args={"max-num-seqs": 4}))
    assert (actions(steps), first_ports(steps)) == ({"gpu1/b-0": "update"}, [10040, 10000])


def test_vllm_gets_the_time_to_load_with_its_next_change(offline):
    def seconds(steps):
        return actions(steps), steps[0].release.env["VLLM_ENGINE_READY_TIMEOUT_S"]

    fleet, patient = PaperFleet(offline), {"readiness": {"timeout": "1h"}}
    assert seconds(fleet.up(on_the_host("vllm"))) == ({"gpu1/chat-0": "create"}, "1800")
    assert seconds(fleet.up(on_the_host("vllm", **patient))) == ({}, "1800")
    assert seconds(fleet.up(on_the_host("vllm", env={"A": "1"}, **patient))) == ({"gpu1/chat-0": "update"}, "3600")
