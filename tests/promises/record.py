"""Has the released commit write the fixtures beside this file. It needs the lab: python -m tests.promises.record"""

import gzip
import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.harness.hub import running_hub
from tests.harness.lab import Lab
from tests.promises import fleets
from tests.promises.support import CHECKOUT, RECORDED, Project, as_released

# Against the released commit's own modules.
PRINT_RELEASES = """
import json, sys
from infdeploy import BadInput, Fleet
from infdeploy.findings import Findings
from infdeploy.operations.offline import plan_offline
from infdeploy.planning.role_files import RoleFiles
from infdeploy.project.loading import load_project
try:
    project = load_project(Fleet(*sys.argv[1:]), findings := Findings())
    steps = plan_offline(project, RoleFiles(project.folders), findings)
    findings.raise_errors()
except BadInput:
    steps = []
print(json.dumps([[step.host, step.release.to_json()] for step in steps]))
"""


def record_interface(folder):
    env = {"PYTHONPATH": f"{as_released()['PYTHONPATH']}:{CHECKOUT}"}
    listed = Project(folder).execute([sys.executable, "-m", "tests.promises.interface", folder], env)
    assert listed.status == 0, listed.output
    (RECORDED / "interface.txt").write_text(listed.stdout)


def record_releases(folder):
    project, top = Project(folder), Path(as_released()["PYTHONPATH"]).parent

    def releases(*files):
        return project.execute([sys.executable, "-c", PRINT_RELEASES, *files], as_released()).json

    names = [one.name + "/inference.yaml" * one.is_dir() for one in sorted((top / "templates").iterdir())]
    recorded = {one.name: releases(*fleets.example(one.name, top)) for one in sorted((top / "playbooks").iterdir())}
    for case, service in fleets.catalogue_cases(names).items():
        fleets.write_case(project, service)
        recorded[case] = releases("prod.yml")
    accepted = {case: found for case, found in recorded.items() if found}
    (RECORDED / "releases.json.gz").write_bytes(gzip.compress(json.dumps(accepted, indent=1).encode(), mtime=0))


def record_hosts_and_lock(folder):
    with Lab() as lab:
        project, env = Project(folder, lab), {**fleets.KEYS, **as_released(), "LOGNAME": "operator"}
        fleets.deploy_twice(project, lab, lab.hosts, env)
        project.playbook(*fleets.lab_services(lab.image("standin"), 3))
        assert project.execute([sys.executable, "-c", fleets.CUT_SHORT, lab.ssh_config], env).status == -9
        for host in lab.hosts[:2]:
            copy = RECORDED / host.name
            shutil.rmtree(copy, ignore_errors=True)
            wanted = ["format.json", "history.jsonl", "replicas", "-type", "f", "-not", "-name", "reserve"]
            for name in host.run("env", "-C", "/var/lib/infdeploy", "find", *wanted).stdout.split():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (copy / name).write_text(host.run("cat", f"/var/lib/infdeploy/{name}").stdout)
        with running_hub(lab, folder / "hub", lab.operator_address) as hub:
            hub.publish("acme/chat")
            template, endpoint = {"engine": "vllm", "model": "acme/chat"}, {"HF_ENDPOINT": hub.url}
            pinned = {"template": template, "image": lab.image("standin"), "env": endpoint}
            project.playbook({"name": "chat", "hosts": "gpu1", **pinned})
            project.run("lock", env=env)
        shutil.copy(folder / "infdeploy.lock", RECORDED)


if __name__ == "__main__":
    RECORDED.mkdir(exist_ok=True)
    for record in (record_interface, record_releases, record_hosts_and_lock):
        if not sys.argv[1:] or record.__name__ in sys.argv:
            with tempfile.TemporaryDirectory() as scratch:
                record(Path(scratch))
