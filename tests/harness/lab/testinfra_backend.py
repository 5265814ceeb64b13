"""Lets pytest-testinfra inspect a lab host through Host.run."""

import os

from testinfra.backend.base import BaseBackend
from testinfra.host import Host


class _Backend(BaseBackend):
    NAME = "lab"

    def __init__(self, host):
        super().__init__(host.name)
        self._lab_host = host

    def run(self, command, *args, **kwargs):
        command = self.get_command(command, *args)
        done = self._lab_host.run("sh", "-c", command, check=False)
        return self.result(done.returncode, os.fsencode(command), os.fsencode(done.stdout), os.fsencode(done.stderr))


def connect(host):
    backend = _Backend(host)
    connected = Host(backend)
    backend.set_host(connected)
    return connected
