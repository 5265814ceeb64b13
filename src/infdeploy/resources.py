"""Finds the built-in roles, schemas, templates and example files."""

from pathlib import Path

_PACKAGE = Path(__file__).parent


def data_folder(name: str) -> Path:
    """A wheel carries these folders inside the package; a checkout has them at its top."""
    shipped = _PACKAGE / "data" / name
    return shipped if shipped.is_dir() else _PACKAGE.parents[1] / name
