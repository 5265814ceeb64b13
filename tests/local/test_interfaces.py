"""The Python API, the Fabric tasks and the command's own conventions."""

import json
import sys

import pytest

import infdeploy
from tests.harness.project import local_service, service

FABFILE = """
from fabric import task
from infdeploy.tasks import *

@task
def release(context):
    up(context, "prod.yml", extra_vars=["greeting=hi"], forks=2)
"""


def test_the_api_deploys_and_reports(local):
    local.playbook(local_service(env={"GREETING": "{{ greeting }}"}))
    fleet, events = infdeploy.Fleet("prod.yml", extra_vars={"greeting": "hi"}), []

    assert infdeploy.plan(fleet).has_changes
    report = infdeploy.up(fleet, on_event=events.append)
    assert report.ok and [replica.result for replica in report.replicas] == ["done"]
    assert "warming up" in [event.phase for event in events]
    assert not infdeploy.up(fleet).has_changes
    assert any("startup complete" in line.text for line in infdeploy.logs(fleet).lines)
    assert [replica.action for replica in infdeploy.down(fleet).replicas] == ["remove"]
    with pytest.raises(infdeploy.BadInput, match="'greeting' is undefined"):
        infdeploy.up(infdeploy.Fleet("prod.yml"))


def test_a_fabfile_imports_the_tasks(local):
    local.playbook(local_service(env={"GREETING": "{{ greeting }}"}))
    local.write("fabfile.py", FABFILE)

    def fab(task, *options):
        return local.execute(["fab", task, "--inventory", "prod.yml", *options])

    assert fab("up").status == 2
    assert fab("plan", "--exit-code", "--extra-vars", "greeting=hi").status == 3
    assert "1 created" in fab("up", "--extra-vars", "greeting=hi", "--service", "chat").stdout
    assert "1 unchanged" in local.execute(["fab", "release"]).stdout
    assert "vllm serve" in local.execute(["fab", "command", "--template", "qwen3-8b-vllm.json"]).stdout
    assert "1 removed" in fab("down", "--yes", "--extra-vars", "greeting=hi").stdout


def test_init_writes_a_project_that_validates_and_never_overwrites(offline):
    assert offline.execute(["infdeploy", "init", "new"]).status == 0
    for inventory in ("local.yml", "prod.yml"):
        assert offline.execute(["infdeploy", "validate", "--strict", "-i", f"new/inventories/{inventory}"]).status == 0

    refused = offline.execute(["infdeploy", "init", "--json"])
    assert (refused.status, refused.codes) == (2, ["file-exists"])
    assert not (offline.folder / "playbooks").exists()


def test_render_holds_no_secret_and_drops_what_it_no_longer_renders(offline):
    offline.write("out/mine.txt", "kept")
    offline.playbook(service(replicas=2, secrets={"HF_TOKEN": {"env": "TOKEN"}}))
    report = offline.report("render", "-o", "out", env={"TOKEN": "hf_secret"})
    assert "standin-engine is /usr/bin/standin-engine" in report.json["assumptions"]["gpu1"]
    assert not any("hf_secret" in (offline.folder / name).read_text() for name in report.json["files"])

    offline.playbook(service())
    offline.run("render", "-o", "out")
    assert sorted(path.name for path in (offline.folder / "out").rglob("[!.]*.*")) == [
        "infdeploy-chat-0.service",
        "mine.txt",
    ]


def test_a_project_overrides_or_extends_a_role(offline):
    offline.playbook(service())
    extension = (
        '{% extends "builtin/systemd/unit.service.j2" %}\n{% block service %}\nNice={{ slot - 5 }}\n{% endblock %}\n'
    )
    offline.write("roles/systemd/unit.service.j2", extension)
    unit = (offline.folder / offline.report("render", "-o", "out").json["files"][0]).read_text()
    assert "\nNice=-5\n" in unit and "\nRestart=always\n" in unit

    offline.write("roles/systemd/unit.service.j2", "[Service]\nUser={{ acount }}\n")
    [finding] = offline.report("up", status=2).json["findings"]
    assert (finding["file"], finding["line"]) == ("roles/systemd/unit.service.j2", 2)


def test_usage_errors_and_strict_warnings_are_bad_input(offline):
    assert offline.report("up", "--no-such-option", status=2).json["ok"] is False
    offline.playbook(service(bind="0.0.0.0"))
    assert offline.report("validate").warnings == ["open-listener"]
    for command in ("validate", "up"):
        assert offline.report(command, "--strict", status=2).codes == ["open-listener"]


def test_text_from_files_cannot_drive_the_terminal(offline):
    offline.playbook(service(template="\x1b]0;title\x07.json"))
    assert "\x1b" not in offline.run("validate", status=2).output


def test_inventory_prints_the_listing_alone(offline):
    assert json.loads(offline.run("inventory", "--list").stdout)["ungrouped"] == {"hosts": ["gpu1"]}


@pytest.mark.parametrize(("words", "expected"), [("infdeploy res", "restart"), ("infdeploy up -i pr", "prod.yml")])
def test_the_shell_completes(offline, words, expected):
    env = {"_INFDEPLOY_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": words.count(" ")}
    assert offline.execute(["infdeploy"], env).stdout.split() == [expected]


def test_offline_commands_do_not_import_paramiko(offline):
    offline.playbook(service())
    for arguments in (["--help"], ["validate", "-i", "prod.yml"]):
        done = offline.execute([sys.executable, "-X", "importtime", "-m", "infdeploy", *arguments])
        assert done.status == 0 and "infdeploy.cli" in done.stderr and "paramiko" not in done.stderr
