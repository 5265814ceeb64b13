"""Has the user's own `ansible-inventory` run an inventory script or plugin, and takes its hosts and groups."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from infdeploy.documents.reading import parse_document
from infdeploy.documents.tree import Items, Sealed, Table, Vaulted
from infdeploy.findings import BadInput, Finding, Findings, Origin, bad_input
from infdeploy.inventory.draft import Draft

_PROGRAM = "ansible-inventory"
_TIMEOUT, _LINES_SHOWN = 300, 8
_SETTINGS = {
    # We read group_vars and host_vars ourselves, so that what is encrypted there stays known as such.
    "ANSIBLE_VARS_ENABLED": ",",
    # Otherwise a script that fails is a warning, and an inventory without its hosts.
    "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true",
    "ANSIBLE_ASK_VAULT_PASS": "false",
    # Ansible refuses to start in a locale that is not UTF-8.
    "LC_ALL": "C.UTF-8",
}


class DynamicSources:
    """Runs each dynamic source of one run once."""

    def __init__(self, vault_password_files: Sequence[str | Path], vault_password: str | None) -> None:
        self._password_files, self._password = vault_password_files, vault_password
        self._listings: dict[tuple[Path, ...], Table] = {}

    def read(self, path: Path, earlier: Sequence[Path], draft: Draft) -> None:
        """Adds what this source lists to the draft. `earlier` are the sources that it builds on."""
        sources, origin = (*earlier, path), Origin(path)
        if sources not in self._listings:
            self._listings[sources] = _placed(parse_document(self._run(sources), path, Findings()), origin)
        listing = self._listings[sources]
        # The listing is sorted by name. The order of the groups, and so of the hosts, is that of `all`'s children.
        groups = {"all": listing["all"]} | {name: body for name, body in listing.items() if name != "_meta"}
        host_variables = listing.get("_meta", {}).get("hostvars", {})
        for name, body in groups.items():
            draft.add_group(name, origin)
            for host in body.get("hosts", ()):
                known = draft.hosts[host].variables if earlier and host in draft.hosts else Table()
                draft.add_hosts(host, name, _news(host_variables.get(host, Table()), known), origin)
            for child in body.get("children", ()):
                draft.add_group(child, origin)
                if name != "all":
                    draft.add_child(name, child, origin)
            known = draft.groups[name].variables if earlier else Table()
            for key, value in _news(body.get("vars", Table()), known).items():
                draft.set_group_variable(name, key, value, origin, None)

    def _run(self, sources: Sequence[Path]) -> str:
        origin = Origin(sources[-1])
        program = shutil.which(_PROGRAM) or shutil.which(_PROGRAM, path=os.path.dirname(sys.executable))
        if not program:
            raise bad_input("dynamic-inventory", f"--dynamic needs {_PROGRAM}", "install ansible-core", origin)
        argv = [program, "--list", "--export", *(f"--inventory={os.path.abspath(one)}" for one in sources)]
        password_files = [*self._password_files, *(["/dev/stdin"] if self._password else [])]
        argv += [f"--vault-password-file={one}" for one in password_files]
        try:
            done = subprocess.run(
                argv,
                input=self._password or "",
                capture_output=True,
                env=os.environ | _SETTINGS,
                timeout=_TIMEOUT,
                encoding="utf-8",
                errors="replace",
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise bad_input("dynamic-inventory", f"cannot run {_PROGRAM}: {error}", "try it by hand", origin) from None
        if done.returncode:
            said = tuple(filter(str.strip, done.stderr.splitlines()))[-_LINES_SHOWN:]
            message, fix = f"{_PROGRAM} could not read this source", f"try `{_PROGRAM} --list -i` on it"
            raise BadInput([Finding("error", "dynamic-inventory", message, fix, origin, said)])
        return done.stdout


def _news(listed: Table, known: Table) -> Table:
    """Returns the variables that are not merely an earlier source's, which keep their lines and their encryption."""
    news = Table(listed.origin)
    for name, value in listed.items():
        if name not in known or (known[name] != value and not isinstance(known[name], Sealed | Vaulted)):
            news.put(name, value, listed.origin)
    return news


def _placed(value: object, origin: Origin) -> Any:
    """Returns a copy that stands at `origin`, since the listing's lines are no file's."""
    if isinstance(value, Table):
        table = Table(origin)
        table.update({key: _placed(item, origin) for key, item in value.items()})
        return table
    if isinstance(value, Items):
        items = Items(origin)
        items.extend(_placed(item, origin) for item in value)
        return items
    return value
