"""Batches, the speed gate's verdicts, rollback targets and bad input: all without a host."""

import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import infdeploy
from infdeploy.hostside.shared.wire import Call, HostError
from infdeploy.hostside.switching.speed_gate import SpeedGate
from infdeploy.planning.batches import schedule
from infdeploy.planning.rollback import Entry, undo_targets
from infdeploy.planning.steps import Step
from tests.harness.project import service


def updates(count):
    return [Step(f"gpu{number}", "chat", 0, "chat-0", "update", None, None, None) for number in range(count)]


def keys(steps):
    return {(step.host, step.name) for step in steps}


@pytest.mark.parametrize(
    ("serial", "sizes"),
    [([3], [3, 3, 2]), ([1, "25%"], [1, 2, 2, 2, 1]), (["1%"], [1] * 8), ([0], [7, 1]), ([1, "100%"], [1, 7])],
)
def test_serial_takes_ansibles_forms_and_spares_one_replica(serial, sizes):
    steps = updates(8)
    assert [len(batch) for batch in schedule(steps, serial, keys(steps)).batches] == sizes


@settings(derandomize=True)
@given(st.lists(st.booleans(), min_size=1, max_size=9), st.lists(st.sampled_from([0, 1, 2, 5, "50%"]), min_size=1))
def test_broken_replicas_go_first_and_only_a_lone_one_means_an_outage(health, serial):
    steps = updates(len(health))
    serving = keys(step for step, is_healthy in zip(steps, health, strict=True) if is_healthy)
    planned = schedule(steps, serial, serving)
    order = [(step.host, step.name) for batch in planned.batches for step in batch]
    assert sorted(order) == sorted(keys(steps))
    assert [key in serving for key in order] == sorted(health)
    assert planned.has_outage == (health == [True])
    for batch in planned.batches if len(steps) > 1 else ():
        assert not serving or serving - keys(batch)
        serving |= keys(batch)


def test_the_speed_gate_measures_again_before_it_condemns(monkeypatch):
    def judge(limit, old, new):
        gate = SpeedGate(Call(lambda _: None, threading.Event()), limit)
        gate.measure_old(iter(old).__next__)
        return gate.judge_new(iter(new).__next__)

    monkeypatch.setattr(time, "sleep", lambda _: None)
    assert judge(0.2, [100, 500, 99], [40, 85]) == {"speed": [100, 85]}
    with pytest.raises(HostError, match="21% fewer"):
        judge(0.2, [100] * 3, [40, 79, None])
    assert judge(None, [100], [30] * 3)["warnings"][0]["code"] == "slower"
    assert judge(0.2, [None], [])["warnings"][0]["code"] == "speed-unknown"


def test_a_rollback_that_was_cut_short_is_finished_and_not_undone():
    def switch(at, command, previous, release):
        return Entry(
            "gpu1", f"run{at}", "me", command, at, "chat-0", "chat", None, 0, "switch", "done", release, previous
        )

    ups = [
        switch(1, "up", None, "a"),
        switch(2, "up", "a", "b"),
        switch(3, "up", "b", "c"),
        switch(4, "restart", "c", "c"),
    ]
    undone = [*ups, switch(5, "rollback", "c", "b")]
    assert undo_targets({"first": undone, "second": ups}) == {"second": "b"}
    assert undo_targets({"first": undone, "second": undone}) == {"first": "a", "second": "a"}


@pytest.mark.parametrize(
    ("given", "code"),
    [
        ({"gateway": {"prefill": "other"}}, "conflicting-keys"),
        ({"gateway": {"port": 8000}}, "port-overlap"),
        ({"gateway": {"bind": "everywhere"}}, "bad-bind"),
        ({"gateway": {"hosts": "gpu2"}, "bind": "127.0.0.1"}, "bad-bind"),
        ({"gateway": {"image": "haproxy:3.2", "executable": "haproxy"}}, "conflicting-keys"),
        ({"gateway": {"hosts": "nowhere"}}, None),
        ({"gateway": {"paths": ["/a\nbackend b"]}}, None),
        ({"gateway": {"prot": 1}}, None),
        ({"api_key": [{"env": "A"}, {"env": "B"}]}, "conflicting-keys"),
        ({"api_key": ["k3y-itself"], "gateway": {}}, None),
        ({"rollout": {"max_slowdown": 20}}, None),
        ({"rollout": {"max_slowdown": "20%"}, "readiness": {"task": "embedding"}}, "conflicting-keys"),
        ({"hooks": {"before_start": "true"}}, None),
    ],
)
def test_bad_input_is_refused_with_its_line(offline, given, code):
    offline.inventory({"gpu1": None, "gpu2": None})
    offline.playbook(service(hosts="gpu1", **given))
    with pytest.raises(infdeploy.BadInput) as refusal:
        infdeploy.validate(infdeploy.Fleet("prod.yml"))
    errors = [one for one in refusal.value.findings if one.severity == "error"]
    assert code is None or code in [one.code for one in errors]
    assert all(one.origin.line and one.fix for one in errors)
    assert "k3y" not in str(refusal.value)


def test_render_shows_the_gateway_with_its_own_hosts_variables(offline):
    offline.inventory({"gpu1": {"infdeploy_address": "10.0.0.5"}, "edge": {"front_port": 443}})
    offline.playbook(service(hosts="gpu1", gateway={"hosts": "edge", "port": "{{ front_port }}", "paths": ["/a#b"]}))
    infdeploy.render(infdeploy.Fleet("prod.yml"), "out")
    config = next((offline.folder / "out/edge").rglob("haproxy.cfg")).read_text()
    assert "bind ipv4@0.0.0.0:443\n" in config and "#b" not in config
    assert "HOST=10.0.0.5" in next((offline.folder / "out/gpu1").rglob("*.service")).read_text()
