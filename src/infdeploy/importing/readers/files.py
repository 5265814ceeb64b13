"""Tells a compose file, a unit and a script apart by what is in them, and finds the servers that they start."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from infdeploy.documents.reading import parse_document
from infdeploy.documents.text import SURROGATE, line_at
from infdeploy.documents.tree import Table
from infdeploy.findings import Findings, Origin, bad_input
from infdeploy.importing.launch import Launch
from infdeploy.importing.readers.compose import read_compose
from infdeploy.importing.readers.following import Follower
from infdeploy.importing.readers.units import read_unit
from infdeploy.importing.sources import Sources

_COMPOSE = re.compile(r"""\A\s*\{\s*"|^[ \t\xa0]*["']?services["']?[ \t]*:""", re.MULTILINE)
_UNIT = re.compile(r"^\s*\[(Unit|Service)\]\s*$", re.MULTILINE)
_HERE_DOCUMENT = re.compile(r"""^[^#\n]*<<-?\s*["']?\w""", re.MULTILINE)
_FENCED = re.compile(r"^```[^\n]*\n(.*?)^```", re.MULTILINE | re.DOTALL)
_PROMPT = re.compile(r"\A\s*(\(\S+\) )?(\S+@\S+[$#]|[$%]) ")
_TYPESET = re.compile(r"(?<=[\s=])[\u2018\u201c]|(?<=\s)[\u2013\u2014]-?(?=[a-z])")


def read_launches(text: str, file: Path | None, given: Mapping[str, str], findings: Findings) -> list[Launch]:
    """Returns the launches in a Compose file, a unit or a script. Raises `BadInput` if there is none."""
    if broken := SURROGATE.search(text):
        origin = Origin(file, line_at(text, broken.start()))
        raise bad_input("encoding", "the text is not valid UTF-8", "write it as UTF-8", origin)
    text, sources = _unfenced(text), Sources(file, given)
    for explores, takes_any_program in ((False, False), (True, False), (True, True)):
        sources.explores, sources.takes_any_program = explores, takes_any_program
        attempt = Findings()
        try:
            found = _read(text, Follower(sources), attempt)
        except RecursionError:
            raise sources.too_involved() from None
        if found:
            findings.extend(attempt)
            return found
    fix = "give a file or line that runs vLLM, SGLang, llama-server or TGI, with any script that it calls beside it"
    raise bad_input("no-server", "this starts no inference server that infdeploy knows", fix, Origin(file))


def _unfenced(text: str) -> str:
    """Returns only the fenced blocks of text that was copied from a Markdown page. The lines keep their numbers."""
    if text.startswith("#!"):
        return text
    kept = ""
    for block in _FENCED.finditer(text):
        kept += "\n" * (line_at(text, block.start(1)) - 1 - kept.count("\n")) + block[1]
    return kept or text


def _read(text: str, follower: Follower, findings: Findings) -> list[Launch]:
    file, folder = follower.sources.file, follower.sources.folder
    origin = Origin(file, 1)

    def holds(kind: re.Pattern[str]) -> bool:
        # A script may write such a file.
        found = kind.search(text)
        return found is not None and not _HERE_DOCUMENT.search(text, 0, found.start())

    if holds(_UNIT):
        return read_unit(text, origin, follower)
    if holds(_COMPOSE) or (file and file.suffix in (".yml", ".yaml")):
        document = parse_document(text, file, findings)
        if isinstance(document, Table):
            return read_compose(document, follower, findings)
    if _PROMPT.match(text):
        text = re.sub(r"(?<=\\\n)> ", "", re.sub(r"(?m)^[ \t]*(\(\S+\) )?(\S+@\S+[$#]|[$%]) ", "", text))
    around = Launch(origin, workdir=str(folder))
    found = follower.script(text, origin, around, [str(folder / file.name) if file else "sh"])
    for launch in found:
        if _TYPESET.search(" ".join(word for word in launch.argv if " " not in word)):
            fix = "replace them with plain quotes and hyphens"
            raise bad_input("typeset-text", "the command has a word processor's quotes or dashes", fix, launch.origin)
    return found
