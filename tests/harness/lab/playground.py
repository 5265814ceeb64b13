"""A lab that stays up, for a person to try infdeploy on. The checkout's .lab folder points at it."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from tests.harness.lab import cleanup
from tests.harness.lab.commands import LabError
from tests.harness.lab.host_files import MODEL_PATH
from tests.harness.lab.lab import Lab, operator_environment
from tests.harness.lab.network import Network

FOLDER = Path(__file__).parents[3] / ".lab"
INVENTORY = FOLDER / "inventory.yml"
LINK = FOLDER / "running"

USAGE = """\
The lab is up: gpu1, gpu2 and gpu3. Only commands in its network reach them, and nothing there reaches out.

  {lab} run infdeploy up -i {inventory}
  {lab} run ssh -F {ssh_config} deploy@gpu1
  {lab} shell
  {lab} down"""


def up():
    if not _network():
        down()
        with Lab() as lab:
            FOLDER.mkdir()
            LINK.symlink_to(lab.folder)
            _write_inventory(lab)
            lab.keep()
    python = shlex.quote(os.path.relpath(sys.executable))
    paths = {"inventory": os.path.relpath(INVENTORY), "ssh_config": os.path.relpath(LINK / "ssh_config")}
    print(USAGE.format(lab=f"{python} -m tests.harness.lab", **paths))


def down():
    if LINK.is_symlink():
        cleanup.remove(LINK.readlink())
    shutil.rmtree(FOLDER, ignore_errors=True)


def enter(argv):
    network = _network()
    if not network:
        raise LabError("no lab is up; start one with `make lab`")
    command = network.command(*argv)
    os.execvpe(command[0], command, operator_environment())


def _network():
    return Network.find(cleanup.cgroup_of(LINK.readlink())) if LINK.is_symlink() else None


def _write_inventory(lab):
    import yaml

    custom = {"base_command": "llama-server", "args": ["--host ${HOST}", "--port ${PORT}"]}
    service = {"name": "chat", "template": {"engine": "custom", "model": MODEL_PATH, "custom": custom}}
    everything = {
        "hosts": {host.name: {"ansible_host": host.address} for host in lab.hosts},
        "vars": {
            "ansible_user": "deploy",
            "ansible_become": True,
            "ansible_ssh_common_args": shlex.join(["-F", str(lab.ssh_config)]),
            "infdeploy_services": [service],
        },
    }
    INVENTORY.write_text(yaml.safe_dump({"all": everything}, sort_keys=False))
