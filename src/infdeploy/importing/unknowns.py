"""Values that a file does not hold. They travel inside text, between marks that no file can contain."""

from __future__ import annotations

import re

_UNSET, _COMPUTED, _END = "\udc10", "\udc12", "\udc11"
UNKNOWN = re.compile(f"[{_UNSET}{_COMPUTED}](\\w+){_END}")


def unset(name: str) -> str:
    """A variable that nothing sets. A test on it is decided as for an empty one."""
    return f"{_UNSET}{name}{_END}"


def computed(name: str) -> str:
    """What only running something would tell."""
    return _COMPUTED + re.sub(r"\W", "_", name, flags=re.ASCII) + _END


def is_computed(text: str) -> bool:
    return _COMPUTED in text


def without_unset(text: str) -> str:
    return re.sub(f"{_UNSET}\\w+{_END}", "", text)


def named_after(variable: str, value: str) -> str:
    """After `TP=$(...)` or `MODEL=$1`, the variable's name is the better one to ask for."""
    found = UNKNOWN.fullmatch(value)
    return f"{value[0]}{variable}{_END}" if found and re.match("OUTPUT_OF_|ARGUMENT_", found[1]) else value


def shown(text: str) -> str:
    return UNKNOWN.sub(r"${\1}", text)
