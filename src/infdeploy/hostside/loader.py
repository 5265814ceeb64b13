"""Imports the rest of `hostside` from memory, and keeps it compiled for the next run. A host runs this first.

It is sent as text and run before its package exists, so it imports nothing of ours and as little else as it can.
"""

from __future__ import annotations

import binascii
import gc
import marshal
import os
import sys
import zlib
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Dict, Tuple

    # By a module's name: whether it is a package, whether it is compiled, and its content, compressed.
    Files = Dict[str, Tuple[bool, bool, bytes]]

WANTS_SOURCES = "infdeploy wants its sources"
SOURCES_MARK = b"#"


def bytecode_version() -> str:
    """Names the compiled form that this Python reads.

    Releases of one minor version of Python share their compiled form.
    """
    return f"{sys.implementation.cache_tag}.{sys.version_info.releaselevel}"


class Sources:
    """Is the importer of our modules. `Files` says how each one is held."""

    def __init__(self, digest: str, root: str | None) -> None:
        self._stamp, self._has_news = f"{digest} {sys.version}\n".encode(), False
        # Calls that arrived ahead of the sources.
        self.early: list[bytes] = []
        self._files = self._read(root) or self._receive()

    def keep(self, root: str) -> None:
        """Saves the compiled modules in the state folder, in runs that change the host.

        Losing this file costs only time.
        """
        if not self._has_news:
            return
        self._has_news, draft = False, f"{root}/.agent.{os.getpid()}"
        body = marshal.dumps(dict(self._files))
        try:
            with open(draft, "xb") as stream:
                stream.write(self._stamp + zlib.crc32(body).to_bytes(4, "big") + body)
            os.replace(draft, f"{root}/agent")
        except OSError:
            if os.path.lexists(draft):
                os.unlink(draft)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=self._files[name][0]) if name in self._files else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__file__ = module.__name__
        is_package, is_compiled, _ = self._files[name]
        content = self.get_data(name)
        if not is_compiled:
            content = marshal.dumps(compile(content, name, "exec", dont_inherit=True))
            self._files[name], self._has_news = (is_package, True, zlib.compress(content, 1)), True
        exec(marshal.loads(content), module.__dict__)

    def get_data(self, path: str) -> bytes:
        return zlib.decompress(self._files[path][2])

    def _read(self, root: str | None) -> Files | None:
        own = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        login = os.environ.get("SUDO_USER", "") if os.geteuid() == 0 else ""
        folder = os.path.expanduser(f"~{login}{root[1:]}" if root and root[0] == "~" else root or f"{own}/infdeploy")
        try:
            with open(f"{folder}/agent", "rb") as stream:
                found = os.fstat(stream.fileno())
                # It is about to be run, perhaps as root.
                if found.st_uid != os.geteuid() or found.st_mode & 0o022 or stream.readline() != self._stamp:
                    return None
                checksum, body = int.from_bytes(stream.read(4), "big"), stream.read()
        except OSError:
            return None
        files: Files | None = marshal.loads(body) if body and zlib.crc32(body) == checksum else None
        return files

    def _receive(self) -> Files:
        self._has_news = True
        print(f"\n{WANTS_SOURCES} {bytecode_version()}", flush=True)
        for line in sys.stdin.buffer:
            if line.startswith(SOURCES_MARK):
                files: Files = marshal.loads(binascii.a2b_base64(line[1:]))
                return files
            self.early.append(line)
        sys.exit(1)


def start(digest: str, root: str | None) -> None:
    # What is imported stays alive, so looking for cycles among it is wasted.
    gc.set_threshold(100_000)
    sources = Sources(digest, root)
    sys.meta_path.insert(0, sources)
    __import__("hostside.agent").agent.serve(sources)
