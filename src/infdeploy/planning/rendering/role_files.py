"""Renders the roles' Jinja files. A project's `roles/` comes first, and can extend `builtin/...`."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from jinja2 import ChoiceLoader, FileSystemLoader, PrefixLoader, StrictUndefined, TemplateSyntaxError
from jinja2.sandbox import SandboxedEnvironment

from infdeploy.findings import Origin, bad_input
from infdeploy.hostside.shared import escaping
from infdeploy.hostside.shared.layout import Layout
from infdeploy.planning.rendering.compiled_roles import CompiledRoles
from infdeploy.resources import data_folder

_ESCAPERS: dict[str, Callable[[str], str]] = {
    "unit_text": escaping.unit_text,
    "unit_word": escaping.unit_word,
    "unit_argument": escaping.unit_argument,
    "compose_value": escaping.compose_value,
    "haproxy_word": escaping.haproxy_word,
    "shell_word": escaping.shell_word,
    "supervisor_text": escaping.supervisor_text,
}


class RoleFiles:
    def __init__(self, project_folders: Sequence[Path]) -> None:
        builtin = FileSystemLoader(data_folder("roles"))
        own = FileSystemLoader([folder / "roles" for folder in project_folders], encoding="utf-8-sig")
        self._jinja = SandboxedEnvironment(
            loader=ChoiceLoader([PrefixLoader({"builtin": builtin}), own, builtin]),
            undefined=StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
            auto_reload=False,
            # Jinja applies a filter to a constant while it compiles.
            bytecode_cache=CompiledRoles([Path(__file__), Path(escaping.__file__)]),
        )
        self._jinja.filters.update(_ESCAPERS, lines=_lines)

    def render(self, name: str, context: Mapping[str, object]) -> str:
        try:
            return self._jinja.get_template(name).render(context)
        except Exception as error:  # A project's template can raise anything.
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(".j2")]
            origin = Origin(Path(frames[-1].filename), frames[-1].lineno) if frames else Origin()
            cause = error.message if isinstance(error, TemplateSyntaxError) else error
            fix = "correct the role's file, or delete it to use the built-in one"
            raise bad_input("bad-role-file", f"cannot render {name}: {cause}", fix, origin) from None


def runtime_sources(layout: Layout, name: str, runtime: str) -> dict[str, str]:
    """Returns the files that a runtime needs on a host, each with the role's file that it is rendered from."""
    return {
        "systemd": {layout.unit(name): "unit.service.j2"},
        "compose": {layout.stack(name): "compose.yaml.j2"},
        "supervisor": {layout.launcher(name): "run.sh.j2", layout.program(name): "program.conf.j2"},
    }[runtime]


def _lines(words: Iterable[str], escaper: str) -> list[str]:
    """Escapes a command's words, and puts each flag on a line with its values, so that diffs are easy to read."""
    lines: list[str] = []
    for word in words:
        if word.startswith("-") or not lines:
            lines.append(_ESCAPERS[escaper](word))
        else:
            lines[-1] += " " + _ESCAPERS[escaper](word)
    return lines
