"""Writes imported services as the text of a playbook and its templates."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml

from infdeploy.documents.tree import Unsafe
from infdeploy.findings import Findings
from infdeploy.formats.placeholders import HOME_MARK
from infdeploy.importing.services.grouping import Imported, Jinja
from infdeploy.importing.unknowns import UNKNOWN, computed

_ADDRESS = (computed("HOST"), computed("PORT"))


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(Unsafe, lambda dumper, text: dumper.represent_scalar("!unsafe", str(text), '"'))


def as_yaml(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


class Writer:
    """Makes the `playbook` and the `templates`. `unknown` lists the variables that each service still needs."""

    def __init__(self, services: Sequence[Imported], local_folder: Path | None, findings: Findings) -> None:
        self._local_folder, self._findings = local_folder, findings
        self.unknown: dict[str, dict[str, None]] = {one.keys["name"]: {} for one in services}
        self.templates = {one.keys["template"]: self._template(one) for one in services}
        for one in services:
            self.templates |= {
                f"{one.keys['name']}/{path}": text for path, text in (one.servers[0].files or {}).items()
            }
        self.playbook = "\n".join(as_yaml([self._walk(one, one.keys, self._for_playbook)]) for one in services)

    def _template(self, service: Imported) -> str:
        if isinstance(service.template, str):
            return service.template
        return json.dumps(self._walk(service, service.template, _for_template), indent=2, ensure_ascii=False) + "\n"

    def _walk(self, service: Imported, value: object, word: Callable[[str], str], key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: self._walk(service, item, word, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self._walk(service, item, word) for item in value]
        if not isinstance(value, str) or isinstance(value, Jinja):
            return f"{value}" if isinstance(value, Jinja) else value
        names = [found[1] for found in UNKNOWN.finditer(value) if found[0] not in _ADDRESS]
        self.unknown[service.keys["name"]].update(dict.fromkeys(names))
        # In these two, a host expands `~/` by itself.
        value = (
            value.replace(HOME_MARK, "~", 1)
            if key in ("model", "executable") and value.startswith(HOME_MARK)
            else value
        )
        origin = service.servers[0].launch.origin
        if HOME_MARK in value:
            message = f"a path of {service.keys['name']} is under the home folder, which is taken to be {Path.home()}"
            self._findings.warn("guessed", message, "if the hosts' is another, import with -e HOME=/that/one", origin)
        if self._local_folder and self._local_folder != Path("/") and f"{self._local_folder}/" in value:
            message = f"a relative path of {service.keys['name']} is taken to start at {self._local_folder}"
            self._findings.warn("guessed", message, "correct it if the hosts have that elsewhere", origin)
        return word(value.replace(HOME_MARK, str(Path.home())))

    @staticmethod
    def _for_playbook(text: str) -> str:
        if not UNKNOWN.search(text):
            return Unsafe(_writable(text)) if "{{" in text or "{%" in text else _writable(text)
        literal = re.sub(r"\{(?=[{%#\udc10\udc12\udc13])", "{{ '{' }}", text)
        return _writable(UNKNOWN.sub(r"{{ \1 }}", literal))


def _for_template(text: str) -> str:
    return _writable(UNKNOWN.sub(r"${\1}", text.replace("${", "$${")))


def _writable(text: str) -> str:
    """Replaces the bytes that are no UTF-8, which a process's arguments may hold."""
    return text.encode("utf-8", "replace").decode()
