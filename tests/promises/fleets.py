"""The files that the released commit was given."""

from tests.promises.support import CHECKOUT, custom

KEYS = {"CHAT_KEY": "a-key-for-the-lab", "TOKEN": "a-token-for-the-lab"}
# Runs `up`, and kills it and its process on gpu1 once that has begun to start a replica.
CUT_SHORT = """
import os, signal, subprocess, sys, infdeploy

def on_event(event):
    if event.phase == "starting":
        kill = "kill -9 $(sed 's/.*process //; s/ .*//' /var/lib/infdeploy/lock)"
        subprocess.run(["ssh", "-F", sys.argv[1], "root@gpu1", kill], check=True, timeout=60)
        os.kill(os.getpid(), signal.SIGKILL)

infdeploy.up(infdeploy.Fleet("prod.yml", services=["small"]), on_event=on_event)
"""


def lab_services(image, version):
    """Two replicas behind a gateway, one replica that spans two hosts, and a container with shipped files."""
    keys = {"env": {"VERSION": str(version), "STANDIN_TOKEN_SECONDS": "0.03"}, "readiness": {"warmup_requests": 1}}
    vllm = {"executable": "standin-engine", "engine_version": "0.35.0", **keys}
    template = {"engine": "vllm", "model": "/opt/models"}
    behind_a_gateway = {"api_key": {"env": "CHAT_KEY"}, "gateway": {"hosts": "gpu1"}}
    on_two_hosts = {"nodes": 2, "port": 8100, "args": {"pipeline-parallel-size": 2}}
    in_a_container = {"runtime": "compose", "image": image, "gpus": 1, "port": 8200, "files": ["../notes.txt"]}
    return [
        {"name": "chat", "hosts": "gpu1:gpu2", "template": template, **behind_a_gateway, **vllm},
        {"name": "wide", "hosts": "gpu1:gpu2", "template": template, **on_two_hosts, **vllm},
        {"name": "small", "hosts": "gpu1", "template": custom(), "secrets": {"TOKEN": {"env": "TOKEN"}}}
        | in_a_container
        | keys,
    ]


def deploy_twice(project, lab, hosts, env):
    project.inventory(hosts[:2])
    project.write("notes.txt", "shipped")
    for version in (1, 2):
        project.playbook(*lab_services(lab.image("standin"), version))
        project.run("up", env={**KEYS, **env})


def catalogue_cases(templates):
    """Lists services that use each of these templates in each way of running it, by the name of the case."""
    ways = {
        "systemd": {},
        "compose": {"runtime": "compose"},
        "shipping": {"runtime": "compose", "files": ["../notes.txt"], "api_key": {"env": "KEY"}},
        "program": {"executable": "/opt/engine", "replicas": 2},
        "supervisor": {"runtime": "supervisor", "executable": "/opt/engine"},
    }
    return {
        f"{template} {way}": {"name": "chat", "hosts": "all", "template": template, **keys}
        for template in templates
        for way, keys in ways.items()
    }


def write_case(project, service):
    project.inventory({"gpu1": {"ansible_host": "192.0.2.1"}, "gpu2": {"ansible_host": "192.0.2.2"}})
    project.write("notes.txt", "shipped")
    project.playbook(service)


def example(playbook, top=CHECKOUT):
    """Returns the inventory and the path of one of the example playbooks."""
    inventory = "prod.yml" if playbook == "site.yml" else "cluster.yml"
    return str(top / "inventories" / inventory), str(top / "playbooks" / playbook)
