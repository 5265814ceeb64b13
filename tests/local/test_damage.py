"""A stored file that is empty or cut short is named, holds up no other service, and is rebuilt by `up --force`."""

import itertools
import json
import urllib.request
from pathlib import Path

import pytest

from tests.harness.project import local_service

KEY, TOKEN = "k3y-0123456789", 'it\'s "odd" $HOME\\\nexport OTHER=x'
SECRETS = {"api_key": {"env": "KEY"}, "secrets": {"TOKEN": {"env": "TOKEN"}}}
KINDS = ("state", "secrets", "current", "earlier")


class Chat:
    """Is a service on this machine with two secrets, which has had releases 1 and 2."""

    def __init__(self, project, versions=(1, 2), **keys):
        self.project, self.keys = project, local_service(**{**SECRETS, "readiness": {"warmup_requests": 1}, **keys})
        self.folder = project.folder / "state/replicas/infdeploy-chat-0"
        project.env |= {"KEY": KEY, "TOKEN": TOKEN}
        self.ids = []
        for version in versions:
            self.ask_for(version)
            project.run("up")
            self.ids.append(self.state()["current"])

    def ask_for(self, version, env=None, **keys):
        self.project.playbook({**self.keys, "env": {"VERSION": str(version), **(env or {})}, **keys})

    def path(self, kind):
        if kind in ("earlier", "current"):
            return self.folder / f"releases/{self.ids[0 if kind == 'earlier' else -1]}.json"
        return self.folder / f"{kind}.json"

    def cut(self, *kinds, share=0.5):
        """Returns what is left of each file."""
        left = {path: path.read_bytes()[: int(path.stat().st_size * share)] for path in map(self.path, kinds)}
        for path, content in left.items():
            path.write_bytes(content)
        return left

    def state(self):
        return json.loads(self.path("state").read_text())

    def server(self, port=None):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port or self.keys['port']}/debug", timeout=60) as answer:
            return json.load(answer)

    def version(self, port=None):
        return self.server(port)["environ"]["VERSION"]


def said(report, code):
    return [one for one in report.json["findings"] if one["code"] == code]


def without_times(state):
    entries = [{key: entry[key] for key in ("id", "run")} for entry in state["releases"]]
    return {**state, "releases": entries, "created": None, "settled_at": None}


@pytest.mark.parametrize("count", range(1, len(KINDS) + 1))
def test_any_files_are_rebuilt_as_they_were_with_no_restart(local, count):
    chat = Chat(local)
    whole = {kind: chat.path(kind).read_text() for kind in KINDS}
    pid, state = chat.server()["pid"], chat.state()
    for number, kinds in enumerate(itertools.combinations(KINDS, count)):
        left = chat.cut(*kinds, share=(0.5, 0)[number % 2])
        report = local.report("up", "--force")

        assert (report.column("action"), chat.server()["pid"]) == (["none"], pid), kinds
        copies = {one["message"].split()[1]: Path(one["fix"].split()[-1]) for one in said(report, "state-rebuilt")}
        assert {Path(path): copy.read_bytes() for path, copy in copies.items()} == left
        assert KEY not in report.output
        kept = state["releases"][1:] if "earlier" in kinds else state["releases"]
        assert without_times(chat.state()) == without_times({**state, "releases": kept}), kinds
        assert chat.state()["releases"][-1]["probe"] == kept[-1]["probe"]
        assert sorted(path.stem for path in (chat.folder / "releases").iterdir()) == sorted(one["id"] for one in kept)
        assert chat.path("current").read_text() == whole["current"]
        assert json.loads(chat.path("secrets").read_text()) == json.loads(whole["secrets"])
        assert chat.path("secrets").stat().st_mode & 0o777 == 0o600
        local.run("drift", "-s", "chat")
        for kind, text in whole.items():
            chat.path(kind).write_text(text)


def test_other_commands_name_the_file_and_go_on_with_other_services(local):
    chat, other = Chat(local, [1]), local_service("other")
    pid = chat.server()["pid"]
    chat.cut("state")
    local.playbook({**chat.keys, "env": {"VERSION": "2"}}, other)
    for command, *options in (["plan"], ["up"], ["restart"], ["drift"], ["history"], ["health"], ["down", "--yes"]):
        report = local.report(command, *options, status=1)
        assert set(report.codes) == {"state-damaged"}, command
        assert str(chat.path("state")) in said(report, "state-damaged")[0]["message"]
        if command in ("up", "restart", "down"):
            assert list(zip(report.column("service"), report.column("result"), strict=True)) == [("other", "done")]
        if command == "health":
            assert report.column("state") == ["degraded", "healthy"]
    assert local.report("gc", status=1).codes == ["state-damaged"]
    # A service that is not selected is not rebuilt, and fails nothing.
    assert local.report("up", "--force", "-s", "other").warnings == ["state-damaged"]
    assert chat.server()["pid"] == pid


@pytest.mark.parametrize("has_history", [True, False])
def test_rollback_works_from_a_rebuilt_state(local, has_history):
    chat = Chat(local, [1, 2, 3])
    local.run("rollback")
    chat.cut("state")
    if not has_history:
        (local.folder / "state/history.jsonl").write_text("")
    chat.ask_for(4)
    local.run("up", "--force")
    local.run("rollback")
    assert chat.version() == "2"


def test_secrets_come_from_what_runs_so_a_new_key_is_still_rolled_out(local):
    chat = Chat(local, [1])
    chat.cut("secrets")
    (chat.folder / "secrets.env").write_text("")
    report = local.report("up", "--force", env={"KEY": "another-k3y"})
    assert "the secret api_key changed" in report.column("reasons")[0]
    assert "the secret TOKEN changed" not in report.column("reasons")[0]
    assert chat.server()["environ"]["API_KEY"] == "another-k3y"


def test_with_nothing_running_secrets_come_from_the_operator(local):
    chat = Chat(local, [1])
    inventory = (local.folder / "inventories/prod.yml").read_text()
    local.write("inventories/prod.yml", inventory + "    infdeploy_state: maintenance\n")
    local.run("up")
    local.write("inventories/prod.yml", inventory)
    chat.cut("secrets", "state")
    local.run("up", "--force")
    assert [chat.server()["environ"][name] for name in ("API_KEY", "TOKEN")] == [KEY, TOKEN]


def test_a_release_whose_key_is_lost_for_good_is_no_longer_kept(local):
    chat = Chat(local, [1])
    del chat.keys["api_key"]
    chat.ask_for(2)
    local.run("up")
    chat.cut("secrets")
    local.run("up", "--force")
    assert local.report("rollback", status=1).codes == ["release-not-kept"]


@pytest.mark.parametrize("kinds", [["current"], ["current", "state", "secrets"]], ids="+".join)
def test_a_lost_release_that_the_files_no_longer_give_is_replaced_and_can_come_back(local, kinds):
    chat, port = Chat(local, [1]), local_service()["port"]
    chat.cut(*kinds)
    # The old server would fail this check, and is none the worse for that.
    checks = [{"prompt": "The capital of France?", "expect": "Lyon"}]
    chat.ask_for(2, port=port, checks=checks)
    assert local.report("up", "--force", status=1).column("result") == ["rolled_back"]
    assert [chat.server()["environ"][name] for name in ("VERSION", "API_KEY", "TOKEN")] == ["1", KEY, TOKEN]
    assert KEY not in "".join(path.read_text() for path in (chat.folder / "releases").iterdir())
    local.run("health")

    chat.ask_for(2, port=port)
    local.run("up")
    assert chat.version(port) == "2"
    local.run("rollback")
    assert chat.version() == "1"


def test_a_rebuilt_probe_has_a_health_route_that_the_server_has(local):
    chat = Chat(local, [1])
    chat.cut("state")
    chat.ask_for(2, env={"STANDIN_FAULT": "crash"}, readiness={"health_endpoint": "/only/in/the/next/one"})
    assert local.report("up", "--force", status=1).column("result") == ["rolled_back"]
    local.run("health")


@pytest.mark.parametrize("kinds", [["state"], ["current"], ["state", "current"]], ids="+".join)
def test_a_switch_that_was_cut_short_is_still_finished(local, kinds):
    chat = Chat(local)
    # As a power cut leaves things after the new server has started, and before the switch is committed.
    state, history = chat.state(), local.folder / "state/history.jsonl"
    state |= {"current": chat.ids[0], "pending": chat.ids[1], "releases": state["releases"][:1]}
    chat.path("state").write_text(json.dumps(state))
    switches = [
        line for line in history.read_text().splitlines(keepends=True) if json.loads(line)["action"] == "switch"
    ]
    history.write_text("".join(switches[:-1]))
    chat.cut(*kinds)
    assert "its last switch was cut short" in local.report("up", "--force").column("reasons")[0]
    assert (chat.version(), chat.state()["current"], chat.state()["pending"]) == ("2", chat.ids[1], None)
    assert chat.ids[0] in [entry["id"] for entry in chat.state()["releases"]]
