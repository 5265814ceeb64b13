"""Finds how the files on a host differ from a release. No secret leaves this module."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from typing import TYPE_CHECKING, Callable, Iterable, Iterator, Mapping

from ..shared.likely_secrets import MASK, mask_likely_secrets
from ..system import disk

if TYPE_CHECKING:
    from ..shared.shapes.facts import SeenDeviation


_LARGEST_FILE = 1 << 18
# As a gateway has them. A weak key could be found from one.
_KEY_DIGEST = r"\b[0-9A-F]{64}\b"
_VARIABLE = r"(export )?[A-Z_][A-Z0-9_]*=(?=[^=])|api-key:"

Redact = Callable[[str], str]


def deviation(kind: str, subject: str, expected: str, actual: str, diff: str = "") -> SeenDeviation:
    return {"kind": kind, "subject": subject, "expected": expected, "actual": actual, "diff": diff}


def of_files(files: Mapping[str, disk.File], redact: Redact) -> Iterator[SeenDeviation]:
    for path, file in sorted(files.items()):
        if disk.is_intact(path, file) or os.path.realpath(path) == os.devnull:
            continue
        found = _read(path)
        if found is None:
            yield deviation("deleted", path, "present", "deleted" if not os.path.exists(path) else "unreadable")
            continue
        if found != file.content:
            yield deviation("edited", path, "as deployed", "edited", _diff(path, file.content, found, redact))
        mode = stat.S_IMODE(os.stat(path).st_mode)
        if mode != file.mode:
            yield deviation("permissions", path, f"mode {file.mode:04o}", f"mode {mode:04o}")


def of_overrides(paths: Iterable[str], redact: Redact) -> Iterator[SeenDeviation]:
    for path in paths:
        yield deviation("override", path, "no such file", "present", _diff(path, "", _read(path) or "", redact))


def _read(path: str) -> str | None:
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        return stream.read(_LARGEST_FILE).decode("utf-8", "replace")
    return None


def _diff(path: str, expected: str, actual: str, redact: Redact) -> str:
    """Compares two texts and then masks the result, so that a changed secret shows as a changed line."""
    import difflib

    holds_only_secrets = path.endswith(("secrets.env", "key.yaml", ".pem"))
    before, after = (text.split("\n") if text else [] for text in (expected, actual))
    shown = []
    for number, line in enumerate(difflib.unified_diff(before, after, f"{path} (deployed)", path, lineterm="", n=2)):
        if number < 2 or line.startswith("@@") or not line[1:].strip():
            shown.append(line)
        elif holds_only_secrets:
            name = re.match(_VARIABLE, line[1:])
            shown.append(f"{line[0]}{name[0] if name else ''}{MASK}")
        else:
            shown.append(line[0] + re.sub(_KEY_DIGEST, MASK, redact(line[1:])))
    return mask_likely_secrets("".join(f"{line}\n" for line in shown))
