"""The command that starts `hostside` on a host, and the code that follows it down the channel."""

from __future__ import annotations

import base64
import functools
import json
import zlib
from pathlib import Path

from infdeploy import hostside
from infdeploy.project.model import Login

READY = "infdeploy is ready"
SUDO_PROMPT = "infdeploy-sudo-password:"

# No single quote, backslash or `!`: any login shell has to leave this as it is.
_FIRST_LINE = (
    f'import sys,zlib,base64;print("{READY}",flush=True);'
    'sys.version_info<(3,8) and sys.exit("infdeploy needs Python 3.8 or newer, and this is "+sys.version.split()[0]);'
    "exec(zlib.decompress(base64.b64decode(sys.stdin.buffer.readline())))"
)

_IMPORTER = """
import importlib.util, json, sys

class Sources:
    def __init__(self, files):
        self.files = files

    def find_spec(self, name, path=None, target=None):
        if name in self.files:
            return importlib.util.spec_from_loader(name, self, is_package=self.files[name][0])

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        exec(compile(self.files[module.__name__][1], module.__name__, "exec"), module.__dict__)

sys.meta_path.insert(0, Sources(json.loads({files!r})))
import hostside.agent
hostside.agent.serve()
"""


def command(login: Login, sudo: bool) -> list[str]:
    python = [*login.python, "-I", "-c", _FIRST_LINE]
    if not sudo:
        return python
    asking = ["-S", "-p", SUDO_PROMPT] if login.become_password.value else ["-n"]
    return ["sudo", *asking, "-H", "-u", login.become_user, "--", *python]


@functools.cache
def program() -> bytes:
    folder = Path(hostside.__file__).parent
    files = {}
    for path in sorted(folder.rglob("*.py")):
        is_package = path.name == "__init__.py"
        parts = (path.parent if is_package else path.with_suffix("")).relative_to(folder.parent).parts
        files[".".join(parts)] = is_package, path.read_text(encoding="utf-8")
    return base64.b64encode(zlib.compress(_IMPORTER.format(files=json.dumps(files)).encode())) + b"\n"
