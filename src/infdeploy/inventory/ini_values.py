"""Parses a value in an INI inventory, which is a Python literal if it can be one, and text otherwise."""

from __future__ import annotations

import ast
import warnings
from typing import Any

from infdeploy.documents import limits
from infdeploy.documents.text import SURROGATE
from infdeploy.documents.tree import Items, Table, Unsafe
from infdeploy.findings import Origin


def parse_value(text: str, origin: Origin) -> tuple[Any, str | None]:
    """Returns the value, and its spelling if it is a number or a boolean."""
    source = text.lstrip(" \t")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, mode="eval")
        return _literal(tree.body, source.encode(), origin, 0)
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return text, None


def _literal(node: ast.expr | None, source: bytes, origin: Origin, depth: int) -> tuple[Any, str | None]:
    if node is None:
        raise ValueError("** in a mapping")
    if depth > limits.MAX_DEPTH:
        raise limits.too_deep(origin)
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        items = Items(origin)
        for element in node.elts:
            value, spelling = _literal(element, source, origin, depth + 1)
            if isinstance(node, ast.Set) and isinstance(value, Items | Table):
                raise ValueError("Jinja, such as {{ 1 }}")
            items.add(value, origin, spelling)
        return items, None
    if isinstance(node, ast.Dict):
        table = Table(origin)
        for key_node, value_node in zip(node.keys, node.values, strict=True):
            key, key_spelling = _literal(key_node, source, origin, depth + 1)
            value, spelling = _literal(value_node, source, origin, depth + 1)
            table.put(key_spelling or str(key), value, origin, spelling)
        return table, None
    return _scalar(ast.literal_eval(node), source[node.col_offset : node.end_col_offset].decode())


def _scalar(value: object, spelling: str) -> tuple[Any, str | None]:
    if isinstance(value, bytes):
        value = Unsafe(value.decode())
    if value is None or (isinstance(value, str) and not SURROGATE.search(value)):
        return value, None
    if isinstance(value, int | float) and len(spelling) <= limits.MAX_NUMBER_LENGTH:
        return value, spelling
    raise ValueError("not a value that JSON has")
