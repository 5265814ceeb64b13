"""Running programs and waiting, always with a deadline."""

import os
import shlex
import subprocess
import time

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TEXT = {"encoding": "utf-8", "errors": "surrogateescape"}


class LabError(Exception):
    pass


class CommandFailed(subprocess.CalledProcessError):
    """Shows the output, which a test report would otherwise lack."""

    def __str__(self):
        return f"{shlex.join(self.cmd)} exited {self.returncode}\n{self.stdout[-4000:]}{self.stderr[-4000:]}"


def run(*argv, check=True, input=None, timeout=60, **options):
    argv = [os.fsdecode(word) if isinstance(word, bytes) else str(word) for word in argv]
    result = subprocess.run(argv, input=input or "", capture_output=True, timeout=timeout, **TEXT, **options)
    if check and result.returncode:
        raise CommandFailed(result.returncode, argv, result.stdout, result.stderr)
    return result


def spawn(argv, log, env=None):
    """Start a program that outlives a Ctrl-C, so that clean-up decides when it ends."""
    with open(log, "ab") as output:
        return subprocess.Popen(
            [str(word) for word in argv],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={"PATH": SYSTEM_PATH, **(env or {})},
            start_new_session=True,
        )


def wait_until(condition, what, timeout=60, interval=0.02):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout} s for {what}")
        time.sleep(interval)
    return result
