import pytest

from tests.harness.project import custom, service
from tests.harness.replicas import ask
from tests.harness.unmanaged import VLLM, await_server, install_vllm, start_over_ssh


@pytest.mark.parametrize("shell", ["bash -o pipefail", "sh"])
def test_a_server_in_a_shell_loop_is_refused_and_left_serving(project, lab, hosts, shell):
    host = hosts[0]
    install_vllm(host)
    host.write("/tmp/infdeploy-serve", f"#!/bin/sh\ntimeout 600 {VLLM} serve m --port 8000\necho ended\n", 0o755)
    host.write("/tmp/infdeploy-keep", "cd /\nwhile true; do\n  /tmp/infdeploy-serve\n  sleep 5\ndone\n")
    start_over_ssh(lab, host, f"cd /tmp; nohup {shell} infdeploy-keep")
    await_server(host, 8000)
    project.inventory([host])
    project.playbook(service(template=custom("standin-engine")))
    before = ask(host, "/debug")["pid"]
    refused = project.report("up", "--adopt", status=1)
    try:
        assert "cannot-adopt" in refused.codes and "a loop in infdeploy-keep (process " in str(refused.json)
        assert ask(host, "/debug")["pid"] == before
    finally:
        host.run("kill", *host.run("pgrep", "-f", f"^{shell} infdeploy-keep").stdout.split(), str(before))
