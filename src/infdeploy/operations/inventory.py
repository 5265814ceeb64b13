"""`inventory` lists the hosts and their variables, as Ansible does."""

from __future__ import annotations

from typing import Any

from infdeploy.findings import Findings
from infdeploy.inventory import load_inventory
from infdeploy.project import places
from infdeploy.project.fleet import Fleet
from infdeploy.project.loading import find_inventories


def list_inventory(fleet: Fleet, host: str | None = None, findings: Findings | None = None) -> dict[str, Any]:
    """Returns what `ansible-inventory --list` gives, or `--host`. Warnings go to `findings`."""
    findings = Findings() if findings is None else findings
    playbook = places.find_given(fleet.playbook, "playbooks", "playbook") if fleet.playbook else None
    inventory = load_inventory(find_inventories(fleet), findings, playbook_folder=playbook and playbook.parent)
    findings.raise_errors()
    return inventory.host_listing(host) if host else inventory.listing()
