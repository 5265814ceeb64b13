"""Plans against made-up facts, and carries plans out on them."""

from dataclasses import replace

from infdeploy.findings import Findings
from infdeploy.planning.facts.host import Deployed, Gpu, assume
from infdeploy.planning.plan import make_plan
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import load_project


def h100s(count=8, **changes):
    """`changes` maps a field to its values by index."""
    gpus = [Gpu(index, "NVIDIA H100 80GB HBM3", 81559, 81080, 9.0) for index in range(count)]
    for field, values in changes.items():
        gpus = [replace(gpu, **{field: values[gpu.index]}) if gpu.index in values else gpu for gpu in gpus]
    return tuple(gpus)


class PaperFleet:
    def __init__(self, project, hosts=1):
        self.project = project
        self.facts = {f"gpu{number}": {"gpus": h100s()} for number in range(1, hosts + 1)}
        self.replicas = {name: {} for name in self.facts}
        project.inventory(dict.fromkeys(self.facts))

    def plan(self, *services, prune=False, adjust=None, **selection):
        self.project.playbook(*services)
        findings = Findings()
        loaded = load_project(Fleet("prod.yml", **selection), findings, prune)
        if adjust:
            loaded = replace(loaded, hosts={name: adjust(host) for name, host in loaded.hosts.items()})
        facts = {
            name: replace(assume(host)[0], replicas=tuple(self.replicas[name].values()), **self.facts[name])
            for name, host in loaded.hosts.items()
            if name in self.facts
        }
        steps = make_plan(loaded, facts, RoleFiles(loaded.folders), {}, findings)
        self.errors = [finding for finding in findings if finding.severity == "error"]
        self.warnings = [finding.code for finding in findings if finding.severity == "warning"]
        return steps

    def up(self, *services, **options):
        steps = self.plan(*services, **options)
        assert not self.errors
        for step in steps:
            replicas, release = self.replicas[step.host], step.release
            if release:
                identity = (step.name, step.service, release.namespace, step.slot, "playbooks/site.yml")
                replicas[step.name] = Deployed(*identity, release, running=True, answering=True)
            elif step.action == "pause":
                replicas[step.name] = replace(replicas[step.name], running=False, starts_at_boot=False)
            else:
                del replicas[step.name]
        return steps

    def layout(self):
        return {
            f"{host}/{name.removeprefix('infdeploy-')}": list(replica.release.gpus)
            for host, replicas in self.replicas.items()
            for name, replica in replicas.items()
        }


def actions(steps):
    return {f"{step.host}/{step.service}-{step.slot}": step.action for step in steps if step.action != "none"}
