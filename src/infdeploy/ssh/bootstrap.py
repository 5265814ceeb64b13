"""Builds the command that starts `hostside` on a host, and the code that follows it down the channel."""

from __future__ import annotations

import base64
import functools
import hashlib
import io
import marshal
import threading
import zlib
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import NamedTuple

from infdeploy import hostside
from infdeploy.hostside.loader import SOURCES_MARK, bytecode_version
from infdeploy.project.model.host import Login

READY = "infdeploy is ready"
SUDO_PROMPT = "infdeploy-sudo-password:"

# No single quote, backslash or `!`: any login shell has to leave this as it is.
_FIRST_LINE = (
    f'import sys,binascii;print("{READY}",flush=True);'
    'sys.version_info<(3,8) and sys.exit("infdeploy needs Python 3.8 or newer, and this is "+sys.version.split()[0]);'
    "exec(binascii.a2b_base64(sys.stdin.buffer.readline()))"
)
# The newest that Python 3.8 reads.
_MARSHAL_VERSION = 4
# Every host's thread asks at the same moment, and one is enough to do the work.
_preparing = threading.Lock()


def command(login: Login, sudo: bool) -> list[str]:
    # UTF-8, since the login's locale may be one that cannot hold the files' text.
    python = [*login.python, "-I", "-S", "-Xutf8", "-c", _FIRST_LINE]
    if not sudo:
        return python
    asking = ["-S", "-p", SUDO_PROMPT] if login.become_password.value else ["-n"]
    return ["sudo", *asking, "-H", "-u", login.become_user, "--", *python]


def loader(root: str | None) -> bytes:
    """Returns the line that carries the loader, which asks for `sources` unless the state folder has them."""
    with _preparing:
        files, version = _files()
    return base64.b64encode(files["hostside.loader"].text + f"\nstart({version!r}, {root!r})\n".encode()) + b"\n"


def sources(hosts_bytecode: str) -> bytes:
    """Returns the line that carries all of `hostside`. It is compiled already if the host's Python is like ours."""
    with _preparing:
        return _packed(hosts_bytecode == bytecode_version())


def digest() -> str:
    """Names this version of `hostside`."""
    with _preparing:
        return _files()[1]


@functools.cache
def watchdog_archive() -> str:
    """Returns `hostside` as a zip file in Base64, which any Python runs as the watchdog."""
    import zipfile

    packed, above = io.BytesIO(), Path(hostside.__file__).parents[1]
    with _preparing, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", "import sys\nfrom hostside.watchdog.main import main\nmain(sys.argv[1])\n")
        for path, text in _files()[0].values():
            archive.writestr(path.relative_to(above).as_posix(), text)
    return base64.b64encode(packed.getvalue()).decode()


class _File(NamedTuple):
    path: Path
    text: bytes


@functools.cache
def _packed(is_compiled: bool) -> bytes:
    packed = {}
    for name, (path, content) in _files()[0].items():
        is_code = is_compiled and path.suffix == ".py"
        content = marshal.dumps(SourceFileLoader(name, str(path)).get_code(name)) if is_code else content
        packed[name] = path.name == "__init__.py", is_code, zlib.compress(content)
    return SOURCES_MARK + base64.b64encode(marshal.dumps(packed, _MARSHAL_VERSION)) + b"\n"


@functools.cache
def _files() -> tuple[dict[str, _File], str]:
    folder = Path(hostside.__file__).parent
    paths = {path.name: path for path in folder.rglob("*.ini")}
    for path in folder.rglob("*.py"):
        parts = path.parts[len(folder.parts) - 1 :]
        paths[".".join(parts).removesuffix(".py").removesuffix(".__init__")] = path
    files = {name: _File(path, path.read_bytes()) for name, path in sorted(paths.items())}
    return files, hashlib.sha256(b"\0".join(name.encode() + one.text for name, one in files.items())).hexdigest()
