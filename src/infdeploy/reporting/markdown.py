"""Writes a report in GitHub's Markdown, for a pull request or an issue."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from infdeploy.reporting.outline import Outline, Table
from infdeploy.safe_text import harmless

# No escape keeps a forge from making these into a link, a mention or an emoji.
_LIVELY_WORD = re.compile(r"(\S*(?:@|://|www\.|#\d|:\w+:)\S*)", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$]")


def markdown(outline: Outline) -> str:
    blocks = [f"## {outline.title}", _prose(outline.verdict)]
    for table in outline.tables:
        blocks += [f"### {_prose(table.title)}", "\n".join(_rows(table))]
    for caption, diff in outline.diffs:
        blocks += [f"Diff of {_prose(caption)}", _fenced(diff.split("\n")[:-1], "diff")]
    for finding in outline.findings:
        blocks.append(f"**{finding.severity.title()}:** {_prose(finding.message)}; {_advice(finding.fix)}")
        if finding.log:
            blocks.append(_fenced(finding.log, "text"))
    return "\n\n".join(blocks) + "\n"


def _rows(table: Table) -> Iterator[str]:
    yield f"| {' | '.join(table.columns)} |"
    yield "|---" * len(table.columns) + "|"
    for row in table.rows:
        cells = (
            _advice(cell) if name == "Fix" else _prose(cell) for name, cell in zip(table.columns, row, strict=True)
        )
        yield f"| {' | '.join(cells)} |"


def _prose(text: str) -> str:
    pieces = _LIVELY_WORD.split(harmless(text))
    return "".join(_code(one) if at % 2 else _MARKUP.sub(r"\\\g<0>", one) for at, one in enumerate(pieces))


def _advice(text: str) -> str:
    """Escapes the text of a fix, and keeps the commands that it has in backticks as code."""
    return "".join(
        _code(harmless(one)) if at % 2 else _prose(one) for at, one in enumerate(re.split("`([^`]+)`", text))
    )


def _code(text: str) -> str:
    fence, gap = _fence(text, 1), " " if "`" in text else ""
    # A table's cell ends at a bare bar, even inside code.
    return fence + gap + text.replace("|", "\\|") + gap + fence


def _fenced(lines: Iterable[str], language: str) -> str:
    text = "\n".join(map(harmless, lines))
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
