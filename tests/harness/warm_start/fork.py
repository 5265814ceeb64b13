"""Turns a fork into one run of a command."""

import os
import pkgutil
import sys

PROGRAMS = {"infdeploy": "infdeploy.cli:main", "fab": "fabric.main:program.run"}


def run_program(argv, cwd, env, stream_files):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, (path, mode) in enumerate(zip(stream_files, "raa", strict=True)):
        with open(path, mode) as stream:
            os.dup2(stream.fileno(), number)
    # multiprocessing has put the null device in its place.
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.argv = argv
    pkgutil.resolve_name(PROGRAMS[argv[0]])()
