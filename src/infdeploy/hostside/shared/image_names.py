"""Reads an image's name as Docker does."""

from __future__ import annotations

DOCKER_HUB = "docker.io"


def split_repository(repository: str) -> tuple[str, str]:
    """Returns the registry, and the name in it."""
    first, slash, rest = repository.partition("/")
    if not slash or not ("." in first or ":" in first or first == "localhost"):
        first, rest = DOCKER_HUB, repository
    return first, f"library/{rest}" if first == DOCKER_HUB and "/" not in rest else rest
