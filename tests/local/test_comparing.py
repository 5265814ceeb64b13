"""A new release is compared with the old one, and gets long prompts. Stand-in engines run on this machine."""

import json
import sys

import pytest

from tests.harness.project import STANDIN, custom, free_port, service
from tests.local.test_readiness import get

ABLE = "tools,schema,reasoning,image"


class Rolls:
    def __init__(self, project):
        self.project, self.port, self.keys = project, free_port(), {}

    def up(self, status=0, compare=None, model="standin", **env):
        template = custom(f"{sys.executable} {STANDIN}", model)
        env = {f"STANDIN_{name.upper()}": str(value) for name, value in env.items()}
        rollout = {"rollout": {"compare": compare}} if compare else {}
        self.project.playbook(service(template=template, port=self.port, env=env, **rollout, **self.keys))
        return self.project.report("up", status=status)

    def setting(self, name):
        return get(self.port)["environ"].get(f"STANDIN_{name.upper()}")

    def bodies(self):
        return [request["body"] for request in get(self.port)["requests"] if request["body"]]

    def longest_prompt(self):
        return max(len(json.dumps(body).split()) for body in self.bodies())


@pytest.fixture
def rolls(local):
    return Rolls(local)


def finding(report, code):
    (found,) = (one for one in report.json["findings"] if one["code"] == code)
    return found


def test_a_harmless_change_passes_and_is_kept_in_the_history(rolls, local):
    assert rolls.up(abilities=ABLE).column("comparison") == [None]
    report = rolls.up(compare="fail", abilities=ABLE, certainty=0.62)
    assert not {"answers-changed", "ability-lost", "not-compared"} & set(report.warnings)
    (seen,) = report.column("comparison")
    assert seen["distance"]["value"] == pytest.approx(0.02)
    assert seen["kept"] == ["stopping", "reasoning", "tools", "tool_call", "named_tool_call", "json_schema", "image"]
    assert seen["input_tokens"] > seen["output_tokens"] > 0
    assert "answers 0.020 apart, 7 abilities kept" in report.stderr
    assert local.report("history").json["history"][-1]["changes"][0]["comparison"] == seen
    assert "chat compared on localhost: answers 0.020 apart" in local.run("history").stdout


@pytest.mark.parametrize("task", ["chat", "completion"])
def test_the_same_text_with_other_probabilities_is_a_warning_by_default(rolls, task):
    rolls.keys = {"readiness": {"task": task}}
    rolls.up()
    assert "0.35 from the old" in finding(rolls.up(certainty=0.95), "answers-changed")["message"]
    assert rolls.setting("certainty") == "0.95"


def test_with_fail_changed_answers_are_shown_and_the_old_release_comes_back(rolls, local):
    rolls.up()
    report = rolls.up(1, "fail", fault="garbage")
    assert (report.codes, report.column("result")) == (["answers-changed"], ["rolled_back"])
    _, old, new = finding(report, "answers-changed")["log"]
    assert "old: Paris is" in old and "new: !!!!" in new
    assert rolls.setting("fault") is None
    (change,) = local.report("history").json["history"][-1]["changes"]
    assert (change["outcome"], change["comparison"]) == ("rolled_back", report.column("comparison")[0])


def test_each_lost_ability_is_named_and_a_gained_one_is_no_fault(rolls):
    def lost(**env):
        report = rolls.up(1, "fail", **env)
        assert report.codes == ["ability-lost"]
        return [loss["name"] for loss in report.column("comparison")[0]["lost"]]

    rolls.up()
    assert rolls.up(compare="fail", abilities=ABLE).column("comparison")[0]["kept"] == ["stopping"]
    assert lost(abilities="schema,image") == ["reasoning", "tools", "tool_call", "named_tool_call"]
    assert lost(abilities="tools,reasoning") == ["json_schema", "image"]
    assert lost(abilities=ABLE, fault="endless") == ["stopping"]


def test_another_model_may_answer_otherwise_but_has_to_keep_the_abilities(rolls):
    rolls.up(abilities="tools")
    assert rolls.up(1, "fail", "other", fault="garbage").codes == ["ability-lost"]
    report = rolls.up(0, "fail", "other", fault="garbage", abilities="tools")
    assert "answers-changed" not in report.warnings and "another model, answers 0.6" in report.stderr


def test_a_vector_may_not_change_its_dimension_direction_or_length(rolls):
    rolls.keys = {"readiness": {"task": "embedding"}}
    rolls.up(vector=[0.6, 0.8])
    for vector in ([0.6, 0.8, 0], [0.8, 0.6], [6, 8], "[0.6, null]"):
        assert rolls.up(1, "fail", vector=vector).codes == ["answers-changed"]
    rolls.up(0, "fail", vector=[0.601, 0.799])
    assert "index" in finding(rolls.up(0, "fail", "other", vector=[1, 0, 0]), "model-changed")["fix"]


def test_a_reranker_has_to_keep_its_order(rolls):
    rolls.keys = {"readiness": {"task": "rerank"}}
    rolls.up()
    assert rolls.up(0, "fail", version=2).column("comparison")[0]["distance"]["value"] == 0
    assert "order 5 4 3 2 1" in finding(rolls.up(1, "fail", fault="reversed"), "answers-changed")["log"][2]


def test_an_engine_without_log_probabilities_is_said_not_to_be_compared(rolls):
    rolls.up(certainty="none")
    report = rolls.up(certainty="none", fault="garbage")
    assert "answers not compared" in report.stderr and "not-compared" not in report.warnings
    assert "no log-probabilities" in finding(rolls.up(0, "fail"), "not-compared")["message"]


def test_a_release_that_dies_of_the_questions_is_taken_back_whatever_the_setting(rolls):
    rolls.up(abilities="tools")
    report = rolls.up(1, abilities="tools", fault="frail")
    assert (report.codes, report.column("result")) == (["exited"], ["rolled_back"])


def test_an_old_release_that_dies_of_the_questions_is_replaced_all_the_same(rolls):
    rolls.up(fault="frail")
    assert rolls.up().column("comparison")[0]["gaps"] == ["the old release stopped answering"]


def test_a_key_in_a_refusal_is_struck_out(rolls, local):
    rolls.keys, local.env["KEY"] = {"api_key": {"env": "KEY"}}, "a-long-secret"
    rolls.up(abilities="tools")
    report = rolls.up(fault="leak")
    assert "Tools need a parser" in str(finding(report, "ability-lost")["log"])
    assert "a-long-secret" not in report.output + (local.folder / "state/history.jsonl").read_text()


def test_none_a_restart_and_a_rollback_ask_no_questions(rolls, local):
    def was_asked():
        return any("logprobs" in body for body in rolls.bodies())

    rolls.up()
    assert rolls.up(compare="none", fault="garbage").column("comparison") == [None] and not was_asked()
    assert rolls.up(compare="fail", fault="garbage").column("action") == ["none"]
    for command in ("restart", "rollback"):
        assert local.report(command).column("comparison") == [None] and not was_asked()
        assert rolls.longest_prompt() < 100


def test_only_the_first_replica_that_generates_is_compared(rolls, local):
    rolls.keys = {"replicas": 3, "gpus": 0, "readiness": {"request_timeout": 20}}
    faults = local.folder / "faults"
    rolls.up(fault_file=f"{faults}-${{PORT}}")
    local.write(f"faults-{rolls.port}", "error")
    assert [bool(one) for one in rolls.up().column("comparison")] == [False, True, False]


@pytest.mark.parametrize("context", [3000, 40000])
def test_long_prompts_come_near_the_listed_context(rolls, context):
    rolls.keys = {"readiness": {"long_prompt": "5m"}}
    rolls.up(context=context)
    assert 0.7 * context < rolls.longest_prompt() < context


def test_long_prompts_end_when_their_time_is_spent(rolls):
    rolls.keys = {"readiness": {"long_prompt": 0.1}}
    rolls.up(token_seconds=0.06)
    assert 256 < rolls.longest_prompt() < 300


def test_a_release_that_fails_only_on_long_prompts_is_taken_back(rolls):
    rolls.keys = {"readiness": {"long_prompt": 0}}
    # The old release has the fault too, and still has to come back.
    rolls.up(fault="oom-long")
    rolls.keys = {"readiness": {"long_prompt": "5m"}}
    rolls.up(fault="oom-long")
    for fault in ("oom-long", "error-long"):
        report = rolls.up(1, fault=fault, context=8000)
        assert (report.codes, report.column("result")) == (["long-prompt-failed"], ["rolled_back"])
    # With no context listed, a 500 may only mean that the prompt is beyond it.
    assert "long-prompt-failed" in rolls.up(fault="error-long").warnings
