"""What makes commands quick, checked by what they do and not by a clock."""

import sys

import pytest

from infdeploy.ssh.channel import Channel
from tests.harness.project import local_service


@pytest.mark.parametrize("arguments", [["--help"], ["validate", "qwen3-8b-vllm.json"]])
def test_offline_commands_do_not_import_paramiko(offline, arguments):
    outcome = offline.execute([sys.executable, "-X", "importtime", "-m", "infdeploy", *arguments])
    assert (outcome.status, "typer" in outcome.stderr, "paramiko" in outcome.stderr) == (0, True, False)


def test_a_run_with_nothing_to_change_makes_one_call_and_sends_no_sources(local, monkeypatch):
    import infdeploy

    local.playbook(*(local_service(name) for name in ("one", "two", "three")))
    local.run("up")
    sent, send = [], Channel._send
    monkeypatch.setattr(Channel, "_send", lambda self, data: (sent.append(data), send(self, data)))

    def traffic():
        sent.clear()
        assert not infdeploy.up(infdeploy.Fleet("prod.yml")).has_changes
        return sum(data.startswith(b'{"id"') for data in sent), any(data.startswith(b"#") for data in sent)

    assert traffic() == (1, False)
    kept = local.folder / "state/agent"
    for spoil in (lambda: kept.write_bytes(kept.read_bytes()[:-9] + bytes(9)), lambda: kept.chmod(0o666), kept.unlink):
        spoil()
        assert (traffic(), traffic()) == ((1, True), (1, False))
