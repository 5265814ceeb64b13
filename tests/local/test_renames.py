"""`plan` and `up` warn of an edit that takes away a name which clients send."""

from tests.harness.project import local_service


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
