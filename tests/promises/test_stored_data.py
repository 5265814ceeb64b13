"""What the released commit left on two hosts, and in a lock file, opens whole."""

import json
import shutil

import pytest

from tests.promises import fleets
from tests.promises.support import RECORDED, local_service

HOSTS = ("gpu1", "gpu2")


def files_of(folder):
    return {path: path.read_bytes() for host in HOSTS for path in (folder / host).rglob("*") if path.is_file()}


def stored(host, name, file="state.json"):
    return json.loads((RECORDED / host / "replicas" / f"infdeploy-{name}" / file).read_text())


@pytest.fixture
def copied(offline):
    """Each host's state folder is a copy on this machine, where none of its replicas runs."""
    for host in HOSTS:
        shutil.copytree(RECORDED / host, offline.folder / host)
    offline.inventory(
        {host: {"infdeploy_root": str(offline.folder / host), "infdeploy_address": "127.0.0.1"} for host in HOSTS},
        ansible_connection="local",
        ansible_become=False,
    )
    offline.write("notes.txt", "shipped")
    offline.playbook(*fleets.lab_services("lab.invalid/standin:1", 2))
    return offline


def test_the_history_has_every_run(copied):
    before = files_of(copied.folder)
    runs = copied.report("history").json["history"]
    entries = [json.loads(line) for line in (RECORDED / "gpu1/history.jsonl").read_text().splitlines()]
    assert sorted(one["run"] for one in runs) == sorted({one["run"] for one in entries})
    assert [one["outcome"] for one in sorted(runs, key=lambda one: one["at"])] == ["done", "done", "interrupted"]
    assert files_of(copied.folder) == before


@pytest.mark.parametrize("extended", [False, True], ids=["as it is", "with keys of a later version"])
def test_every_replica_and_the_gateway_are_seen(copied, extended):
    for path in copied.folder.glob("gpu?/replicas/**/*.json") if extended else ():
        if path.name != "secrets.json":
            record = json.loads(path.read_text())
            parts = [record, record.get("pins"), record.get("release"), *record.get("members", {}).values()]
            for part in filter(None, [*parts, *record.get("releases", ())]):
                part["added_later"] = [1]
            path.write_text(json.dumps(record))
    before = files_of(copied.folder)
    health = copied.report("health", status=1).json
    assert {(one["host"], one["name"]): one["release"] for one in health["replicas"]} == {
        (host, f"infdeploy-{name}"): stored(host, name)["current"]
        for host, name in [*((host, name) for host in HOSTS for name in ("chat-0", "wide-0")), ("gpu1", "small-0")]
    }
    assert [(one["host"], one["troubles"][0]["condition"]) for one in health["gateways"]] == [("gpu1", "stopped")]
    assert "its last switch was cut short" in copied.report("plan", status=1, env=fleets.KEYS).column("reasons")[-1]
    assert "internal" not in {one["code"] for one in health["findings"]}
    assert files_of(copied.folder) == before


def test_a_newer_format_is_refused(copied):
    copied.write("gpu2/format.json", '{"format": 2}')
    before = files_of(copied.folder)
    assert copied.report("up", status=1, env=fleets.KEYS).codes == ["state-too-new"]
    assert {path: text for path, text in files_of(copied.folder).items() if path in before} == before


def test_the_lock_gives_its_pins(local):
    lock = json.loads((RECORDED / "infdeploy.lock").read_text())
    shutil.copy(RECORDED / "infdeploy.lock", local.folder)
    local.playbook(local_service(prefetch=["acme/chat"], env={"HF_ENDPOINT": "http://127.0.0.1:9"}))
    local.run("lock")
    assert json.loads((local.folder / "infdeploy.lock").read_text()) == lock

    local.write("infdeploy.lock", json.dumps({**lock, "format": 2}))
    assert local.report("validate", status=2).codes == ["lock-too-new"]
