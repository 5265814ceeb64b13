"""Packs a service's `files` into a bundle, which is named by its content and sent to hosts."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

from infdeploy.documents.tree import Items, Table
from infdeploy.findings import Origin, bad_input, display_path
from infdeploy.project.places import beside

LARGEST_BUNDLE = 256 << 20
_NOT_SHIPPED = ("__pycache__", ".git", ".DS_Store")


@dataclass(frozen=True)
class Bundle:
    """Holds a service's `files`, ready to be sent to hosts."""

    # Each file's name, with its content and whether it is executable.
    entries: Mapping[str, tuple[bytes, bool]] = field(repr=False)

    @cached_property
    def digest(self) -> str:
        listing = [(name, hashlib.sha256(data).hexdigest(), runs) for name, (data, runs) in self.entries.items()]
        return hashlib.sha256(ascii(sorted(listing)).encode()).hexdigest()[:16]

    @cached_property
    def archive(self) -> str:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, (data, executable) in self.entries.items():
                entry = zipfile.ZipInfo(name)
                entry.external_attr = (0o755 if executable else 0o644) << 16
                archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
        return base64.b64encode(buffer.getvalue()).decode()


def listed_files(files: Table | Items) -> tuple[tuple[str, Path, Origin], ...]:
    """Returns each entry's name on the host, its local path, and where it was written."""
    if isinstance(files, Table):
        return tuple((name, beside(files.origin_of(name), path), files.origin_of(name)) for name, path in files.items())
    paths = [(beside(files.origin_of(index), path), files.origin_of(index)) for index, path in enumerate(files)]
    return tuple((path.name, path, origin) for path, origin in paths)


def read_bundle(listed: tuple[tuple[str, Path, Origin], ...]) -> Bundle:
    entries: dict[str, tuple[bytes, bool]] = {}
    room = LARGEST_BUNDLE
    for name, path, origin in listed:
        target = PurePosixPath(name)
        if target.is_absolute() or ".." in target.parts or not target.parts:
            raise bad_input("bad-file", f'"{name}" is outside the working folder', "use a relative name", origin)
        try:
            for file in _walk(path):
                shipped = target / file.relative_to(path)
                if str(shipped) in entries:
                    fix = "write `files` as a mapping, with a name for each"
                    raise bad_input("bad-file", f'two files would be named "{shipped}"', fix, origin)
                room -= file.stat().st_size
                if room < 0:
                    message = f"`files` is larger than {LARGEST_BUNDLE >> 20} MiB"
                    raise bad_input("bad-file", message, "put large files on the hosts and name their path", origin)
                entries[str(shipped)] = file.read_bytes(), bool(file.stat().st_mode & 0o100)
        except OSError as error:
            message = f"cannot ship {display_path(Path(error.filename or path))}: {error.strerror}"
            raise bad_input("bad-file", message, "give a path relative to this file", origin) from None
    return Bundle(entries)


def _walk(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for name in sorted(set(os.listdir(path)).difference(_NOT_SHIPPED)):
            yield from _walk(path / name)
    elif path.is_file() or not path.exists():
        yield path
