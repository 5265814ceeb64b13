"""Turns a YAML parser's complaint into a line and a fix. The line itself is never shown: it may hold a password."""

from __future__ import annotations

import re
from pathlib import Path

import yaml

from infdeploy.documents import limits
from infdeploy.documents.text import line_at
from infdeploy.findings import BadInput, Origin, bad_input

QUOTE_JINJA = 'put the whole value in quotes, as in "{{ name }}"'
USE_PLAIN_SPACES = "replace the non-breaking spaces with plain ones"

_VALUE_START = r"(?:^\s*|:\s+|-\s+)"
_FIX_BY_LINE = (
    (r"^(?:<{7}|={7}|>{7})", "resolve the merge conflict"),
    (r"^ *\t", "indent with spaces, not tabs"),
    (r"^ *\u00a0|:\u00a0", USE_PLAIN_SPACES),
    (_VALUE_START + r"\{[{%]", QUOTE_JINJA),
    (_VALUE_START + r"[*&@`%!]", "quote a value that starts with one of * & @ ` % !"),
    (r"^\s*[\w.-]+[:=]\S+\s*$", 'write "key: value", with a space after the colon'),
)
_FIX_BY_COMPLAINT = (
    ("escape", "use single quotes, or write a backslash as \\\\"),
    ("hexdecimal", "use single quotes, or write a backslash as \\\\"),
    ("hexadecimal", "use single quotes, or write a backslash as \\\\"),
    ("quoted scalar", "add the closing quote"),
    ("flow", "check the commas, and close each bracket"),
    ("mapping values", 'check the indentation and the colon on the line above, and quote a value that contains ": "'),
    ("simple key", 'write "key: value", with a space after the colon'),
)
_USUAL_FIX = "check the indentation and the quotes on this line and the one above"


def explain_yaml_error(error: Exception, text: str, path: Path | None) -> BadInput:
    if isinstance(error, yaml.reader.ReaderError):
        character = chr(error.character) if isinstance(error.character, int) else str(error.character)
        origin = Origin(path, line_at(text, max(text.find(character), 0)))
        return bad_input("syntax", f"invalid YAML: control character {character!a}", "remove it", origin)
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return bad_input("syntax", "invalid YAML: an escape is not a character", "remove it", Origin(path))

    complaint = " ".join(filter(None, (error.problem, error.context)))
    if "nesting" in complaint or "depth" in complaint:  # libyaml looks ahead, so its own limit can come first
        return limits.too_deep(Origin(path, error.problem_mark.line + 1))
    lines = text.rstrip("\n").split("\n")
    # Something left open is noticed far from where it began.
    left_open = error.problem_mark.line >= len(lines) or "simple key" in complaint
    mark = error.context_mark if left_open and error.context_mark else error.problem_mark
    index = min(mark.line, len(lines) - 1)
    fixes = [fix for pattern, fix in _FIX_BY_LINE if re.search(pattern, lines[index][:1000])]
    if index and ":\u00a0" in lines[index - 1]:
        fixes.append(USE_PLAIN_SPACES + " on the line above")
    fixes += [fix for words, fix in _FIX_BY_COMPLAINT if words in complaint]
    return bad_input("syntax", f"invalid YAML: {complaint}", fixes[0] if fixes else _USUAL_FIX, Origin(path, index + 1))
