"""Works out what a script can know without its host: arithmetic, tests, and the output of a few programs.

A function returns None where it cannot tell.
"""

from __future__ import annotations

import ast
import fnmatch
import operator
import posixpath
import re
from collections.abc import Callable, Sequence

from infdeploy.importing.unknowns import UNKNOWN, is_computed, without_unset

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Mod: operator.mod,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Div: operator.floordiv,
}
_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}
_LONGEST_SUM, _MOST_NUMBERS = 200, 4096


def calculate(expression: str) -> int | None:
    def value(node: ast.expr) -> int:
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -value(node.operand)
        if isinstance(node, ast.Compare):
            return int(_OPERATORS[type(node.ops[0])](value(node.left), value(node.comparators[0])))
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise SyntaxError("not arithmetic")

    if len(expression) > _LONGEST_SUM or not re.fullmatch(r"[-+*/%()<>=!\d\s]+", expression, re.ASCII):
        return None
    try:
        return value(ast.parse(expression.strip(), mode="eval").body)
    except (SyntaxError, KeyError, ZeroDivisionError):
        return None


def decide(words: Sequence[str], has_patterns: bool) -> tuple[bool, bool]:
    """Returns whether a `test` holds, and whether that is certain. Any file that it looks for is taken to exist."""
    for joints, combine in ((("||", "-o"), any), (("&&", "-a"), all)):
        depth = 0
        for at, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in joints and not depth and 0 < at < len(words) - 1:
                sides = [decide(side, has_patterns) for side in (words[:at], words[at + 1 :])]
                outcome = combine(holds for holds, _ in sides)
                settled = (combine is any, True) in sides
                return outcome, settled or all(is_certain for _, is_certain in sides)
    if words[1:] and words[0] == "!":
        holds, is_certain = decide(words[1:], has_patterns)
        return not holds, is_certain
    if words[2:] and (words[0], words[-1]) == ("(", ")"):
        return decide(words[1:-1], has_patterns)
    if any(map(is_computed, words)):
        return not {"-z", "!=", "-ne", "-lt"} & set(words), False
    verdict = _compare([without_unset(word) for word in words], has_patterns)
    return verdict is not False, verdict is not None


def _compare(words: Sequence[str], has_patterns: bool) -> bool | None:
    match words:
        case [] | [_]:
            return any(words)
        case ["-n" | "-z" as test, text]:
            return bool(text) == (test == "-n")
        case [_, ""]:
            return False
        case [left, "=" | "==" | "!=" as test, right]:
            return (fnmatch.fnmatchcase(left, right) if has_patterns else left == right) == (test != "!=")
        case [left, test, right] if test in _COMPARISONS:
            return bool(calculate(f"{left or 0} {_COMPARISONS[test]} {right or 0}"))
        # Only the patterns that ask for a number: a script's own could take for ever.
        case [left, "=~", "^[0-9]+$" | "^[1-9][0-9]*$" as pattern]:
            return bool(re.match(pattern, left))
    return None


def printed_by(argv: Sequence[str], workdir: str | None) -> str | None:
    """Returns a command's output, for the few programs that scripts use to build their arguments."""
    operands = [word for word in argv[1:] if not word.startswith("-")]
    match argv[0], operands:
        case "echo", _:
            return " ".join(argv[2 if argv[1:2] in (["-e"], ["-n"]) else 1 :])
        case "printf", ["%s" | "%s\\n", text]:
            return text
        case "pwd", []:
            return workdir
        case "dirname", [path] if not UNKNOWN.search(posixpath.basename(path)):
            return posixpath.dirname(path) or "."
        case "basename", [path] if not UNKNOWN.search(posixpath.basename(path)):
            return posixpath.basename(path.rstrip("/"))
        case "realpath" | "readlink", [path] if workdir:
            return posixpath.normpath(posixpath.join(workdir, path))
        case "seq", _ if 0 < len(argv) - 1 < 3 and all(re.fullmatch("[0-9]{1,9}", word) for word in argv[1:]):
            first, last = map(int, ["1", *operands][-2:])
            return "\n".join(map(str, range(first, last + 1)[:_MOST_NUMBERS]))
    return None
