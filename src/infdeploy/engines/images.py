"""Parses container image references."""

from __future__ import annotations

import re

_REFERENCE = re.compile(
    r"(?P<repository>(?:[A-Za-z0-9.-]+(?::\d+)?/)?[a-z0-9]+(?:[._/-]+[a-z0-9]+)*)"
    r"(?::(?P<tag>[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?"
)


def split_image(image: str) -> tuple[str, str | None, str | None] | None:
    """Returns an image's repository, tag and digest, or None if it is no reference. A registry's port is not a tag."""
    found = _REFERENCE.fullmatch(image)
    return (found["repository"], found["tag"], found["digest"]) if found else None


def last_name(image: str) -> str | None:
    """Returns the last part of an image's repository, which a mirror keeps."""
    parts = split_image(image)
    return parts[0].rpartition("/")[2] if parts else None
