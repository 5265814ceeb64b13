"""Releases that pass their probe and fail their clients afterwards."""

import json
import time

import pytest

from tests.harness.gateways import PORT, load, losing_nothing, members, release, status, versions
from tests.harness.lab.commands import wait_until
from tests.harness.project import service

FAULTS = "/etc/faults"


def chat(version, env=None, replicas=6, **keys):
    env = {"STANDIN_LOAD_SECONDS": "1", "STANDIN_FAULT_FILE": f"{FAULTS}-{version}", **(env or {})}
    return release(version, env=env, replicas=replicas, **keys)


def warnings(report):
    return [code for code in report.warnings if code != "open-listener"]


@pytest.mark.parametrize(
    ("env", "rollout", "codes"),
    [
        ({"STANDIN_LATE_FAULT": "3:error"}, {}, {"client-errors", "failed-later"}),
        ({"STANDIN_LATE_FAULT": "8:error"}, {"watch": "20s"}, {"client-errors"}),
        ({"STANDIN_LATE_FAULT": "3:cut"}, {}, {"client-errors"}),
        ({"STANDIN_LATE_FAULT": "5:exit"}, {}, {"failed-later"}),
        ({"STANDIN_LONGEST_BODY": "900000"}, {}, {"failed-later"}),
    ],
    ids=["500", "500 in the watch", "cut streams", "crash", "long prompts"],
)
def test_a_release_that_fails_later_is_taken_back(project, lab, hosts, env, rollout, codes):
    host = hosts[0]
    project.playbook(chat(1))
    project.run("up")
    project.playbook(chat(2, env, rollout=rollout))
    with load(lab, host, clients=6, env={"LONG_EVERY": "50"}) as outcome:
        failed = project.report("up", status=1)
    lost, completed = len(outcome["lost"]), outcome["completed"]
    print(f"{lost} of {lost + completed} requests failed; {failed.column('result')}")
    assert len(failed.codes) == 1 and failed.codes[0] in codes
    assert lost < 0.05 * (lost + completed)
    assert versions(host, 6) == ["1"] * 6
    assert list(members(host).values()) == ["UP"] * 6


def test_only_the_services_own_failures_are_counted(project, lab, hosts):
    """A watch that tolerates everything shows the gateway's count of requests that are known one by one."""
    host, stream = hosts[0], json.dumps({"messages": [], "stream": True})

    def ask(fault, body=stream, *options):
        host.write(f"{FAULTS}-2", fault)
        return status(lab, host, "/v1/chat/completions", "-d", body, *options)

    project.playbook(release(1, {"timeout": "2s"}))
    project.run("up")
    env, rollout = {"STANDIN_FAULT_FILE": f"{FAULTS}-2"}, {"watch": "15s", "max_errors": "100%"}
    project.playbook(release(2, {"timeout": "2s"}, env, rollout=rollout))
    with project.start("up", "--json") as rolling:
        wait_until(lambda: versions(host, 1) == ["2"] and members(host) == {"gpu1-0": "UP"}, "the watch", timeout=120)
        clients_own = [
            ask("", "[]"),
            ask("hang", stream, "--max-time", "0.3"),
            ask("slow", stream, "--max-time", "0.1"),
        ]
        failures = [ask("error"), ask("hang"), ask("cut")]
        assert (clients_own, failures, ask("")) == ([400, 0, 200], [500, 504, 200], 200)
        report = json.loads(rolling.communicate(timeout=120)[0])
    [served] = report["traffic"]
    assert (served["requests"], served["failures"]) == (5, 3)


def test_without_a_gateway_the_engine_counts(project, hosts):
    host = hosts[0]
    project.playbook(service(replicas=2, env={"VERSION": "1"}))
    project.run("up")
    env = {"VERSION": "2", "STANDIN_FAULT_FILE": FAULTS}
    project.playbook(service(replicas=2, env=env, rollout={"watch": "60s"}))
    with project.start("up", "--json") as rolling:
        wait_until(
            lambda: (
                '"done"' in host.run("tail", "-1", "/var/lib/infdeploy/history.jsonl").stdout
                and versions(host, 1) == ["2"]
            ),
            "the watch",
            timeout=120,
        )
        host.write(FAULTS, "error")
        deadline = time.monotonic() + 60
        while rolling.poll() is None and time.monotonic() < deadline and versions(host, 1) == ["2"]:
            host.run("curl", "-s", "-d", "{}", "http://127.0.0.1:8000/v1/chat/completions?n=[1-10]", check=False)
        report = json.loads(rolling.communicate(timeout=120)[0])
    assert [one["code"] for one in report["findings"] if one["severity"] == "error"] == ["client-errors"]
    assert versions(host, 2) == ["1", "1"]


def test_a_watch_with_no_traffic_says_so(project):
    project.playbook(chat(1, replicas=2))
    project.run("up")
    project.playbook(chat(2, replicas=2, rollout={"watch": "1s"}))
    watched = project.report("up")
    assert warnings(watched) == ["no-traffic"] and watched.stderr.count("watched") == 1


@pytest.fixture
def canary(project, hosts):
    project.playbook(chat(1, replicas=3))
    project.run("up")
    project.playbook(chat(2, replicas=3))
    held = project.report("up", "--canary")
    assert (held.column("result"), held.column("canary")) == (["done", "skipped", "skipped"], [True, False, False])
    assert versions(hosts[0], 3) == ["2", "1", "1"]
    return hosts[0]


def test_a_good_canary_is_shown_and_then_followed(project, lab, canary):
    with losing_nothing(lab, canary):
        for command, code in [("plan", 0), ("health", 0), ("drift", 3)]:
            assert warnings(project.report(command, status=code)) == ["canary-held"]
        assert project.report("up", "--canary").column("result") == ["skipped"] * 3
    followed = project.report("up")
    assert warnings(followed) == [] and versions(canary, 3) == ["2"] * 3
    [served] = followed.json["traffic"]
    assert served["requests"] > 0 and served["old_requests"] > 0 and served["failures"] == 0
    assert project.report("history").json["history"][-1]["traffic"] == [served]
    assert warnings(project.report("plan", "--exit-code")) == []
    project.run("rollback")
    assert versions(canary, 3) == ["1"] * 3


def test_a_canary_is_judged_by_what_it_served_while_nobody_looked(project, lab, canary):
    canary.write(f"{FAULTS}-2", "error")
    asking = f"http://{canary.address}:{PORT}/v1/chat/completions?n=[1-150]"
    lab.run(["curl", "-s", "--max-time", "60", "-d", "{}", asking], check=True)
    canary.write(f"{FAULTS}-2", "")
    judged = project.report("up", status=1)
    assert judged.codes == ["client-errors"]
    assert judged.column("result") == ["rolled_back", "skipped", "skipped"]
    assert versions(canary, 3) == ["1"] * 3
    assert project.report("rollback", status=1).codes == ["nothing-to-roll-back"]


def test_rollback_takes_a_canary_back(project, canary):
    project.run("rollback")
    assert versions(canary, 3) == ["1"] * 3
    assert warnings(project.report("plan")) == []


def test_without_a_gateway_infdeploys_own_requests_teach_nothing_of_a_canary(project):
    project.playbook(service(replicas=2, env={"VERSION": "1"}))
    project.run("up")
    project.playbook(service(replicas=2, env={"VERSION": "2"}))
    project.run("up", "--canary")
    assert project.report("up").warnings == ["no-traffic"]
