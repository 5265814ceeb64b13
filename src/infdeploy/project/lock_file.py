"""Reads and writes `infdeploy.lock`, which has the digest of each image and the commit of each model."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from infdeploy.documents.reading import read_document
from infdeploy.documents.schema import check
from infdeploy.findings import BadInput, Findings, Origin, bad_input

NAME, FORMAT = "infdeploy.lock", 1


@dataclass(frozen=True)
class Lock:
    """Holds the digests and commits that `infdeploy.lock` pins."""

    images: Mapping[str, str]
    models: Mapping[str, str]


def read_lock(folder: Path, findings: Findings) -> Lock | None:
    path = folder / NAME
    if not path.exists():
        return None
    document = read_document(path, findings)
    found = document.get("format") if isinstance(document, dict) else None
    if isinstance(found, int) and found > FORMAT:
        message = f"this lock has format {found}, and this infdeploy reads up to {FORMAT}"
        raise bad_input("lock-too-new", message, "upgrade infdeploy", document.origin_of("format"))
    fields = check(document, "lock", findings, origin=Origin(path, 1))
    if fields is None:
        raise BadInput(findings)
    return Lock(dict(fields.get("images", {})), dict(fields.get("models", {})))


def write_lock(folder: Path, lock: Lock) -> Path:
    content = {"format": FORMAT, "images": lock.images, "models": lock.models}
    # Most runs only read the lock, and are spared this import.
    from infdeploy.hostside.clients import write_text

    write_text(str(folder / NAME), json.dumps(content, indent=2, sort_keys=True) + "\n")
    return folder / NAME
