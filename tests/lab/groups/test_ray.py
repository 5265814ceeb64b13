"""An inference.yaml on a real Ray cluster of two hosts. The application runs on the CPU."""

import json

import pytest

from tests.harness.lab.layers import wheels
from tests.harness.project import service
from tests.harness.replicas import ask

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
CLUSTER = {"num_workers": 2, "device": "gpu", "cpus_per_worker": 1, "min_vram_gb_per_worker": 60}
# Idle workers would only take the lab's few cores.
ENV = {"PIP_NO_INDEX": "1", "RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
MODULE = """
import os, socket
import tomli_w
from ray import serve
from starlette.responses import JSONResponse

from words import ANSWER

def place():
    return socket.gethostname() + ":" + os.environ["CUDA_VISIBLE_DEVICES"]

on_a_gpu = serve.deployment(ray_actor_options={"num_cpus": 0, "num_gpus": 1})

@on_a_gpu
def second_half():
    return place()

@on_a_gpu
class Model:
    def __init__(self, rest):
        self.rest = rest

    async def __call__(self, request):
        if request.url.path == "/v1/models":
            return {"data": [{"id": "tiny"}]}
        if request.url.path != "/v1/chat/completions":
            return JSONResponse({}, 404)
        places = sorted([place(), await self.rest.remote()])
        return {"choices": [{"message": {"role": "assistant", "content": ANSWER}}], "places": places}

app = Model.bind(second_half.bind())
"""


@pytest.mark.timeout(1200)
def test_a_cluster_serves_the_module_and_is_updated_and_rolled_back(project, hosts):
    def up(words, status=0):
        project.write("templates/app/scripts/words.py", words)
        return project.report("up", status=status)

    def answer():
        reply = ask(head, "/v1/chat/completions", CHAT, port=8100)
        assert reply["places"] == ["gpu2:0", "gpu3:1"]
        return reply["choices"][0]["message"]["content"]

    head, worker = hosts[1:]
    hosts[0].set_gpus(gpus=[{"name": "NVIDIA L40S", "memory.total": 46068}])
    worker.set_gpus(compute_apps=[{"gpu": 0, "pid": 4242, "process_name": "python3", "used_memory": 70000}])
    project.inventory(hosts)
    described = {"engine": "vllm_openai", "model": {"module": "tiny"}, "cluster": CLUSTER}
    project.write("templates/app/inference.yaml", {**described, "requirements": [wheels.EXTRA]})
    project.write("templates/app/scripts/tiny.py", MODULE)
    install = {"pip": [wheels.RAY], "find_links": [wheels.PATH]}
    keys = {"port": 8100, "readiness": {"timeout": "4m"}, "checks": [{"prompt": "Where?", "expect": "Paris"}]}
    project.playbook(service(template="app/inference.yaml", install=install, env=ENV, **keys))

    # First, since a failure with a release to return to would cost one more start of the cluster.
    failed = up("raise RuntimeError('the module is broken')", status=1)
    assert failed.column("result") == ["failed", "failed"]
    assert "the module is broken" in failed.stdout

    created = up("ANSWER = 'Paris'")
    assert (created.column("host"), created.column("gpus")) == (["gpu2", "gpu3"], [[0], [1]])
    assert answer() == "Paris"
    assert ask(head, "/health", port=8100) == {"status": "RUNNING"}
    stored = "/var/lib/infdeploy/replicas/infdeploy-chat-0/secrets.json"
    (token,) = {json.loads(host.run("cat", stored).stdout)["values"]["RAY_AUTH_TOKEN"] for host in (head, worker)}
    assert token not in created.output + head.run("ps", "-eww", "-o", "args").stdout
    assert up("ANSWER = 'Paris'").column("action") == ["none", "none"]
    assert project.report("health").column("state") == ["healthy", "healthy"]
    project.run("drift")

    assert up("ANSWER = 'Paris, France'").column("reasons") == [["shipped files changed"]] * 2
    assert answer() == "Paris, France"

    project.run("rollback")
    assert answer() == "Paris"
    project.run("down", "--yes")
    assert not any(host.run("pgrep", "-u", "infdeploy", check=False).stdout for host in (head, worker))
