"""Converts variables to JSON as `ansible-inventory` does."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from typing import Any

from infdeploy.documents.tree import Sealed, Unsafe, Vaulted
from infdeploy.hostside.shared.likely_secrets import MASK

# Ansible sets these itself, and leaves them out of a listing even where an inventory writes them.
_RESERVED = {
    "ansible_async_path",
    "ansible_collection_name",
    "ansible_config_file",
    "ansible_dependent_role_names",
    "ansible_diff_mode",
    "ansible_facts",
    "ansible_forks",
    "ansible_inventory_sources",
    "ansible_limit",
    "ansible_play_batch",
    "ansible_play_hosts",
    "ansible_play_hosts_all",
    "ansible_play_role_names",
    "ansible_playbook_python",
    "ansible_role_name",
    "ansible_role_names",
    "ansible_run_tags",
    "ansible_skip_tags",
    "ansible_verbosity",
    "ansible_version",
    "group_names",
    "groups",
    "hostvars",
    "inventory_dir",
    "inventory_file",
    "inventory_hostname",
    "inventory_hostname_short",
    "play_hosts",
    "playbook_dir",
    "role_name",
    "role_names",
    "role_path",
    "role_uuid",
}


def listed_variables(variables: Mapping[str, object], *, mark_unsafe: bool) -> dict[str, Any]:
    return {name: _as_json(value, mark_unsafe) for name, value in variables.items() if name not in _RESERVED}


def _as_json(value: object, mark_unsafe: bool) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(entry, mark_unsafe) for key, entry in value.items()}
    if isinstance(value, list):
        return [_as_json(item, mark_unsafe) for item in value]
    if isinstance(value, Unsafe):
        return {"__ansible_unsafe": str(value)} if mark_unsafe else str(value)
    if isinstance(value, Sealed):
        return MASK
    if isinstance(value, Vaulted):
        return {"__ansible_vault": value.ciphertext}
    return value.isoformat() if isinstance(value, datetime.date) else value
