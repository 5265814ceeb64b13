"""The catalogue, the default images and the example playbooks still give the releases that fleets run."""

import gzip
import json

import pytest

from infdeploy import Fleet
from tests.promises import fleets
from tests.promises.support import RECORDED, plan_over

STORED = json.loads(gzip.decompress((RECORDED / "releases.json.gz").read_bytes()))
CASES = fleets.catalogue_cases({case.split()[0] for case in STORED})


def fleet_of(case, project):
    if case not in CASES:
        return Fleet(*fleets.example(case))
    fleets.write_case(project, CASES[case])
    return Fleet("prod.yml")


@pytest.mark.parametrize("case", STORED)
def test_an_upgrade_restarts_nothing(offline, case):
    steps = plan_over(fleet_of(case, offline), STORED[case])
    assert {step.action for step in steps} == {"none"}
    assert [(step.host, step.release.id) for step in steps] == [(host, one["id"]) for host, one in STORED[case]]


@pytest.mark.parametrize("case", ["qwen3-8b-vllm.json compose", "llama-405b-two-nodes.yml"])
def test_a_replica_that_is_started_anyway_gets_the_mends(offline, case):
    for step in plan_over(fleet_of(case, offline), STORED[case], running=False):
        assert step.reasons == ("it is not running", "infdeploy's own settings are brought up to date")
        assert step.release.env["VLLM_ENGINE_READY_TIMEOUT_S"] == str(int(step.spec.probe.timeout))


def test_an_edit_is_told_apart_from_the_mends_that_come_with_it(offline):
    case = "qwen3-8b-vllm.json systemd"
    fleets.write_case(offline, {**CASES[case], "args": {"max-num-seqs": 7}})
    reasons = {step.reasons for step in plan_over(Fleet("prod.yml"), STORED[case])}
    assert reasons == {("max-num-seqs (unset) → 7", "infdeploy's own settings are brought up to date")}
