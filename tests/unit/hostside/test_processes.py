import os
import shutil
import socket

import pytest

from infdeploy.hostside.system import processes

with_proc = pytest.param(True, marks=pytest.mark.skipif(not processes.HAS_PROC, reason="there is no /proc"))
with_lsof = pytest.param(False, marks=pytest.mark.skipif(not shutil.which("lsof"), reason="there is no lsof"))


@pytest.mark.parametrize("has_proc", [with_proc, with_lsof])
def test_a_listener_is_traced_to_its_process(monkeypatch, has_proc):
    monkeypatch.setattr(processes, "HAS_PROC", has_proc)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        [found] = processes.listeners_on("0.0.0.0", port)
        assert processes.sockets_of(processes.family(os.getppid()))[found.socket] == os.getpid()
        assert processes.listeners_on("127.0.0.2", port) == []


def test_the_kernel_lists_the_listeners_that_proc_does():
    both = socket.create_server(("::1", 0), family=socket.AF_INET6)
    with both, socket.create_server(("127.0.0.1", 0)) as one:
        ports = {both.getsockname()[1], one.getsockname()[1]}
        asked, read = (
            {found for found in processes.listeners(by) if found.port in ports} for by in ("self", os.getpid())
        )
    assert asked == read
    assert {found.address for found in asked} == {"::1", "127.0.0.1"}
