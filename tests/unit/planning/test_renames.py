"""An edit that takes away a name which clients send."""

from dataclasses import replace

import pytest

from infdeploy.findings import Findings
from infdeploy.planning.checks.renames import warn_of_renames
from tests.harness.paper_fleet import PaperFleet
from tests.harness.project import local_service, service


def vllm(model="acme/old", names=None, **args):
    return service(template={"engine": "vllm", "model": model}, args={"served-model-name": names, **args})


@pytest.mark.parametrize(
    ("before", "after", "lost"),
    [
        (vllm(), vllm("acme/new"), "acme/old"),
        (vllm(), vllm(names="chat"), "acme/old"),
        (vllm(names=["chat", "gpt"]), vllm(names="chat"), "gpt"),
        (vllm(names="chat"), service(template={"engine": "sglang", "model": "acme/old"}), "chat"),
        (vllm(**{"enable-lora": True, "lora-modules": ["sql=/models/sql"]}), vllm(), "sql"),
        (vllm(), vllm("acme/new", ["acme/new", "acme/old"]), None),
        (vllm(names="chat"), vllm("acme/new", "chat"), None),
        (vllm(), vllm(**{"max-num-seqs": 4}), None),
    ],
)
def test_the_name_that_is_lost_is_told(offline, before, after, lost):
    fleet, findings = PaperFleet(offline), Findings()
    [first] = fleet.up(before)
    replicas = fleet.replicas["gpu1"]
    replicas[first.name] = replace(replicas[first.name], probe=first.spec.probe.to_json(), model=first.spec.probe.model)
    warn_of_renames(fleet.plan(after), findings)
    assert [one.message.split('"')[1] for one in findings] == ([lost] if lost else [])


def test_plan_and_up_warn_and_the_fix_keeps_the_name(local):
    standin = local_service()
    program = local.write("vllm", f'#!/bin/sh\nexec {standin["template"]["custom"]["base_command"]} "$@"\n')
    program.chmod(0o755)

    def deploy(folder, **args):
        model = local.write(f"{folder}/README", "").parent
        template = {"engine": "vllm", "model": str(model)}
        local.playbook({**standin, "template": template, "executable": str(program), "gpus": 0, "args": args})
        return str(model)

    old = deploy("old")
    local.run("up")
    deploy("new")
    [warning] = [one for one in local.report("plan").json["findings"] if one["code"] == "model-renamed"]
    assert f'`args: {{served-model-name: "{old}"}}`' in warning["fix"]
    deploy("new", **{"served-model-name": old})
    assert "model-renamed" not in local.report("up").warnings
    deploy("new")
    assert "model-renamed" in local.report("up").warnings
