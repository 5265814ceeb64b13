"""Joins a run's options with `ansible.cfg`, and reads the inventory and its hosts as those say."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from infdeploy import inventory as inventories
from infdeploy.documents.tree import Table
from infdeploy.findings import NOWHERE, Findings, bad_input
from infdeploy.inventory.dynamic import DynamicSources
from infdeploy.project import places
from infdeploy.project.ansible.config import read_ansible_config
from infdeploy.project.ansible.vault_passwords import open_vault
from infdeploy.project.extra_vars import read_extra_vars
from infdeploy.project.fleet import Fleet
from infdeploy.project.hosts import LoginDefaults, read_host
from infdeploy.project.model.host import Host
from infdeploy.project.variables import Scope, Variables


class Repository:
    """Holds what one run has that Ansible would have too: sources, vault, `-e` and the defaults of a login."""

    def __init__(self, fleet: Fleet, findings: Findings, runs_nothing: bool = False) -> None:
        self._findings, self._config = findings, read_ansible_config(findings)
        self.vault = open_vault(fleet, self._config, runs_nothing)
        self.extra_vars = read_extra_vars(fleet.extra_vars, findings, self.vault)
        self.sources = self._find_sources(fleet)
        self.playbook = places.find_given(fleet.playbook, "playbooks", "playbook") if fleet.playbook else None
        self._dynamic = DynamicSources(fleet.vault_password_files, fleet.vault_password) if fleet.dynamic else None
        self._login_defaults = LoginDefaults(self._config.host_variables(findings), _from_options(fleet))

    def load_inventory(self) -> inventories.Inventory:
        """Loads the inventory, with the variables beside the playbook if one is known by now."""
        return self._load(self.sources, self._findings, self._dynamic)

    def load_other_inventory(self, sources: Sequence[Path]) -> inventories.Inventory:
        """Loads as much of another inventory as can be read without running anything."""
        return self._load(sources, Findings(), None)

    def variables_of(self, entry: inventories.Host, inventory: inventories.Inventory) -> Variables:
        scope = Scope(inventory, self.playbook.parent if self.playbook else Path(), self.vault)
        return Variables(scope, entry.name, entry.variables, self.extra_vars)

    def read_host(self, entry: inventories.Host, variables: Variables) -> Host | None:
        return read_host(entry, variables, self._login_defaults, self._findings)

    def _load(
        self, sources: Sequence[Path], findings: Findings, dynamic: DynamicSources | None
    ) -> inventories.Inventory:
        folder = self.playbook.parent if self.playbook else None
        return inventories.load_inventory(sources, findings, playbook_folder=folder, vault=self.vault, dynamic=dynamic)

    def _find_sources(self, fleet: Fleet) -> list[Path]:
        given = [fleet.inventory] if isinstance(fleet.inventory, str | Path) else fleet.inventory
        if given:
            # As in Ansible, a name with a comma is a list of hosts.
            return [
                Path(one) if "," in str(one) else places.find_given(one, "inventories", "inventory") for one in given
            ]
        configured = [self._config.path("inventory", one) for one in self._config.listed("inventory")]
        if not configured:
            fix = "name one with -i, such as -i prod.yml, or as `inventory` in ansible.cfg"
            raise bad_input("no-inventory", "no inventory was given", fix)
        for path in (path for path in configured if not os.path.exists(path)):
            origin = self._config.settings.origin_of("inventory")
            raise bad_input(
                "no-such-file", f'there is no inventory "{path}"', "correct it, or name one with -i", origin
            )
        return configured


def _from_options(fleet: Fleet) -> Table:
    variables = Table()
    if fleet.user:
        variables.put("ansible_user", fleet.user, NOWHERE)
    if fleet.private_key:
        variables.put("ansible_ssh_private_key_file", str(fleet.private_key), NOWHERE)
    return variables
