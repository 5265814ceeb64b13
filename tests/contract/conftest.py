import contextlib

import pytest

from tests.harness.project import Project, local_service, service
from tests.harness.simulation.contract import HostUnderContract
from tests.harness.simulation.faults import REBOOT_SECONDS
from tests.harness.simulation.fleets import new_world
from tests.harness.simulation.simulation import Simulation
from tests.harness.simulation.world import LOAD_SECONDS

_FAULT_FILE = "/opt/fault"


@pytest.fixture
def host(request):
    """The host that a test's `host` parameter names: simulated, local or lab."""
    with contextlib.closing(request.getfixturevalue(f"{request.param}_host")) as host:
        yield host


@pytest.fixture
def simulated_host(tmp_path):
    project = Project(tmp_path)
    project.inventory({"gpu1": None})
    with Simulation(new_world()) as simulation:

        def cut_power():
            simulation.faults.cut_power(simulation.world.hosts["gpu1"])
            simulation.clock.sleep(REBOOT_SECONDS + LOAD_SECONDS)

        yield HostUnderContract(project, service(), lambda: simulation.faults.sicken("gpu1", "hangs"), cut_power)


@pytest.fixture
def local_host(local):
    faults = local.folder / "fault"
    chat = local_service(env={"STANDIN_FAULT_FILE": str(faults)})
    return HostUnderContract(local, chat, lambda: faults.write_text("hang"))


@pytest.fixture
def lab_host(lab, hosts, project):
    chat, machine = service(env={"STANDIN_FAULT_FILE": _FAULT_FILE}), hosts[0]
    with lab.inside():
        yield HostUnderContract(project, chat, lambda: machine.write(_FAULT_FILE, "hang"), machine.power_cut)
