"""Writes an edit's files, and deploys what came before it in a new world."""

import pickle

from infdeploy.operations.up import up
from infdeploy.project.fleet import Fleet
from tests.harness.project import Project
from tests.harness.simulation.simulation import Simulation
from tests.harness.simulation.world import Host, World

_GPUS = {"gpu1": 2, "gpu2": 2, "gpu3": 2, "gpu4": 2, "edge1": 0, "edge2": 0}


def new_world():
    return World({name: Host(name, f"192.0.2.{at}", gpus) for at, (name, gpus) in enumerate(_GPUS.items(), 1)})


def write(folder, files, gateways):
    """Puts each service behind that many gateways. Files are read once, so a folder is never written again."""
    fronts = ",".join(["edge1", "edge2"][:gateways])
    project = Project(folder)
    project.inventory({name: files.variables.get(name) for name in _GPUS})
    project.playbook(
        *(
            {**service, "gateway": {"hosts": fronts, "port": 8080 + at}} if gateways else service
            for at, service in enumerate(files.services)
        )
    )
    return Fleet(folder / "inventories/prod.yml", folder / "playbooks/site.yml")


class Setting:
    """Is a fleet just before an edit is rolled out."""

    def __init__(self, folder, edit, gateways):
        self.edit, self.gateways, self.fleet = edit, gateways, write(folder / "now", edit.files, gateways)
        with Simulation(world := new_world()) as simulation:
            for at, files in enumerate(edit.earlier):
                assert simulation.run(up, write(folder / str(at), files, gateways)).ok, simulation.trace
        if edit.crashes_on:
            world.hosts[edit.crashes_on].crashing_versions.add("2")
        self._world = pickle.dumps(world)

    def simulation(self, seed=0, faults=()):
        """Returns a simulation of a fresh copy of the world."""
        return Simulation(pickle.loads(self._world), seed, faults)
