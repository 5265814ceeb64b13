"""What makes commands quick, checked by what they do and not by a clock."""

import re
import sys

import pytest
import typer

from infdeploy.cli.commands import app, app_for
from infdeploy.hostside.lazy_imports import SELDOM_USED
from infdeploy.ssh.channel import Channel
from tests.harness.project import CHECKOUT, local_service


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


def test_a_run_with_nothing_to_change_imports_on_neither_side_what_it_does_not_use(local):
    local.playbook(local_service())
    local.run("up")
    python = local.write("python", f'#!/bin/sh\nexec {sys.executable} -v "$@" 2>{local.folder}/imports\n')
    python.chmod(0o755)
    up = ["-m", "infdeploy", "up", "-i", "prod.yml", "-e", f"ansible_python_interpreter={python}"]
    outcome = local.execute([sys.executable, "-v", *up])
    assert outcome.status == 0

    on_operator, on_host = (
        set(re.findall(r"^import '(.*?)'", text, re.M))
        for text in (outcome.stderr, (local.folder / "imports").read_text())
    )
    assert "infdeploy.hostside.calls" in on_operator and "infdeploy.hostside.facts" not in on_operator
    # supervisord is asked through `xmlrpc`, which does use `datetime`.
    assert "http.client" in on_host and on_host.intersection(SELDOM_USED) <= {"datetime"}


def test_observing_a_host_begins_without_compiling_a_pattern_of_ours(offline):
    script = f"""
import re, sys
sys.path.insert(0, {str(CHECKOUT / "src/infdeploy")!r})
import hostside.agent, hostside.facts.host
ours = [module for name, module in sys.modules.items() if name.startswith("hostside.")]
print([module.__name__ for module in ours if any(isinstance(one, re.Pattern) for one in vars(module).values())])
"""
    assert offline.execute([sys.executable, "-I", "-S", "-c", script]).output == "[]\n"


def test_a_module_that_was_put_off_works_when_many_threads_want_it_at_once(offline):
    script = f"""
import sys
from concurrent.futures import ThreadPoolExecutor
sys.path.insert(0, {str(CHECKOUT / "src/infdeploy")!r})
from hostside.lazy_imports import put_off_imports
put_off_imports()
import http.client
assert "_ssl" not in sys.modules
with ThreadPoolExecutor(8) as pool:
    connections = list(pool.map(http.client.HTTPSConnection, ["localhost"] * 8))
from ssl import SSLContext
assert all(isinstance(one._context, SSLContext) for one in connections)
# Parsing needs `email.header` only for a header that is not ASCII.
import email.parser
assert "caf" in str(email.parser.BytesParser().parsebytes(b"Server: caf\\xe9\\n\\n")["Server"])
"""
    outcome = offline.execute([sys.executable, "-I", "-S", "-c", script])
    assert outcome.status == 0, outcome.output


def test_each_command_is_found_alone():
    for name, whole in typer.main.get_command(app).commands.items():
        built = typer.main.get_command(app_for([name, "--help"])).commands
        assert [one.name for one in built[name].params] == [one.name for one in whole.params]
        assert list(built) == [name] or name == "templates"
