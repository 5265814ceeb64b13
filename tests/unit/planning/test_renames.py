"""An edit that takes away a name which clients send."""

from dataclasses import replace

import pytest

from infdeploy.findings import Findings
from infdeploy.planning.checks.renames import warn_of_renames
from tests.harness.paper_fleet import PaperFleet
from tests.harness.project import service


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
