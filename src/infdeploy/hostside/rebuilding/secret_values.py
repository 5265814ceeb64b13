"""Reads a replica's secrets back from its process, and from the private files that it was started with."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from typing import TYPE_CHECKING

from ..containers import docker
from ..runtimes import runner_for
from ..shared.layout import API_KEY, Layout
from ..shared.wire import HostError
from ..unmanaged.find import environment_of
from .remains import texts

if TYPE_CHECKING:
    from ..shared.shapes.records import StoredRelease

_QUOTED_LINE = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"\n')
_SHELL_LINE = re.compile(r"""export (\w+)=((?:'[^']*'|"'"|[^\s'"])+)\n""")


def secrets_in_use(layout: Layout, release: StoredRelease) -> dict[str, str]:
    """Returns those of a release's secrets that can still be found."""
    # Some engines write their process's title over its variables, so the file has to fill in.
    variables = {**variables_in_file(layout, release["name"], release["runtime"]), **_of_process(layout, release)}
    found = {name: variables.get(name) for name in release["secrets"]}
    route = release["api_key"] or {}
    if "env" in route:
        found[API_KEY] = variables.get(route["env"])
    elif "config_key" in route:
        line = key_line(layout, release["name"], route["config_key"], release.get("config") is not None)
        found[API_KEY] = json.loads(f'"{line["key"]}"') if line else None
    return {name: value for name, value in found.items() if value}


def variables_in_file(layout: Layout, name: str, runtime: str) -> dict[str, str]:
    """Reads `secrets.env`. A value that is cut short is left out."""
    text = "".join(texts([layout.secrets_file(name)]).values())
    line, found, at = _SHELL_LINE if runtime == "supervisor" else _QUOTED_LINE, {}, 0
    # Line by line from the start, since a value may hold what looks like another line.
    while matched := line.match(text, at):
        found[matched[1]], at = _unescaped(matched[2], runtime), matched.end()
    return found


def key_line(layout: Layout, name: str, config_key: str, is_whole_config: bool) -> re.Match[str] | None:
    """Finds the API key in a key file. The group `line` is all of its line, and `key` is the key, still escaped."""
    text = "".join(texts([layout.key_file(name, is_whole_config)]).values())
    table, _, setting = config_key.rpartition(".")
    before, start = (f"\n[{table}]\n", f"{setting} = ") if is_whole_config else ("", f"{config_key}: ")
    return re.search(rf'{re.escape(before)}(?P<line>{re.escape(start)}"(?P<key>(?:[^"\\]|\\.)*)"\n)', text)


def _unescaped(text: str, runtime: str) -> str:
    if runtime == "supervisor":
        return shlex.split(text)[0]
    if runtime == "compose":
        return re.sub(r"\\(.)", lambda found: {"n": "\n", "r": "\r"}.get(found[1], found[1]), text).replace("$$", "$")
    return re.sub(r"\\(.)", r"\1", text)


def _of_process(layout: Layout, release: StoredRelease) -> dict[str, str]:
    with contextlib.suppress(HostError):
        status = runner_for(layout, release).status()
        if status.running and release["image"]:
            container = docker.container(release["name"])
            entries = (container["Config"].get("Env") or ()) if container else ()
            return dict(entry.split("=", 1) for entry in entries if "=" in entry)
        if status.running and status.pid:
            return environment_of(status.pid)
    return {}
