import pytest

from infdeploy.hostside.unmanaged.restarters import repeats
from tests.harness.project import custom, service
from tests.harness.replicas import ask
from tests.harness.unmanaged import VLLM, await_server, install_vllm, start_over_ssh


@pytest.mark.parametrize(
    ("script", "is_repeated"),
    [
        ("while true; do vllm serve m; sleep 5; done", True),
        ("while :\ndo\n  CUDA_VISIBLE_DEVICES=0 \\\n /opt/bin/vllm serve m 2>&1 | tee log\ndone", True),
        ("for ((;;)); do for x in a b; do rm $x; done; vllm serve m; done", True),
        ('until vllm serve m; do echo "crashed"; done', True),
        ("while ! python3 -m sglang.launch_server; do :; done", True),
        ("while sleep 5; do pgrep vllm || timeout 20 uv run vllm serve m; done", True),
        ("while true; do bash ./serve.sh; done", True),
        ("vllm serve m &\nuntil $(curl --fail localhost/health); do sleep 1; done", False),
        ('vllm serve m &\nwhile true; do if [[ "$code" == 200 && "$n" -gt 0 ]]; then break; fi; done', False),
        ('vllm serve m &\nwhile true; do $PYTHON watch.py; echo "up; vllm serve m"; done', False),
        ("until pip install vllm; do sleep 1; done; vllm serve m", False),
        ("cat <<END\nit's starting\nEND\nvllm serve m", False),
        ("vllm serve m &\nwhile true; do sleep 3600; done", False),
        ("vllm serve m &\nuntil pgrep vllm; do echo waiting for vllm; done; wait", False),
        ("while true; do curl -sf localhost && break; echo no vllm yet; done; vllm serve m", False),
        ("while read -r model; do vllm serve $model & done < models; wait", False),
        ("# while true; do\nvllm serve m\n# done", False),
    ],
)
def test_only_a_loop_that_starts_the_server_counts(script, is_repeated):
    assert repeats(script, ["serve.sh"]) is is_repeated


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
