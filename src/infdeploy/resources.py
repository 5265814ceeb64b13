"""Finds the built-in roles, schemas, templates and example files."""

from pathlib import Path

_PACKAGE = Path(__file__).parent


def data_folder(name: str) -> Path:
    """Returns a built-in folder, which is inside the package in a wheel and at the top of a checkout."""
    shipped = _PACKAGE / "data" / name
    return shipped if shipped.is_dir() else _PACKAGE.parents[1] / name
