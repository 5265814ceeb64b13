"""A role's file is parsed once, and every reader still gets its findings and its edits."""

import pytest

from infdeploy.engines.roles import Engines
from infdeploy.findings import NOWHERE, Findings


def read(project, text):
    project.write("roles/mine/engine.yml", text)
    findings = Findings()
    return Engines([project.folder]).get("mine", NOWHERE, findings), [one.severity for one in findings]


def test_an_edit_is_seen(offline):
    assert [read(offline, f"command: [{name}]")[0].command for name in "ab"] == [["a"], ["b"]]


@pytest.mark.parametrize(("command", "severities"), [("[mine]", ["warning"]), ("*nope", ["warning", "error"])])
def test_each_reading_reports_all(offline, command, severities):
    text = f"title: a\ntitle: b\ncommand: {command}\n"
    assert [read(offline, text)[1] for _ in range(2)] == [severities, severities]
