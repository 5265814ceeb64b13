"""Reads a Ray Serve module as a syntax tree. It is never run."""

from __future__ import annotations

import ast
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from infdeploy.documents import limits
from infdeploy.documents.reading import read_text
from infdeploy.findings import Findings, Origin, bad_input

PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
# Bounds the names and splats that one look-up follows, as they can refer to each other.
_MOST_STEPS = 200


@dataclass(frozen=True)
class Size:
    # None if only running the module would tell.
    value: int | None
    origin: Origin


@dataclass(frozen=True)
class ServeModule:
    # For each parallel size, its value in each of the module's `engine_kwargs`.
    sizes: Mapping[str, list[Size]]
    model: str | None


def read_serve_module(path: Path, findings: Findings) -> ServeModule:
    tree = _parse(path)
    _check_export(tree, path, findings)
    values = _Values(tree)
    configs = list(_given_as(tree, "engine_kwargs"))
    sizes = {key: [values.size(config, key, path) for config in configs] for key in PARALLEL_SIZES}
    sources = (values.followed(node) for node in _given_as(tree, "model_source"))
    model = next((str(node.value) for node in sources if isinstance(node, ast.Constant)), None)
    # With no engine_kwargs at all, an LLMConfig has vLLM's defaults; anything else is built out of sight.
    has_defaults = any(_called(node) == "LLMConfig" and _has_only_keywords(node) for node in ast.walk(tree))
    unset = [Size(1 if has_defaults else None, Origin(path, 1))]
    return ServeModule({key: found or unset for key, found in sizes.items()}, model)


def _parse(path: Path) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(read_text(path))
    except SyntaxError as error:
        origin = Origin(path, error.lineno)
        raise bad_input("syntax", f"this is not valid Python: {error.msg}", "correct the line", origin) from None
    except (RecursionError, MemoryError):
        raise limits.too_deep(Origin(path)) from None


def _check_export(tree: ast.Module, path: Path, findings: Findings) -> None:
    names = set(_bound_on_import(tree))
    if "app" not in names:
        report = findings.warn if "*" in names else findings.error
        fix = "end it with `app = build_openai_app(...)`, outside any function or __main__ block"
        report("no-app", "the module does not set `app` when it is imported", fix, Origin(path, 1))


def _bound_on_import(tree: ast.Module) -> Iterator[str]:
    waiting: list[ast.AST] = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, _SCOPES):
            yield getattr(node, "name", "")
        elif isinstance(node, ast.If) and _is_main_guard(node.test):
            waiting += node.orelse
        elif not isinstance(node, ast.AnnAssign) or node.value:
            waiting += ast.iter_child_nodes(node)


def _is_main_guard(test: ast.expr) -> bool:
    if not isinstance(test, ast.Compare) or not isinstance(test.ops[0], ast.Eq):
        return False
    return any(_is_text(side, "__main__") for side in (test.left, *test.comparators))


def _is_text(node: ast.AST | None, text: str) -> bool:
    return isinstance(node, ast.Constant) and node.value == text


def _called(node: ast.AST | None) -> str | None:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", None)


def _has_only_keywords(call: ast.AST) -> bool:
    return isinstance(call, ast.Call) and all(keyword.arg for keyword in call.keywords)


def _given_as(tree: ast.Module, name: str) -> Iterator[ast.expr]:
    """Yields every value that is passed under this name, as a keyword or in a dictionary."""
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword) and node.arg == name:
            yield node.value
        elif isinstance(node, ast.Dict):
            yield from (value for key, value in zip(node.keys, node.values, strict=True) if _is_text(key, name))


class _Unknown(Exception):
    pass


class _Values:
    """Follows names that are assigned once, and dictionaries that are written out."""

    def __init__(self, tree: ast.Module) -> None:
        self._steps = 0
        self._assigned: dict[str, ast.expr] = {}
        self._writes: defaultdict[str, int] = defaultdict(int)
        self._changed: set[tuple[str, object]] = set()
        for node in ast.walk(tree):
            self._note(node)

    def _note(self, node: ast.AST) -> None:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                self._assigned[name] = value
            case ast.Name(name, ast.Store()) | ast.arg(name):
                self._writes[name] += 1
            case ast.Subscript(ast.Name(name), index, ast.Store()):
                self._changed.add((name, index.value if isinstance(index, ast.Constant) else None))
            case ast.Attribute(ast.Name(name), "update" | "setdefault" | "pop"):
                self._changed.add((name, None))

    def followed(self, node: ast.expr, key: str | None = None) -> ast.expr:
        for _ in range(_MOST_STEPS):
            if not isinstance(node, ast.Name) or self._writes[node.id] != 1 or node.id not in self._assigned:
                break
            if {(node.id, key), (node.id, None)} & self._changed:
                break
            node = self._assigned[node.id]
        return node

    def size(self, config: ast.expr, key: str, path: Path) -> Size:
        self._steps = 0
        try:
            entry = self._entry(config, key)
        except _Unknown:
            return Size(None, Origin(path, config.lineno))
        if entry is None:
            return Size(1, Origin(path, config.lineno))
        node = self.followed(entry)
        value = node.value if isinstance(node, ast.Constant) else None
        return Size(value if type(value) is int else None, Origin(path, entry.lineno))

    def _entry(self, mapping: ast.expr, key: str) -> ast.expr | None:
        """Returns the key's value, or None if the mapping surely lacks it."""
        self._steps += 1
        node = self.followed(mapping, key)
        parts: list[tuple[object, ast.expr]]
        if self._steps > _MOST_STEPS:
            raise _Unknown
        if isinstance(node, ast.Call) and _called(node) == "dict":
            # A repeated keyword is a TypeError, so a plain one holds whatever is splatted in beside it.
            keywords = sorted(node.keywords, key=lambda keyword: keyword.arg is not None)
            parts = [*((None, base) for base in node.args), *((keyword.arg, keyword.value) for keyword in keywords)]
        elif isinstance(node, ast.Dict):
            names = [name and getattr(name, "value", name) for name in node.keys]
            parts = list(zip(names, node.values, strict=True))
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
            parts = [(None, node.left), (None, node.right)]
        else:
            raise _Unknown
        for name, value in reversed(parts):
            if found := (value if name == key else self._entry(value, key) if name is None else None):
                return found
        return None
