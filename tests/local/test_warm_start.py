"""The forks that quick tests run in place of commands do as the commands themselves do."""

import shutil
import subprocess

import pytest

from tests.harness import warm_start
from tests.harness.lab.lab import operator_environment
from tests.harness.project import service


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("infdeploy validate -i prod.yml -e name=NAME", 0),
        ("infdeploy validate -i prod.yml", 2),
        ("infdeploy import - -o out --json", 0),
        ("infdeploy up --no-such-option", 2),
        ("fab validate --inventory prod.yml", 2),
    ],
)
def test_a_fork_gives_what_a_new_process_does(offline, words, status):
    offline.playbook(service(env={"WHO": "{{ name }} {{ lookup('env', 'ONLY_HERE') | mandatory }}"}))
    offline.write("fabfile.py", "from infdeploy.tasks import *")
    env = operator_environment({**offline.env, "ONLY_HERE": "é"})
    options = {"cwd": offline.folder, "env": env, "input": "vllm serve acme/chat --port 8001", "timeout": 120}

    real = subprocess.run(words.split(), capture_output=True, text=True, **options)
    shutil.rmtree(offline.folder / "out", ignore_errors=True)
    forked = warm_start.run(words.split(), **options)

    assert real.returncode == status, real.stderr
    assert (forked.returncode, forked.stdout, forked.stderr) == (status, real.stdout, real.stderr)


def test_what_python_reads_only_as_it_starts_takes_a_new_process():
    assert warm_start.can_run(["infdeploy"], operator_environment({"TOKEN": "x"}))
    assert not warm_start.can_run(["infdeploy"], operator_environment({"LC_ALL": "xx_YY.ISO-8859-1"}))
    assert not warm_start.can_run(["python"], operator_environment())
