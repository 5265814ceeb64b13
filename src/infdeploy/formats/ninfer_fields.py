"""Lists NInfer's fields from its schema, and reads and sets them in nested tables."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

from infdeploy.documents.schema_files import Schema, reference_to, resolve
from infdeploy.documents.tree import Table
from infdeploy.findings import Origin

FieldPath = tuple[str, ...]


def schema() -> Schema:
    return resolve(reference_to("ninfer", ""))


def fields(node: Schema | None = None, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Schema]]:
    for key, child in (node or schema())["properties"].items():
        yield from fields(child, (*path, key)) if "properties" in child else [((*path, key), child)]


@cache
def flag_fields() -> dict[str, FieldPath]:
    return {node["x-flag"]: path for path, node in fields() if "x-flag" in node}


def section(table: Table, *path: str) -> Table:
    """Returns the table at a path, or an empty one if there is none."""
    for key in path:
        inner = table.get(key)
        table = inner if isinstance(inner, Table) else Table(table.origin_of(key))
    return table


def value_at(table: Table, path: FieldPath) -> Any:
    return section(table, *path[:-1]).get(path[-1])


def with_value(
    table: Table,
    path: FieldPath,
    value: object,
    origin: Origin | None = None,
    spelling: str | None = None,
    keep_null: bool = False,
) -> Table:
    """Returns a copy with one field set. None removes the field, unless `keep_null`."""
    key, copy = path[0], Table(table.origin)
    copy.overlay(table)
    if len(path) > 1:
        value, spelling = with_value(section(table, key), path[1:], value, origin, spelling, keep_null), None
    if value is None and not keep_null:
        copy.pop(key, None)
    else:
        copy.put(key, value, origin or table.origin_of(key), spelling)
    return copy


def overlaid(under: Table, over: Table) -> Table:
    """Lays one table over another.

    Tables merge, other values replace, and None removes. `over` may use dotted keys, as TOML does.
    """
    merged = under
    for dotted, value in over.items():
        path, origin = tuple(dotted.split(".")), over.origin_of(dotted)
        if isinstance(value, Table):
            value = overlaid(section(merged, *path), value)
        merged = with_value(merged, path, value, origin, over.spellings.get(dotted))
    return merged
