"""Runs our commands as forks of a process that has imported infdeploy, since imports are most of a command's work.

Only quick tests do so. A fork cannot show an import that is missing, nor what depends on the seed of Python's hashes.
"""

import multiprocessing
import os
import subprocess
import tempfile
from multiprocessing import forkserver
from pathlib import Path

import pytest

from tests.harness.warm_start.fork import PROGRAMS, run_program

# Python reads these only as it starts.
_START_UP_VARIABLES = ("PYTHON", "LANG", "LC_", "TZ")


def can_run(argv, env):
    """Tells whether a fork would do as a new process does."""
    names = (name for name in {*env, *os.environ} if name.startswith(_START_UP_VARIABLES))
    return argv[0] in PROGRAMS and all(env.get(name) == os.environ.get(name) for name in names)


def run(argv, cwd, env, input, timeout):
    """Is `subprocess.run`, with the output captured as text."""
    _ensure_parent()
    with tempfile.TemporaryDirectory() as folder:
        stdin, stdout, stderr = (Path(folder, name) for name in ("stdin", "stdout", "stderr"))
        stdin.write_text(input)
        arguments = list(map(str, argv)), cwd, env, (stdin, stdout, stderr)
        fork = multiprocessing.get_context("forkserver").Process(target=run_program, args=arguments)
        fork.start()
        try:
            fork.join(timeout)
            if fork.exitcode is None:
                raise subprocess.TimeoutExpired(argv, timeout)
        finally:
            fork.kill()
            fork.join()
        return subprocess.CompletedProcess(argv, fork.exitcode, stdout.read_text(), stderr.read_text())


def _ensure_parent():
    multiprocessing.set_forkserver_preload(["tests.harness.warm_start.parent"])
    # The parent finds `tests` only through its current folder.
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(Path(__file__).parents[3])
        forkserver.ensure_running()
