"""Puts off importing the standard modules that a short run loads but never uses.

Imports are most of a host's work in such a run, and these come with modules that it does need.
"""

from __future__ import annotations

import importlib
import sys
import threading
from types import ModuleType

SELDOM_USED = (
    # `http.client` imports these, for HTTPS, mail headers and URLs.
    *("ssl", "email.header", "random", "datetime", "calendar", "ipaddress"),
    # `shutil` and `subprocess` import these.
    *("bz2", "lzma", "locale"),
    # Our own modules import this, to write a command line.
    "shlex",
)

_stepping_aside = threading.Lock()


def put_off_imports() -> None:
    for name in SELDOM_USED:
        sys.modules.setdefault(name, _LazyModule(name))


class _LazyModule(ModuleType):
    """Stands in for a module, and imports it when one of its names is first read.

    `importlib.util.LazyLoader` would not do: a plain `import` statement makes it load, and it is not safe for threads
    before Python 3.12.
    """

    def __getattr__(self, attribute: str) -> object:
        with _stepping_aside:
            if sys.modules.get(self.__name__) is self:
                del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), attribute)
